"""Cuts a step's examples into micro-batches, and lays each out as a batch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from packtrain.batch import Batch, Example, Layout, Run, Scored, TokenSequence

# A gathered key is small beside a token's activations, and only one block's are alive at a time.
KEYS_PER_TOKEN = 8


class Tree(NamedTuple):
    """An example, or some of its sequences."""

    example: Example
    first_sequence: int  # counted over all the step's examples


def pack(
    examples: Sequence[Example], max_tokens: int, *, split: bool, ranks: int = 1, keys_worth_a_token: float = math.inf
) -> list[list[list[Tree]]]:
    """Returns each rank's micro-batches, the same number for all; those that make up the number are empty.

    With `split`, a tree over the budget is cut between its sequences. What still exceeds it gets a micro-batch alone.
    Ranks get about equal costs, where attending to `keys_worth_a_token` costs as much as the rest of a token.
    """

    def cost(tree: Tree) -> float:
        return sum(run.length * (1 + (run.start + run.length / 2) / keys_worth_a_token) for run in tree.example.runs)

    trees, first = [], 0
    for example in examples:
        trees += _split(Tree(example, first), max_tokens) if split else [Tree(example, first)]
        first += len(example.sequences)

    shares: list[list[Tree]] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for tree in sorted(trees, key=cost, reverse=True):
        lightest = loads.index(min(loads))
        shares[lightest].append(tree)
        loads[lightest] += cost(tree)
    plans = [_first_fit(sorted(share, key=lambda tree: -tree.example.num_tokens), max_tokens) for share in shares]
    most = max(map(len, plans))
    return [plan + [[] for _ in range(most - len(plan))] for plan in plans]


def _fits(tokens: int, keys: int, max_tokens: int) -> bool:
    return tokens <= max_tokens and keys <= KEYS_PER_TOKEN * max_tokens


def split_tree(example: Example, max_tokens: int) -> list[Example]:
    return [part.example for part in _split(Tree(example, 0), max_tokens)]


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


def collate(trees: Sequence[Tree], multiple: int = 1, least_runs: int = 0) -> Batch:
    """Targets are shifted here, inside each sequence.

    A run of unscored filler rounds the tokens up to `multiple`. More such runs make up `least_runs`, of which an empty
    one is none. A batch with no trees is all filler.
    """
    whole = Example.joined([tree.example for tree in trees])
    runs, sequences = list(whole.runs), list(whole.sequences)
    sequence_ids = [first + index for example, first in trees for index in range(len(example.runs))]
    spare = -sum(run.length for run in runs) % multiple if trees else multiple
    fillers, real = [spare] if spare else [], len(runs)
    for length in fillers + [1] * (least_runs - len(fillers) - sum(run.length > 0 for run in runs)):
        runs.append(Run(-1, 0, length))
        sequences.append(TokenSequence(np.zeros(length, np.int32), np.zeros(length, np.float32)))

    layout = Layout(tuple(runs), sum(run.length for run in runs[real:]))
    columns: list[tuple[NDArray[Any], ...]] = []
    for number, ((tokens, weights), run, path) in enumerate(zip(sequences, runs, layout.paths, strict=True)):
        scored = np.flatnonzero(weights if trees else number == 0)  # the head takes part on every rank
        own = tokens[run.start :], np.arange(run.start, len(tokens))
        columns.append((*own, path[scored - 1], tokens[scored], weights[scored], np.full(len(scored), number), scored))
    types = np.int64, np.int64, np.int64, np.int64, np.float32, np.int64, np.int64
    joined = (np.concatenate(each, dtype=kind) for each, kind in zip(zip(*columns, strict=True), types, strict=True))
    ids, positions, *entries = map(torch.from_numpy, (*joined, np.array(sequence_ids, np.int64)))
    return Batch(ids, positions, layout, Scored(*entries))
