"""How large the KV cache is, and how its memory is divided between the groups' pages and the slots.

Memory goes to three sizes in turn: the least in which each waiting sequence can run alone, what all need together at
their longest, and a margin that makes allocating again rare. Where it runs out, all parts get the same share of the way
to the next size. A cache that keeps prefixes also grows in place, by doubling the part that is full.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import torch

from packtrain.config.sampling import CacheOptions
from packtrain.errors import UsageError
from packtrain.inference.kv_cache import COPY_BYTES, CacheSize, Counts, KVCache
from packtrain.inference.sequence import Request, SequenceState
from packtrain.models.cache_layout import CacheLayout, most_pages
from packtrain.models.costs import prefill_bytes
from packtrain.models.decoder import Decoder
from packtrain.ops.attention.paged import PAGE, first_page, pages_for
from packtrain.planner.gpu_memory import allocatable_bytes

_CPU_CACHE_BYTES = 2 << 30
_SHARE_OF_FREE = 0.95
_LEAST_PREFILL = 32  # tokens
_SHORTAGES_BETWEEN_CHECKS = 32  # bursts; a check goes through all the sequences


class CacheSizing:
    def __init__(self, model: Decoder, options: CacheOptions, most_tokens: Callable[[], int]) -> None:
        self._model = model
        self._options = options
        self._most_tokens = most_tokens
        self.layout = CacheLayout.of(model.sublayers, model.head.weight.element_size())
        self._units = [self.layout.slot_bytes, *self.layout.page_bytes.values()]  # the bytes of each of the `Counts`
        self._counts = [0] * len(self._units)  # of the latest cache
        self._last = self._counts  # and what it would have grown to
        self._kept_slots = 0  # as many as prefixes have needed
        self._is_least = True
        self._can_grow = False
        self._can_enlarge = False
        self._shortages = 0
        self._halvings, self._most_bytes = 0, math.inf

    @property
    def most_tokens(self) -> int:
        """In one prefill."""
        return max(self._most_tokens() >> self._halvings, _LEAST_PREFILL)

    @property
    def most_sequences(self) -> int:
        return max(self._options.max_sequences >> self._halvings, 1)

    def shrink(self) -> bool:
        """After running out of memory, halves the batch, the prefill and the cache. False if none can be smaller."""
        if self.most_sequences == 1 and self.most_tokens == _LEAST_PREFILL and self._is_least:
            return False
        self._halvings += 1
        self._most_bytes = self._bytes(self._counts) // 2
        return True

    def lift_limits(self) -> None:
        """Undoes `shrink`, since a shortage may pass."""
        self._halvings, self._most_bytes = 0, math.inf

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
            counts = self._divided(room, least, wanted, generous)
            self._is_least = counts == least
            try:
                cache = KVCache(self._model, self._size(counts))
            except torch.OutOfMemoryError:
                if self._is_least:
                    raise
                room = self._bytes(counts) // 2
                continue
            self._last = self._counts = counts
            self._can_grow = self._bytes([count + 1 for count in generous]) <= room
            self._can_enlarge = True
            self._shortages = 0
            return cache

    def enlarge(self, cache: KVCache, wanted: Counts, queue: Iterable[SequenceState]) -> bool:
        """Doubles the parts that have less than `wanted` free, as far as a copy fits beside the cache."""
        if not self._can_enlarge:
            return False
        sizes = [cache.size.slots, *cache.size.pages.values()]
        lacks = [count - free for count, free in zip(wanted, cache.free, strict=True)]
        goal = [size + max(size, lack) * (lack > 0) for size, lack in zip(sizes, lacks, strict=True)]
        counts = self._divided(self._room(list(islice(queue, self.most_sequences))), sizes, goal)
        self._can_enlarge = counts == goal
        self._last = goal  # for the next cache, which has no copy beside it
        self._kept_slots = goal[0] if lacks[0] > 0 else self._kept_slots
        if counts == sizes:
            return False
        try:
            cache.enlarge(self._size(counts))
        except torch.OutOfMemoryError:
            self._can_enlarge = False
            return False
        self._counts, self._is_least = counts, False
        if self._model.device.type == "cuda":
            torch.cuda.empty_cache()  # nothing will fit the old block
        return True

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
        counts = self._divided(self._bytes(self._counts), least, wanted)
        growth = max(new / old for new, old in zip(counts, self._counts, strict=True))
        return growth > 1 if counts == wanted else growth >= 2

    def _needs(self, queue: Iterable[SequenceState]) -> tuple[list[SequenceState], Counts, Counts]:
        """The sequences that can run together next, the least that they need, and what they want."""
        places = self.most_sequences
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
        counts = [max(min(factor * wanted[0], self.most_sequences + 1), self._kept_slots)]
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

    def _size(self, counts: Counts) -> CacheSize:
        return CacheSize(dict(zip(self.layout.page_bytes, counts[1:], strict=True)), counts[0])

    def _bytes(self, counts: Counts) -> int:
        """With slot 0. Page 0 is too small to count."""
        return sum(count * unit for count, unit in zip(counts, self._units, strict=True)) + self.layout.slot_bytes

    def _room(self, soon: Sequence[SequenceState]) -> int:
        device = self._model.device
        given = self._options.kv_cache_mib and self._options.kv_cache_mib * 2**20
        if device.type != "cuda":
            return int(min(given or _CPU_CACHE_BYTES, self._most_bytes))
        free = _SHARE_OF_FREE * allocatable_bytes(device) - self._passing_bytes(soon)
        return int(min(given or free, free, self._most_bytes))

    def _passing_bytes(self, soon: Sequence[SequenceState]) -> float:
        """The memory to leave free for a prefill's activations and gathered keys, the logits and copies of states."""
        model = self._model
        lengths = {each.request: each.request.limit for each in soon}.values()
        tokens = min(self.most_tokens, sum(lengths))
        architecture = model.architecture
        activations = tokens * prefill_bytes(architecture.entry, architecture.layers, model.head.weight.element_size())
        activations += self.layout.gathered_bytes([each.request.limit for each in soon], self.most_tokens)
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
