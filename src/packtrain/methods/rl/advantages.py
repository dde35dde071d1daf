"""From rewards to advantages: how much better each completion is than the others of its group."""

import numpy as np
from numpy.typing import NDArray

_EPSILON = 1e-4  # added to a standard deviation, as in TRL
_ROUNDING = 1e-14  # of a sum in fp64; a reward so near its group's mean gets no advantage, and so no sign


def known_std(values: NDArray[np.float64]) -> float:
    """The sample standard deviation of the values that are not NaN."""
    known = values[~np.isnan(values)]
    return float(known.std(ddof=1)) if len(known) > 1 else np.nan


def group_means(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """Of the known values along axis 1, or NaN. Equal values are exactly their mean, whatever a sum would round to."""
    means = np.nansum(rewards, 1, keepdims=True) / np.maximum((~np.isnan(rewards)).sum(1, keepdims=True), 1)
    lowest, highest = (extreme.reduce(rewards, 1, keepdims=True) for extreme in (np.fmin, np.fmax))
    return np.asarray(means.clip(lowest, highest))


def with_gaps_filled(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """[groups, completions, functions]. A NaN becomes the function's mean in the group, which gives no advantage."""
    return np.where(np.isnan(rewards), group_means(rewards), rewards)


def advantages_of(rewards: NDArray[np.float64], scale: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """[groups, completions] -> their advantages, and each group's standard deviation. A NaN reward gets 0."""
    deviations = np.array([known_std(rewards if scale == "batch" else group) for group in rewards])
    divisors = 1 if scale == "none" else deviations[:, None] + _EPSILON
    means = group_means(rewards)
    gains = np.where(np.isclose(rewards, means, rtol=_ROUNDING, atol=0), 0, rewards - means)
    return np.nan_to_num(gains / divisors), deviations
