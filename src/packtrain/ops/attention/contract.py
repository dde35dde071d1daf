"""What every attention kernel takes and gives."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

LEAST_SEGMENTS = 32  # to which a plan is padded, so that one CUDA graph serves many layouts
WIDEST_FLASH_HEAD = 256  # wider heads have only our own kernels, with tiles of their own


class AttentionParams(NamedTuple):
    """A score is `scale * query @ key`, squashed to within `softcap` if there is one."""

    scale: float
    window: int | None = None  # a query sees only this many keys, its own included
    softcap: float | None = None


class QKV(NamedTuple):
    """Each is [tokens, its heads, head_dim], with a token's heads side by side and any stride between tokens."""

    queries: Tensor
    keys: Tensor
    values: Tensor

    @classmethod
    def within(cls, qkv: Tensor, query_heads: int) -> "QKV":
        num_kv_heads = (qkv.shape[1] - query_heads) // 2
        return cls(*qkv.split_with_sizes([query_heads, num_kv_heads, num_kv_heads], 1))


class Sizes(NamedTuple):
    heads: int
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype
    device: torch.device
    saves_memory: bool = False  # before time, as for offloaded rows


class Kernel(Protocol):
    """A kernel with its plan for one layout: a named tuple of tensors and of numbers that few batches differ in.

    A CUDA graph made with one plan therefore serves every plan of the same shapes and numbers.
    """

    def forward(self, heads: QKV, params: AttentionParams) -> tuple[Tensor, Tensor]:
        """The outputs, contiguous and of the queries' shape, and each softmax's log-sum-exp [tokens, heads].

        That is in fp32 and base e, of the scaled scores, and may have any strides.
        """

    def backward(
        self, heads: QKV, params: AttentionParams, outputs: Tensor, logsumexp: Tensor, grad: Tensor, grads: QKV
    ) -> Tensor:
        """Fills `grads`, whose keys and values have the same strides, and returns the queries' gradient.

        A kernel that cannot write that one with a stride returns a contiguous tensor, and leaves its part as it was.
        It must take the softmax's divisor from `logsumexp`, which may include a sink.
        """


def has_kernel(head_dim: int) -> bool:
    """Whether any kernel but the reference takes such heads."""
    return head_dim % 8 == 0 and head_dim <= 512


def rounded_up(size: int, least: int) -> int:
    """Rounds up to a power of two, and to at least `least`."""
    return max(1 << (size - 1).bit_length(), least)
