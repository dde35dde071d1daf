"""The prepared sources of a job: what is held out of each, and how the rest are mixed into epochs."""

import hashlib
import logging
import resource
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packtrain.config.data import DataOptions
from packtrain.data.preparation import Labels, Prepared, prepare
from packtrain.data.shuffle import shuffled
from packtrain.data.sources import Source
from packtrain.data.store import Place, Store
from packtrain.data.tally import Tally, reasons_in
from packtrain.data.tokens.encoding import Encoder
from packtrain.errors import UsageError

logger = logging.getLogger(__name__)

BLOCK = 2**16  # of an epoch's positions, worked out at once

Indices = NDArray[np.int64]


def prepare_all(
    sources: Sequence[Source], encoder: Encoder, options: DataOptions, *, labels: Labels = "drop false"
) -> list[Prepared]:
    """Refuses a source with no row left."""
    if len(sources) > 100:  # a shell's glob; each keeps its tables open
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    prepared = []
    for source in sources:
        prepared.append(each := prepare(source, encoder, options, labels=labels))
        if not len(each.store):
            reasons = reasons_in(each.summary)
            remedy = (
                f"Raise it from {encoder.max_length}"
                if "--max-length" in reasons
                else "Give rows with an answer to learn"
            )
            raise UsageError(f"{each.name} has nothing to score: {reasons}. {remedy}.")
    return prepared


def summary_of(prepared: Sequence[Prepared]) -> dict[str, Any]:
    if len(prepared) == 1:
        return prepared[0].summary
    total = Tally()
    for each in prepared:
        total.merge(Tally.of(each.summary))
    fingerprint = hashlib.sha256("".join(each.summary["fingerprint"] for each in prepared).encode()).hexdigest()
    sources = [{"name": each.name, **each.summary} for each in prepared]
    return total.summary() | {"fingerprint": fingerprint, "sources": sources}


class Selection:
    """The places of some examples."""

    def __init__(self, parts: Iterable[tuple[Store, Indices | range]]) -> None:
        self._parts = list(parts)

    @classmethod
    def of_all(cls, stores: Iterable[Store]) -> "Selection":
        return cls((store, range(len(store))) for store in stores)

    def __len__(self) -> int:
        return sum(len(indices) for _, indices in self._parts)

    def __iter__(self) -> Iterator[Place]:
        return ((store, int(index)) for store, indices in self._parts for index in indices)

    def most_tokens(self) -> tuple[int, int]:
        """In any example, and in all together."""
        sizes = [store.sizes(np.asarray(indices)) for store, indices in self._parts if len(indices)]
        return max((int(each.max()) for each in sizes), default=0), sum(int(each.sum()) for each in sizes)


class Corpus:
    """An epoch has as many examples as the sources together. With weights, each source gives its share of them.

    A source that gives less than it has goes on in the next epoch where it stopped, and one that gives more repeats.
    """

    def __init__(
        self, prepared: Sequence[Prepared], seed: int, weights: Sequence[float] = (), held_fraction: float = 0
    ) -> None:
        self.stores, self._seed = [each.store for each in prepared], seed
        self.largest: int = max(each.summary["longest"] for each in prepared)  # in tokens; it may be held out
        self.with_trees = [each.store for each in prepared if each.summary["shared_tokens"]]
        self._held = [_held_out(each, held_fraction, seed) for each in prepared]
        self._counts = [len(store) - len(held) for store, held in zip(self.stores, self._held, strict=True)]
        self._draws = self._counts
        if weights:
            shares = np.array(weights) / max(weights)
            self._draws = [max(round(sum(self._counts) * share / shares.sum()), 1) for share in shares]
            for each, draws, count in zip(prepared, self._draws, self._counts, strict=True):
                logger.info("%s: %d examples in an epoch, %.3g times its own.", each.name, draws, draws / count)
        self._ends = np.cumsum(self._draws)
        self._block = lru_cache(2)(self._work_out_block)

    def __len__(self) -> int:
        return int(self._ends[-1])

    @property
    def held_out(self) -> Selection:
        return Selection(zip(self.stores, self._held, strict=True))

    def places(self, epoch: int, start: int, end: int) -> Iterator[Place]:
        """Where the examples at these positions of the epoch lie."""
        for block in range(start // BLOCK, (end - 1) // BLOCK + 1):
            span = slice(max(start - block * BLOCK, 0), end - block * BLOCK)
            sources, indices = (column[span].tolist() for column in self._block(epoch, block))
            yield from zip(map(self.stores.__getitem__, sources), indices, strict=True)

    def sizes(self, epoch: int) -> Iterator[Indices]:
        """The tokens of the epoch's examples, a block at a time."""
        for block in range(-(-len(self) // BLOCK)):
            sources, indices = self._block(epoch, block)
            sizes = np.zeros_like(indices)
            for source in np.unique(sources):
                sizes[sources == source] = self.stores[source].sizes(indices[sources == source])
            yield sizes

    def _work_out_block(self, epoch: int, block: int) -> tuple[Indices, Indices]:
        positions = np.arange(block * BLOCK, min((block + 1) * BLOCK, len(self)))
        slots = shuffled(positions, len(self), "epoch", self._seed, epoch)
        sources = self._ends.searchsorted(slots, "right")
        for source in np.unique(sources).tolist():
            count, draws, held = self._counts[source], self._draws[source], self._held[source]
            drawn = slots[sources == source] - (self._ends[source] - draws)
            if draws != count:
                drawn = shuffled((epoch * draws + drawn) % count, count, "source", self._seed, source)
            slots[sources == source] = drawn + (held - np.arange(len(held))).searchsorted(drawn, "right")
        return sources, slots


def _held_out(prepared: Prepared, fraction: float, seed: int) -> Indices:
    """The examples of a share of the rows, in order. The parts of a split document stay together."""
    store, kept = prepared.store, prepared.summary["rows_kept"]
    count = max(round(fraction * kept), 1) if fraction else 0
    if count >= kept:
        raise UsageError(
            f"--eval-fraction {fraction} leaves none of {kept} rows in {prepared.name} to train on. Lower it."
        )
    blocks = (np.arange(start, min(start + BLOCK, store.num_rows)) for start in range(0, store.num_rows, BLOCK))
    rows = chain.from_iterable(shuffled(block, store.num_rows, "held out", seed) for block in blocks)
    held = islice(filter(None, map(store.examples_of, rows)), count)
    return np.sort(np.fromiter(chain.from_iterable(held), np.int64))
