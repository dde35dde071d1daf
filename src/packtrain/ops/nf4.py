"""bitsandbytes' double-quantised NF4 for a stack of matrices, such as a block's experts.

One launch dequantises the stack. bitsandbytes' own function takes three for each matrix, and much Python.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.ops import backend
from packtrain.ops.grouped import Groups

GROUP = 64  # weights with one scale
NESTED = 256  # scales with one scale


class Nf4(NamedTuple):
    """Each matrix is quantised on its own. All but the levels have the matrices as their first dimension."""

    packed: Tensor  # two weights in a byte, the first in its high half
    levels: Tensor  # [16]
    scale_codes: Tensor  # a byte for each group of weights
    scale_levels: Tensor  # [256]
    scale_scales: Tensor
    scale_offsets: Tensor

    def of_matrices(self, some: slice) -> "Nf4":
        return Nf4(*(each if name.endswith("levels") else each[some] for name, each in self._asdict().items()))


def quantised(stack: Tensor) -> Nf4:
    """[matrices, rows, columns], with any strides. Besides its result, it needs room for one matrix."""
    from bitsandbytes.functional import quantize_4bit

    packed, states = stack.new_empty(len(stack), (stack[0].numel() + 1) // 2, dtype=torch.uint8), []
    for matrix, target in zip(stack, packed, strict=True):
        codes, state = quantize_4bit(matrix.contiguous(), blocksize=GROUP, compress_statistics=True, quant_type="nf4")
        target.copy_(codes.view(-1))
        states.append(state)
    scales = zip(*((each.absmax, each.state2.absmax, each.offset) for each in states), strict=True)
    scale_codes, scale_scales, scale_offsets = map(torch.stack, scales)
    return Nf4(packed, states[0].code, scale_codes, states[0].state2.code, scale_scales, scale_offsets)


def dequantise(stack: Nf4, out: Tensor, groups: Groups | None = None) -> None:
    """Fills the contiguous `out`. With `groups`, it leaves out the experts that have no rows."""
    if backend.uses_triton(out):
        from packtrain.ops.triton import nf4

        nf4.dequantise(stack, out, None if groups is None else groups.offsets)
        return
    from bitsandbytes.functional import QuantState, dequantize_4bit

    for index in range(len(out)) if groups is None else (expert for expert, _ in groups.spans()):
        scales = stack.scale_levels[stack.scale_codes[index].int()]
        scales = scales * stack.scale_scales[index].repeat_interleave(NESTED)[: len(scales)]
        shape = torch.Size([1, out[index].numel()])  # its AVX-512 kernel misreads rows that end inside a group
        state = QuantState(scales + stack.scale_offsets[index], shape, stack.levels, GROUP, "nf4", out.dtype)
        out[index] = dequantize_4bit(stack.packed[index, :, None], state).view(out.shape[1:])
