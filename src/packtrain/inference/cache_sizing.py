"""How large the KV cache is, and how its memory is divided between the groups' pages and the slots.

Memory goes to three sizes in turn: the least in which each waiting sequence can run alone, what all need together at
their longest, and a margin that makes allocating again rare. Where it runs out, all parts get the same share of the way
to the next size.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import torch

from packtrain.config.sampling import CacheOptions
from packtrain.errors import UsageError
from packtrain.inference.kv_cache import COPY_BYTES, CacheSize, KVCache
from packtrain.inference.sequence import Request, SequenceState
from packtrain.models.cache_layout import CacheLayout, first_page, most_pages, pages_for
from packtrain.models.costs import prefill_bytes
from packtrain.models.decoder import Decoder
from packtrain.ops.attention.paged import PAGE
from packtrain.planner.gpu_memory import allocatable_bytes

_CPU_CACHE_BYTES = 2 << 30
_SHARE_OF_FREE = 0.95
_SHORTAGES_BETWEEN_CHECKS = 32  # bursts; a check goes through all the sequences

Counts = list[int]  # the slots, then each group's pages


class CacheSizing:
    def __init__(self, model: Decoder, options: CacheOptions, most_tokens: Callable[[], int]) -> None:
        self._model = model
        self._options = options
        self._most_tokens = most_tokens
        self.layout = CacheLayout.of(model.sublayers, model.head.weight.element_size())
        self._units = [self.layout.slot_bytes, *self.layout.page_bytes.values()]  # the bytes of each of the `Counts`
        self._last = [0] * len(self._units)
        self._can_grow = False
        self._shortages = 0

    def check(self, request: Request) -> None:
        needed = self.layout.least_bytes(request.limit - 1) / 2**20
        if (most := self._options.kv_cache_mib) and needed > most:
            raise UsageError(
                f"A sequence of {request.limit:,} tokens needs {math.ceil(10 * needed) / 10:,} MiB of KV cache. Raise "
                "--kv-cache-mib, or ask for fewer new tokens."
            )

    def allocate(self, queue: Iterable[SequenceState], *, was_short: bool) -> KVCache:
        """A cache for the head of the queue. The last one must have been freed."""
        soon, least, wanted = self._needs(queue)
        generous = self._with_margin(wanted, was_short)
        room = self._room(soon)
        while True:
            slots, *pages = counts = self._divided(room, least, wanted, generous)
            try:
                cache = KVCache(self._model, CacheSize(dict(zip(self.layout.page_bytes, pages, strict=True)), slots))
            except torch.OutOfMemoryError:
                if counts == least:
                    raise
                room = self._bytes(counts) // 2
                continue
            self._last = counts
            self._can_grow = self._bytes([count + 1 for count in generous]) <= room
            self._shortages = 0
            return cache

    def would_gain(self, queue: Iterable[SequenceState]) -> bool:
        """Asked when the cache is short: whether a new one is worth prefilling the running sequences again.

        It is if it can be larger, or if dividing the same memory anew would let all run, or double some part.
        """
        if self._can_grow:
            return True
        self._shortages += 1
        if self._shortages % _SHORTAGES_BETWEEN_CHECKS != 1:
            return False
        _, least, wanted = self._needs(queue)
        counts = self._divided(self._bytes(self._last), least, wanted)
        growth = max(new / old for new, old in zip(counts, self._last, strict=True))
        return growth > 1 if counts == wanted else growth >= 2

    def _needs(self, queue: Iterable[SequenceState]) -> tuple[list[SequenceState], Counts, Counts]:
        """The sequences that can run together next, the least that they need, and what they want."""
        places = self._options.max_sequences
        head = list(islice(queue, places + 1))  # one more for a prompt whose completions still wait
        soon = head[:places]
        longest = max(each.request.limit for each in soon)
        least, wanted = ([1], [len(head)]) if self.layout.slot_bytes else ([places + 1], [places + 1])
        for window in self.layout.page_bytes:
            least.append(most_pages(longest - 1, window))
            wanted.append(max(_wanted_pages(soon, window), least[-1]))
        return soon, least, wanted

    def _with_margin(self, wanted: Counts, was_short: bool) -> Counts:
        """Pages never shrink, and grow by a quarter or more, so that torch's cached blocks do not pile up.

        A slot can be as large as thousands of tokens, so there are spare ones only once sequences have come late.
        """
        factor = 2 if was_short else 1
        counts = [min(factor * wanted[0], self._options.max_sequences + 1)]
        for pages, last in zip(wanted[1:], self._last[1:], strict=True):
            at_least = factor * last
            counts.append(at_least if pages <= at_least else max(pages, at_least * 5 // 4))
        return counts

    def _divided(self, room: int, least: Counts, *goals: Counts) -> Counts:
        counts = list(least)
        for goal in goals:
            # Each part leaves what it rounds off to those after it.
            for at in range(len(counts)):
                lacking = self._bytes([*counts[:at], *goal[at:]]) - self._bytes(counts)
                if lacking:
                    granted = min(max(room - self._bytes(counts), 0), lacking)
                    counts[at] += (goal[at] - counts[at]) * granted // lacking
        return counts

    def _bytes(self, counts: Counts) -> int:
        """With slot 0. Page 0 is too small to count."""
        return sum(count * unit for count, unit in zip(counts, self._units, strict=True)) + self.layout.slot_bytes

    def _room(self, soon: Sequence[SequenceState]) -> int:
        device = self._model.device
        given = self._options.kv_cache_mib and self._options.kv_cache_mib * 2**20
        if device.type != "cuda":
            return int(given or _CPU_CACHE_BYTES)
        free = _SHARE_OF_FREE * allocatable_bytes(device) - self._passing_bytes(soon)
        return int(min(given or free, free))

    def _passing_bytes(self, soon: Sequence[SequenceState]) -> float:
        """The memory to leave free for a block's activations in a prefill, for the logits, and for copies of states."""
        model = self._model
        lengths = {each.request: each.request.limit for each in soon}.values()
        tokens = max(min(self._most_tokens(), sum(lengths)), *lengths)
        architecture = model.architecture
        activations = tokens * prefill_bytes(architecture.entry, architecture.layers, model.head.weight.element_size())
        for_each_sequence = 12 * model.vocabulary + self.layout.largest_state_bytes
        return max(activations, COPY_BYTES) + len(soon) * for_each_sequence


def _wanted_pages(states: Sequence[SequenceState], window: int | None) -> int:
    """In one group, for all at their longest, and one for each to grow into."""
    total = 0
    for (request, has_begun), count in Counter((each.request, bool(each.tokens)) for each in states).items():
        pages = count * most_pages(request.limit - 1, window)
        if not has_begun:  # those that were preempted share nothing
            full = (len(request.prompt) - 1) // PAGE
            shared = full - first_page(len(request.prompt), window)
            pages = min(pages, shared + count * (pages_for(request.limit - 1) - full))
        total += pages + count
    return total
