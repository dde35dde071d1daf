"""The LayerNorm of encoders and vision towers. torch's takes twice as long, and its backward pass three times."""

from typing import Any

import torch
from torch import Tensor, nn

from packtrain.ops import backend


class FusedLayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        if not backend.uses_triton(input) or self.weight is None or self.weight.ndim != 1:
            return super().forward(input)
        rows = input.reshape(-1, len(self.weight)).contiguous()
        outputs: Tensor = _LayerNorm.apply(rows, self.weight, self.bias, self.eps)
        return outputs.view(input.shape)


def fuse_layer_norms(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.LayerNorm:
            module.__class__ = FusedLayerNorm


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        from packtrain.ops.triton import layer_norm

        ctx.eps = eps
        ctx.save_for_backward(rows, weight)
        return layer_norm.forward(rows, weight, bias, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from packtrain.ops.triton import layer_norm

        rows, weight = ctx.saved_tensors
        grad_rows, grad_weight, grad_bias = layer_norm.backward(rows, weight, ctx.eps, grad.contiguous())
        return grad_rows, grad_weight, grad_bias if ctx.needs_input_grad[2] else None, None
