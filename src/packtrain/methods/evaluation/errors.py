"""Standard errors over rows.

A metric is a ratio of sums, such as loss over tokens, or a smooth function of such ratios, such as F1. To first order
its error is a sum of one independent term for each row, the row's influence. The terms' spread gives the standard
error, clustered by row. The difference of two models has the differences of their terms, which pairs it.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Values = NDArray[np.float64]
RowKeys = NDArray[np.int64]  # a row's source and its number there, as one integer


class Influence(NamedTuple):
    rows: RowKeys  # a row may recur, as when a long document is several examples
    terms: Values

    @classmethod
    def on_ratio(cls, rows: RowKeys, sums: Values, counts: Values) -> Self:
        """On `sums.sum() / counts.sum()`. An entry whose sum is NaN is no part of that."""
        is_known = ~np.isnan(sums)
        return cls(rows[is_known], _deviations(sums[is_known], counts[is_known]))

    @property
    def standard_error(self) -> float:
        """NaN for fewer than two rows."""
        rows, places = np.unique(self.rows, return_inverse=True)
        if len(rows) < 2:
            return math.nan
        return math.sqrt(np.square(np.bincount(places, self.terms)).sum() * len(rows) / (len(rows) - 1))

    def minus(self, other: Self) -> Self:
        return type(self)(np.concatenate([self.rows, other.rows]), np.concatenate([self.terms, -other.terms]))


def derived_influences(
    derive: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]],
    rows: RowKeys,
    sums: Mapping[str, Values],
    counts: Values,
) -> dict[str, Influence]:
    """On the metrics that an objective derives from its means, by the delta method."""
    means = {name: torch.tensor(each.sum(0) / counts.sum(), requires_grad=True) for name, each in sums.items()}
    deviations = [_deviations(each, counts).reshape(len(rows), -1) for each in sums.values()]
    found = {}
    with torch.enable_grad():
        for name, value in derive(means).items():
            slopes = torch.autograd.grad(value, [*means.values()], retain_graph=True, materialize_grads=True)
            # A class that never occurs has a slope of NaN, and no deviation.
            pairs = zip(deviations, slopes, strict=True)
            found[name] = Influence(
                rows, np.sum([each @ slope.nan_to_num().flatten().numpy() for each, slope in pairs], 0)
            )
    return found


def _deviations(sums: Values, counts: Values) -> Values:
    total = counts.sum() or 1
    return np.asarray((sums - np.multiply.outer(counts, sums.sum(0) / total)) / total)
