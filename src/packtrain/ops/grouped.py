"""Grouped matmuls: each token is multiplied by the weights of the experts that it chose, all in one launch.

A *row* is one choice of one token. The rows are sorted by expert, so that each expert's rows are one dense matmul:

    chosen [tokens, top_k]      2 0 | 0 3 | 2 3
    order [rows]                1 2 | | 0 4 | 3 5       each row's place in `chosen`; its token is place // top_k
    offsets [experts + 1]       0    2 2     4     6    where each expert's rows begin

No shape depends on the routing and only the GPU reads `offsets`, so the host never waits, and no token is dropped.
A matmul that starts from the tokens gathers them as it reads. One that ends at the tokens sums each token's rows in a
fixed order. So neither the gathered inputs nor the experts' separate outputs are ever saved.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor

from packtrain.ops import backend
from packtrain.ops.accumulate import add_matmul
from packtrain.ops.matmul import LowRank


class Groups(NamedTuple):
    order: Tensor
    offsets: Tensor
    top_k: int

    @classmethod
    def of(cls, chosen: Tensor, experts: int) -> Self:
        ids, order = chosen.flatten().to(torch.int16).sort(stable=True)  # short keys take fewer radix passes
        firsts = torch.arange(experts + 1, dtype=ids.dtype, device=ids.device)
        return cls(order, torch.searchsorted(ids, firsts, out_int32=True), chosen.shape[1])

    def spans(self) -> Iterator[tuple[int, slice]]:
        """The experts that have rows, for the reference implementations. It waits for the GPU."""
        offsets = [] if self.offsets.is_meta else self.offsets.tolist()
        return ((expert, slice(*rows)) for expert, rows in enumerate(pairwise(offsets)) if rows[0] < rows[1])

    def of_experts(self, experts: slice) -> "Groups":
        """Only those experts, numbered from 0. Their rows stay where they are."""
        return self._replace(offsets=self.offsets[experts.start : experts.stop + 1])

    def gathered(self, by_token: Tensor) -> Tensor:
        return by_token[self.order // self.top_k]


class Fp8Scales(NamedTuple):
    left: Tensor  # one for each row of the left factor
    right: Tensor  # [experts]
    dtype: torch.dtype  # of the result


class Terms(NamedTuple):
    """What `grouped_matmul` applies to the product of its two factors."""

    scale: float
    low_rank: LowRank | None
    bias: Tensor | None
    fp8_scales: Fp8Scales | None


def grouped_matmul(
    left: Tensor,
    right: Tensor | Iterable[Tensor],
    groups: Groups,
    *,
    from_tokens: bool = False,
    to_tokens: bool = False,
    scale: float = 1.0,
    low_rank: LowRank | None = None,
    bias: Tensor | None = None,
    fp8_scales: Fp8Scales | None = None,
) -> Tensor:
    """For each row, `scale * left @ right[expert] + low_rank.left @ low_rank.right[expert] + bias[expert]`.

    left [rows or tokens, depth] is contiguous, and right [experts, depth, columns] may have any strides. Only the
    experts that have rows are read. `right` may also come a few experts at a time, which takes a launch for each part.
    The result is [rows, columns], or summed to [tokens, columns].
    """
    out, experts = None, slice(0, 0)
    for part in [right] if isinstance(right, Tensor) else right:
        if out is None:
            dtype = left.dtype if fp8_scales is None else fp8_scales.dtype
            out = left.new_empty(len(groups.order), part.shape[2], dtype=dtype)
        experts = slice(experts.stop, experts.stop + len(part))
        terms = Terms(
            scale,
            low_rank and low_rank._replace(right=low_rank.right[experts]),
            None if bias is None else bias[experts],
            fp8_scales and fp8_scales._replace(right=fp8_scales.right[experts]),
        )
        multiply = _reference
        if backend.uses_triton(out):
            from packtrain.ops.triton import grouped

            multiply = grouped.matmul
        multiply(left, part, out, groups.of_experts(experts), from_tokens, to_tokens, terms)
    assert out is not None
    return out.unflatten(0, (-1, groups.top_k)).sum(1) if to_tokens else out


def _reference(
    left: Tensor, right: Tensor, out: Tensor, groups: Groups, from_tokens: bool, to_tokens: bool, terms: Terms
) -> None:
    scale, low_rank, bias, fp8_scales = terms
    if fp8_scales is not None:
        left = left.float() * fp8_scales.left[:, None]
    left = groups.gathered(left) if from_tokens else left
    for expert, rows in groups.spans():
        weight = right[expert] if fp8_scales is None else right[expert].float() * fp8_scales.right[expert]
        result = scale * (left[rows] @ weight)
        if low_rank is not None:
            result = result + low_rank.left[rows] @ low_rank.right[expert]
        out[groups.order[rows] if to_tokens else rows] = (result if bias is None else result + bias[expert]).to(out)


def add_weight_grads(
    sums: Tensor, by_row: Tensor, other: Tensor, groups: Groups, *, other_by_token: bool, overwrite: bool = False
) -> None:
    """`sums[expert] += by_row.T @ other` over each expert's rows. With `overwrite`, one that has none gets zeros.

    sums [experts, width of `by_row`, width of `other`] may have any strides. The factors are contiguous.
    """
    if backend.uses_triton(by_row):
        from packtrain.ops.triton import grouped

        grouped.add_weight_grads(sums, by_row, other, groups, other_by_token, overwrite)
        return
    if overwrite:
        sums.zero_()
    other = groups.gathered(other) if other_by_token else other
    for expert, rows in groups.spans():
        add_matmul(sums[expert], by_row[rows].T, other[rows])
