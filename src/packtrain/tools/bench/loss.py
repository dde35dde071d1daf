"""A linear cross-entropy, forward and backward, against the three matmuls that it cannot avoid."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from packtrain.ops.cross_entropy import linear_cross_entropy
from packtrain.ops.head import Head
from packtrain.ops.head_gradients import weight_sum_dtype
from packtrain.ops.tiles import Logits
from packtrain.tools.bench.timing import median_milliseconds

Loss = Callable[..., Tensor]  # of the hidden states, the weight and the targets


class LossProblem:
    def __init__(self, tokens: int, width: int, vocabulary: int, device: torch.device, dtype: torch.dtype) -> None:
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=device, dtype=dtype)

        # Logits with a spread of 3, and targets that range from unlikely to nearly certain.
        self.weight: Tensor = normal(vocabulary, width) * (3 / width**0.5)
        self.targets = torch.randint(vocabulary, (tokens,), generator=generator, device=device)
        self.hidden = normal(tokens, width) + self.weight[self.targets] * normal(tokens, 1).abs()
        self._logits = normal(tokens, vocabulary)

    def gradients(self, loss: Loss) -> tuple[Tensor, ...]:
        hidden, weight = self.hidden.detach().requires_grad_(), self.weight.detach().requires_grad_()
        return torch.autograd.grad(loss(hidden, weight, self.targets), (hidden, weight))

    def _bare_matmuls(self) -> None:
        torch.mm(self.hidden, self.weight.T, out=self._logits)
        torch.mm(self._logits, self.weight)
        torch.mm(self._logits.T, self.hidden)

    def _accumulator_bytes(self, scratch_bytes: int | None) -> int:
        """By how much the sum of the weight's gradient in `linear_cross_entropy` is larger than the gradient."""
        plan = Head(Logits(self.weight.detach().requires_grad_()), scratch_bytes=scratch_bytes).plan_for(self.hidden)
        itemsize = weight_sum_dtype(self.hidden, plan).itemsize
        return self.weight.numel() * (itemsize - self.weight.element_size())

    def measure(self, loss: Loss = linear_cross_entropy, scratch_bytes: int | None = None) -> dict[str, Any]:
        """Times `loss`, within the scratch budget if one is given.

        Beyond the two gradients, a call allocates at most the result's `scratch_bytes` plus its `accumulator_bytes`.
        """
        accumulator = self._accumulator_bytes(scratch_bytes) if loss is linear_cross_entropy else 0
        if scratch_bytes is not None:
            loss = partial(loss, scratch_bytes=scratch_bytes)
        device = self.hidden.device
        own, floor = median_milliseconds([lambda: self.gradients(loss), self._bare_matmuls], device)
        scratch = None
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            self.gradients(loss)
            scratch = torch.cuda.max_memory_allocated() - before - self.hidden.nbytes - self.weight.nbytes - accumulator
        times = {"milliseconds": own, "products_milliseconds": floor, "ratio": own / floor}
        return times | {"scratch_bytes": scratch, "accumulator_bytes": accumulator}
