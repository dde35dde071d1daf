"""The calls by which `kernels.py` times the experts' kernels, with every expert equally likely to be chosen."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from packtrain.layers.moe import MoeSpec
from packtrain.ops.expert_gate import weighted_gate, weighted_gate_backward_
from packtrain.ops.grouped import Groups, add_weight_grads, grouped_matmul
from packtrain.ops.matmul import LowRank
from packtrain.tools.bench.timing import Calls


@dataclass(frozen=True)
class GroupedCall:
    """`with_torch` is the bare matmul in `torch._grouped_mm`: it neither gathers nor sums rows, and writes bf16."""

    call: Callable[[], object]
    flops: int
    with_torch: Callable[[], Tensor] | None = None

    def __call__(self) -> object:
        return self.call()


def expert_calls(spec: MoeSpec, tokens: int, rank: int, like: Tensor) -> Calls:
    count, top_k, width = spec.router.experts, spec.router.top_k, spec.experts.width
    generator = torch.Generator().manual_seed(0)
    weights, chosen = torch.rand(tokens, count, generator=generator).to(like.device).topk(top_k)
    yield "experts, sorting", partial(Groups.of, chosen, count)
    groups = Groups.of(chosen, count)
    matmul_calls = partial(_matmul_calls, spec, groups, rank, like)

    yield from matmul_calls("experts' gate and up", spec.hidden, 2 * width, reads_tokens=True)
    gate_up, grad = (like.new_empty(tokens * top_k, each).normal_() for each in (2 * width, width))
    routed = weights, groups, spec.experts.activation
    yield "experts' activation", partial(weighted_gate, gate_up, *routed)
    yield "experts' activation, backward", partial(weighted_gate_backward_, gate_up, grad, *routed, recompute=True)
    yield from matmul_calls("experts' down", width, spec.hidden, reads_tokens=False)


def _matmul_calls(
    spec: MoeSpec, groups: Groups, rank: int, like: Tensor, name: str, depth: int, width: int, *, reads_tokens: bool
) -> Calls:
    """Those of a `GroupedLinear`, in its layouts."""
    count, rows, ends = spec.router.experts, len(groups.order), groups.offsets[1:]

    def normal(*shape: int) -> Tensor:
        return like.new_empty(shape).normal_()

    def by_row(values: Tensor) -> Tensor:
        return values if len(values) == rows else groups.gathered(values)

    def matmul(left: Tensor, right: Tensor, from_tokens: bool, low_rank: LowRank | None = None) -> GroupedCall:
        route = {"from_tokens": from_tokens, "to_tokens": not from_tokens}
        call = partial(grouped_matmul, left, right, groups, **route, low_rank=low_rank)  # type: ignore[arg-type]
        with_torch = None if low_rank else partial(torch._grouped_mm, by_row(left), right, ends)
        return GroupedCall(call, 2 * rows * depth * width, with_torch)

    inputs = normal(rows // groups.top_k if reads_tokens else rows, depth)
    grad = normal(rows if reads_tokens else rows // groups.top_k, width)
    weight = normal(count, depth, width).mT if spec.experts.is_transposed else normal(count, width, depth)
    yield name, matmul(inputs, weight.mT, reads_tokens)
    yield f"{name}, backward", matmul(grad, weight, not reads_tokens)

    sums = torch.zeros_like(weight, dtype=torch.float32)
    factors = (sums, grad, inputs) if reads_tokens else (sums.mT, inputs, grad)
    call = partial(add_weight_grads, *factors, groups, other_by_token=True, overwrite=True)
    with_torch = partial(torch._grouped_mm, by_row(grad).T, by_row(inputs), ends)
    yield f"{name}, weight gradient", GroupedCall(call, 2 * rows * depth * width, with_torch)

    low, down, up = normal(rows, rank), normal(count, rank, depth), normal(count, width, rank)
    yield f"{name} with LoRA", matmul(inputs, weight.mT, reads_tokens, LowRank(low, up.mT))
    yield f"{name}, LoRA's A", partial(grouped_matmul, inputs, down.mT, groups, from_tokens=reads_tokens)
    sums = torch.zeros_like(up, dtype=torch.float32).mT
    yield f"{name}, gradient of B", partial(add_weight_grads, sums, low, grad, groups, other_by_token=not reads_tokens)
