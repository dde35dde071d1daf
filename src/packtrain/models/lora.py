"""The low-rank weights of one product, and their dropout."""

import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from packtrain.kernels.accumulate import add_product
from packtrain.kernels.low_rank import up_backward
from packtrain.kernels.noise import dropout, mix
from packtrain.kernels.product import LowRank
from packtrain.kernels.tape import Tape, by_hand


class Noise:
    """Keys dropout by the step, the token and its position, so packing and shared prefixes cannot change a mask."""

    def __init__(self) -> None:
        self.rate, self.step_key = 0.0, 0
        self.row_keys: Tensor | None = None  # None while dropout is off

    def begin(self, tokens: Tensor, positions: Tensor) -> None:
        is_on = self.rate and torch.is_grad_enabled()
        self.row_keys = mix(mix(tokens + self.step_key) + positions) if is_on else None


class Target(NamedTuple):
    name: str  # of Hugging Face's linear layer
    columns: slice
    rank: int
    scale: float


class _Span(NamedTuple):
    """`outputs[:, columns] += scale * inputs @ down[ranks].T @ up.T`"""

    columns: slice
    ranks: slice
    scale: float
    dropout_key: int


class Lora(nn.Module):
    """The targets' A matrices are stacked in `down`, so that one product serves all. `ups` are their B matrices.

    `low` is the scaled result of A, [tokens, the sum of the ranks].
    """

    def __init__(self, inputs: int, targets: Sequence[Target], noise: Noise, like: Tensor) -> None:
        super().__init__()
        self._names, self._noise = [target.name for target in targets], noise
        self.first_input = 0  # its column among all ranks' inputs, which decides dropout's mask
        self._spans, first = [], 0
        for name, columns, rank, scale in targets:
            self._spans.append(_Span(columns, slice(first, first + rank), scale, zlib.crc32(name.encode()) >> 1))
            first += rank
        self.down = nn.Parameter(like.new_zeros(first, inputs))
        self.ups = nn.ParameterList(like.new_zeros(t.columns.stop - t.columns.start, t.rank) for t in targets)

    def narrow_outputs(self, parts: int) -> None:
        columns = (slice(span.columns.start // parts, span.columns.stop // parts) for span in self._spans)
        self._spans = [span._replace(columns=each) for span, each in zip(self._spans, columns, strict=True)]

    def named_slices(self) -> Iterator[tuple[str, nn.Parameter, slice]]:
        for name, span, up in zip(self._names, self._spans, self.ups, strict=True):
            yield f"{name}.lora_A.weight", self.down, span.ranks
            yield f"{name}.lora_B.weight", up, slice(0, len(up))

    def lower(self, inputs: Tensor, row_keys: Tensor | None, tape: Tape) -> Tensor:
        low = inputs.new_empty(len(inputs), len(self.down))
        if row_keys is None and len({span.scale for span in self._spans}) == 1:
            low.addmm_(inputs, self.down.T, beta=0, alpha=self._spans[0].scale)
        else:
            for span in self._spans:
                dropped = self._dropped(inputs, row_keys, span)
                low[:, span.ranks].addmm_(dropped, self.down[span.ranks].T, beta=0, alpha=span.scale)
        tape.keep(low)
        return low

    def update(self, low: Tensor, width: int) -> LowRank:
        """What is added to the `width` outputs."""
        if len(self.ups[0]) == width:
            return LowRank(low, self.ups[0].T)
        blocks = low.new_zeros(width, len(self.down))
        for span, up in zip(self._spans, self.ups, strict=True):
            blocks[span.columns, span.ranks] = up
        return LowRank(low, blocks.T)

    def lower_gradient(self, grad: Tensor, tape: Tape) -> Tensor:
        """The gradient of A's unscaled result. Adds those of the B matrices."""
        (low,) = tape.take(1)
        grad_low = torch.empty_like(low)
        for span, up in zip(self._spans, self.ups, strict=True):
            up_backward(
                grad[:, span.columns], low[:, span.ranks], up, span.scale, grad_low[:, span.ranks], tape.total(up)
            )
        return grad_low

    def input_gradient(self, grad_low: Tensor, row_keys: Tensor | None) -> LowRank | Tensor:
        if row_keys is None:
            return LowRank(grad_low, self.down)
        parts = (self._dropped(grad_low[:, span.ranks] @ self.down[span.ranks], row_keys, span) for span in self._spans)
        total = next(parts)
        for part in parts:
            total += part
        return total

    def learn(self, grad_low: Tensor, inputs: Tensor, row_keys: Tensor | None, tape: Tape) -> None:
        """Adds the gradients of the A matrices."""
        total = tape.total(self.down)
        if row_keys is None:
            add_product(total, grad_low.T, inputs)
            return
        for span in self._spans:
            add_product(total[span.ranks], grad_low[:, span.ranks].T, self._dropped(inputs, row_keys, span))

    def _dropped(self, values: Tensor, row_keys: Tensor | None, span: _Span) -> Tensor:
        if row_keys is None:
            return values
        return dropout(values, row_keys, span.dropout_key, self._noise.rate, self.first_input)

    def forward(self, inputs: Tensor, width: int) -> Tensor:
        """The update alone and under autograd, for a layer of a stock model."""
        keys = self._noise.row_keys
        if keys is not None and len(keys) != len(inputs):  # a routed expert sees only some tokens
            keys = mix(torch.arange(len(inputs), device=inputs.device) + self._noise.step_key)

        def compute(inputs: Tensor, tape: Tape) -> Tensor:
            tape.keep(inputs)
            return torch.mm(*self.update(self.lower(inputs, keys, tape), width))

        def differentiate(grad: Tensor, tape: Tape, is_needed: bool) -> Tensor | None:
            grad_low = self.lower_gradient(grad, tape)
            self.learn(grad_low, tape.take(1)[0], keys, tape)
            if not is_needed:
                return None
            grad_inputs = self.input_gradient(grad_low, keys)
            return torch.mm(*grad_inputs) if isinstance(grad_inputs, LowRank) else grad_inputs

        return by_hand(compute, differentiate, inputs, self.parameters())
