"""The tables from which the delta rule's kernels follow a prefix tree. They are built on the host.

A span needs its parent's final state. One launch for each level of the tree would tie a CUDA graph to the tree's depth,
so there are always two. In the first, a program walks all the inner spans of one tree, parents first, and leaves their
final states in a buffer. In the second, each leaf has its own program. Plain documents are all leaves, and so are the
long parts of a pair or a group. The backward pass takes the same walks in reverse, and sums the children's gradients.

    span    (first, stop) of its rows, its first chunk, its parent, its first child, its next sibling; -1 for none
    walk    (first, stop) of one program's spans
    chunk   (first, stop) of its rows, for the kernels that take all chunks at once

The tables are padded to a few sizes with empty entries, so that one CUDA graph serves many layouts.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from packtrain.batch import sent
from packtrain.ops.attention.contract import LEAST_SEGMENTS, rounded_up
from packtrain.ops.delta.contract import CHUNK, Chunks, DeltaInputs, DeltaSizes, FinalStates
from packtrain.ops.delta.spans import Span


class TreeDelta(NamedTuple):
    spans: Tensor  # [spans, 6]: the inner ones tree by tree, then the leaves that have a parent, then the rest
    walks: Tensor  # [2, spans, 2]: those over inner spans, and those over a leaf each
    chunks: Tensor  # [chunks, 2]
    forked: int  # a bound on the spans that have a parent or a child, and so a place in the buffer
    sizes: DeltaSizes

    @classmethod
    def plan(cls, spans: Sequence[Span], sizes: DeltaSizes, device: torch.device) -> "TreeDelta":
        roots: list[int] = []
        for index, span in enumerate(spans):
            roots.append(index if span.parent < 0 else roots[span.parent])
        parents = {span.parent for span in spans} - {-1}
        inner = sorted(parents, key=lambda index: (roots[index], index))
        leaves = sorted(set(range(len(spans))) - parents, key=lambda index: (spans[index].parent < 0, index))
        places = {index: place for place, index in enumerate([*inner, *leaves])}
        ordered = [spans[index]._replace(parent=places.get(spans[index].parent, -1)) for index in places]

        tree_sizes = (len(list(tree)) for _, tree in groupby(inner, key=roots.__getitem__))
        inner_walks = list(pairwise(accumulate(tree_sizes, initial=0)))
        # The longest first, so that the GPU's last wave is short.
        by_length = sorted(range(len(inner), len(spans)), key=lambda place: ordered[place].first - ordered[place].stop)
        leaf_walks = [(place, place + 1) for place in by_length]
        chunks = [(at, min(at + CHUNK, stop)) for first, stop, _ in ordered for at in range(first, stop, CHUNK)]

        height = rounded_up(len(spans), LEAST_SEGMENTS)
        tables = (
            _padded(_linked(ordered), height, 6),
            torch.stack([_padded(inner_walks, height, 2), _padded(leaf_walks, height, 2)]),
            _padded(chunks, _most_chunks(spans[-1].stop, len(spans)), 2),
        )
        forked = len(inner) + sum(spans[index].parent >= 0 for index in leaves)
        span_table, walk_table, chunk_table = (sent(each, device) for each in tables)
        return cls(span_table, walk_table, chunk_table, rounded_up(forked, LEAST_SEGMENTS), sizes)

    def forward(self, inputs: DeltaInputs, finals: FinalStates | None = None) -> tuple[Tensor, Chunks]:
        from packtrain.ops.triton.delta import forward

        return forward(self, inputs, finals)

    def backward(self, inputs: DeltaInputs, chunks: Chunks, grad: Tensor) -> DeltaInputs:
        from packtrain.ops.triton.delta_backward import backward

        return backward(self, inputs, chunks, grad)


def workspace_bytes(sizes: DeltaSizes, tokens: int, segments: int, forks: int) -> int:
    """The backward pass holds each chunk's state and its gradient in bf16, and the forks' buffer in fp32."""
    spans = segments + forks
    forked = rounded_up(min(spans, 3 * forks), LEAST_SEGMENTS)  # a fork makes a parent and two children
    return 4 * math.prod(sizes.state_shape) * (_most_chunks(tokens, spans) + forked)


def _most_chunks(tokens: int, spans: int) -> int:
    return tokens // CHUNK + rounded_up(spans, LEAST_SEGMENTS)


def _linked(spans: Sequence[Span]) -> list[list[int]]:
    """The table of spans."""
    first_child: dict[int, int] = {}
    next_sibling: dict[int, int] = {}
    for place, span in enumerate(spans):
        if span.parent >= 0:
            next_sibling[place] = first_child.get(span.parent, -1)
            first_child[span.parent] = place
    table, chunk = [], 0
    for place, (first, stop, parent) in enumerate(spans):
        table.append([first, stop, chunk, parent, first_child.get(place, -1), next_sibling.get(place, -1)])
        chunk += len(range(first, stop, CHUNK))
    return table


def _padded(rows: Sequence[Sequence[int]], height: int, width: int) -> Tensor:
    table = np.zeros((height, width), np.int32)
    table[: len(rows)] = np.reshape(rows, (-1, width))
    return torch.from_numpy(table)
