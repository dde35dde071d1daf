"""What the delta rule's kernels and its reference take and give.

qkv is [tokens, channels]: the queries' heads, the keys' heads, and the values' heads. Queries and keys have been
normalised, and the queries scaled. Several value heads may share one key head, and each has a state of its own.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

CHUNK = 64  # tokens


class DeltaSizes(NamedTuple):
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int

    @property
    def widths(self) -> list[int]:
        """Of the queries, the keys and the values."""
        keys = self.num_key_heads * self.key_dim
        return [keys, keys, self.num_value_heads * self.value_dim]

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.num_value_heads, self.key_dim, self.value_dim

    @property
    def has_kernels(self) -> bool:
        """A whole head must fit in the shared memory of the smallest GPU."""
        return max(self.key_dim, self.value_dim) <= 128

    def heads(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values, each [..., num_value_heads, its size]."""
        *flat, values = qkv.split(self.widths, -1)
        group = self.num_value_heads // self.num_key_heads
        queries, keys = (each.unflatten(-1, (-1, self.key_dim)).repeat_interleave(group, -2) for each in flat)
        return queries, keys, values.unflatten(-1, (-1, self.value_dim))


class DeltaInputs(NamedTuple):
    """All are contiguous. Their gradients come in the same record."""

    qkv: Tensor
    log_decay: Tensor  # [tokens, num_value_heads] in fp32, at most 0
    beta: Tensor  # [tokens, num_value_heads] in fp32, from 0 to 1


class Chunks(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    inverses: Tensor  # [tokens, num_value_heads, CHUNK] each token's row of its chunk's `T - I`
    cumulative_decay: Tensor  # [tokens, num_value_heads] `log_decay`, summed from the start of the chunk

    @classmethod
    def empty(cls, inputs: DeltaInputs) -> "Chunks":
        return cls(inputs.qkv.new_empty(*inputs.beta.shape, CHUNK), inputs.beta.new_empty(inputs.beta.shape))


class FinalStates(NamedTuple):
    """Asks for the state after each of the `last_rows`, which must end a segment, in `states[slots]`."""

    states: Tensor  # [slots, *state_shape] in fp32, with any stride between slots
    slots: Tensor
    last_rows: Tensor
    initial: Tensor | None = None  # [segments, *state_shape], contiguous: what each starts from, if all are roots


class DeltaKernel(Protocol):
    """A kernel with its plan for one layout."""

    def forward(self, inputs: DeltaInputs, finals: FinalStates | None = None) -> tuple[Tensor, Chunks]:
        """The outputs are [tokens, num_value_heads, value_dim]."""

    def backward(self, inputs: DeltaInputs, chunks: Chunks, grad: Tensor) -> DeltaInputs: ...
