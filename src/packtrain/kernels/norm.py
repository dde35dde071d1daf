"""RMS normalisation, fused with the residual addition before it."""

import torch
from torch import Tensor

from packtrain.kernels import backend


def add_rms_norm(
    stream: Tensor, update: Tensor | None, weight: Tensor, eps: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Returns `stream + update` and its normalised form, both [tokens, hidden]. The gain is `weight + offset`.

    Go on from the returned stream even with no update: its gradient is then added inside the norm's own kernel.
    """
    if backend.uses_triton(stream):
        from packtrain.kernels.triton.norm import AddRmsNorm

        outputs: tuple[Tensor, Tensor] = AddRmsNorm.apply(stream, update, weight, eps, offset)
        return outputs
    if update is not None:
        stream = stream + update
    return stream, rms_norm_twin(backend.widen(stream), weight, eps, offset).to(stream.dtype)


def rms_norm_twin(values: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    return values * torch.rsqrt(values.square().mean(-1, keepdim=True) + eps) * (backend.widen(weight) + offset)
