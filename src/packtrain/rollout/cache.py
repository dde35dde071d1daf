"""Keys and values in pages, which sequences may share."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from packtrain.kernels.attention.paged import PAGE
from packtrain.models.decoder import Decoder


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def token_bytes(model: Decoder) -> int:
    return len(model.layers) * 2 * model.shape.key_heads * model.shape.head_dim * model.lm_head.weight.element_size()


def page_bytes(model: Decoder) -> int:
    return PAGE * token_bytes(model)


class Cache:
    """Page 0 is nobody's. It takes what spare rows write."""

    def __init__(self, model: Decoder, size: int) -> None:
        shape, self.size = model.shape, size
        self.values: Tensor = model.lm_head.weight.new_zeros(
            len(model.layers), size + 1, 2, shape.key_heads, PAGE, shape.head_dim
        )
        self._free, self._holders = list(range(size, 0, -1)), [0] * (size + 1)

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        return self.share([self._free.pop() for _ in range(count)])

    def share(self, pages: list[int]) -> list[int]:
        for page in pages:
            self._holders[page] += 1
        return pages

    def give_back(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        """From each first page to the second."""
        for first in range(0, len(pairs), 32):  # the sources are gathered, so a few at a time
            sources, targets = torch.tensor(pairs[first : first + 32], device=self.values.device).T
            self.values.index_copy_(1, targets, self.values.index_select(1, sources))
