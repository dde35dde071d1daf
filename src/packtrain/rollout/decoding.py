"""Runs the trainer's own blocks over the cache: whole prompts, or a burst of steps of one token for each sequence.

Within a burst the card feeds itself. On a GPU a step is one CUDA graph, which outlives the cache.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from packtrain.batch import Example
from packtrain.data.packing import collate, pack
from packtrain.kernels import backend
from packtrain.kernels.accumulate import add_product
from packtrain.kernels.attention.contract import Heads, Kernel, Scoring, rounded_up
from packtrain.kernels.attention.paged import PAGE, Paged, store, takes_triton
from packtrain.kernels.sampling import Draws, draw
from packtrain.kernels.tape import Tape
from packtrain.models.block import Context, joined
from packtrain.models.capture import Pool
from packtrain.models.decoder import Decoder
from packtrain.rollout.cache import Cache, pages_for
from packtrain.rollout.choosing import Choices
from packtrain.rollout.writing import Writing

_ROW_MULTIPLE = 32  # to which a graph's rows are rounded, or below that to a power of two
_LEAST_TABLE_WIDTH = 256


class _Storing(NamedTuple):
    """Packed attention that keeps its keys and values."""

    kernel: Kernel
    pages: Tensor
    numbers: Tensor
    positions: Tensor

    def forward(self, heads: Heads, scoring: Scoring) -> tuple[Tensor, Tensor]:
        store(self.pages, heads, self.numbers, self.positions)
        return self.kernel.forward(heads, scoring)


class Decoding:
    def __init__(self, model: Decoder, most_rows: int, *, cuda_graphs: bool) -> None:
        self._model, weight = model, model.lm_head.weight.detach()
        self._tuned = backend.uses_triton(weight)
        self._replays = cuda_graphs and weight.is_cuda and takes_triton(weight, model.shape.head_dim)
        self._most_rows = most_rows = self._rounded(most_rows)
        self._choices = Choices(most_rows, model.vocabulary, weight.device)
        self._anchor, self._shifts = weight.new_empty(8), weight.new_zeros(len(model.layers), dtype=torch.int64)
        self._results = weight.new_zeros(most_rows, 3, dtype=torch.float32)
        self._frequencies = {
            name: rotary.frequencies_for(1).to(weight.device).repeat(most_rows, 1)
            for name, rotary in model.rotaries.items()
        }
        self._tables: dict[int, Tensor] = {}  # by width
        self._graphs: dict[tuple[int, ...], torch.cuda.CUDAGraph] = {}
        self._pool = Pool()

    def use(self, cache: Cache) -> None:
        origin, element = self._anchor.data_ptr(), self._anchor.element_size()
        self._shifts.copy_(torch.tensor([(pages.data_ptr() - origin) // element for pages in cache.values]))

    @torch.no_grad()
    def prefill(self, cache: Cache, sequences: Sequence[tuple[list[int], list[int]]], most_tokens: int) -> None:
        """Takes each sequence's tokens with its pages."""
        model, examples = self._model, [Example.of((tokens, np.zeros(len(tokens)))) for tokens, _ in sequences]
        for trees in pack(examples, most_tokens, split=False)[0]:
            batch = collate(trees).to(model.device)
            spread = [np.repeat(sequences[number][1], PAGE)[: example.num_tokens] for example, number in trees]
            numbers = torch.from_numpy(np.concatenate(spread)).to(model.device)
            context = model.context(batch, stream := model.embed_tokens(batch.tokens))
            kernels = (context.attention[window] for window in model.shape.windows)
            storing = [_Storing(*each, numbers, batch.positions) for each in zip(kernels, cache.values, strict=True)]
            self._through_blocks(stream, context, storing)

    @torch.no_grad()
    def decode(self, cache: Cache, pages: Mapping[Writing, list[int]], steps: int) -> NDArray[np.float32]:
        """[sequences, 3, steps], as `draw` gives them. What a sequence writes past its pages is lost."""
        writings, rows = list(pages), self._rounded(len(pages))
        tokens, draws = self._choices.load(writings, rows)
        table = self._table(list(pages.values()), rows, max(each.length for each in writings) + steps)
        self._load_frequencies(writings)
        step: Callable[[], None] = partial(self._step, cache, tokens, table, draws)
        if self._replays:
            step = self._graph((*table.shape, draws.most_k, draws.has_mass_limits), step).replay
        history = self._results.new_empty(steps, len(pages), 3)
        for results in history:
            step()
            results.copy_(self._results[: len(pages)])
        return history.cpu().numpy().transpose(1, 2, 0)

    def _rounded(self, rows: int) -> int:
        return min(rounded_up(rows, 1), rows + -rows % _ROW_MULTIPLE) if self._replays else rows

    def _table(self, pages: Sequence[list[int]], rows: int, longest: int) -> Tensor:
        used = np.zeros((rows, pages_for(longest)), np.int64)
        for row, own in zip(used, pages, strict=False):
            row[: len(own)] = own
        if (width := rounded_up(used.shape[1], _LEAST_TABLE_WIDTH)) not in self._tables:
            self._tables[width] = self._shifts.new_zeros(self._most_rows, width)
        self._tables[width][:rows, : used.shape[1]] = torch.from_numpy(used)
        return self._tables[width][:rows]

    def _load_frequencies(self, writings: Sequence[Writing]) -> None:
        for name, rotary in self._model.rotaries.items():
            if rotary.depends_on_length:
                own = torch.stack([rotary.frequencies_for(each.length) for each in writings])
                self._frequencies[name][: len(own)] = own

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

    def _step(self, cache: Cache, tokens: Tensor, table: Tensor, draws: Draws) -> None:
        model, positions, rows = self._model, draws.positions, len(tokens)
        rotations = {name: each.at(positions, self._frequencies[name][:rows]) for name, each in model.rotaries.items()}
        layers = zip(cache.values, self._shifts, strict=True)
        kernels = [Paged(pages, self._anchor, shift, table, positions) for pages, shift in layers]
        context = Context(rotations, {}, None, False)
        stream = self._through_blocks(model.embed_tokens(tokens), context, kernels)
        hidden, recipe = model.norm.compute(stream, context, Tape(records=False)), model.lm_head.logits()
        products = self._results.new_empty(rows, len(recipe.weight))
        add_product(products, hidden, recipe.weight.T, overwrite=True)
        self._results[:rows] = draw(recipe.transform(products)[0], draws, tuned=self._tuned)
        tokens.copy_(self._results[:rows, 0])
        positions += 1

    def _through_blocks(self, stream: Tensor, context: Context, kernels: Sequence[Any]) -> Tensor:
        model, tape, update = self._model, Tape(records=False), None
        for block, window, kernel in zip(model.blocks, model.shape.windows, kernels, strict=True):
            stream, update = block.compute_apart(stream, update, context._replace(attention={window: kernel}), tape)
        return joined(stream, update)
