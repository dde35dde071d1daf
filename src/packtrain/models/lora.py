"""The low-rank weights of one product, and their dropout."""

import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from packtrain.kernels.linear import Rebuild
from packtrain.kernels.lora import Drop, Frozen, LowRank, Span, lora_linear
from packtrain.kernels.noise import dropout, mix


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


class Lora(nn.Module):
    """The targets' A matrices are stacked in `down`, so that one product serves all. `ups` are their B matrices."""

    def __init__(self, inputs: int, targets: Sequence[Target], noise: Noise, like: Tensor) -> None:
        super().__init__()
        self._names, self._noise = [target.name for target in targets], noise
        self._keys = [zlib.crc32(name.encode()) >> 1 for name in self._names]
        self._spans, first = [], 0
        for target in targets:
            self._spans.append(Span(target.columns, slice(first, first + target.rank), target.scale))
            first += target.rank
        self.down = nn.Parameter(like.new_zeros(first, inputs))
        self.ups = nn.ParameterList(like.new_zeros(t.columns.stop - t.columns.start, t.rank) for t in targets)

    def named_slices(self) -> Iterator[tuple[str, nn.Parameter, slice]]:
        for name, span, up in zip(self._names, self._spans, self.ups, strict=True):
            yield f"{name}.lora_A.weight", self.down, span.ranks
            yield f"{name}.lora_B.weight", up, slice(0, len(up))

    def forward(self, inputs: Tensor, width: int, frozen: Frozen | None, rebuild: Rebuild | None = None) -> Tensor:
        update = LowRank(width, self._spans, self.down, tuple(self.ups), self._drop(inputs))
        return lora_linear(inputs, update, frozen, rebuild)

    def _drop(self, inputs: Tensor) -> Drop | None:
        if (keys := self._noise.row_keys) is None:
            return None
        if len(keys) != len(inputs):  # a routed expert sees only some tokens, so only their order can key them
            keys = mix(torch.arange(len(inputs), device=inputs.device) + self._noise.step_key)
        return lambda values, index: dropout(values, keys, self._keys[index], self._noise.rate)
