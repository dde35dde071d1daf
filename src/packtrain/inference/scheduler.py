"""Continuous batching: decides which sequences decode next, and when they get their part of the KV cache.

Sequences start in the order in which they came, and the completions of one prompt share its prefill and its full pages.
Pages are taken as they are needed. When they run out, the newest sequences are preempted: they go back to the head of
the queue, and are prefilled again later. A prefill samples nothing, since a sequence's first decoding step takes its
last token again. That costs one token, and leaves a single place where tokens are sampled.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from packtrain.config.sampling import CacheOptions
from packtrain.inference.cache_sizing import CacheSizing
from packtrain.inference.kv_cache import Allocation, KVCache
from packtrain.inference.model_runner import ModelRunner
from packtrain.inference.sequence import Request, SequenceState
from packtrain.models.cache_layout import GPU_BURST
from packtrain.models.decoder import Decoder

_WORTH_A_PREFILL = 8  # one in so many places must be free, since a prefill has no graph


class _Prefix(NamedTuple):
    """A prompt's pages and states, kept for its completions that still wait."""

    request: Request
    held: Allocation


class Scheduler:
    def __init__(self, model: Decoder, options: CacheOptions, most_tokens: Callable[[], int], graphs: bool) -> None:
        self._options, self._most_tokens = options, most_tokens
        self._sizing = CacheSizing(model, options, most_tokens)
        self._runner = ModelRunner(model, self._sizing.layout, options.max_sequences, cuda_graphs=graphs)
        self._rescaled = [each for each in model.rotaries if each.depends_on_length]
        self._burst = GPU_BURST if model.device.type == "cuda" else 1
        self.waiting: deque[SequenceState] = deque()
        self._running: dict[SequenceState, Allocation] = {}
        self._prefix: _Prefix | None = None
        self._cache: KVCache | None = None

    def __iter__(self) -> Iterator[SequenceState]:
        return chain(self._running, self.waiting)

    def check(self, request: Request) -> None:
        self._sizing.check(request)

    def remove(self, state: SequenceState) -> None:
        if state in self._running:
            self._held.give_back(self._running.pop(state))
        else:
            self.waiting.remove(state)

    def release(self) -> None:
        """Frees the KV cache with the recurrent states, and preempts all running sequences."""
        self.waiting = deque(dict.fromkeys(self))
        self._running, self._prefix, self._cache = {}, None, None

    def advance(self) -> list[SequenceState]:
        """Takes a burst of steps. Returns the sequences that took part."""
        if self._cache is None:
            self._allocate(was_short=False)
        if not (self._extend() and self._admit()) and (not self._running or self._sizing.would_gain(self)):
            self._allocate(was_short=True)
            self._admit()
        ends = {each: self._end_of_burst(each) for each in self._running}
        results = self._runner.decode(self._held, self._running, max(end - each.length for each, end in ends.items()))
        columns = results[:, 0].astype(int).tolist(), results[:, 1].tolist(), results[:, 2].tolist()
        for (state, end), tokens, logprobs, entropies in zip(ends.items(), *columns, strict=True):
            length = state.length
            state.extend(tokens[: end - length], logprobs, entropies)
            if self._rescaled and state.length > self._stable_up_to(length):
                self._preempt(state)
        return list(ends)

    @property
    def _held(self) -> KVCache:
        assert self._cache is not None
        return self._cache

    def _stable_up_to(self, length: int) -> float:
        """How long a sequence can grow before its rotary frequencies change, and its cache must be computed again."""
        return min(each.stable_up_to(length) for each in self._rescaled)

    def _end_of_burst(self, state: SequenceState) -> int:
        """The sequence's length after the next burst. Its last token will not be in the cache yet."""
        length = state.length
        end = min(length + self._burst, state.request.limit)
        return int(min(end, self._stable_up_to(length) + 1)) if self._rescaled else end

    def _allocate(self, *, was_short: bool) -> None:
        self.release()
        self._cache = self._sizing.allocate(self, was_short=was_short)
        self._runner.use(self._cache)

    def _extend(self) -> bool:
        """Gives the running sequences pages for the burst. False if any was preempted."""
        cache, count = self._held, len(self._running)
        for state, held in list(self._running.items()):
            while state in self._running and not cache.grow(held, state.length, self._end_of_burst(state)):
                if self._prefix is not None:
                    self._drop_prefix()
                else:
                    self._preempt(next(reversed(self._running)))
        return len(self._running) == count

    def _preempt(self, state: SequenceState) -> None:
        self.waiting.appendleft(state)
        self.remove(state)

    def _drop_prefix(self) -> None:
        if self._prefix is not None:
            self._held.give_back(self._prefix.held)
            self._prefix = None

    def _admit(self) -> bool:
        """Starts as many waiting sequences as the batch has room for. False if pages or slots were lacking."""
        cache, places = self._held, self._options.max_sequences - len(self._running)
        count = min(places, len(self.waiting))
        if count < len(self.waiting) and places < self._options.max_sequences // _WORTH_A_PREFILL:
            return True
        prefills: list[tuple[list[int], Allocation]] = []
        while count and (held := self._allocate_for(self.waiting[0], prefills)) is not None:
            self._running[self.waiting[0]] = held
            self.waiting.popleft()
            count -= 1
        if prefills:
            self._runner.prefill(cache, prefills, self._most_tokens())
        cache.fill_forks()
        return not count

    def _allocate_for(self, state: SequenceState, prefills: list[tuple[list[int], Allocation]]) -> Allocation | None:
        """Takes what the head of the queue needs, if the cache has it, and notes the prefill that fills it."""
        cache, request, length, end = self._held, state.request, state.length, self._end_of_burst(state)
        if self._prefix is not None and (state.tokens or self._prefix.request is not request):
            self._drop_prefix()
        is_taken = self._prefix is not None
        sibling = next(islice(self.waiting, 1, 2), None)
        forks = not state.tokens and sibling is not None and sibling.request is request and not sibling.tokens
        if self._running:  # each keeps a page to grow into
            fits = cache.fits(length, end, is_taken=is_taken, spare_pages=len(self._running) + 1, spare_slots=forks)
        else:  # one must run, even if its siblings are then prefilled again
            fits = cache.fits(length, end, is_taken=is_taken, spare_pages=0, spare_slots=0)
            forks = forks and cache.fits(length, end, is_taken=is_taken, spare_pages=1, spare_slots=1)
        if not fits:
            return None
        if self._prefix is None:
            self._prefix = _Prefix(request, cache.take(length))
            prefills.append((state.sequence, self._prefix.held))
        held = self._prefix.held
        if forks:
            held = cache.fork(held)
        else:
            self._prefix = None  # the last completion takes it over
        cache.grow(held, length, end)
        return held
