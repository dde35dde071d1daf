"""Examples, and the packed batch that they become.

An example is a few token sequences stored as a tree: each sequence adds one run, which holds only the tokens that
no earlier sequence already has. A document is a single run; a prompt with two answers is a run for the prompt and the
first answer, and a run for the second answer that forks from it. A batch lays the runs of many examples end to end.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from packtrain.errors import UsageError


class TokenSequence(NamedTuple):
    tokens: NDArray[np.int32]
    weights: NDArray[np.float32]  # of predicting each token from those before it; 0 means not scored


class Run(NamedTuple):
    """The `length` tokens that follow the first `start` tokens on the path through run `parent` (-1 for a root)."""

    parent: int
    start: int
    length: int

    @property
    def keys(self) -> int:
        """How many keys the run's queries attend to."""
        return self.start + self.length if self.length else 0


@dataclass(frozen=True, eq=False)
class Example:
    """Token sequences that are trained together, with their shared prefixes computed once. Build one with `of`."""

    sequences: tuple[TokenSequence, ...]
    runs: tuple[Run, ...]  # one for each sequence

    @classmethod
    def of(cls, *sequences: tuple[ArrayLike, ArrayLike]) -> Self:
        """Takes a `(token ids, weights)` pair for each sequence. A first token has no context, so is never scored."""
        if not sequences:
            raise UsageError("An example needs at least one (tokens, weights) pair.")
        checked = tuple(_checked(*sequence) for sequence in sequences)
        return cls(checked, tuple(_fork(sequence, checked[:index]) for index, sequence in enumerate(checked)))

    @classmethod
    def joined(cls, examples: Sequence[Self]) -> Self:
        """Several examples as one. They share nothing with each other."""
        runs: list[Run] = []
        for example in examples:
            first = len(runs)
            runs += (run if run.parent < 0 else run._replace(parent=first + run.parent) for run in example.runs)
        return cls(tuple(sequence for example in examples for sequence in example.sequences), tuple(runs))

    def part(self, first: int, stop: int) -> Self:
        """The sequences from `first` to `stop`. One that forked from a sequence left out finds a new place to fork."""
        sequences, runs = self.sequences[first:stop], list(self.runs[first:stop])
        for index, run in enumerate(runs):
            if run.parent >= first:
                runs[index] = run._replace(parent=run.parent - first)
            elif run.parent >= 0:
                runs[index] = _fork(sequences[index], sequences[:index])
        return replace(self, sequences=sequences, runs=tuple(runs))

    def flattened(self) -> Self:
        """The same sequences with nothing shared."""
        return replace(self, runs=tuple(Run(-1, 0, len(sequence.tokens)) for sequence in self.sequences))

    @property
    def num_tokens(self) -> int:
        """Tokens to compute: a shared one counts once."""
        return sum(run.length for run in self.runs)

    @property
    def longest(self) -> int:
        return max(len(sequence.tokens) for sequence in self.sequences)

    @property
    def num_keys(self) -> int:
        return sum(run.keys for run in self.runs)

    @property
    def num_scored(self) -> int:
        return sum(int(np.count_nonzero(sequence.weights)) for sequence in self.sequences)


class Judged(NamedTuple):
    """A pair, or a labelled row, whose sequences are all of one side."""

    example: Example
    chosen: int  # how many of its sequences, from the first, are the chosen side

    @property
    def tokens(self) -> tuple[int, int]:
        """Those scored on each side."""
        chosen = sum(int(np.count_nonzero(weights)) for _, weights in self.example.sequences[: self.chosen])
        return chosen, self.example.num_scored - chosen


def _checked(tokens: ArrayLike, weights: ArrayLike) -> TokenSequence:
    ids, scores = np.asarray(tokens), np.array(weights, dtype=np.float32)
    if ids.ndim != 1 or not ids.size or ids.shape != scores.shape:
        raise UsageError(f"A sequence needs one or more tokens and a weight for each, not {ids.shape}, {scores.shape}.")
    if ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= 2**31:
        raise UsageError("Token ids must be integers from 0 up. To leave a token unscored, give it a weight of 0.")
    scores[0] = 0
    return TokenSequence(ids.astype(np.int32), scores)


def _fork(sequence: TokenSequence, earlier: Sequence[TokenSequence]) -> Run:
    parent, start = -1, 0
    for index, other in enumerate(earlier):
        overlap = min(len(sequence.tokens), len(other.tokens))
        same = sequence.tokens[:overlap] == other.tokens[:overlap]
        shared = overlap if same.all() else int(same.argmin())
        if shared > start:
            parent, start = index, shared
    return Run(parent, start, len(sequence.tokens) - start)


@dataclass(frozen=True)
class Scored:
    """The predictions that count. One row of hidden states can make several: a prompt's end predicts every branch."""

    rows: Tensor  # [entries]
    targets: Tensor  # [entries]
    weights: Tensor  # [entries]; 0 for filler
    sequences: Tensor  # [entries] an index into `sequence_ids`; one past its end for filler
    positions: Tensor  # [entries] the target's place in its sequence
    sequence_ids: Tensor  # [sequences in this batch] each one's number among all the sequences given to the engine

    def __getitem__(self, span: slice) -> "Scored":
        columns = self.rows, self.targets, self.weights, self.sequences, self.positions
        return Scored(*[*(each[span] for each in columns), self.sequence_ids])

    def sequence_sums(self, values: Tensor) -> Tensor:
        """[entries] -> [sequences in this batch], weighted."""
        sums = values.new_zeros(len(self.sequence_ids) + 1)
        return sums.index_add(0, self.sequences, values * self.weights)[:-1]


@dataclass(frozen=True, eq=False)
class Layout:
    """Runs laid end to end, which decide the keys that each query sees. It stays on the host."""

    runs: tuple[Run, ...]
    filler: int = 0  # how many of the last tokens only make up the size, so that their results do not matter

    @cached_property
    def paths(self) -> list[NDArray[np.int64]]:
        """For each run, the rows of its whole sequence."""
        paths: list[NDArray[np.int64]] = []
        first = 0
        for parent, start, length in self.runs:
            own = np.arange(first, first + length)
            paths.append(own if parent < 0 else np.concatenate([paths[parent][:start], own]))
            first += length
        return paths

    @cached_property
    def key_rows(self) -> Tensor | None:
        """The paths of the runs that have queries, end to end. None when nothing is shared."""
        if all(run.keys == run.length for run in self.runs):
            return None
        return torch.from_numpy(np.concatenate([p[: run.keys] for p, run in zip(self.paths, self.runs, strict=True)]))

    @cached_property
    def longest_path(self) -> int:
        return max(run.keys for run in self.runs)


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    layout: Layout
    scored: Scored
    temperature: float = 1.0  # divides the logits

    def to(self, device: torch.device) -> "Batch":
        scored = Scored(*(sent(getattr(self.scored, field.name), device) for field in fields(Scored)))
        return replace(self, tokens=sent(self.tokens, device), positions=sent(self.positions, device), scored=scored)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """Through pinned memory, so that the host does not wait for the card."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
