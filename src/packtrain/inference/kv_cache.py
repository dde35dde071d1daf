"""The sampler's cache, as each sublayer declares it: pages of keys and values, and a recurrent state per sequence.

Each group of sublayers with the same window has its own pages, and each sequence a page table for each group. With a
window, a sequence gives back the pages that it has moved past. Sequences and the prefix cache share pages. Of
those that hold a partly full page only one writes to it, and only after the tokens that the others read.

Page 0 and slot 0 belong to no sequence. They take what nothing will read: the writes of padding rows, and a prefill's
keys from before the window.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.batch import sent
from packtrain.models.cache_layout import STATE_DTYPE
from packtrain.models.decoder import Decoder
from packtrain.ops.attention.paged import PAGE, first_page, pages_for
from packtrain.ops.movable import ALIGNMENT

COPY_BYTES = 32 << 20  # the largest temporary of a fork, unless one sublayer's state is larger

Counts = list[int]  # the slots, then each group's pages


class CacheSize(NamedTuple):
    """Without page 0 and slot 0."""

    pages: dict[int | None, int]  # by the group's window, in the order of `CacheLayout`
    slots: int


class Allocation(NamedTuple):
    """What one sequence holds."""

    tables: list[list[int]]  # for each group, the pages from its first token on; 0 for those before the window
    slot: int  # of its recurrent states; 0 if there are none


class _Pool:
    """The slots, or the pages of the sublayers with one window, with a count of each one's holders."""

    def __init__(self, window: int | None = None) -> None:
        self.window = window
        self.free: list[int] = []
        self.copies: list[tuple[int, int]] = []  # from and to, for forks
        self.holders = [0]

    def resize(self, size: int) -> None:
        self.free[:0] = range(size, len(self.holders) - 1, -1)
        self.holders += [0] * (size + 1 - len(self.holders))

    def take(self) -> int:
        page = self.free.pop()
        self.holders[page] = 1
        return page

    def share(self, pages: list[int]) -> list[int]:
        for page in filter(None, pages):
            self.holders[page] += 1
        return pages

    def own(self, page: int) -> int:
        """The page if nothing else holds it, and otherwise a new one that will be its copy."""
        if self.holders[page] == 1:
            return page
        self.holders[page] -= 1
        self.copies.append((page, self.take()))
        return self.copies[-1][1]

    def give_back(self, pages: Iterable[int]) -> None:
        for page in filter(None, pages):
            self.holders[page] -= 1
            if not self.holders[page]:
                self.free.append(page)

    def slide(self, table: list[int], length: int) -> None:
        """Gives back the pages that have left the window, and skips those that it has jumped over."""
        first = first_page(length, self.window)
        at = min(first, len(table)) - 1
        while at >= 0 and table[at]:
            self.give_back([table[at]])
            table[at] = 0
            at -= 1
        if first > len(table):
            table += [0] * (first - len(table))


