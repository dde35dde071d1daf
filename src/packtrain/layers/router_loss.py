"""The load-balancing loss of a mixture of experts (Fedus et al., 2021), as transformers defines it for one sequence.

It multiplies two means over all layers and tokens: each expert's probability, and how often it was chosen. So no layer
knows its own gradient before the last has run. Each layer adds its terms to a running sum for each token, and that sum
enters and leaves the blocks as more columns of the residual. CUDA graphs and pipelines then carry it and its
gradient without knowing of it.
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from packtrain.batch import Layout, sent
from packtrain.layers.block import Stage
from packtrain.layers.branch import added
from packtrain.layers.context import Context
from packtrain.layers.tape import Tape
from packtrain.ops.backend import wide_dtype, widen


def router_sums(probabilities: Tensor, chosen: Tensor) -> Tensor:
    """One layer's terms, [tokens, 2 * experts]: the probabilities, and 1 for each expert that was chosen."""
    return torch.cat([probabilities, torch.zeros_like(probabilities).scatter_(1, chosen, 1)], 1)


class RouterLoss(NamedTuple):
    coefficient: float
    layers: int  # that have a router

    def __call__(self, sums: Tensor, layout: Layout) -> Tensor:
        """The loss of each of the layout's sequences, from all layers' `router_sums`. A shared token counts in each."""
        rows = torch.from_numpy(np.concatenate(layout.paths))
        firsts = torch.tensor([0, *accumulate(map(len, layout.paths[:-1]))])
        means = functional.embedding_bag(sent(rows, sums.device), widen(sums), sent(firsts, sums.device), mode="mean")
        probabilities, shares = (means / self.layers).chunk(2, 1)
        return self.coefficient * shares.shape[1] * (probabilities * shares.detach()).sum(1)


class SplitSums(Stage):
    """Before the blocks: moves the sums from beside the residual into the context."""

    def taped_forward(
        self, residual: Tensor, pending: Tensor | None, context: Context, tape: Tape
    ) -> tuple[Tensor, None]:
        context.router_sums = residual[:, self.hidden :].to(wide_dtype(residual), copy=True)
        return residual[:, : self.hidden].clone(memory_format=torch.contiguous_format), None

    def taped_backward(self, grad: Tensor, context: Context, tape: Tape, needs_input_grad: bool) -> Tensor:
        assert context.router_grad is not None
        return torch.cat([grad, context.router_grad.to(grad.dtype)], 1)


class JoinSums(Stage):
    """After the blocks: puts the sums back beside the residual."""

    def __init__(self, hidden: int, sums_width: int) -> None:
        super().__init__(hidden + sums_width)
        self._widths = [hidden, sums_width]

    def taped_forward(
        self, residual: Tensor, pending: Tensor | None, context: Context, tape: Tape
    ) -> tuple[Tensor, None]:
        sums, context.router_sums = context.router_sums, None  # so that recomputed blocks add nothing
        assert sums is not None
        return torch.cat([added(residual, pending), sums.to(residual.dtype)], 1), None

    def taped_backward(self, grad: Tensor, context: Context, tape: Tape, needs_input_grad: bool) -> Tensor:
        grad_residual, grad_sums = grad.split_with_sizes(self._widths, 1)
        context.router_grad = widen(grad_sums)
        return grad_residual.contiguous()
