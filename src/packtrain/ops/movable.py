"""A tensor that a CUDA graph can use although it is freed and allocated again between replays.

A graph records addresses. So its kernels are given an anchor, which stays in place, and read from the GPU's memory how
far from there the tensor lies now.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from packtrain.ops import backend

ALIGNMENT = 16  # bytes; the kernels take every shift for a multiple of it


class Movable(NamedTuple):
    values: Tensor  # contiguous; within a graph only its shape and dtype may be used
    anchor: Tensor  # of the same dtype
    shift: Tensor  # [] int64: the elements from `anchor` to `values`

    @classmethod
    def of(cls, values: Tensor) -> Self:
        """With an anchor of its own."""
        anchor = new_anchor(values.dtype, values.device)
        return cls(values, anchor, torch.tensor(shift_between(anchor, values), device=values.device))

    def rows(self, indices: Tensor) -> Tensor:
        """A copy of `values[indices]`."""
        if not self._uses_triton:
            return self.values[indices]
        from packtrain.ops.triton.movable import copy_rows

        rows = self.anchor.new_empty(len(indices), *self.values.shape[1:])
        copy_rows(self, indices, rows, writes=False)
        return rows

    def set_rows(self, indices: Tensor, values: Tensor) -> None:
        """`self.values[indices] = values`, from any dtype. A row that is named twice gets a mix of its values."""
        if not self._uses_triton:
            self.values[indices] = values.to(self.values.dtype)
            return
        from packtrain.ops.triton.movable import copy_rows

        copy_rows(self, indices, values.contiguous(), writes=True)

    @property
    def _uses_triton(self) -> bool:
        """Asked for bf16 whatever the values are, since a bf16 model's graphs use states in fp32."""
        return backend.uses_triton(self.anchor.view(torch.bfloat16))


def new_anchor(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(ALIGNMENT // dtype.itemsize, dtype=dtype, device=device)


def shift_between(anchor: Tensor, values: Tensor) -> int:
    distance = values.data_ptr() - anchor.data_ptr()
    assert not distance % ALIGNMENT
    return distance // anchor.element_size()
