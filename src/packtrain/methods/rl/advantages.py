"""From rewards to advantages: how much better each completion is than the others of its group."""

import numpy as np
from numpy.typing import NDArray

_EPSILON = 1e-4  # added to a standard deviation, as in TRL


def known_std(values: NDArray[np.float64]) -> float:
    """The sample standard deviation of the values that are not NaN."""
    known = values[~np.isnan(values)]
    return float(known.std(ddof=1)) if len(known) > 1 else np.nan


def advantages_of(rewards: NDArray[np.float64], scale: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """[groups, completions] -> their advantages, and each group's standard deviation. A NaN reward gets 0."""
    means = np.nansum(rewards, 1) / np.maximum((~np.isnan(rewards)).sum(1), 1)
    deviations = np.array([known_std(rewards if scale == "batch" else group) for group in rewards])
    divisors = 1 if scale == "none" else deviations[:, None] + _EPSILON
    return np.nan_to_num((rewards - means[:, None]) / divisors), deviations
