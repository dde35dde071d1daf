"""Cuts a step's examples into micro-batches, and lays each out as a batch."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from packtrain.batch import KEYS_PER_TOKEN, Batch, BatchImages, Example, Layout, Scored, Segment, TokenSequence


class Tree(NamedTuple):
    """An example, or some of its sequences."""

    example: Example
    first_sequence: int  # counted over all the step's examples


def pack(
    examples: Sequence[Example],
    max_tokens: int,
    *,
    split: bool,
    keeps_trunks: bool = False,
    ranks: int = 1,
    keys_worth_a_token: float = math.inf,
) -> list[list[list[Tree]]]:
    """Returns each rank's micro-batches, the same number for all: a rank with fewer gets empty ones.

    With `split`, a tree over the budget is cut between its sequences. What still exceeds it gets a micro-batch alone.
    With `keeps_trunks`, only a tree's branches count: a cut would repeat the trunk, and save none of its memory.
    Ranks get about equal costs, where attending to `keys_worth_a_token` costs as much as the rest of a token.
    """

    def cost(tree: Tree) -> float:
        return sum(
            segment.length * (1 + (segment.start + segment.length / 2) / keys_worth_a_token)
            for segment in tree.example.segments
        )

    trees: list[Tree] = []
    first = 0
    for example in examples:
        trees += _split(Tree(example, first), max_tokens, keeps_trunks) if split else [Tree(example, first)]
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


def _split(tree: Tree, max_tokens: int, keeps_trunks: bool) -> list[Tree]:
    """Halves a tree until the parts fit. Each part repeats the shared prefix."""
    example = tree.example
    if keeps_trunks:  # however many keys it has, since attention then gathers none
        fits = example.num_tokens - max(segment.start for segment in example.segments) <= max_tokens
    else:
        fits = _fits(example.num_tokens, example.num_keys, max_tokens)
    if fits or len(example.sequences) == 1:
        return [tree]
    middle = len(example.sequences) // 2
    halves = (example.part(0, middle), 0), (example.part(middle, len(example.sequences)), middle)
    parts = (_split(Tree(half, tree.first_sequence + first), max_tokens, keeps_trunks) for half, first in halves)
    return [*chain(*parts)]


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


def collate(trees: Sequence[Tree], multiple: int = 1, least_segments: int = 0, *, shift: int = 1) -> Batch:
    """Lays the trees end to end, and gathers the targets, weights and columns of their scored tokens.

    Targets are shifted here, inside each sequence; with a `shift` of 0, a scored token's own row is read. An unscored
    segment of padding rounds the tokens up to `multiple`, and further ones make up `least_segments` segments that have
    tokens. A batch with no trees is all padding.
    """
    whole = Example.joined([tree.example for tree in trees])
    spare = -whole.num_tokens % multiple if trees else multiple
    padding = [spare] if spare else []
    padding += [1] * (least_segments - len(padding) - sum(segment.length > 0 for segment in whole.segments))
    sequences = [*whole.sequences, *(TokenSequence(np.zeros(n, np.int32), np.zeros(n, np.float32)) for n in padding)]
    segments = (*whole.segments, *(Segment(-1, 0, length) for length in padding))
    layout = Layout(segments, sum(padding), tuple(sequence.first_scored for sequence in sequences))

    # A batch of padding gets one entry of weight 0, since the head must take part on every rank.
    scored_at = [np.flatnonzero(sequence.weights) for sequence in whole.sequences] or [np.zeros(1, np.int64)]
    entries = list(zip(sequences, scored_at, strict=False))
    scored = Scored(
        rows=_joined(path[at - shift] for path, at in zip(layout.paths, scored_at, strict=False)),
        targets=_joined(sequence.tokens[at] for sequence, at in entries),
        weights=_joined((sequence.weights[at] for sequence, at in entries), np.float32),
        sequences=_joined(np.full(len(at), number) for number, at in enumerate(scored_at)),
        positions=_joined(scored_at),
        sequence_ids=torch.tensor([first + n for each, first in trees for n in range(len(each.segments))]).long(),
        token_columns={
            name: _joined((sequence.token_columns[name][at] for sequence, at in entries), np.float32)
            for name in sequences[0].token_columns
        },
        sequence_columns={
            name: torch.from_numpy(np.array([each.sequence_columns[name] for each in whole.sequences], np.float64))
            for name in sequences[0].sequence_columns
        },
    )
    tokens = _joined(each.tokens[segment.start :] for each, segment in zip(sequences, layout.segments, strict=True))
    positions = _joined(np.arange(start, start + length) for _, start, length in layout.segments)
    types = None
    if sequences[0].types is not None:  # only encoders have them, and those share no prefix
        types = _joined(np.zeros_like(each.tokens) if each.types is None else each.types for each in sequences)
    images = None
    if any(each.images for each in sequences):
        images = BatchImages(tuple(sequences), tuple(range(start, start + length) for _, start, length in segments))
    return Batch(tokens, positions, layout, scored, types=types, images=images)


def _joined(arrays: Iterable[NDArray[Any]], dtype: type[np.generic] = np.int64) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(list(arrays), dtype=dtype))
