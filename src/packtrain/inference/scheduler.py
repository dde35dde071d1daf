"""Continuous batching: decides which sequences are prefilled and decoded next, and gives them their part of the cache.

Sequences start in the order in which they came, each from its longest prefix in the prefix cache. One whose prefix is
still being prefilled waits for that, which is how the completions of a prompt share its prefill. Pages are taken as
they are needed. When they run out, cached prefixes are evicted, and then the newest sequences are preempted: they go
back to the head of the queue, and are prefilled again later.

A prefill samples nothing, since a sequence's first decoding step takes its last token again. That costs one token, and
leaves a single place where tokens are sampled. So of `length` tokens, `length - 1` count as cached.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

import torch

from packtrain.batch import KEYS_PER_TOKEN
from packtrain.config.sampling import CacheOptions
from packtrain.inference.cache_sizing import CacheSizing
from packtrain.inference.kv_cache import Allocation, Counts, KVCache
from packtrain.inference.model_runner import ModelRunner, PrefillChunk
from packtrain.inference.prefix_cache import Match, Prefix, PrefixCache, PrefixIndex
from packtrain.inference.sequence import Request, SequenceState
from packtrain.models.cache_layout import GPU_BURST
from packtrain.models.decoder import Decoder
from packtrain.ops.attention.paged import PAGE, pages_for
from packtrain.planner.gpu_memory import empty_cache

logger = logging.getLogger(__name__)

# A prefill has no CUDA graph, so a small one costs nearly as much as a large one.
_WORTH_A_PREFILL = 8  # it should fill one in so many places
_MOST_BURSTS_HELD_BACK = 2  # while further requests may come
_WORTH_WAITING_FOR = 64  # tokens of a prefix that is being prefilled


@dataclass
class _Prefilling:
    prefix: Prefix  # all but its last token
    cached: int


class _Memory:
    """All that is freed together."""

    def __init__(self, cache: KVCache) -> None:
        self.cache = cache
        self.prefixes = PrefixCache(cache)
        self.prefilling: dict[SequenceState, _Prefilling] = {}  # the running sequences that cannot decode yet
        self.coming = PrefixIndex(cache)  # their prefixes, no two of which are equal
        self.awaited: set[Prefix] = set()  # those for which another sequence waits


class Scheduler:
    def __init__(self, model: Decoder, options: CacheOptions, most_tokens: Callable[[], int], graphs: bool) -> None:
        self._model = model
        self._sizing = CacheSizing(model, options, most_tokens)
        self._runner = ModelRunner(model, self._sizing.layout, options.max_sequences, cuda_graphs=graphs)
        self._rescaled = [each for each in model.rotaries if each.depends_on_length]
        self._burst = GPU_BURST if model.device.type == "cuda" else 1
        self._weights = [each for each in model.parameters() if not each.is_inference()]  # which count their writes
        self._seen_version = self._weights_version()
        self._bursts_held_back = 0
        self._has_warned = False
        self.keeps_prefixes = False  # if so, the cache grows before it evicts, and has each prompt's recurrent state
        self.waiting: deque[SequenceState] = deque()
        self._running: dict[SequenceState, Allocation] = {}
        self._memory: _Memory | None = None

    def __iter__(self) -> Iterator[SequenceState]:
        return chain(self._running, self.waiting)

    def check(self, request: Request) -> None:
        self._sizing.check(request)

    def remove(self, state: SequenceState) -> None:
        if state not in self._running:
            self.waiting.remove(state)
            return
        self._held.cache.give_back(self._running.pop(state))
        if state in self._held.prefilling:
            self._end_prefill(state)

    def release(self) -> None:
        """Frees the KV cache with the recurrent states and all prefixes, and preempts all running sequences."""
        self._free()
        self._sizing.lift_limits()

    def advance(self) -> list[SequenceState]:
        """Takes a burst of steps, after any prefill. Returns the sequences that took part."""
        if (version := self._weights_version()) != self._seen_version:
            self._free()
            self._seen_version = version
        while True:
            try:
                return self._advance()
            except torch.OutOfMemoryError:
                if not self._sizing.shrink():
                    raise
            self._free()  # only here, where no traceback holds the cache
            empty_cache(self._model.device)
            if not self._has_warned:
                self._has_warned = True
                logger.warning("The sampler ran out of memory, and goes on with a smaller batch and KV cache.")

    @property
    def _held(self) -> _Memory:
        assert self._memory is not None
        return self._memory

    def _weights_version(self) -> tuple[bool, int]:
        """Changes with the adapter's switch and with any write by torch. An update calls `release` by itself."""
        return self._model.is_lora_off, sum(each._version for each in self._weights)

    def _advance(self) -> list[SequenceState]:
        if self._memory is None:
            self._allocate(was_short=False)
        if not (self._extend() and self._start()) and (not self._running or self._sizing.would_gain(self)):
            self._allocate(was_short=True)
            self._start()
        return self._decode()

    def _decode(self) -> list[SequenceState]:
        memory, decoding = self._held, self._running
        if memory.prefilling:
            decoding = {state: held for state, held in decoding.items() if state not in memory.prefilling}
        memory.cache.fill_forks()
        if not decoding:
            return []
        ends = {each: self._end_of_burst(each) for each in decoding}
        steps = max(end - each.length for each, end in ends.items())
        results = self._runner.decode(memory.cache, decoding, steps)
        columns = results[:, 0].astype(int).tolist(), results[:, 1].tolist(), results[:, 2].tolist()
        for (state, end), tokens, logprobs, entropies in zip(ends.items(), *columns, strict=True):
            length = state.length
            state.extend(tokens[: end - length], logprobs, entropies)
            if state.finish_reason:
                if state.length == length + steps or self._runner.keeps_last_state(state):
                    memory.prefixes.add(self._prefix_of(state, length), decoding[state])
            elif self._rescaled and state.length > self._stable_up_to(length):
                self._preempt(state)
        return list(ends)

    def _stable_up_to(self, length: int) -> float:
        """How long a sequence can grow before its rotary frequencies change, and its cache must be computed again."""
        return min((each.stable_up_to(length) for each in self._rescaled), default=math.inf)

    def _prefix_of(self, state: SequenceState, rotated_for: int) -> Prefix:
        return Prefix.of(state.prefix_keys[:-1], self._stable_up_to(rotated_for))

    def _end_of_burst(self, state: SequenceState) -> int:
        """The sequence's length after the next burst. Its last token will not be in the cache yet."""
        end = min(state.length + self._burst, state.request.limit)
        return int(min(end, self._stable_up_to(state.length) + 1)) if self._rescaled else end

    def _free(self) -> None:
        self.waiting = deque(dict.fromkeys(self))
        self._running, self._memory = {}, None

    def _allocate(self, *, was_short: bool) -> None:
        self._free()
        self._memory = _Memory(self._sizing.allocate(self, was_short=was_short))
        self._runner.use(self._memory.cache)

    def _extend(self) -> bool:
        """Gives the decoding sequences pages for the burst. False if any sequence was preempted."""
        memory, count = self._held, len(self._running)
        for state in list(self._running):
            if state not in memory.prefilling:
                self._grow(state, state.length, self._end_of_burst(state))
        return len(self._running) == count

    def _grow(self, state: SequenceState, length: int, end: int) -> None:
        """It may preempt any sequence, this one included."""
        cache = self._held.cache
        while state in self._running and not cache.grow(self._running[state], length, end):
            if not (self._make_room([0] + [1] * len(cache.size.pages)) or self._held.prefixes.evict()):
                self._preempt(next(reversed(self._running)))

    def _preempt(self, state: SequenceState) -> None:
        self.waiting.appendleft(state)
        self.remove(state)

    def _make_room(self, wanted: Counts, sparing: Prefix | None = None) -> bool:
        """Frees some memory without losing a prefix that is likely to be used, if it can."""
        memory = self._held
        if memory.prefixes.evict(only_superseded=True, sparing=sparing):
            return True
        if not (self.keeps_prefixes and self._sizing.enlarge(memory.cache, wanted, self)):
            return False
        self._runner.use(memory.cache)
        return True

    def _start(self) -> bool:
        """Admits and prefills what it should before the next burst. False if pages or slots were lacking."""
        memory = self._held
        was_decoding = len(self._running) > len(memory.prefilling)
        fits = not self._is_worth_admitting() or self._admit()
        is_awaited = False
        while memory.prefilling:
            is_awaited |= bool(memory.awaited)
            if not self._prefill():
                return False
            # A burst for only a few of the batch would hold up all the others.
            pauses = was_decoding and len(self._running) >= 2 * len(memory.prefilling)
            if is_awaited and (pauses or not memory.prefilling):
                fits = self._admit()
            if pauses:
                break
        return fits

    def _is_worth_admitting(self) -> bool:
        most = self._sizing.most_sequences
        places, waiting = most - len(self._running), len(self.waiting)
        if places < waiting:
            return places >= most // _WORTH_A_PREFILL
        is_few = 0 < waiting < len(self._running) // _WORTH_A_PREFILL
        holds_back = is_few and self.keeps_prefixes and self._bursts_held_back < _MOST_BURSTS_HELD_BACK
        self._bursts_held_back = self._bursts_held_back + 1 if holds_back else 0
        return not holds_back

    def _admit(self) -> bool:
        """Starts as many waiting sequences as the batch has places for. False if pages or slots were lacking."""
        memory, places = self._held, self._sizing.most_sequences - len(self._running)
        candidates = list(islice(self.waiting, places))
        promised = [0] * len(memory.cache.free)  # to sequences that take it later
        for state, progress in memory.prefilling.items() if candidates else ():
            promised = _added(promised, self._still_needed(state, progress.cached))
        fits = True
        for ahead, state in enumerate(candidates, len(self._running)):
            prefix = self._prefix_of(state, state.length)
            match, coming = memory.prefixes.match(prefix), memory.coming.match(prefix)
            if coming is not None and _is_worth_waiting(prefix, coming, match):
                memory.awaited.add(coming.entry)
                needed = memory.cache.needs(state.length, self._end_of_burst(state), coming.tokens)
            elif fits := self._take(state, prefix, match, promised, ahead):
                progress_now = memory.prefilling.get(state)
                needed = self._still_needed(state, progress_now.cached) if progress_now else [0] * len(promised)
            else:
                break
            promised = _added(promised, needed)
        return fits

    def _still_needed(self, state: SequenceState, cached: int) -> Counts:
        """By a sequence that has its slot, and the pages of so many tokens."""
        return [0, *self._held.cache.needs(state.length, self._end_of_burst(state), pages_for(cached) * PAGE)[1:]]

    def _take(self, state: SequenceState, prefix: Prefix, match: Match | None, promised: Counts, ahead: int) -> bool:
        """Lets the sequence run from its match, if there is room for all of its prompt."""
        memory, length, end = self._held, state.length, self._end_of_burst(state)
        cache, prefixes = memory.cache, memory.prefixes
        cached, entry = (0, None) if match is None else (match.tokens, match.entry)
        slots, *pages = _added(promised, cache.needs(length, end, cached))
        if slots > cache.free[0] + len(prefixes.held) and not self._make_room([slots] + [0] * len(pages), entry):
            return False
        wanted = [0, *(count + (ahead and ahead + 1) for count in pages)]  # each keeps a page to grow into
        while not cache.has_free(wanted):
            if not (self._make_room(wanted, entry) or prefixes.evict(sparing=entry)):
                # One must run, even if that takes the pages of its own prefix.
                return not ahead and prefixes.evict() and self._take(state, prefix, None, promised, ahead)
        held = cache.empty() if match is None else prefixes.use(match, prefix)
        # If its own match is evicted here, it takes over that slot.
        while not cache.has_free(wanted := [promised[0] + cache.lacks_slot(held)] + [0] * len(pages)):
            if not (self._make_room(wanted, entry) or prefixes.evict()):
                cache.give_back(held)
                return False
        self._running[state] = cache.fork(held, cached)
        self.waiting.remove(state)
        if match is not None and cached == prefix.tokens:
            cache.grow(self._running[state], length, end)
        else:
            memory.prefilling[state] = _Prefilling(prefix, cached)
            memory.coming.add(prefix)
        return True

    def _prefill(self) -> bool:
        """Prefills one micro-batch. False if any sequence was preempted."""
        memory, count = self._held, len(self._running)
        memory.cache.fill_forks()  # growing frees pages that this pass still reads, so nothing else may write to them
        chunks: dict[SequenceState, PrefillChunk] = {}
        for state, positions in self._next_chunks():
            if state in self._running:
                before = [list(table) for table in self._running[state].tables]
                is_last = positions.stop == state.length
                self._grow(state, positions.stop, self._end_of_burst(state) if is_last else positions.stop + 1)
                if state in self._running:
                    chunks[state] = PrefillChunk(state, positions, self._running[state], before)
        chunks = {state: chunk for state, chunk in chunks.items() if state in self._running}
        if chunks:
            self._runner.prefill(memory.cache, list(chunks.values()))
        for state, chunk in chunks.items():
            memory.prefilling[state].cached = chunk.positions.stop - 1
            if chunk.positions.stop == state.length:
                self._keep_prompt(state)
                self._end_prefill(state)
        return len(self._running) == count

    def _next_chunks(self) -> Iterator[tuple[SequenceState, range]]:
        """First fit, the longest first. Only a prompt that is longer than a micro-batch is cut."""
        tokens = most = self._sizing.most_tokens
        keys = KEYS_PER_TOKEN * most  # which are gathered
        wanted = [
            (state, range(progress.cached, self._end_of_chunk(state, progress.cached + most)))
            for state, progress in self._held.prefilling.items()
        ]
        for state, positions in sorted(wanted, key=lambda pair: -len(pair[1])):
            if tokens == most or (len(positions) <= tokens and positions.stop <= keys):
                yield state, positions
                tokens -= len(positions)
                keys -= positions.stop

    def _end_of_chunk(self, state: SequenceState, wanted: int) -> int:
        """An image whose tokens see each other is never cut, so its chunk may be longer than a micro-batch."""
        for image in state.request.images:
            if image.start < wanted < image.stop and self._model.require_vision().spec.is_bidirectional:
                return image.stop
        return min(wanted, state.length)

    def _keep_prompt(self, state: SequenceState) -> None:
        """Enters a prefilled prompt into the prefix cache. Its pages cost nothing, but a state needs a copy."""
        memory = self._held
        cache, prefix = memory.cache, memory.prefilling[state].prefix
        is_needed = prefix in memory.awaited or (state.request.options.num_generations > 1 and not state.tokens)
        if not is_needed and (state.tokens or (cache.has_states and not self.keeps_prefixes)):
            return
        wanted = [int(cache.has_states)] + [0] * len(cache.size.pages)
        while not cache.has_free(wanted):
            if not (self._make_room(wanted) or (is_needed and memory.prefixes.evict())):
                return
        memory.prefixes.add(prefix, self._running[state])
        self._running[state] = cache.with_own_slot(self._running[state])

    def _end_prefill(self, state: SequenceState) -> None:
        prefix = self._held.prefilling.pop(state).prefix
        self._held.coming.remove(prefix)
        self._held.awaited.discard(prefix)


def _is_worth_waiting(prefix: Prefix, coming: Match, match: Match | None) -> bool:
    if match is not None and match.tokens == prefix.tokens:
        return False
    return coming.entry == prefix or coming.tokens - (match.tokens if match else 0) >= _WORTH_WAITING_FOR


def _added(first: Counts, second: Counts) -> Counts:
    return [one + other for one, other in zip(first, second, strict=True)]
