"""Lays a packed batch out as an encoder-decoder model takes it: padded sources and targets, in groups.

A sequence is a source and then a target, which begins at its first scored token. Pairs of similar lengths are padded
together, on the right, and each group is one call of the model.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from packtrain.batch import Layout, sent

_MOST_PADDED = 1.25  # times a group's own tokens


class Pair(NamedTuple):
    first_row: int  # in the packed batch
    source: int  # tokens
    target: int


@dataclass
class Group:
    pairs: list[Pair]
    source: int  # the padded lengths
    target: int
    tokens: int  # without padding

    def takes(self, pair: Pair) -> bool:
        width = max(self.source, pair.source) + max(self.target, pair.target)
        return (len(self.pairs) + 1) * width <= _MOST_PADDED * (self.tokens + pair.source + pair.target)

    def add(self, pair: Pair) -> None:
        self.pairs.append(pair)
        self.source = max(self.source, pair.source)
        self.target = max(self.target, pair.target)
        self.tokens += pair.source + pair.target


class Padded(NamedTuple):
    """A group's inputs."""

    source: Tensor  # [pairs, source]
    mask: Tensor | None  # [pairs, source]; None if no source is padded
    decoder: Tensor  # [pairs, target]: the start token, and the target without its last token


def pairs_of(lengths: Sequence[int], first_scored: Iterable[int]) -> list[Pair]:
    """`first_scored` is 0 for a sequence with nothing to score, which gets a target of one token that nobody reads."""
    starts = accumulate(lengths, initial=0)
    return [
        Pair(start, first, length - first) if first else Pair(start, length, 1)
        for start, length, first in zip(starts, lengths, first_scored, strict=False)
    ]


def grouped(pairs: Iterable[Pair]) -> list[Group]:
    """From the longest down, each pair joins the first group that it leaves within the limit on padding."""
    groups: list[Group] = []
    for pair in sorted(pairs, key=lambda each: -each.source - each.target):
        group = next((each for each in groups if each.takes(pair)), None)
        if group is None:
            groups.append(group := Group([], 0, 0, 0))
        group.add(pair)
    return groups


def padded(tokens: Tensor, layout: Layout, start_token: int) -> tuple[list[Padded], Tensor]:
    """Returns the groups' inputs, and for each packed row the decoder's row that predicts the token after it.

    The decoder's rows are numbered through all groups. A segment of padding is a group of its own, so that a rank can
    make as many calls as the others.
    """
    total = len(tokens)
    pairs = pairs_of([segment.length for segment in layout.segments], layout.first_scored)
    groups = grouped(pair for pair in pairs if pair.first_row < total - layout.padding)
    groups += (grouped([pair])[0] for pair in pairs if pair.first_row >= total - layout.padding)

    # Rows of the packed batch. One more, numbered `total`, holds the start token, which also serves as padding.
    tables = []
    decoder_rows = np.zeros(total, np.int64)
    done = 0
    for group in groups:
        first, source, target = np.array(group.pairs).T[:, :, None]  # each [pairs, 1]
        in_source, in_target = np.arange(group.source), np.arange(group.target)
        predicting, is_real = first + source - 1 + in_target, in_target < target
        tables.append(np.where(in_source < source, first + in_source, total))
        tables.append(np.where(is_real & (in_target > 0), predicting, total))
        decoder_rows[predicting[is_real]] = done + np.flatnonzero(is_real)
        done += is_real.size
    tables.append(decoder_rows)

    flat = sent(torch.from_numpy(np.concatenate([table.ravel() for table in tables])), tokens.device)
    parts = flat.split([table.size for table in tables])
    *rows, on_device = (part.view(table.shape) for part, table in zip(parts, tables, strict=True))
    tokens = functional.pad(tokens, (0, 1), value=start_token)
    inputs = []
    for group, sources, targets in zip(groups, rows[::2], rows[1::2], strict=True):
        is_padded = any(pair.source < group.source for pair in group.pairs)
        inputs.append(Padded(tokens[sources], (sources < total).long() if is_padded else None, tokens[targets]))
    return inputs, on_device