class KVCache:
    """A sequence has `length` tokens now, and `end` after its next burst, of which the last will not be cached yet."""

    def __init__(self, model: Decoder, size: CacheSize) -> None:
        self._sublayers = model.sublayers
        self._dtype, self._device = model.head.weight.dtype, model.device
        self._groups = [_Pool(window) for window in size.pages]
        self._slots = _Pool()
        self.has_states = any(math.prod(each.state_shape) for each in self._sublayers)
        self.pages: list[Tensor] = []  # for each sublayer, as are the states
        self.states: list[Tensor] = []
        self.enlarge(size)

    def enlarge(self, size: CacheSize) -> None:
        """Moves all to a new allocation, in which pages and slots keep their numbers."""
        sublayers = self._sublayers
        pages = [((size.pages.get(each.window, 0) + 1, *each.page_shape), self._dtype) for each in sublayers]
        states = [((size.slots + 1, *each.state_shape), STATE_DTYPE) for each in sublayers]
        tensors = _in_one_block(pages + states, self._device)
        for new, old in zip(tensors, self.pages + self.states, strict=False):
            new[: len(old)] = old
        self.size, self.pages, self.states = size, tensors[: len(sublayers)], tensors[len(sublayers) :]
        for pool, count in zip((self._slots, *self._groups), (size.slots, *size.pages.values()), strict=True):
            pool.resize(count)

    @property
    def free(self) -> Counts:
        return [len(each.free) for each in (self._slots, *self._groups)]

    def has_free(self, counts: Counts) -> bool:
        return all(count <= free for count, free in zip(counts, self.free, strict=True))

    def needs(self, length: int, end: int, cached: int) -> Counts:
        """What `fork` and `grow` take for a sequence that starts from so many shared tokens."""
        counts = [int(self.has_states)]
        for group in self._groups:
            new = pages_for(end - 1) - max(first_page(length, group.window), pages_for(cached))
            counts.append(new + bool(cached % PAGE))
        return counts

    def can_rewind(self, cached: int, tokens: int) -> bool:
        """Whether what is held for so many `cached` tokens also serves the first `tokens` of them."""
        return not self.has_states and all(
            first_page(cached + 1, each.window) == first_page(tokens + 1, each.window) for each in self._groups
        )

    def empty(self) -> Allocation:
        return Allocation([[] for _ in self._groups], 0)

    def share(self, held: Allocation, tokens: int) -> Allocation:
        """Another hold on the slot, and on the pages that a sequence reads after so many cached tokens."""
        tables = []
        for group, table in zip(self._groups, held.tables, strict=True):
            first = first_page(tokens + 1, group.window)
            tables.append([0] * first + group.share(table[first : pages_for(tokens)]))
        return Allocation(tables, *self._slots.share([held.slot]))

    def lacks_slot(self, held: Allocation) -> bool:
        return self.has_states and self._slots.holders[held.slot] != 1

    def with_own_slot(self, held: Allocation) -> Allocation:
        if not self.lacks_slot(held):
            return held
        return held._replace(slot=self._slots.own(held.slot) if held.slot else self._slots.take())

    def fork(self, shared: Allocation, tokens: int) -> Allocation:
        """Makes the slot, and a last page that is partly full, its own to write to. `fill_forks` copies them."""
        if tokens % PAGE:
            for group, table in zip(self._groups, shared.tables, strict=True):
                table[-1] = table[-1] and group.own(table[-1])
        return self.with_own_slot(shared)

    def fill_forks(self) -> None:
        """Call it before anything writes to the cache."""
        for group in self._groups:
            if group.copies:
                members = zip(self.pages, self._sublayers, strict=True)
                _copy_rows((pages for pages, each in members if each.window == group.window), group.copies)
                group.copies.clear()
        if self._slots.copies:
            _copy_rows(self.states, self._slots.copies)
            self._slots.copies.clear()

    def grow(self, held: Allocation, length: int, end: int) -> bool:
        """Makes `held` what the next burst reads and writes. If pages lack, it returns False and may be repeated."""
        needed = pages_for(end - 1)
        for number, table in enumerate(held.tables):
            group = self._groups[number]
            if group.window is not None:
                group.slide(table, length)
            while len(table) < needed:
                if not group.free:
                    return False
                table.append(group.take())
        return True

    def give_back(self, held: Allocation) -> None:
        self._slots.give_back([held.slot])
        for group, table in zip(self._groups, held.tables, strict=True):
            group.give_back(table)


def _in_one_block(kinds: Sequence[tuple[tuple[int, ...], torch.dtype]], device: torch.device) -> list[Tensor]:
    """Zeros of each shape and dtype. One allocation fails or succeeds whole, and leaves torch one block to reuse."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in kinds]
    padded = [size + -size % ALIGNMENT for size in sizes]
    parts = torch.zeros(sum(padded), dtype=torch.uint8, device=device).split_with_sizes(padded)
    return [part[:size].view(dtype).view(shape) for part, size, (shape, dtype) in zip(parts, sizes, kinds, strict=True)]


def _copy_rows(tensors: Iterable[Tensor], pairs: Sequence[tuple[int, int]]) -> None:
    """In each tensor, from each pair's first row to its second."""
    used = [each for each in tensors if each.numel()]
    if not used:
        return
    at_once = max(COPY_BYTES // max(each.nbytes // len(each) for each in used), 1)
    for chunk in sent(torch.tensor(pairs), used[0].device).split(at_once):
        sources, targets = chunk.T
        for each in used:
            each.index_copy_(0, targets, each.index_select(0, sources))
