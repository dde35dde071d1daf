"""Which examples form each step. It depends only on the data, the seed and the batch size, never on packing."""

import bisect
import math
from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from packtrain.batch import Example
from packtrain.config.training import DEFAULT_BATCH_SIZE, StepOptions
from packtrain.data.corpus import Corpus
from packtrain.data.store import Place

_MOST_EXAMPLES_SCANNED, _LEAST_EFFORT = 1 << 21, 1 << 12  # an epoch takes as long as this many, however few it has


class Step(NamedTuple):
    places: list[Place]
    epoch: float  # how many have passed after this step

    @property
    def examples(self) -> list[Example]:
        return [store[index] for store, index in self.places]

    @property
    def num_tokens(self) -> int:
        return sum(int(store.sizes(index)) for store, index in self.places)


class StepPlan:
    """Each epoch is shuffled anew and ends with a step of whatever is left, so no example is dropped."""

    def __init__(self, corpus: Corpus, options: StepOptions, repeats: int = 1) -> None:
        """Each batch serves `repeats` steps in a row."""
        self._corpus, self._options, self._repeats = corpus, options, repeats
        self._starts = lru_cache(1)(self._find_starts)

        self._epoch_starts = [0]  # in steps; epochs sized by tokens differ in length
        epochs = math.inf if options.max_steps > 0 else options.num_train_epochs
        self.total = 0
        while (epoch := len(self._epoch_starts) - 1) < epochs and self.total != options.max_steps:
            steps = len(self._starts(epoch)) * repeats
            self._epoch_starts.append(self.total + steps)
            self.total += math.ceil(round(steps * min(epochs - epoch, 1), 9))
            if options.max_steps > 0:
                self.total = min(self.total, options.max_steps)
        self.total = max(self.total, 1)

    def __getitem__(self, number: int) -> Step:
        """Steps count from 1."""
        epoch = bisect.bisect_left(self._epoch_starts, number) - 1
        starts, done = self._starts(epoch), number - self._epoch_starts[epoch]
        begun = -(-done // self._repeats)
        stop = starts[begun] if begun < len(starts) else len(self._corpus)
        return Step(
            list(self._corpus.places(epoch, starts[begun - 1], stop)), epoch + done / (len(starts) * self._repeats)
        )

    def most_tokens(self) -> tuple[int, int]:
        """In any example, and in any step. Of a very long run, only a bound on the second."""
        corpus, largest, most, seen = self._corpus, self._corpus.largest, 0, 0
        for epoch, first_step in enumerate(self._epoch_starts[:-1]):
            if (seen := seen + max(len(corpus), _LEAST_EFFORT)) > _MOST_EXAMPLES_SCANNED:
                bound = self._options.batch_tokens or largest * (self._options.batch_size or DEFAULT_BATCH_SIZE)
                return largest, max(largest, bound)
            sums = np.add.reduceat(np.concatenate([*corpus.sizes(epoch)]), np.asarray(self._starts(epoch)))
            most = max(most, int(sums[: self.total - first_step].max(initial=0)))
        return min(largest, most), most

    def least_tokens(self) -> int:
        """In any sequence, or 0 if there are too many to look at."""
        stores = self._corpus.stores
        if sum(store.num_sequences for store in stores) > _MOST_EXAMPLES_SCANNED:
            return 0
        return min(store.least_tokens() for store in stores)

    def most_shared(self) -> list[tuple[int, int]]:
        """As `Store.most_shared`, for each source that has trees."""
        return [store.most_shared() for store in self._corpus.with_trees]

    def _find_starts(self, epoch: int) -> Sequence[int]:
        """The position in the epoch at which each step starts."""
        budget = self._options.batch_tokens
        if budget is None:
            return range(0, len(self._corpus), self._options.batch_size or DEFAULT_BATCH_SIZE)
        starts, first, limit = array("q"), 0, 0  # `limit` is the block's running total at which the step is full
        for sizes in self._corpus.sizes(epoch):
            totals, earliest = sizes.cumsum(), 0
            while (at := max(int(totals.searchsorted(limit, "right")), earliest)) < len(sizes):
                starts.append(first + at)
                limit, earliest = int(totals[at] - sizes[at]) + budget, at + 1
            first, limit = first + len(sizes), limit - int(totals[-1])
        return starts
