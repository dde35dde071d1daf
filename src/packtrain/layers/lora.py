"""The LoRA weights of one matmul, and their dropout."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from packtrain.layers.tape import Tape, taped_call
from packtrain.ops.accumulate import add_matmul
from packtrain.ops.few_rows import LoraSpan, LoraWeights
from packtrain.ops.matmul import LowRank, up_backward
from packtrain.ops.noise import dropout, mix


class Noise:
    """A mask is a hash of the step, the token and its position, so packing and shared prefixes cannot change it."""

    def __init__(self) -> None:
        self.rate, self.step_key = 0.0, 0
        self.dropout_keys: Tensor | None = None  # None while dropout is off

    def begin(self, tokens: Tensor, positions: Tensor) -> None:
        is_on = self.rate and torch.is_grad_enabled()
        self.dropout_keys = mix(mix(tokens + self.step_key) + positions) if is_on else None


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
    """The targets' A matrices are stacked in `down`, so that one matmul serves all. `ups` are their B matrices.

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

    def narrow(self, parts: int, first_input: int) -> None:
        """For a tensor rank, which has one of `parts` of the outputs, and the inputs from `first_input` on."""
        self.first_input = first_input
        columns = (slice(span.columns.start // parts, span.columns.stop // parts) for span in self._spans)
        self._spans = [span._replace(columns=each) for span, each in zip(self._spans, columns, strict=True)]

    @property
    def columns(self) -> list[slice]:
        """The outputs that each of `ups` adds to."""
        return [span.columns for span in self._spans]

    @property
    def weights(self) -> LoraWeights:
        spans = (LoraSpan(span.columns.start, span.ranks.start, float(span.scale)) for span in self._spans)
        return LoraWeights(self.down, tuple(self.ups), tuple(spans))

    def named_slices(self) -> Iterator[tuple[str, nn.Parameter, slice]]:
        for name, span, up in zip(self._names, self._spans, self.ups, strict=True):
            yield f"{name}.lora_A.weight", self.down, span.ranks
            yield f"{name}.lora_B.weight", up, slice(0, len(up))

    def project_down(self, inputs: Tensor, dropout_keys: Tensor | None, tape: Tape) -> Tensor:
        low = inputs.new_empty(len(inputs), len(self.down))
        if dropout_keys is None and len({span.scale for span in self._spans}) == 1:
            low.addmm_(inputs, self.down.T, beta=0, alpha=self._spans[0].scale)
        else:
            for span in self._spans:
                dropped = self._dropped(inputs, dropout_keys, span)
                low[:, span.ranks].addmm_(dropped, self.down[span.ranks].T, beta=0, alpha=span.scale)
        tape.save(low)
        return low

    def update(self, low: Tensor, width: int) -> LowRank:
        """The low-rank term to add to the `width` outputs. Several B matrices become one block matrix."""
        if len(self.ups[0]) == width:
            return LowRank(low, self.ups[0].T)
        blocks = low.new_zeros(width, len(self.down))
        for span, up in zip(self._spans, self.ups, strict=True):
            blocks[span.columns, span.ranks] = up
        return LowRank(low, blocks.T)

    def up_backward(self, grad: Tensor, tape: Tape) -> Tensor:
        """Adds the B matrices' gradients, and returns the gradient of A's unscaled result."""
        (low,) = tape.pop(1)
        grad_low = torch.empty_like(low)
        for span, up in zip(self._spans, self.ups, strict=True):
            up_backward(
                grad[:, span.columns], low[:, span.ranks], up, span.scale, grad_low[:, span.ranks], tape.grad_sum(up)
            )
        return grad_low

    def input_gradient(self, grad_low: Tensor, dropout_keys: Tensor | None) -> LowRank | Tensor:
        if dropout_keys is None:
            return LowRank(grad_low, self.down)
        parts = (
            self._dropped(grad_low[:, span.ranks] @ self.down[span.ranks], dropout_keys, span) for span in self._spans
        )
        total = next(parts)
        for part in parts:
            total += part
        return total

    def add_down_grad(self, grad_low: Tensor, inputs: Tensor, dropout_keys: Tensor | None, tape: Tape) -> None:
        """Adds the gradients of the A matrices."""
        grad_sum = tape.grad_sum(self.down)
        if dropout_keys is None:
            add_matmul(grad_sum, grad_low.T, inputs)
            return
        for span in self._spans:
            add_matmul(grad_sum[span.ranks], grad_low[:, span.ranks].T, self._dropped(inputs, dropout_keys, span))

    def _dropped(self, values: Tensor, dropout_keys: Tensor | None, span: _Span) -> Tensor:
        if dropout_keys is None:
            return values
        return dropout(values, dropout_keys, span.dropout_key, self._noise.rate, self.first_input)

    def hook_into(self, holder: nn.Module, dropout_keys: Callable[[int], Tensor | None]) -> None:
        """Adds itself to a linear layer of transformers. `dropout_keys` gives those of so many rows."""

        def add_update(_: nn.Module, arguments: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
            if holder.lora is None:
                return outputs
            inputs = arguments[0].reshape(-1, arguments[0].shape[-1]).to(self.down.dtype)
            update: Tensor = self(inputs, outputs.shape[-1], dropout_keys(len(inputs)))
            return outputs + update.view(outputs.shape).to(outputs.dtype)

        holder.lora = self
        holder.register_forward_hook(add_update)

    def forward(self, inputs: Tensor, width: int, keys: Tensor | None) -> Tensor:
        """Computes the update alone, under autograd, for a linear layer of transformers."""
        if keys is not None and len(keys) != len(inputs):  # a routed expert sees only some tokens
            keys = mix(torch.arange(len(inputs), device=inputs.device) + self._noise.step_key)

        def forward(inputs: Tensor, tape: Tape) -> Tensor:
            tape.save(inputs)
            return torch.mm(*self.update(self.project_down(inputs, keys, tape), width))

        def backward(grad: Tensor, tape: Tape, needs_input_grad: bool) -> Tensor | None:
            grad_low = self.up_backward(grad, tape)
            self.add_down_grad(grad_low, tape.pop(1)[0], keys, tape)
            if not needs_input_grad:
                return None
            grad_inputs = self.input_gradient(grad_low, keys)
            return torch.mm(*grad_inputs) if isinstance(grad_inputs, LowRank) else grad_inputs

        return taped_call(forward, backward, inputs, self.parameters())
