import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


@triton.jit
def mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit(do_not_specialize=["key", "threshold"])
def _dropout(
    values: tl.tensor,
    row_keys: tl.tensor,
    out: tl.tensor,
    key: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    bits = mix(mix((tl.load(row_keys + row) + key).to(tl.uint32)) ^ mix((columns + FIRST).to(tl.uint32)))
    scaled = tl.load(values + row * WIDTH + columns, columns < WIDTH).to(tl.float32) * scale
    tl.store(out + row * WIDTH + columns, tl.where((bits >> 8).to(tl.int32) >= threshold, scaled, 0.0), columns < WIDTH)


def dropout(values: Tensor, row_keys: Tensor, key: int, threshold: int, scale: float, first_column: int) -> Tensor:
    values = values.contiguous()
    out, (rows, width) = torch.empty_like(values), values.shape
    _dropout[(rows, -(-width // _BLOCK))](values, row_keys, out, key, threshold, scale, first_column, width, _BLOCK)
    return out
