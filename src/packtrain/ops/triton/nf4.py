import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops.nf4 import GROUP, NESTED, Nf4

_GROUPS = 64  # in a tile
_EXPERT_TILES = 8  # for each program, so that few are started for the experts without rows


@triton.jit
def _dequantise(
    packed: tl.tensor,
    levels: tl.tensor,
    scale_codes: tl.tensor,
    scale_levels: tl.tensor,
    scale_scales: tl.tensor,
    scale_offsets: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,  # where each expert's rows begin, or None
    SIZE: tl.constexpr,  # of one matrix
    GROUP: tl.constexpr,
    NESTED: tl.constexpr,
    GROUPS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    matrix = tl.program_id(1).to(tl.int64)
    if offsets is not None:  # noqa: SIM102  this one is decided when compiling
        if tl.load(offsets + matrix) == tl.load(offsets + matrix + 1):
            return
    packed += matrix * ((SIZE + 1) // 2)
    scale_codes += matrix * ((SIZE + GROUP - 1) // GROUP)
    scale_scales += matrix * ((SIZE + GROUP * NESTED - 1) // (GROUP * NESTED))
    out += matrix * SIZE
    table, scale_offset = tl.load(levels + tl.arange(0, 16)), tl.load(scale_offsets + matrix)
    for tile in range(TILES):
        groups = (tl.program_id(0).to(tl.int64) * TILES + tile) * GROUPS + tl.arange(0, GROUPS)
        real = groups * GROUP < SIZE
        scales = tl.load(scale_levels + tl.load(scale_codes + groups, real, 0).to(tl.int32))
        scales = scales * tl.load(scale_scales + groups // NESTED, real) + scale_offset
        pairs = groups[:, None] * (GROUP // 2) + tl.arange(0, GROUP // 2)
        codes = tl.load(packed + pairs, pairs < (SIZE + 1) // 2, 0).to(tl.int32)
        codes = tl.interleave(codes >> 4, codes & 15).reshape(GROUPS * GROUP)
        weights = tl.gather(table, codes, 0).reshape(GROUPS, GROUP) * scales[:, None]
        places = groups[:, None] * GROUP + tl.arange(0, GROUP)
        tl.store(out + places, weights, places < SIZE)


def dequantise(stack: Nf4, out: Tensor, offsets: Tensor | None) -> None:
    size, tiles = out.numel() // len(out), 1 if offsets is None else _EXPERT_TILES
    grid = triton.cdiv(size, GROUP * _GROUPS * tiles), len(out)
    # Unfused, the scales are rounded as bitsandbytes rounds them.
    _dequantise[grid](*stack, out, offsets, size, GROUP, NESTED, _GROUPS, tiles, enable_fp_fusion=False)
