"""What a model caches while it is sampled, in bytes. The sampler, the planner and the benchmark all count with this.

Sublayers that have pages are grouped by their window. A page of a group holds `PAGE` tokens for each of its sublayers,
and a slot holds all of a sequence's recurrent states.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Self

import torch

from packtrain.batch import KEYS_PER_TOKEN
from packtrain.layers.sublayer import Sublayer
from packtrain.ops.attention.paged import PAGE, pages_for

GPU_BURST = 8  # decoding steps between two looks of the host; a sequence that ends wastes the rest
STATE_DTYPE = torch.float32


class CacheLayout(NamedTuple):
    page_bytes: dict[int | None, int]  # by the group's window
    slot_bytes: int = 0
    largest_state_bytes: int = 0  # of one sublayer, which holds a copy for each sequence while it runs
    reread_bytes: Mapping[int | None, int] = MappingProxyType({})  # of a page, by sublayers that have none of their own
    largest_page_bytes: int = 0  # of one sublayer, which gathers its pages in a prefill from cached tokens

    @classmethod
    def of(cls, sublayers: Iterable[Sublayer], itemsize: int) -> Self:
        everyone = list(sublayers)
        readers = Counter(tuple(each.spec.reads) for each in everyone if each.spec.reads)
        pages: Counter[int | None] = Counter()
        reread: Counter[int | None] = Counter()
        states, largest_page = [0], 0
        for each in everyone:
            if size := math.prod(each.page_shape) * itemsize:
                pages[each.window] += size
                largest_page = max(largest_page, size)
                # In decoding, a sublayer that takes this one's side tensors reads its pages for the earlier tokens.
                reread[each.window] += size * readers[each.spec.writes]
            states.append(math.prod(each.state_shape) * STATE_DTYPE.itemsize)
        return cls(dict(pages), sum(states), max(states), dict(reread), largest_page)

    def least_bytes(self, tokens: int) -> int:
        """The smallest cache in which a sequence can cache so many tokens. Padding rows take the second slot."""
        return sum(size * most_pages(tokens, window) for window, size in self.page_bytes.items()) + 2 * self.slot_bytes

    def gathered_bytes(self, lengths: Sequence[int], most_tokens: int) -> int:
        """The most that a prefill of `most_tokens` gathers, for sequences of these lengths."""
        keys = min(sum(lengths), max(KEYS_PER_TOKEN * most_tokens, *lengths))
        return (pages_for(keys) + len(lengths)) * self.largest_page_bytes

    def step_bytes(self, tokens: float) -> float:
        """What a decoding step moves for one sequence: it reads the pages, and both reads and writes the states."""
        reads = [*self.page_bytes.items(), *self.reread_bytes.items()]
        pages = sum(size * min(tokens, window or tokens) / PAGE for window, size in reads)
        return pages + 2 * self.slot_bytes


def most_pages(tokens: int, window: int | None) -> int:
    """The most that a sequence holds at once in a group, on its way to so many cached tokens."""
    if window is None:
        return pages_for(tokens)
    touched = window + GPU_BURST - 1  # by a burst; the first of these tokens may be the last of its page
    return min(pages_for(tokens), 1 + pages_for(touched - 1))
