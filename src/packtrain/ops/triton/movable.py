"""Reads or writes rows of a `Movable`, without its address."""

import math

import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops.movable import ALIGNMENT, Movable

_BLOCK = 1024


@triton.jit(do_not_specialize_on_alignment=["shift", "indices"])
def _copy_rows(
    anchor: tl.tensor,
    shift: tl.tensor,
    indices: tl.tensor,
    rows: tl.tensor,
    WRITES: tl.constexpr,
    SHIFT_MULTIPLE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    values = anchor + tl.multiple_of(tl.load(shift), SHIFT_MULTIPLE)
    held = values + tl.load(indices + row).to(tl.int64) * WIDTH + columns
    given = rows + row * WIDTH + columns
    if WRITES:
        tl.store(held, tl.load(given, inside), inside)
    else:
        tl.store(given, tl.load(held, inside), inside)


def copy_rows(movable: Movable, indices: Tensor, rows: Tensor, *, writes: bool) -> None:
    """Copies the contiguous `rows` to the movable's rows at `indices`, or the other way."""
    width = math.prod(movable.values.shape[1:])
    assert rows.numel() == len(indices) * width
    _copy_rows[len(indices), triton.cdiv(width, _BLOCK)](
        movable.anchor,
        movable.shift,
        indices.contiguous(),
        rows,
        WRITES=writes,
        SHIFT_MULTIPLE=ALIGNMENT // movable.anchor.element_size(),
        WIDTH=width,
        BLOCK=_BLOCK,
    )
