"""Which examples form each step. It depends only on the data, the seed and the batch size, never on packing."""

import bisect
import math
from array import array
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from packtrain.batch import Example
from packtrain.config.training import DEFAULT_BATCH_SIZE, StepOptions
from packtrain.data.corpus import Corpus
from packtrain.data.store import ExampleIndex

_MOST_EXAMPLES_SCANNED = 2**21
_LEAST_EFFORT = 2**12  # scanning an epoch costs at least as much as this many examples


class Step(NamedTuple):
    indices: list[ExampleIndex]
    epoch: float  # the epochs completed after this step

    @property
    def examples(self) -> list[Example]:
        return [store[index] for store, index in self.indices]


class StepPlan:
    """The examples of each step. Each epoch is shuffled anew and may end with a short step, so none is dropped."""

    def __init__(self, corpus: Corpus, options: StepOptions, repeats: int = 1) -> None:
        """Each batch serves `repeats` steps in a row."""
        self.corpus = corpus
        self._options = options
        self._repeats = repeats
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
        """The step with this number, counted from 1."""
        epoch = bisect.bisect_left(self._epoch_starts, number) - 1
        starts = self._starts(epoch)
        done = number - self._epoch_starts[epoch]
        begun = -(-done // self._repeats)
        stop = starts[begun] if begun < len(starts) else len(self.corpus)
        indices = list(self.corpus.indices(epoch, starts[begun - 1], stop))
        return Step(indices, epoch + done / (len(starts) * self._repeats))

    def most_tokens(self) -> tuple[int, int]:
        """The most tokens in an example, and in a step. For a very long run the second is an upper bound."""
        largest = self.corpus.largest
        if len(self._step_tokens) < self.total:
            bound = self._options.batch_tokens or largest * (self._options.batch_size or DEFAULT_BATCH_SIZE)
            return largest, max(largest, bound)
        most = int(self._step_tokens.max())
        return min(largest, most), most

    def largest_step(self, first: int) -> int:
        """The number of the step with the most tokens from `first` on, among those scanned, or else `first`."""
        tokens = self._step_tokens[first - 1 :]
        return first + int(tokens.argmax()) if len(tokens) else first

    def least_tokens(self) -> int:
        """The length of the shortest sequence, or 0 if there are too many to scan."""
        stores = self.corpus.stores
        if sum(store.num_sequences for store in stores) > _MOST_EXAMPLES_SCANNED:
            return 0
        return min(store.least_tokens() for store in stores)

    @cached_property
    def _step_tokens(self) -> NDArray[np.int64]:
        """The tokens in each step. A very long run has only its first epochs here, or none."""
        epochs = min(len(self._epoch_starts) - 1, _MOST_EXAMPLES_SCANNED // max(len(self.corpus), _LEAST_EFFORT))
        sums = [np.zeros(0, np.int64)]
        for epoch in range(epochs):
            sums.append(np.add.reduceat(np.concatenate([*self.corpus.sizes(epoch)]), np.asarray(self._starts(epoch))))
        return np.concatenate(sums).repeat(self._repeats)[: self.total]

    def _find_starts(self, epoch: int) -> Sequence[int]:
        """The position in the epoch at which each step starts."""
        budget = self._options.batch_tokens
        if budget is None:
            return range(0, len(self.corpus), self._options.batch_size or DEFAULT_BATCH_SIZE)
        starts = array("q")
        first = 0  # the position of the block's first example
        limit = 0  # the block's running total at which the current step is full
        for sizes in self.corpus.sizes(epoch):
            totals = sizes.cumsum()
            earliest = 0
            while (at := max(int(totals.searchsorted(limit, "right")), earliest)) < len(sizes):
                starts.append(first + at)
                limit = int(totals[at] - sizes[at]) + budget
                earliest = at + 1
            first += len(sizes)
            limit -= int(totals[-1])
        return starts
