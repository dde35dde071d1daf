"""MXFP4, in which gpt-oss's experts are published: 4-bit floats (e2m1), of which 32 share a power of two.

A byte holds two weights, the first in its low half. Every weight is exact in bf16.
"""

import torch
from torch import Tensor

from packtrain.ops import backend
from packtrain.ops.grouped import Groups

BLOCK = 32

_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32, device="cpu")
_LEVELS = torch.cat([_MAGNITUDES, -_MAGNITUDES])
_PAIRS = torch.cartesian_prod(_LEVELS, _LEVELS).flip(1)  # [256, 2], by byte


def outlines(experts: int, outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
    """The bytes of the values and of the scales, on the meta device."""
    values = torch.empty(experts, outputs, inputs // BLOCK, BLOCK // 2, dtype=torch.uint8, device="meta")
    return values, values.new_empty(values.shape[:-1])


def decoded(values: Tensor, scales: Tensor) -> Tensor:
    """Bytes [..., n / 2] and [..., n / BLOCK] -> [..., n] in fp32. A scale's byte is its exponent plus 127."""
    levels = _PAIRS.to(values.device).index_select(0, values.flatten().int()).view(*scales.shape, BLOCK)
    return levels.mul_(scales.view(torch.float8_e8m0fnu).float()[..., None]).flatten(-2)


def dequantise(values: Tensor, scales: Tensor, out: Tensor, groups: Groups) -> None:
    """Fills those experts of `out` that have rows. All three are contiguous, with the experts first."""
    if backend.uses_triton(out):
        from packtrain.ops.triton import mxfp4

        mxfp4.dequantise(values, scales, out, groups.offsets)
    else:
        for expert, _ in groups.spans():
            out[expert].view(-1).copy_(decoded(values[expert], scales[expert]))
