"""A shuffle that is computed, not stored: any position's value is known at once, for a corpus of any size.

Stored runs resume on these orders, so they must never change.
"""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 8


def shuffled(positions: NDArray[np.int64], count: int, *key: int | str) -> NDArray[np.int64]:
    """The values at `positions` in the permutation of range(count) that `key` decides.

    A Feistel network permutes the smallest square that holds `count`. A value outside the range goes through it again.
    """
    side = np.uint64(math.isqrt(max(count - 1, 1)) + 1)
    round_keys = np.frombuffer(hashlib.shake_128(" ".join(map(str, key)).encode()).digest(8 * _ROUNDS), "<u8")
    values, outside = positions.astype(np.uint64), np.arange(len(positions))
    while len(outside):
        left, right = np.divmod(values[outside], side)
        for round_key in round_keys:
            left, right = right, (left + _mixed(right + round_key) % side) % side
        values[outside] = left * side + right
        outside = outside[values[outside] >= count]
    return values.astype(np.int64)


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
