"""The sampler's cache, as each sublayer declares it: pages of keys and values, and a recurrent state per sequence.

Each group of sublayers with the same window has its own pages, and each sequence a page table for each group. With a
window, a sequence gives back the pages that it has moved past. Sequences may share pages.

Page 0 and slot 0 belong to no sequence. They take what nothing will read: the writes of padding rows, and a prefill's
keys from before the window.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.batch import sent
from packtrain.models.cache_layout import STATE_DTYPE, first_page, pages_for
from packtrain.models.decoder import Decoder
from packtrain.ops.movable import ALIGNMENT

COPY_BYTES = 32 << 20  # the largest temporary of a fork, unless one sublayer's state is larger


class CacheSize(NamedTuple):
    """Without page 0 and slot 0."""

    pages: dict[int | None, int]  # by the group's window, in the order of `CacheLayout`
    slots: int


class Allocation(NamedTuple):
    """What one sequence holds."""

    tables: list[list[int]]  # for each group, the pages from its first token on; 0 for those before the window
    slot: int  # of its recurrent states


class _Group:
    """The pages of the sublayers with one window, with a count of each one's holders."""

    def __init__(self, window: int | None, size: int) -> None:
        self.window = window
        self.free = list(range(size, 0, -1))
        self.copies: list[tuple[int, int]] = []  # from and to, for forks
        self._holders = [0] * (size + 1)

    def take(self) -> int:
        page = self.free.pop()
        self._holders[page] = 1
        return page

    def share(self, pages: list[int]) -> list[int]:
        for page in filter(None, pages):
            self._holders[page] += 1
        return pages

    def give_back(self, pages: Iterable[int]) -> None:
        for page in filter(None, pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self.free.append(page)

    def slide(self, table: list[int], length: int) -> None:
        """Gives back the pages that have left the window."""
        at = first_page(length, self.window) - 1
        while at >= 0 and table[at]:
            self.give_back([table[at]])
            table[at] = 0
            at -= 1


class KVCache:
    """A sequence has `length` tokens now, and `end` after its next burst, of which the last will not be cached yet."""

    def __init__(self, model: Decoder, size: CacheSize) -> None:
        self.size = size
        self._groups = [_Group(window, count) for window, count in size.pages.items()]
        self._free_slots = list(range(size.slots, 0, -1))
        self._slot_copies: list[tuple[int, int]] = []
        sublayers = model.sublayers
        self._windows = [each.window for each in sublayers]
        dtype = model.head.weight.dtype
        pages = [((size.pages.get(each.window, 0) + 1, *each.page_shape), dtype) for each in sublayers]
        states = [((size.slots + 1, *each.state_shape), STATE_DTYPE) for each in sublayers]
        tensors = _in_one_block(pages + states, model.device)
        self.pages = tensors[: len(sublayers)]  # for each sublayer, as are the states
        self.states = tensors[len(sublayers) :]

    def fits(self, length: int, end: int, *, is_taken: bool, spare_pages: int, spare_slots: int) -> bool:
        """Whether `take`, unless that is done, and `grow` would leave so much free. A fork needs one more of each."""
        for group in self._groups:
            start = pages_for(length) if is_taken else first_page(length, group.window)
            if pages_for(end - 1) - start + spare_pages > len(group.free):
                return False
        return (not is_taken) + spare_slots <= len(self._free_slots)

    def take(self, length: int) -> Allocation:
        """What a prefill fills."""
        tables = []
        for group in self._groups:
            first = first_page(length, group.window)
            tables.append([0] * first + [group.take() for _ in range(first, pages_for(length))])
        return Allocation(tables, self._free_slots.pop())

    def fork(self, prompt: Allocation) -> Allocation:
        """Shares a prompt's pages but the last, which decoding writes to. `fill_forks` copies that and the states."""
        tables = []
        for group, table in zip(self._groups, prompt.tables, strict=True):
            own = group.take()
            group.copies.append((table[-1], own))
            tables.append([*group.share(table[:-1]), own])
        slot = self._free_slots.pop()
        self._slot_copies.append((prompt.slot, slot))
        return Allocation(tables, slot)

    def fill_forks(self) -> None:
        """Call it after the prompts' prefill."""
        for group in self._groups:
            if group.copies:
                members = zip(self.pages, self._windows, strict=True)
                _copy_rows((pages for pages, window in members if window == group.window), group.copies)
                group.copies.clear()
        if self._slot_copies:
            _copy_rows(self.states, self._slot_copies)
            self._slot_copies.clear()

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
        self._free_slots.append(held.slot)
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
