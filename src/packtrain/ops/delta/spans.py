"""Cuts a batch's segments where others fork from them, so that every branch starts from the end of a span."""

from itertools import accumulate, pairwise
from typing import NamedTuple

from packtrain.batch import Layout


class Span(NamedTuple):
    """Rows that follow each other in every sequence that has them."""

    first: int
    stop: int
    parent: int  # the span whose final state it starts from, or -1


def spans_of(layout: Layout) -> list[Span]:
    """In the order of their rows, so a parent comes before its children."""
    bounds = list(accumulate((segment.length for segment in layout.segments), initial=0))
    follows: dict[int, int] = {}  # by a segment's first row: the stop of the rows before it in its sequence, or 0
    for first, segment, path in zip(bounds, layout.segments, layout.paths, strict=False):
        if segment.length:
            follows[first] = int(path[segment.start - 1]) + 1 if segment.start else 0
    cuts = sorted({*bounds, *follows.values()})
    span_before = {cut: index - 1 for index, cut in enumerate(cuts)}
    return [Span(first, stop, span_before[follows.get(first, first)]) for first, stop in pairwise(cuts)]
