"""Runs the trainer's own blocks over the cache: a prefill of prompts or their chunks, or a burst of decoding steps.

Within a burst the GPU feeds each sampled token back to itself. A step is one CUDA graph, which outlives the cache.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from packtrain.batch import BatchImages, Example, sent
from packtrain.data.packing import Tree, collate
from packtrain.inference.kv_cache import Allocation, KVCache
from packtrain.inference.sampling_params import SamplingParams
from packtrain.inference.sequence import SequenceState
from packtrain.layers.context import Context, Decode, LayerCache, Prefill
from packtrain.layers.cuda_graphs import chained
from packtrain.layers.heads import LanguageModelHead
from packtrain.layers.tape import Tape
from packtrain.models.cache_layout import STATE_DTYPE, CacheLayout
from packtrain.models.decoder import Decoder
from packtrain.ops import backend
from packtrain.ops.accumulate import add_matmul
from packtrain.ops.attention.continued import pages_read
from packtrain.ops.attention.contract import rounded_up
from packtrain.ops.attention.paged import PAGE, pages_for
from packtrain.ops.graph_pool import Pool
from packtrain.ops.movable import Movable, new_anchor, shift_between
from packtrain.ops.sampling import SamplingTensors, sample

_ROW_MULTIPLE = 32  # to which a graph's rows are rounded, or below that to a power of two
_LEAST_TABLE_WIDTH = 256
_WATCHED_STOPS = 8


class PrefillChunk(NamedTuple):
    state: SequenceState
    positions: range  # of the tokens to prefill; those before are cached
    held: Allocation
    tables_before: list[list[int]]  # which hold the cached tokens


class ModelRunner:
    def __init__(self, model: Decoder, layout: CacheLayout, max_sequences: int, *, cuda_graphs: bool) -> None:
        assert isinstance(model.head, LanguageModelHead)
        self._model, self._head = model, model.head
        weight = model.head.weight.detach()
        self._is_fused = backend.uses_triton(weight)
        self._replays = cuda_graphs and model.is_capturable
        self._most_rows = most_rows = self._rounded(max_sequences)
        self._windows = list(layout.page_bytes)  # of the groups
        self._has_states = bool(layout.slot_bytes)
        self._has_offsets = False  # until an image on a grid has been prefilled
        self._sampling_params = SamplingParams(most_rows, model.vocabulary, weight.device)
        # A graph holds the addresses of all these.
        self._page_anchor = new_anchor(weight.dtype, weight.device)
        self._state_anchor = new_anchor(STATE_DTYPE, weight.device)
        self._shifts = weight.new_zeros(2, len(model.sublayers), dtype=torch.int64)  # of the pages, and of the states
        self._page_shifts, self._state_shifts = (each.unbind() for each in self._shifts)
        self._row_slots = weight.new_zeros(most_rows, dtype=torch.int64)
        self._row_ends = weight.new_zeros(most_rows, 1 + _WATCHED_STOPS, dtype=torch.int64)  # a position, and tokens
        self._rotary_offsets = weight.new_zeros(most_rows, dtype=torch.int64)  # see `VisionSpec.rotary_offset`
        self._results = weight.new_zeros(most_rows, 3, dtype=torch.float32)
        self._frequencies = {
            each: each.frequencies_for(1).to(weight.device).repeat(most_rows, 1) for each in model.rotaries
        }
        self._tables: dict[int, Tensor] = {}  # by width: [groups, rows, width]
        self._graphs: dict[tuple[int, ...], torch.cuda.CUDAGraph] = {}
        self._pool = Pool()

    def use(self, cache: KVCache) -> None:
        """Tells the graphs where the cache lies. The runner keeps no reference to it, so that it can be freed."""
        pages = [shift_between(self._page_anchor, each) for each in cache.pages]
        states = [shift_between(self._state_anchor, each) for each in cache.states]
        self._shifts.copy_(torch.tensor([pages, states]))

    def _caches(self, cache: KVCache, page_ids: Tensor, read: Sequence[Tensor] = ()) -> dict[nn.Module, LayerCache]:
        """`page_ids` has a part for each group, and so has `read` in a prefill that continues."""
        by_window = dict(zip(self._windows, page_ids, strict=True))
        read_by_window = dict(zip(self._windows, read, strict=False))
        no_pages = page_ids.new_empty(0)
        return {
            sublayer: LayerCache(
                Movable(cache.pages[at], self._page_anchor, self._page_shifts[at]),
                by_window.get(sublayer.window, no_pages),
                Movable(cache.states[at], self._state_anchor, self._state_shifts[at]),
                read_by_window.get(sublayer.window),
            )
            for at, sublayer in enumerate(self._model.sublayers)
        }

    @torch.no_grad()
    def prefill(self, cache: KVCache, chunks: Sequence[PrefillChunk]) -> None:
        """Fills each sequence's pages and states from its chunk, in one micro-batch."""
        model, device = self._model, self._model.device
        spans = [each.positions for each in chunks]
        continues = any(each.start for each in spans)
        tokens = (each.state.sequence[each.positions.start : each.positions.stop] for each in chunks)
        batch = collate([Tree(Example.of((each, np.zeros(len(each)))), 0) for each in tokens])
        positions = [np.arange(each.start, each.stop) for each in spans]
        batch = replace(batch, positions=torch.from_numpy(np.concatenate(positions)), images=_images_of(chunks))
        batch = batch.to(device)
        ends = np.cumsum([len(each) for each in spans])
        tables = self._pages_of_tokens(chunks, positions), np.array([each.held.slot for each in chunks]), ends - 1
        page_ids, slots, last_rows = (sent(torch.from_numpy(each), device) for each in tables)
        read = self._pages_read(chunks) if continues else ()
        is_first = sent(torch.tensor([not each.start for each in spans]), device) if continues else None
        residual = model.embed(batch.tokens, batch.images)
        context = model.context(batch, residual, spans if continues else None)
        for rotary in model.rotaries:
            if rotary.depends_on_length:  # that of the whole sequence
                own = [rotary.frequencies_for(each.state.length).expand(len(each.positions), -1) for each in chunks]
                context.rotations[rotary] = rotary.at(
                    model.rotary_positions(batch, rotary), sent(torch.cat(own), device)
                )
        self._has_offsets |= batch.images is not None and model.require_vision().spec.grid is not None
        context.sampling = Prefill(self._caches(cache, page_ids, read), batch.positions, slots, last_rows, is_first)
        chained(model.caching_stages, residual, context, Tape(records=False))

    def _pages_of_tokens(
        self, chunks: Sequence[PrefillChunk], positions: Sequence[NDArray[np.int64]]
    ) -> NDArray[np.int64]:
        """[groups, tokens]"""
        pages = np.empty((len(self._windows), sum(map(len, positions))), np.int64)
        for group, row in enumerate(pages):
            own = [np.array(each.held.tables[group])[at // PAGE] for each, at in zip(chunks, positions, strict=True)]
            np.concatenate(own, out=row)
        return pages

    def _pages_read(self, chunks: Sequence[PrefillChunk]) -> list[Tensor]:
        """For each group, the pages that attention gathers. Page 0 stands for those that hold no token yet."""
        found = []
        for group, window in enumerate(self._windows):
            pages: list[int] = []
            for each in chunks:
                read = pages_read(each.positions, window)
                cached = each.tables_before[group][read.start : read.stop]
                pages += cached + [0] * (len(read) - len(cached))
            found.append(sent(torch.from_numpy(np.array(pages)), self._model.device))
        return found

    def keeps_last_state(self, state: SequenceState) -> bool:
        """Whether the steps of a burst after the sequence's end have left its recurrent state alone."""
        is_seen = state.length == state.request.limit or state.tokens[-1] in _watched(state.request.stop_tokens)
        return is_seen or not self._has_states

    @torch.no_grad()
    def decode(self, cache: KVCache, held: Mapping[SequenceState, Allocation], steps: int) -> NDArray[np.float32]:
        """[sequences, 3, steps], as `sample` gives them. What a sequence writes past its pages is lost."""
        states, rows = list(held), self._rounded(len(held))
        tokens, sampling = self._sampling_params.load(states, rows)
        tables = self._page_tables(held.values(), rows, max(each.length for each in states) + steps)
        self._load_frequencies(states)
        if self._has_offsets:
            self._load_offsets(states, rows)
        if self._has_states:
            self._load_slots(held, rows)
        step: Callable[[], None] = partial(self._step, cache, tokens, tables, sampling)
        if self._replays:
            key = *tables.shape, sampling.max_k, sampling.has_top_p_or_min_p, self._model.is_lora_off, self._has_offsets
            step = self._graph(key, step).replay
        history = self._results.new_empty(steps, len(held), 3)
        for results in history:
            step()
            results.copy_(self._results[: len(held)])
        return history.cpu().numpy().transpose(1, 2, 0)

    def _rounded(self, rows: int) -> int:
        return min(rounded_up(rows, 1), rows + -rows % _ROW_MULTIPLE) if self._replays else rows

    def _page_tables(self, held: Collection[Allocation], rows: int, longest: int) -> Tensor:
        """[groups, rows, width], sent in one copy."""
        used = np.zeros((len(self._windows), rows, pages_for(longest)), np.int64)
        for group, table in enumerate(used):
            for row, each in enumerate(held):
                own = each.tables[group]
                table[row, : len(own)] = own
        if (width := rounded_up(used.shape[2], _LEAST_TABLE_WIDTH)) not in self._tables:
            self._tables[width] = self._shifts.new_zeros(len(used), self._most_rows, width)
        tables = self._tables[width][:, :rows]
        tables[:, :, : used.shape[2]] = torch.from_numpy(used)
        return tables

    def _load_slots(self, held: Mapping[SequenceState, Allocation], rows: int) -> None:
        self._row_slots[:rows] = torch.tensor([each.slot for each in held.values()] + [0] * (rows - len(held)))
        ends = [(each.request.limit - 1, *_watched(each.request.stop_tokens)) for each in held]
        self._row_ends[: len(held)] = torch.from_numpy(np.array(ends))

    def _load_offsets(self, states: Sequence[SequenceState], rows: int) -> None:
        spec = self._model.require_vision().spec
        offsets = [spec.rotary_offset(each.request.images) for each in states]
        self._rotary_offsets[:rows] = torch.tensor(offsets + [0] * (rows - len(states)))

    def _load_frequencies(self, states: Sequence[SequenceState]) -> None:
        for rotary, frequencies in self._frequencies.items():
            if rotary.depends_on_length:
                own = torch.stack([rotary.frequencies_for(each.length) for each in states])
                frequencies[: len(own)] = own

    def _graph(self, key: tuple[int, ...], step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        if key not in self._graphs:
            with suppress(torch.OutOfMemoryError):
                return self._capture(key, step)
            torch.cuda.empty_cache()  # which the allocator cannot do by itself during a capture
            return self._capture(key, step)
        return self._graphs[key]

    def _capture(self, key: tuple[int, ...], step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        try:
            with self._pool.counted(), self._pool.capturing() as graph:
                step()
        except BaseException:
            self._graphs, self._pool = {}, Pool()
            raise
        self._graphs[key] = graph
        return graph

    def _step(self, cache: KVCache, tokens: Tensor, tables: Tensor, sampling: SamplingTensors) -> None:
        model, positions, rows = self._model, sampling.positions, len(tokens)
        rotated = positions + self._rotary_offsets[:rows] if self._has_offsets else positions
        context = Context({rotary: rotary.at(rotated, each[:rows]) for rotary, each in self._frequencies.items()}, {})
        context.sampling = Decode(self._caches(cache, tables), positions, self._row_slots[:rows])
        hidden = chained(model.stages, model.embed(tokens), context, Tape(records=False))
        head = self._head.logits()
        logits = self._results.new_empty(rows, len(head.weight))
        add_matmul(logits, hidden, head.weight.T, overwrite=True)
        self._results[:rows] = sample(head.transform(logits)[0], sampling, fused=self._is_fused)
        tokens.copy_(self._results[:rows, 0])
        positions += 1
        if self._has_states:  # a row that has ended goes on in slot 0, so that the prefix cache can have its state
            ends = self._row_ends[:rows]
            self._row_slots[:rows].mul_((positions < ends[:, 0]) & (tokens[:, None] != ends[:, 1:]).all(1))


def _images_of(chunks: Sequence[PrefillChunk]) -> BatchImages | None:
    if not any(each.state.request.images for each in chunks):
        return None
    later = (image for each in chunks for image in each.state.request.images if image.stop >= each.positions.stop)
    sequences, positions = tuple(each.state.with_images() for each in chunks), tuple(each.positions for each in chunks)
    return BatchImages(sequences, positions, frozenset(image.digest for image in later))


@lru_cache(256)
def _watched(stop_tokens: frozenset[int]) -> tuple[int, ...]:
    """The stop tokens that a decoding step looks for, padded."""
    return (*sorted(stop_tokens), *[-1] * _WATCHED_STOPS)[:_WATCHED_STOPS]
