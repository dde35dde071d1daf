"""Qwen3-VL's DeepStack: features from inside the vision tower are added to the residual after the first few blocks.

They arrive beside the embeddings, [tokens, (1 + levels) * hidden] with zeros for text, so that a CUDA graph still has
one input and one gradient. A batch without images has only its embeddings, and passes through both stages unchanged.
"""

import torch
from torch import Tensor

from packtrain.layers.block import Stage
from packtrain.layers.branch import added
from packtrain.layers.context import Context
from packtrain.layers.tape import Tape


def _side(level: int) -> str:
    return f"image features of level {level}"


class SplitFeatures(Stage):
    """Stands before the first block."""

    def __init__(self, hidden: int, levels: int) -> None:
        super().__init__(hidden)
        self._sides = [_side(level) for level in range(levels)]

    def taped_forward(
        self, residual: Tensor, pending: Tensor | None, context: Context, tape: Tape
    ) -> tuple[Tensor, None]:
        embedded, *features = residual.split_with_sizes([self.hidden] * (residual.shape[1] // self.hidden), 1)
        context.sides.update(zip(self._sides, features, strict=False))
        return embedded.contiguous(), None

    def taped_backward(self, grad: Tensor, context: Context, tape: Tape, needs_input_grad: bool) -> Tensor:
        grads = [context.side_grads.pop(name) for name in self._sides if name in context.sides]
        return torch.cat([grad, *grads], 1) if grads else grad


class AddFeatures(Stage):
    """Follows the block with the number of its level."""

    def __init__(self, hidden: int, level: int) -> None:
        super().__init__(hidden)
        self._side = _side(level)

    def taped_forward(
        self, residual: Tensor, pending: Tensor | None, context: Context, tape: Tape
    ) -> tuple[Tensor, Tensor | None]:
        if self._side not in context.sides:
            return residual, pending
        return added(residual, pending) + context.sides[self._side], None

    def taped_backward(self, grad: Tensor, context: Context, tape: Tape, needs_input_grad: bool) -> Tensor:
        if self._side in context.sides:
            context.add_side_grad(self._side, grad.clone())  # in a graph, the block may overwrite `grad`
        return grad
