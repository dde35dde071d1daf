"""Cuts a step's examples into micro-batches, and lays each out as a batch."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from packtrain.batch import Batch, Example, Layout, Run, Scored, TokenSequence

# A gathered key is small beside a token's activations, and only one block's are alive at a time.
KEYS_PER_TOKEN = 8


class Tree(NamedTuple):
    """An example, or some of its sequences."""

    example: Example
    first_sequence: int  # counted over all the step's examples


class Capacity(NamedTuple):
    """Sizes to pad a batch to. The filler is a run of its own, so leave room for one run, token and key more."""

    tokens: int
    runs: int
    keys: int  # ignored unless above `tokens`, which makes the batch gather its keys
    scored: int


def pack(examples: Sequence[Example], max_tokens: int, *, split: bool, ranks: int = 1) -> list[list[list[Tree]]]:
    """Returns each rank's micro-batches, the same number for all; those that make up the number are empty.

    With `split`, a tree over the budget is cut between its sequences. What still exceeds it gets a micro-batch alone.
    """
    trees, first = [], 0
    for example in examples:
        trees += _split(Tree(example, first), max_tokens) if split else [Tree(example, first)]
        first += len(example.sequences)
    trees.sort(key=lambda tree: -tree.example.num_tokens)

    shares: list[list[Tree]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for tree in trees:
        lightest = loads.index(min(loads))
        shares[lightest].append(tree)
        loads[lightest] += tree.example.num_tokens
    plans = [_first_fit(share, max_tokens) for share in shares]
    most = max(map(len, plans))
    return [plan + [[] for _ in range(most - len(plan))] for plan in plans]


def _fits(tokens: int, keys: int, max_tokens: int) -> bool:
    return tokens <= max_tokens and keys <= KEYS_PER_TOKEN * max_tokens


def _split(tree: Tree, max_tokens: int) -> list[Tree]:
    """Halves a tree until the parts fit. Each part repeats the trunk."""
    example = tree.example
    if len(example.sequences) == 1 or _fits(example.num_tokens, example.num_keys, max_tokens):
        return [tree]
    middle = len(example.sequences) // 2
    halves = (example.part(0, middle), 0), (example.part(middle, len(example.sequences)), middle)
    return [part for half, first in halves for part in _split(Tree(half, tree.first_sequence + first), max_tokens)]


def _first_fit(trees: Sequence[Tree], max_tokens: int) -> list[list[Tree]]:
    micro_batches: list[list[Tree]] = []
    sizes: list[tuple[int, int]] = []
    for tree in trees:
        tokens, keys = tree.example.num_tokens, tree.example.num_keys
        for index, (held_tokens, held_keys) in enumerate(sizes):
            if _fits(held_tokens + tokens, held_keys + keys, max_tokens):
                micro_batches[index].append(tree)
                sizes[index] = held_tokens + tokens, held_keys + keys
                break
        else:
            micro_batches.append([tree])
            sizes.append((tokens, keys))
    return micro_batches


def collate(trees: Sequence[Tree], capacity: Capacity | None = None) -> Batch:
    """Targets are shifted here, inside each sequence. With no trees, the batch is one token of filler."""
    columns: dict[str, list[NDArray[Any]]] = {
        name: [] for name in ("tokens", "positions", "key_rows", "rows", "targets", "weights", "sequences")
    }

    def add(**values: NDArray[Any]) -> None:
        for name, value in values.items():
            columns[name].append(value)

    runs: list[Run] = []
    sequence_ids: list[int] = []
    num_rows = 0
    for (tokens, weights), run, path, sequence_id in _paths(trees):
        scored = np.flatnonzero(weights)
        add(tokens=tokens[run.start :], positions=np.arange(run.start, len(tokens)), key_rows=path[: run.keys])
        add(rows=path[scored - 1], targets=tokens[scored], weights=weights[scored])
        add(sequences=np.full(len(scored), len(runs)))
        runs.append(run)
        sequence_ids.append(sequence_id)
        num_rows += run.length

    if capacity := capacity or (None if trees else Capacity(1, 1, 1, 1)):
        spare_tokens = capacity.tokens - num_rows
        spare_keys = max(capacity.keys, capacity.tokens) - sum(run.keys for run in runs)
        spare_entries = capacity.scored - sum(map(len, columns["rows"]))
        if spare_tokens < 1 or spare_keys < spare_tokens or spare_entries < 0 or len(runs) >= capacity.runs:
            raise ValueError(f"The batch and its filler do not fit in {capacity}.")
        blank = np.zeros(spare_entries, np.int64)
        add(tokens=np.zeros(spare_tokens, np.int64), positions=np.zeros(spare_tokens, np.int64))
        add(key_rows=num_rows + np.arange(spare_keys) % spare_tokens)
        add(rows=blank + num_rows, targets=blank, weights=blank, sequences=blank + len(runs))
        runs.append(Run(-1, spare_keys - spare_tokens, spare_tokens))
        runs += [Run(-1, 0, 0)] * (capacity.runs - len(runs))

    def joined(name: str, dtype: type[np.generic] = np.int64) -> Tensor:
        return torch.from_numpy(np.concatenate(columns[name], dtype=dtype))

    layout = Layout.of(runs, joined("key_rows") if any(run.keys > run.length for run in runs) else None)
    ids = torch.tensor(sequence_ids, dtype=torch.int64)
    entries = Scored(joined("rows"), joined("targets"), joined("weights", np.float32), joined("sequences"), ids)
    return Batch(joined("tokens"), joined("positions"), layout, entries)


def _paths(trees: Sequence[Tree]) -> Iterator[tuple[TokenSequence, Run, NDArray[np.int64], int]]:
    """Each sequence with its run in the batch, the batch's row for each of its tokens, and its number in the step."""
    paths: list[NDArray[np.int64]] = []
    num_rows = 0
    for example, first_sequence in trees:
        first_run = len(paths)
        for index, (sequence, run) in enumerate(zip(example.sequences, example.runs, strict=True)):
            path = np.arange(num_rows, num_rows + run.length)
            if run.parent >= 0:
                run = run._replace(parent=first_run + run.parent)
                path = np.concatenate([paths[run.parent][: run.start], path])
            paths.append(path)
            num_rows += run.length
            yield sequence, run, path, first_sequence + index
