"""A prefix tree as variable-length attention, for torch's flash attention and cuDNN's.

Each segment's keys and values are gathered along its path, and the causal mask is aligned at the bottom right. The
backward pass gathers them again instead of keeping the copies.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from packtrain.batch import Layout, sent
from packtrain.ops.attention import cudnn
from packtrain.ops.attention.contract import LEAST_SEGMENTS, QKV, AttentionParams, Sizes, rounded_up


class Gathered(NamedTuple):
    offsets: Tensor  # [2, segments + 1] int32: cu_seqlens of the queries, and of the gathered keys
    key_rows: Tensor | None  # the rows to gather; padding entries point one past the last row
    longest: int  # an upper bound on any path's length
    with_cudnn: bool

    @classmethod
    def plan(cls, layout: Layout, sizes: Sizes, *, with_cudnn: bool) -> "Gathered":
        counts = np.zeros((2, rounded_up(len(layout.segments), LEAST_SEGMENTS) + 1), np.int32)
        counts[:, 1 : len(layout.segments) + 1] = np.array([(each.length, each.keys) for each in layout.segments]).T
        if (rows := layout.key_rows) is not None:
            tokens = int(counts[0].sum())
            rows = sent(functional.pad(rows, (0, -len(rows) % tokens), value=tokens), sizes.device)
        offsets = sent(torch.from_numpy(counts.cumsum(1, dtype=np.int32)), sizes.device)
        return cls(offsets, rows, rounded_up(layout.longest_path, 1024), with_cudnn)

    def forward(self, heads: QKV, params: AttentionParams) -> tuple[Tensor, Tensor]:
        heads = self._gather(heads)
        if self.with_cudnn:
            return cudnn.attend(heads, self.offsets, self.longest, params.scale)
        results = torch.ops.aten._flash_attention_forward.default(
            *heads, *self._varlen_arguments, False, **_options(params)
        )
        return results[0].contiguous(), results[1].T

    def backward(
        self, heads: QKV, params: AttentionParams, outputs: Tensor, logsumexp: Tensor, grad: Tensor, grads: QKV
    ) -> Tensor:
        heads = self._gather(heads)
        if self.with_cudnn:
            found = cudnn.attend_backward(heads, self.offsets, self.longest, params.scale, outputs, logsumexp, grad)
        else:
            no_dropout = grad.new_empty(2, dtype=torch.uint64), grad.new_empty((), dtype=torch.uint64)
            found = torch.ops.aten._flash_attention_backward.default(
                grad,
                *heads,
                outputs,
                logsumexp.T.contiguous(),
                *self._varlen_arguments,
                *no_dropout,
                **_options(params),
            )
        for target, on_paths in zip(grads[1:], found[1:], strict=True):
            if self.key_rows is None:
                target.copy_(on_paths)
            else:
                grad_sum = target.new_zeros((len(target) + 1, *target.shape[1:]), dtype=torch.float32)
                target.copy_(grad_sum.index_add_(0, self.key_rows, on_paths.float())[:-1])
        return found[0].contiguous()

    @property
    def _varlen_arguments(self) -> tuple[Any, ...]:
        return *self.offsets, self.longest, self.longest, 0.0, True  # no dropout; causal

    def _gather(self, heads: QKV) -> QKV:
        if self.key_rows is None:
            return heads
        rows = self.key_rows.clamp(max=len(heads.keys) - 1)
        return QKV(heads.queries, heads.keys.index_select(0, rows), heads.values.index_select(0, rows))


def _options(params: AttentionParams) -> dict[str, Any]:
    left = -1 if params.window is None else params.window - 1
    return {"scale": params.scale, "window_size_left": left, "window_size_right": 0}
