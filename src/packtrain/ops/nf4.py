"""Dequantises bitsandbytes' double-quantised NF4 in one launch; its own function takes three and much Python."""

import copy
from typing import Any

from torch import Tensor

from packtrain.ops import backend


def dequantise(packed: Tensor, state: Any, out: Tensor) -> None:
    """`packed` and `state` are what `quantize_4bit` returned. `out` is contiguous."""
    if backend.uses_triton(out):
        from packtrain.ops.triton import nf4

        nf4.dequantise(packed, state, out)
    else:
        from bitsandbytes.functional import dequantize_4bit

        flat = copy.copy(state)
        flat.shape = 1, out.numel()  # its AVX-512 kernel misreads rows that end inside a group
        out.copy_(dequantize_4bit(packed, flat).view(out.shape))
