"""A linear layer on the few rows of a decoding step, where the time goes to reading the weight and to launches.

One launch streams the weight as it is stored, in bf16, FP8 or NF4. LoRA's A matrices ride along as further outputs. The
sum over the inputs may be cut into parts, so that every SM has some of the weight to read. A second launch adds up the
parts and applies the B matrices:

    inputs ─┬─ weight ─> [parts, rows, outputs] ─┬─> outputs
            └─ A ──────> [parts, rows, ranks] ─ B ┘

Where cuBLAS is the faster, it takes the weight, and A runs beside it on another stream.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.ops import fp8
from packtrain.ops.fp8 import Operand, Quantised
from packtrain.ops.nf4 import GROUP, Nf4

_MOST_ROWS = 64  # up to which our kernel is the faster on a quantised weight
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


def few_rows_linear(
    inputs: Operand, weight: Weight, lora: LoraWeights | None, multiply: Callable[[], Tensor], like: Tensor
) -> Tensor:
    """`multiply()` gives the result without LoRA, in the usual way. `like` has the result's dtype."""
    from packtrain.ops.triton import few_rows

    given = inputs.plain if inputs.in_fp8 is None else inputs.in_fp8.values
    assert given is not None
    rows, depth = given.shape
    if isinstance(weight, Tensor):  # our kernel is no faster than cuBLAS, but spares the second stream
        suits = rows == 1 and lora is not None and depth % _MULTIPLE == 0
    else:
        suits = rows <= _MOST_ROWS and (isinstance(weight, Quantised) or depth % GROUP == 0)
    if suits:
        if isinstance(weight, Quantised) and inputs.in_fp8 is None:
            inputs = inputs._replace(in_fp8=fp8.quantised(given))
        return few_rows.linear(inputs, weight, lora, like)
    if lora is None:
        return multiply()
    assert inputs.plain is not None
    low = few_rows.empty_low(inputs.plain, lora)
    with _beside(low.device) as other_stream:
        with other_stream:
            few_rows.project_down(inputs.plain, lora, low)
        outputs = multiply()
    return few_rows.finish(outputs[None], low, lora, outputs)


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
