"""Counter-based randomness: a hash of where it is used, so that it needs no RNG state and packing cannot change it."""

import torch
from torch import Tensor

from packtrain.ops import backend

_LOW_32 = 0xFFFFFFFF


def mix(bits: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, on int64."""
    bits = bits & _LOW_32
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B & _LOW_32
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35 & _LOW_32
    return bits ^ (bits >> 16)


def dropout(values: Tensor, row_keys: Tensor, key: int, rate: float, first_column: int = 0) -> Tensor:
    """values [rows, width], row_keys [rows]. The mask follows from the row's key, the 31-bit `key` and the column.

    The same call on a gradient is its backward pass. The Triton form is not differentiable.
    """
    threshold, scale = round(rate * 2**24), 1 / (1 - rate)
    if backend.uses_triton(values):
        from packtrain.ops.triton import noise

        return noise.dropout(values, row_keys, key, threshold, scale, first_column)
    columns = mix(torch.arange(values.shape[1], device=values.device) + first_column)
    kept = mix(mix(row_keys + key)[:, None] ^ columns) >> 8 >= threshold
    return torch.where(kept, backend.widen(values) * scale, 0).to(values.dtype)
