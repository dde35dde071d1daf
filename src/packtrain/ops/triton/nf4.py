from typing import Any

import triton
import triton.language as tl
from torch import Tensor

_GROUPS = 64


@triton.jit
def _dequantise(
    packed: tl.tensor,  # two weights in a byte, the first in its high half
    levels: tl.tensor,  # [16]
    scale_codes: tl.tensor,  # a byte for each group of weights
    scale_levels: tl.tensor,  # [256]
    scale_scales: tl.tensor,  # one for every NESTED groups
    scale_offset: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    NESTED: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    groups = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    real = groups * GROUP < SIZE
    scales = tl.load(scale_levels + tl.load(scale_codes + groups, real, 0).to(tl.int32))
    scales = scales * tl.load(scale_scales + groups // NESTED, real) + tl.load(scale_offset)
    pairs = groups[:, None] * (GROUP // 2) + tl.arange(0, GROUP // 2)
    codes = tl.load(packed + pairs, pairs < (SIZE + 1) // 2, 0).to(tl.int32)
    codes = tl.interleave(codes >> 4, codes & 15).reshape(GROUPS * GROUP)
    weights = tl.gather(tl.load(levels + tl.arange(0, 16)), codes, 0).reshape(GROUPS, GROUP) * scales[:, None]
    places = groups[:, None] * GROUP + tl.arange(0, GROUP)
    tl.store(out + places, weights, places < SIZE)


def dequantise(packed: Tensor, state: Any, out: Tensor) -> None:
    scales = state.absmax, state.state2.code, state.state2.absmax, state.offset
    sizes = out.numel(), state.blocksize, state.state2.blocksize, _GROUPS
    # Unfused, the scales are rounded as bitsandbytes rounds them.
    _dequantise[(-(-len(state.absmax) // _GROUPS),)](packed, state.code, *scales, out, *sizes, enable_fp_fusion=False)
