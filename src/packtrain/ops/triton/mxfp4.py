import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops.mxfp4 import BLOCK

_BLOCKS = 128  # in a tile
_TILES = 8  # for each program, so that few are started for the experts without rows


@triton.jit
def _dequantise_mxfp4(
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    offsets: tl.tensor,  # where each expert's rows begin
    COUNT: tl.constexpr,  # of blocks in an expert
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    expert = tl.program_id(1).to(tl.int64)
    if tl.load(offsets + expert) == tl.load(offsets + expert + 1):
        return
    for tile in range(TILES):
        blocks = (tl.program_id(0).to(tl.int64) * TILES + tile) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
        real = blocks < COUNT
        blocks += expert * COUNT
        codes = tl.load(values + blocks * (BLOCK // 2) + tl.arange(0, BLOCK // 2), real, 0).to(tl.int32)
        codes = tl.interleave(codes & 15, codes >> 4)
        # With its bits at the same places in fp16, a code has 2^-14 of its value, also if it is subnormal.
        halves = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True)
        exponents = tl.load(scales + blocks, real, 0).to(tl.int32)
        powers = tl.maximum(exponents << 23, 1 << 22).to(tl.float32, bitcast=True)  # 2^-127 is subnormal
        tl.store(out + blocks * BLOCK + tl.arange(0, BLOCK), halves.to(tl.float32) * 16384.0 * powers, real)


def dequantise(values: Tensor, scales: Tensor, out: Tensor, offsets: Tensor) -> None:
    experts, count = scales.shape
    grid = triton.cdiv(count, _BLOCKS * _TILES), experts
    _dequantise_mxfp4[grid](values, scales, out, offsets, count, BLOCK, _BLOCKS, _TILES)
