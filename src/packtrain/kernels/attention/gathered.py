"""With each path's keys gathered, a tree is ordinary variable-length attention, aligned at the bottom right.

The kernels are torch's flash attention and cuDNN's. Keys are gathered again in the backward pass, not kept.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from packtrain.batch import Layout, sent
from packtrain.kernels.attention import cudnn
from packtrain.kernels.attention.contract import LEAST_RUNS, Heads, Scoring, Sizes, rounded_up


class Gathered(NamedTuple):
    offsets: Tensor  # [2, runs + 1] int32: of the queries, and of the gathered keys
    key_rows: Tensor | None  # spare ones are one past the last row
    longest: int  # no path is longer
    with_cudnn: bool

    @classmethod
    def plan(cls, layout: Layout, sizes: Sizes, *, with_cudnn: bool) -> "Gathered":
        counts = np.zeros((2, rounded_up(len(layout.runs), LEAST_RUNS) + 1), np.int32)
        counts[:, 1 : len(layout.runs) + 1] = np.array([(run.length, run.keys) for run in layout.runs]).T
        if (rows := layout.key_rows) is not None:
            tokens = int(counts[0].sum())
            rows = sent(functional.pad(rows, (0, -len(rows) % tokens), value=tokens), sizes.device)
        offsets = sent(torch.from_numpy(counts.cumsum(1, dtype=np.int32)), sizes.device)
        return cls(offsets, rows, rounded_up(layout.longest_path, 1024), with_cudnn)

    def forward(self, heads: Heads, scoring: Scoring) -> tuple[Tensor, Tensor]:
        heads = self._on_paths(heads)
        if self.with_cudnn:
            return cudnn.attend(heads, self.offsets, self.longest, scoring.scale)
        results = torch.ops.aten._flash_attention_forward.default(*heads, *self._runs, False, **_options(scoring))
        return results[0].contiguous(), results[1].T

    def backward(
        self, heads: Heads, scoring: Scoring, outputs: Tensor, logsumexp: Tensor, grad: Tensor, grads: Heads
    ) -> Tensor:
        heads = self._on_paths(heads)
        if self.with_cudnn:
            found = cudnn.attend_backward(heads, self.offsets, self.longest, scoring.scale, outputs, logsumexp, grad)
        else:
            no_dropout = grad.new_empty(2, dtype=torch.uint64), grad.new_empty((), dtype=torch.uint64)
            found = torch.ops.aten._flash_attention_backward.default(
                grad, *heads, outputs, logsumexp.T.contiguous(), *self._runs, *no_dropout, **_options(scoring)
            )
        for target, on_paths in zip(grads[1:], found[1:], strict=True):
            if self.key_rows is None:
                target.copy_(on_paths)
            else:
                total = target.new_zeros((len(target) + 1, *target.shape[1:]), dtype=torch.float32)
                target.copy_(total.index_add_(0, self.key_rows, on_paths.float())[:-1])
        return found[0].contiguous()

    @property
    def _runs(self) -> tuple[Any, ...]:
        return *self.offsets, self.longest, self.longest, 0.0, True  # no dropout; causal

    def _on_paths(self, heads: Heads) -> Heads:
        if self.key_rows is None:
            return heads
        rows = self.key_rows.clamp(max=len(heads.keys) - 1)
        return Heads(heads.queries, heads.keys.index_select(0, rows), heads.values.index_select(0, rows))


def _options(scoring: Scoring) -> dict[str, Any]:
    left = -1 if scoring.window is None else scoring.window - 1
    return {"scale": scoring.scale, "window_size_left": left, "window_size_right": 0}
