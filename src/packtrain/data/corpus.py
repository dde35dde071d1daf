"""The prepared sources of a job: what is held out of each, and how the rest are mixed into epochs."""

import hashlib
import logging
import math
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
from packtrain.data.sources import Source
from packtrain.data.statistics import DataStatistics
from packtrain.data.store import ExampleIndex, Store
from packtrain.data.tokenize.encoding import Encoder
from packtrain.errors import UsageError
from packtrain.wording import counted

logger = logging.getLogger(__name__)

BLOCK = 2**16  # positions of an epoch that are computed at once
HELD_OUT_SEED = 42  # not --seed, so that runs with different seeds are evaluated on the same rows

Indices = NDArray[np.int64]

_SHUFFLE_ROUNDS = 8


def prepare_all(
    sources: Sequence[Source], encoder: Encoder, options: DataOptions, *, labels: Labels = "drop false"
) -> list[Prepared]:
    """Prepares each source, and refuses one that has no row left."""
    if len(sources) > 100:  # as from a shell's glob; each source keeps four files open
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    prepared = []
    for source in sources:
        prepared.append(each := prepare(source, encoder, options, labels=labels))
        each.require_rows("has nothing to score", "Give rows with an answer to learn", encoder.max_length)
    return prepared


def summary_of(prepared: Sequence[Prepared]) -> dict[str, Any]:
    if len(prepared) == 1:
        return prepared[0].summary
    total = DataStatistics()
    for each in prepared:
        total.add_summary(each.summary)
    fingerprint = hashlib.sha256("".join(each.summary["fingerprint"] for each in prepared).encode()).hexdigest()
    sources = [{"name": each.name, **each.summary} for each in prepared]
    return total.summary() | {"fingerprint": fingerprint, "sources": sources}


class Selection:
    """Some examples of several stores, by their indices."""

    def __init__(self, parts: Iterable[tuple[Store, Indices | range]]) -> None:
        self.parts = list(parts)

    @classmethod
    def of_all(cls, stores: Iterable[Store]) -> "Selection":
        return cls((store, range(len(store))) for store in stores)

    def __len__(self) -> int:
        return sum(len(indices) for _, indices in self.parts)

    def __iter__(self) -> Iterator[ExampleIndex]:
        return ((store, int(index)) for store, indices in self.parts for index in indices)

    def most_tokens(self) -> tuple[int, int]:
        """The tokens of the longest example, and of all examples together."""
        sizes = [store.sizes(np.asarray(indices)) for store, indices in self.parts if len(indices)]
        return max((int(each.max()) for each in sizes), default=0), sum(int(each.sum()) for each in sizes)


class Corpus:
    """Mixes the sources into shuffled epochs, each with as many examples as all the sources together.

    Weights set each source's share. A source larger than its share goes on in the next epoch where it stopped, and a
    smaller one repeats.
    """

    def __init__(
        self,
        prepared: Sequence[Prepared],
        seed: int,
        weights: Sequence[float] = (),
        held_fraction: float = 0,
        held_out_seed: int = HELD_OUT_SEED,
    ) -> None:
        self.stores = [each.store for each in prepared]
        self._seed = seed
        self.largest: int = max(each.summary["longest"] for each in prepared)  # tokens of the longest example
        self.with_trees = [each.store for each in prepared if each.summary["shared_tokens"]]
        self._held = [held_out_of(each, held_fraction, held_out_seed) for each in prepared]
        self._counts = [len(store) - len(held) for store, held in zip(self.stores, self._held, strict=True)]
        self._quotas = self._counts
        if weights:
            shares = np.array(weights) / max(weights)
            self._quotas = [max(round(sum(self._counts) * share / shares.sum()), 1) for share in shares]
            for each, quota, count in zip(prepared, self._quotas, self._counts, strict=True):
                logger.info(
                    "%s: %s in an epoch, %.3g times its own.", each.name, counted(quota, "example"), quota / count
                )
        self._ends = np.cumsum(self._quotas)
        self._block = lru_cache(2)(self._compute_block)

    def __len__(self) -> int:
        return int(self._ends[-1])

    @property
    def held_out(self) -> Selection:
        return Selection(zip(self.stores, self._held, strict=True))

    def indices(self, epoch: int, start: int, end: int) -> Iterator[ExampleIndex]:
        """The indices of the examples from position `start` to `end` of the epoch."""
        for block in range(start // BLOCK, (end - 1) // BLOCK + 1):
            span = slice(max(start - block * BLOCK, 0), end - block * BLOCK)
            sources, indices = (column[span].tolist() for column in self._block(epoch, block))
            yield from zip(map(self.stores.__getitem__, sources), indices, strict=True)

    def sizes(self, epoch: int) -> Iterator[Indices]:
        """The token count of each example in the epoch, a block at a time."""
        for block in range(-(-len(self) // BLOCK)):
            sources, indices = self._block(epoch, block)
            sizes = np.zeros_like(indices)
            for source in np.unique(sources):
                sizes[sources == source] = self.stores[source].sizes(indices[sources == source])
            yield sizes

    def _compute_block(self, epoch: int, block: int) -> tuple[Indices, Indices]:
        positions = np.arange(block * BLOCK, min((block + 1) * BLOCK, len(self)))
        slots = shuffled(positions, len(self), "epoch", self._seed, epoch)
        sources = self._ends.searchsorted(slots, "right")
        for source in np.unique(sources).tolist():
            count = self._counts[source]
            quota = self._quotas[source]
            held = self._held[source]
            chosen = slots[sources == source] - (self._ends[source] - quota)
            if quota != count:
                chosen = shuffled((epoch * quota + chosen) % count, count, "source", self._seed, source)
            slots[sources == source] = chosen + (held - np.arange(len(held))).searchsorted(chosen, "right")
        return sources, slots


def held_out_of(prepared: Prepared, fraction: float, seed: int = HELD_OUT_SEED) -> Indices:
    """The sorted indices of the examples held out for evaluation. A split document's parts stay together."""
    store = prepared.store
    kept = prepared.summary["rows_kept"]
    count = max(round(fraction * kept), 1) if fraction else 0
    if count >= kept:
        raise UsageError(
            f"--eval-fraction {fraction} leaves none of {counted(kept, 'row')} in {prepared.name} to train on. "
            "Lower it."
        )
    blocks = (np.arange(start, min(start + BLOCK, store.num_rows)) for start in range(0, store.num_rows, BLOCK))
    rows = chain.from_iterable(shuffled(block, store.num_rows, "held out", seed) for block in blocks)
    held = islice(filter(None, map(store.examples_of, rows)), count)
    return np.sort(np.fromiter(chain.from_iterable(held), np.int64))


def shuffled(positions: NDArray[np.int64], count: int, *key: int | str) -> NDArray[np.int64]:
    """The values at `positions` in the permutation of range(count) that `key` decides.

    It is computed and not stored, so a corpus may have any size. Stored runs resume by it, so it must never change.
    A Feistel network permutes the smallest square that holds `count`. A value outside the range goes through it again.
    """
    side = np.uint64(math.isqrt(max(count - 1, 1)) + 1)
    round_keys = np.frombuffer(hashlib.shake_128(" ".join(map(str, key)).encode()).digest(8 * _SHUFFLE_ROUNDS), "<u8")
    values = positions.astype(np.uint64)
    outside = np.arange(len(positions))
    while len(outside):
        left, right = np.divmod(values[outside], side)
        for round_key in round_keys:
            left, right = right, (left + _mixed(right + round_key) % side) % side
        values[outside] = left * side + right
        outside = outside[values[outside] >= count]
    return values.astype(np.int64)


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
