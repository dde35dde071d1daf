"""Programmatic dependent launch, for the short kernels of a decoding step.

A kernel that is launched early starts while the one before it still runs. That hides the launch, and lets a matmul
fetch its weight into the L2 cache meanwhile, so that the memory is not idle during the norms and attention.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from packtrain.ops import backend

_MOST_ROWS = 256
_PREFETCH = tl.constexpr(
    "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }"
)


def early_launch(rows: Tensor) -> dict[str, bool]:
    """The launch options for a kernel on these rows, which must call `wait_for_inputs`."""
    is_early = rows.is_cuda and len(rows) <= _MOST_ROWS and backend.gpu_properties(rows.device).generation == 9
    return {"EARLY": is_early, "launch_pdl": is_early}


@triton.jit
def wait_for_inputs(EARLY: tl.constexpr) -> None:
    """Every program calls this before its first load or store. It also lets the next kernel start."""
    if EARLY:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(matrix: tl.tensor, stride: tl.tensor, first: tl.tensor, stop: tl.tensor, length: tl.tensor) -> None:
    """Starts to fetch the first `length` elements of some rows into the L2 cache. Only for a kernel launched early."""
    size = length * (matrix.dtype.element_ty.primitive_bitwidth // 8) & -16
    for start in range(first, stop, 128):
        rows = start + tl.arange(0, 128)
        addresses = (matrix + rows.to(tl.int64) * stride).to(tl.int64) & -16
        sizes = tl.where(rows < stop, size, 0).to(tl.int32)
        tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [addresses, sizes], tl.int32, is_pure=False, pack=1)
