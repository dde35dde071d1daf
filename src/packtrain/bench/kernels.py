"""Each kernel beside its plain-torch twin, at the sizes that it has in one block of a workload."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from packtrain.batch import Layout, Run
from packtrain.bench.timing import lone_milliseconds
from packtrain.bench.workloads import Workload
from packtrain.kernels import backend, fp8
from packtrain.kernels.adamw import Coefficients, Segment, State, adamw
from packtrain.kernels.attention import kernel_for
from packtrain.kernels.attention.contract import Heads, Sizes
from packtrain.kernels.attention.paged import PAGE, Paged
from packtrain.kernels.attention.twin import Twin
from packtrain.kernels.gated import gated, gated_backward_, product_through_gate_
from packtrain.kernels.head import Head
from packtrain.kernels.low_rank import up_backward
from packtrain.kernels.noise import dropout
from packtrain.kernels.norm import Gain, add_norm, norm_backward
from packtrain.kernels.product import LowRank, product
from packtrain.kernels.rotary import rotate, rotate_backward_
from packtrain.kernels.sampling import Draws, draw
from packtrain.kernels.tiles import Logits
from packtrain.kernels.top_k import top_k
from packtrain.models.block import scoring_of
from packtrain.models.families import architecture_of
from packtrain.models.four_bit import FourBitWeight

Works = Iterator[tuple[str, Callable[[], object]]]  # each is timed before the next is made

_RANK, _SEQUENCES, _TOP_K = 16, 64, 64


def bench_kernels(workload: Workload, like: Tensor, *, equal: bool) -> dict[str, dict[str, Any]]:
    """Where the kernels do not apply, as on a CPU, only the twins have times."""
    block = _Block(workload, like, equal)

    def times() -> dict[str, float]:
        return {name: 1000 * lone_milliseconds(work, like.device) for name, work in block.works()}

    kernels = times() if backend.uses_triton(like) else {}
    with backend.twins_only():
        rows: dict[str, dict[str, Any]] = {name: {"twin_microseconds": time} for name, time in times().items()}
    for name, time in kernels.items():
        rows[name] |= {"microseconds": time, "speedup": rows[name]["twin_microseconds"] / time}
    return rows


@dataclass
class _Block:
    workload: Workload
    like: Tensor
    equal: bool

    def __post_init__(self) -> None:
        self.config = self.workload.config()
        self.shape, self.tokens = architecture_of(self.config), self.workload.tokens

    def works(self) -> Works:
        for group in (self._norm, self._attention, self._gated, self._lora, self._weights, self._head, self._decoding):
            yield from group()

    def _normal(self, *shape: int) -> Tensor:
        return self.like.new_empty(shape).normal_()

    def _sum(self, *shape: int) -> Tensor:
        return self.like.new_zeros(shape, dtype=torch.float32)

    def _norm(self) -> Works:
        width = self.shape.hidden
        stream, other, normed = (self._normal(self.tokens, width) for _ in range(3))
        gain = Gain(self._normal(width), self.shape.norm_eps)
        yield "residual and norm", partial(add_norm, stream, other, gain, fp8.Operand(normed))
        yield "norm, backward", partial(norm_backward, stream, gain, normed, other, self._sum(width), remake=True)

    def _attention(self) -> Works:
        shape, count = self.shape, self.shape.heads
        qkv, grad_qkv = (self._normal(self.tokens, count + 2 * shape.key_heads, shape.head_dim) for _ in range(2))
        angles = self._normal(self.tokens, shape.head_dim // 2).float()
        rotation, gain = torch.cat([angles.cos(), angles.sin()], 1), Gain(self._normal(shape.head_dim), shape.norm_eps)
        gains, totals = (gain, gain) if shape.qk_norm else None, [self._sum(shape.head_dim)] * 2
        yield "rotary", partial(rotate, qkv, rotation, count, gains)
        yield "rotary, backward", partial(rotate_backward_, grad_qkv, grad_qkv[:, :count], qkv, rotation, gains, totals)

        layout = Layout(tuple(Run(-1, 0, length) for length in self.workload.lengths(equal=self.equal)[0]))
        sizes = Sizes(count, shape.key_heads, shape.head_dim, qkv.dtype, qkv.device)
        heads, scoring = Heads.within(qkv, count), scoring_of(shape, shape.windows[0])
        kernel = kernel_for(layout, sizes, scoring) if backend.uses_triton(qkv) else Twin(layout.runs)
        yield "attention", partial(kernel.forward, heads, scoring)
        results = *kernel.forward(heads, scoring), self._normal(*heads.queries.shape)
        yield "attention, backward", partial(kernel.backward, heads, scoring, *results, Heads.within(grad_qkv, count))

    def _gated(self) -> Works:
        width, activation = self.shape.intermediate, self.shape.activation
        gate_up, activated = self._normal(self.tokens, 2 * width), self._normal(self.tokens, width)
        yield "gate", partial(gated, gate_up, activation, fp8.Operand(activated))
        yield "gate, backward", partial(gated_backward_, gate_up, activated, activation, remake=True)
        factors = self._normal(self.tokens, self.shape.hidden), self._normal(self.shape.hidden, width)
        yield "product and gate, backward", partial(product_through_gate_, gate_up, *factors, activation, remake=True)

    def _lora(self) -> Works:
        depth, width = self.shape.hidden, 2 * self.shape.intermediate
        inputs, low, up = self._normal(self.tokens, depth), self._normal(self.tokens, _RANK), self._normal(width, _RANK)
        yield "product with LoRA", partial(product, inputs, self._normal(width, depth).T, LowRank(low, up.T))
        grad, grad_low = self._normal(self.tokens, width), torch.empty_like(low)
        yield "LoRA, backward", partial(up_backward, grad, low, up, 2.0, grad_low, self._sum(width, _RANK))
        yield "LoRA's dropout", partial(dropout, inputs, torch.arange(self.tokens, device=inputs.device), 1, 0.1)

    def _weights(self) -> Works:
        weight = self._normal(2 * self.shape.intermediate, self.shape.hidden)
        if backend.has_fp8(weight.device):
            yield "FP8, rounding", partial(fp8.quantised, weight)
            yield "FP8, transposing", partial(fp8.transposed, *fp8.quantised(weight), weight)
        if weight.is_cuda and find_spec("bitsandbytes"):
            yield "4 bits, unpacking", FourBitWeight([weight])
        means, squares = weight.new_zeros(2, weight.numel())
        state = State(self._sum(weight.numel()), means, squares, None)
        step = Coefficients(self._sum().add_(1), 0.1, 0.001, 1e-5, 1.0, 1e-8, 0.0, 0)
        yield "AdamW", partial(adamw([Segment("weight", weight, 0, 0, decays=True)], state), step)

    def _head(self) -> Works:
        width, vocabulary = self.shape.hidden, self.config.vocab_size
        head = Head(Logits(self._normal(vocabulary, width).mul_(width**-0.5)))
        targets = torch.randint(vocabulary, (self.tokens,), device=self.like.device)
        yield "log-probabilities", partial(head.logprobs, self._normal(self.tokens, width), targets)

    def _decoding(self) -> Works:
        shape, device, tuned = self.shape, self.like.device, backend.uses_triton(self.like)
        prompt, new = self.workload.generated
        positions = torch.full((_SEQUENCES,), prompt + new // 2, device=device)
        table = torch.arange(_SEQUENCES * ((prompt + new) // PAGE + 1), device=device).view(_SEQUENCES, -1)
        pages = self._normal(table.numel(), 2, shape.key_heads, PAGE, shape.head_dim)
        heads = Heads.within(self._normal(_SEQUENCES, shape.heads + 2 * shape.key_heads, shape.head_dim), shape.heads)
        plan = Paged(pages, pages, positions.new_zeros(()), table, positions)
        yield "paged attention", partial(plan.forward, heads, scoring_of(shape, shape.windows[0]))
        logits = self._sum(_SEQUENCES, self.config.vocab_size).normal_(0, 3)
        yield "top-k", partial(top_k, logits, _TOP_K, tuned=tuned)
        for name, top_p in (("drawing", 1.0), ("drawing with top-p", 0.9)):
            settings = logits.new_tensor([(1, 0, top_p, 0)] * _SEQUENCES)
            yield name, partial(draw, logits, Draws(settings, positions, positions, 0, top_p < 1), tuned=tuned)
