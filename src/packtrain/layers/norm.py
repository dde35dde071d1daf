"""RMSNorm, fused with the residual addition before it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from packtrain.layers.linear import DeferredWeightGrad
from packtrain.layers.tape import Tape, taped_call
from packtrain.ops.fp8 import Operand
from packtrain.ops.norm import NormWeight, add_norm, norm_backward, normalised


class NormSpec(NamedTuple):
    eps: float
    offset: float = 0.0  # the norm multiplies by its weight plus this


def rms_norm(values: Tensor, weight: Tensor, spec: NormSpec) -> Tensor:
    """[rows, width] under autograd."""
    scale = NormWeight(weight, *spec)

    def forward(values: Tensor, tape: Tape) -> Tensor:
        tape.save(values)
        return normalised(values, scale)

    def backward(grad: Tensor, tape: Tape, _: bool) -> Tensor:
        return norm_backward(tape.pop(1)[0], scale, grad, None, tape.grad_sum_if_trained(weight), recompute=False)[0]

    return taped_call(forward, backward, values.contiguous(), [weight])


class RmsNorm(nn.Module):
    def __init__(self, width: int, spec: NormSpec) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.spec = spec

    @property
    def scale(self) -> NormWeight:
        return NormWeight(self.weight, *self.spec)

    def forward(self, values: Tensor) -> Tensor:
        return rms_norm(values, self.weight, self.spec)

    def taped_forward(self, values: Tensor, tape: Tape) -> Tensor:
        tape.save(values, None)
        return normalised(values, self.scale)

    def add_and_norm(self, residual: Tensor, branch_output: Tensor | None, normed: Operand, tape: Tape) -> Tensor:
        """Returns the sum of the first two, and writes its normalised form to `normed`."""
        residual = add_norm(residual, branch_output, self.scale, normed)
        tape.save(residual, normed.plain if tape.saves_all else None)
        return residual

    def taped_backward(
        self,
        grad_normed: Tensor | None,
        tape: Tape,
        grad_residual: Tensor | None = None,
        deferred: DeferredWeightGrad | None = None,
    ) -> Tensor:
        """Returns the residual's whole gradient. The kernel recomputes the normalised form for `deferred`."""
        residual, normed = tape.pop(2)
        if grad_normed is not None:
            recompute = deferred is not None and normed is None
            grad_sum = tape.grad_sum_if_trained(self.weight)
            grad_residual, recomputed = norm_backward(
                residual, self.scale, grad_normed, grad_residual, grad_sum, recompute=recompute
            )
            normed = recomputed if recompute else normed
        if deferred is not None:
            deferred(normalised(residual, self.scale) if normed is None else normed)
        assert grad_residual is not None
        return grad_residual
