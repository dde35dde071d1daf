"""Scales rows. torch's own kernel is not vectorised when it broadcasts a factor."""

import torch
from torch import Tensor

from packtrain.ops import backend


def scale_rows(values: Tensor, factors: Tensor, out: Tensor) -> Tensor:
    """`out = values * factors[:, None]`, rounded once. `factors` is [rows] or a scalar; all are contiguous."""
    if backend.uses_triton(out) and values.numel():
        from packtrain.ops.triton import rows

        return rows.scale_rows(values, factors, out)
    return torch.mul(values, factors[..., None], out=out)
