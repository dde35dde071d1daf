"""A linear layer on the few rows of a decoding step, where the time goes to reading the weight and to launches.

One launch streams the weight as it is stored, in bf16, FP8 or NF4. LoRA's A matrices ride along as further outputs. The
sum over the inputs may be cut into parts, so that every SM has some of the weight to read. A second launch adds up the
parts and applies the B matrices:

    inputs ─┬─ weight ─> [parts, rows, outputs] ─┬─> outputs
            └─ A ──────> [parts, rows, ranks] ─ B ┘

Where cuBLAS is the faster, it takes the place of the first launch. A rides along there too if it lies right behind the
weight, where `stack_` puts it. Otherwise it runs beside cuBLAS, on another stream.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.ops import backend, fp8
from packtrain.ops.fp8 import Operand, Quantised
from packtrain.ops.nf4 import GROUP, Nf4

_MOST_ROWS, _MOST_OUTPUTS = 64, 8192  # up to which our kernel is the faster; the second only in bf16
_RANK_MULTIPLE = 8  # with other widths, cuBLAS takes a slow kernel
_MULTIPLE = 16  # of the inputs, so that loads are aligned


class FourBitPart(NamedTuple):
    stack: Nf4  # of one matrix
    outputs: int


Weight = Tensor | Quantised | Sequence[FourBitPart]  # [outputs, inputs]; the parts follow each other


class LoraSpan(NamedTuple):
    first_column: int
    first_rank: int
    scale: float


class LoraWeights(NamedTuple):
    down: Tensor  # [the sum of the ranks, inputs]
    ups: tuple[Tensor, ...]  # each [its outputs, its rank]
    spans: tuple[LoraSpan, ...]


def stack_(weight: Tensor, down: Tensor) -> None:
    """Moves a frozen weight and LoRA's A matrices into one allocation, as the rows of one matrix."""
    if weight.dtype == down.dtype and not len(down) % _RANK_MULTIPLE:
        weight.data, down.data = torch.cat([weight.detach(), down.detach()]).split([len(weight), len(down)])


def _stacked(weight: Tensor, down: Tensor) -> Tensor | None:
    """That matrix, unless the two lie apart."""
    is_shared = weight.untyped_storage().data_ptr() == down.untyped_storage().data_ptr()
    if not is_shared or down.storage_offset() != weight.storage_offset() + weight.numel():
        return None
    return weight.detach().as_strided((len(weight) + len(down), weight.shape[1]), weight.stride())


def few_rows_linear(
    inputs: Operand, weight: Weight, lora: LoraWeights | None, multiply: Callable[[], Tensor], like: Tensor
) -> Tensor:
    """`multiply()` gives the result without LoRA, in the usual way. `like` has the result's dtype."""
    from packtrain.ops.triton import few_rows

    given = inputs.plain if inputs.in_fp8 is None else inputs.in_fp8.values
    assert given is not None
    if _suits_our_kernel(given, weight, lora):
        if isinstance(weight, Quantised) and inputs.in_fp8 is None:
            inputs = inputs._replace(in_fp8=fp8.quantised(given))
        return few_rows.linear(inputs, weight, lora, like)
    if lora is None:
        return multiply()
    if isinstance(weight, Tensor) and (both := _stacked(weight, lora.down)) is not None:
        outputs, low = (given @ both.T)[None].split([len(weight), len(lora.down)], 2)
        return few_rows.finish(outputs, low, lora, like.new_empty(len(given), len(weight)))
    assert inputs.plain is not None
    low = few_rows.empty_low(inputs.plain, lora)
    with _beside(low.device) as other_stream:
        with other_stream:
            few_rows.project_down(inputs.plain, lora, low)
        outputs = multiply()
    return few_rows.finish(outputs[None], low, lora, outputs)


def _suits_our_kernel(inputs: Tensor, weight: Weight, lora: LoraWeights | None) -> bool:
    rows, depth = inputs.shape
    if not isinstance(weight, Tensor):
        return rows <= _MOST_ROWS and (isinstance(weight, Quantised) or depth % GROUP == 0)
    if depth % _MULTIPLE or not backend.uses_hopper_kernels(weight):
        return False
    # With more rows it only equals cuBLAS, which would add up its own parts in a launch before LoRA's.
    return rows == 1 or (rows <= _MOST_ROWS and lora is not None and len(weight) <= _MOST_OUTPUTS)


@contextmanager
def _beside(device: torch.device) -> Iterator[torch.cuda.StreamContext]:
    """Forks a stream, and joins it on leaving. Its tensors must be allocated before, and live until after."""
    if device.type != "cuda":
        yield torch.cuda.stream(None)
        return
    own, other = torch.cuda.current_stream(device), _other_stream(device)
    other.wait_stream(own)
    try:
        yield torch.cuda.stream(other)
    finally:
        own.wait_stream(other)


@cache
def _other_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)
