"""Runs the trainer's own blocks over the cache: a prefill of whole prompts, or a burst of decoding steps.

Within a burst the GPU feeds each sampled token back to itself. A step is one CUDA graph, which outlives the cache.
Programmatic dependent launch would save only 1% to 3% of it.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from packtrain.batch import Example, sent
from packtrain.data.packing import collate, pack
from packtrain.inference.kv_cache import Allocation, KVCache
from packtrain.inference.sampling_params import SamplingParams
from packtrain.inference.sequence import SequenceState
from packtrain.layers.context import Context, Decode, LayerCache, Prefill
from packtrain.layers.cuda_graphs import chained
from packtrain.layers.heads import LanguageModelHead
from packtrain.layers.tape import Tape
from packtrain.models.cache_layout import STATE_DTYPE, CacheLayout, pages_for
from packtrain.models.decoder import Decoder
from packtrain.ops import backend
from packtrain.ops.accumulate import add_matmul
from packtrain.ops.attention.contract import rounded_up
from packtrain.ops.attention.paged import PAGE
from packtrain.ops.graph_pool import Pool
from packtrain.ops.movable import Movable, new_anchor, shift_between
from packtrain.ops.sampling import SamplingTensors, sample

_ROW_MULTIPLE = 32  # to which a graph's rows are rounded, or below that to a power of two
_LEAST_TABLE_WIDTH = 256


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
        self._sampling_params = SamplingParams(most_rows, model.vocabulary, weight.device)
        # A graph holds the addresses of all these.
        self._page_anchor = new_anchor(weight.dtype, weight.device)
        self._state_anchor = new_anchor(STATE_DTYPE, weight.device)
        self._shifts = weight.new_zeros(2, len(model.sublayers), dtype=torch.int64)  # of the pages, and of the states
        self._page_shifts, self._state_shifts = (each.unbind() for each in self._shifts)
        self._row_slots = weight.new_zeros(most_rows, dtype=torch.int64)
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

    def _caches(self, cache: KVCache, page_ids: Tensor) -> dict[nn.Module, LayerCache]:
        """`page_ids` has a part for each group."""
        by_window = dict(zip(self._windows, page_ids, strict=True))
        no_pages = page_ids.new_empty(0)
        return {
            sublayer: LayerCache(
                Movable(cache.pages[at], self._page_anchor, self._page_shifts[at]),
                by_window.get(sublayer.window, no_pages),
                Movable(cache.states[at], self._state_anchor, self._state_shifts[at]),
            )
            for at, sublayer in enumerate(self._model.sublayers)
        }

    @torch.no_grad()
    def prefill(self, cache: KVCache, sequences: Sequence[tuple[list[int], Allocation]], most_tokens: int) -> None:
        """Fills each sequence's pages and states from its tokens."""
        model = self._model
        examples = [Example.of((tokens, np.zeros(len(tokens)))) for tokens, _ in sequences]
        for trees in pack(examples, most_tokens, split=False)[0]:
            batch = collate(trees).to(model.device)
            held = [sequences[tree.first_sequence][1] for tree in trees]
            lengths = [tree.example.num_tokens for tree in trees]
            pages = self._pages_of_tokens(held, lengths)
            tables = pages, np.array([each.slot for each in held]), np.cumsum(lengths) - 1
            page_ids, slots, last_rows = (sent(torch.from_numpy(each), model.device) for each in tables)
            residual = model.embed(batch.tokens)
            context = model.context(batch, residual)
            context.sampling = Prefill(self._caches(cache, page_ids), batch.positions, slots, last_rows)
            chained(model.caching_stages, residual, context, Tape(records=False))

    def _pages_of_tokens(self, held: Sequence[Allocation], lengths: Sequence[int]) -> NDArray[np.int64]:
        """[groups, tokens]"""
        pages = np.empty((len(self._windows), sum(lengths)), np.int64)
        for group, row in enumerate(pages):
            own = [np.repeat(each.tables[group], PAGE)[:length] for each, length in zip(held, lengths, strict=True)]
            np.concatenate(own, out=row)
        return pages

    @torch.no_grad()
    def decode(self, cache: KVCache, held: Mapping[SequenceState, Allocation], steps: int) -> NDArray[np.float32]:
        """[sequences, 3, steps], as `sample` gives them. What a sequence writes past its pages is lost."""
        states, rows = list(held), self._rounded(len(held))
        tokens, sampling = self._sampling_params.load(states, rows)
        tables = self._page_tables(held.values(), rows, max(each.length for each in states) + steps)
        self._load_frequencies(states)
        if self._has_states:
            self._row_slots[:rows] = torch.tensor([each.slot for each in held.values()] + [0] * (rows - len(held)))
        step: Callable[[], None] = partial(self._step, cache, tokens, tables, sampling)
        if self._replays:
            step = self._graph((*tables.shape, sampling.max_k, sampling.has_top_p_or_min_p), step).replay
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
        context = Context({rotary: rotary.at(positions, each[:rows]) for rotary, each in self._frequencies.items()}, {})
        context.sampling = Decode(self._caches(cache, tables), positions, self._row_slots[:rows])
        hidden = chained(model.stages, model.embed(tokens), context, Tape(records=False))
        head = self._head.logits()
        logits = self._results.new_empty(rows, len(head.weight))
        add_matmul(logits, hidden, head.weight.T, overwrite=True)
        self._results[:rows] = sample(head.transform(logits)[0], sampling, fused=self._is_fused)
        tokens.copy_(self._results[:rows, 0])
        positions += 1
