"""Continuous batching: which sequences decode next, and which pages they hold.

Sequences start in the order in which they came. When pages run out, the newest go back to the head of the queue, and
are computed again from their tokens. A prefill draws nothing: a sequence's first step takes its last token again.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import torch

from packtrain.config.sampling import CacheOptions
from packtrain.errors import UsageError
from packtrain.kernels.attention.paged import PAGE
from packtrain.memory.readings import unclaimed
from packtrain.models.decoder import Decoder
from packtrain.rollout.cache import Cache, page_bytes, pages_for
from packtrain.rollout.decoding import Decoding
from packtrain.rollout.writing import Request, Writing

GPU_BURST = 8  # steps between two looks of the host; a sequence that ends wastes the rest
_CPU_CACHE_BYTES = 2 << 30
_SHARE_OF_FREE = 0.95
_WORTH_A_PREFILL = 8  # one in so many places must be free, since a prefill has no graph


class _Prefix(NamedTuple):
    """A prompt's pages, kept for its completions that still wait."""

    request: Request
    pages: list[int]


class Batching:
    def __init__(self, model: Decoder, options: CacheOptions, most_tokens: Callable[[], int], graphs: bool) -> None:
        self._model, self._options, self._most_tokens = model, options, most_tokens
        self._decoding = Decoding(model, options.max_sequences, cuda_graphs=graphs)
        self._burst = GPU_BURST if model.device.type == "cuda" else 1
        self.waiting: deque[Writing] = deque()
        self._running: dict[Writing, list[int]] = {}
        self._prefix: _Prefix | None = None
        self._cache: Cache | None = None
        self._size, self._can_grow = 0, False

    def __iter__(self) -> Iterator[Writing]:
        return chain(self._running, self.waiting)

    def check(self, request: Request) -> None:
        needed, most = pages_for(request.limit - 1) * page_bytes(self._model) / 2**20, self._options.kv_cache_mib
        if most and needed > most:
            raise UsageError(
                f"A sequence of {request.limit:,} tokens needs {needed:,.1f} MiB of keys and values. Raise "
                "--kv-cache-mib, or ask for fewer new tokens."
            )

    def remove(self, writing: Writing) -> None:
        if writing in self._running:
            self._held.give_back(self._running.pop(writing))
        else:
            self.waiting.remove(writing)

    def release(self) -> None:
        """Gives back the cache. Whatever was running waits."""
        self.waiting = deque(dict.fromkeys(self))
        self._running, self._prefix, self._cache = {}, None, None

    def advance(self) -> list[Writing]:
        """Takes a burst of steps. Returns the sequences that took part."""
        if self._cache is None:
            self._allocate(self._size)
        if not (self._extend() and self._admit()) and (self._can_grow or not self._running):
            self._allocate(2 * self._size)
            self._admit()
        ends = {each: self._end_of_burst(each) for each in self._running}
        results = self._decoding.decode(self._held, self._running, max(end - each.length for each, end in ends.items()))
        columns = results[:, 0].astype(int).tolist(), results[:, 1].tolist(), results[:, 2].tolist()
        for (writing, end), tokens, logprobs, entropies in zip(ends.items(), *columns, strict=True):
            stable = self._model.stable_up_to(writing.length)
            writing.extend(tokens[: end - writing.length], logprobs, entropies)
            if writing.length > stable:
                self._send_back(writing)
        return list(ends)

    @property
    def _held(self) -> Cache:
        assert self._cache is not None
        return self._cache

    def _end_of_burst(self, writing: Writing) -> int:
        """Its length then. The last token has no key yet."""
        length = writing.length
        return int(min(length + self._burst, writing.request.limit, self._model.stable_up_to(length) + 1))

    def _allocate(self, at_least: int) -> None:
        """Sizes only grow, and by a quarter or more, so that the allocator's cache does not pile up."""
        self.release()
        soon, device = list(islice(self, self._options.max_sequences)), self._model.device
        shared = {each.request: (len(each.request.prompt) - 1) // PAGE for each in soon}
        wanted = sum(shared.values()) + sum(
            pages_for(each.request.limit - 1) - (0 if each.tokens else shared[each.request]) + 1 for each in soon
        )
        room = (
            _SHARE_OF_FREE * unclaimed(device) - self._passing_bytes(soon)
            if device.type == "cuda"
            else _CPU_CACHE_BYTES
        )
        if given := self._options.kv_cache_mib:
            room = min(given * 2**20, room) if device.type == "cuda" else given * 2**20
        least = max(pages_for(each.request.limit - 1) for each in soon)
        most = max(int(room // page_bytes(self._model)), least)
        size = min(at_least if wanted <= at_least else max(wanted, at_least * 5 // 4), most)
        while self._cache is None:
            try:
                self._cache = Cache(self._model, size)
            except torch.OutOfMemoryError:
                if size == least:
                    raise
                size = most = max(size // 2, least)
        self._size, self._can_grow = size, size < most
        self._decoding.use(self._cache)

    def _passing_bytes(self, soon: list[Writing]) -> int:
        """For a block's activations in a prefill, and for the logits."""
        model, lengths = self._model, {each.request: each.request.limit for each in soon}.values()
        tokens, shape = max(min(self._most_tokens(), sum(lengths)), *lengths), model.shape
        width = 4 * shape.intermediate + 6 * max(shape.hidden, shape.heads * shape.head_dim)
        return tokens * width * model.lm_head.weight.element_size() + 12 * len(soon) * model.vocabulary

    def _extend(self) -> bool:
        """Gives the running sequences pages for the burst. False if any had to make way."""
        cache, count = self._held, len(self._running)
        for writing, pages in list(self._running.items()):
            needed = pages_for(self._end_of_burst(writing) - 1) - len(pages)
            if needed > cache.free:
                self._drop_prefix()
            while writing in self._running and needed > cache.free:
                self._send_back(next(reversed(self._running)))
            if writing in self._running:
                pages += cache.take(needed)
        return len(self._running) == count

    def _send_back(self, writing: Writing) -> None:
        self.waiting.appendleft(writing)
        self.remove(writing)

    def _drop_prefix(self) -> None:
        if self._prefix is not None:
            self._held.give_back(self._prefix.pages)
            self._prefix = None

    def _admit(self) -> bool:
        """Starts what there are places for. False if pages were lacking."""
        cache, places = self._held, self._options.max_sequences - len(self._running)
        count = min(places, len(self.waiting))
        if count < len(self.waiting) and places < self._options.max_sequences // _WORTH_A_PREFILL:
            return True
        prefills: list[tuple[list[int], list[int]]] = []
        copies: list[tuple[int, int]] = []
        while count and (pages := self._pages_to_start(self.waiting[0], prefills, copies)) is not None:
            self._running[self.waiting[0]] = pages
            self.waiting.popleft()
            count -= 1
        if prefills:
            self._decoding.prefill(cache, prefills, self._most_tokens())
        cache.copy(copies)
        return not count

    def _pages_to_start(
        self, writing: Writing, prefills: list[tuple[list[int], list[int]]], copies: list[tuple[int, int]]
    ) -> list[int] | None:
        """For the head of the queue, if there are enough. It adds the work that fills them."""
        cache, request, length = self._held, writing.request, writing.length
        if self._prefix is not None and (writing.tokens or self._prefix.request is not request):
            self._drop_prefix()
        total, whole = pages_for(self._end_of_burst(writing) - 1), (length - 1) // PAGE
        spare = cache.free - total + pages_for(length) * (self._prefix is not None)
        if spare < len(self._running) + bool(self._running):  # each keeps a page to grow into
            return None
        if self._prefix is None:
            self._prefix = _Prefix(request, cache.take(pages_for(length)))
            prefills.append((writing.sequence, self._prefix.pages))
        pages, follower = self._prefix.pages, next(islice(self.waiting, 1, 2), None)
        if spare and not writing.tokens and follower and follower.request is request and not follower.tokens:
            own = cache.take(total - whole)
            copies.append((pages[whole], own[0]))
            return cache.share(pages[:whole]) + own
        self._prefix = None
        return pages + cache.take(total - len(pages))
