"""The two gradients of LoRA's second factor, which both read the whole gradient of the outputs."""

from torch import Tensor

from packtrain.kernels import backend
from packtrain.kernels.accumulate import add_product

_MOST_FUSED_RANK = 32  # above it, the partial sums cost more than the second read


def up_backward(grad: Tensor, low: Tensor, up: Tensor, scale: float, grad_low: Tensor, total: Tensor) -> None:
    """`grad_low = scale * grad @ up` and `total += grad.T @ low`. The first two and `grad_low` may be some columns."""
    is_hopper = backend.uses_triton(grad) and backend.card(grad.device).generation == 9
    if is_hopper and len(grad) and up.shape[1] <= _MOST_FUSED_RANK:
        from packtrain.kernels.triton import low_rank

        low_rank.up_backward(grad, low, up, scale, grad_low, total)
    else:
        grad_low.addmm_(grad, up, beta=0, alpha=scale)
        add_product(total, grad.T, low)
