"""Arrays as little-endian base64, which is compact in JSON and keeps every bit of a float."""

import base64
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

INTEGER_TYPES = tuple(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("u", ""))
FLOAT_TYPES = ("float16", "float32", "float64")


def packed(arrays: Sequence[NDArray[Any]], dtype: str) -> list[dict[str, str]]:
    """Each array as `{"dtype": ..., "base64": ...}`. Raises ValueError for an integer that does not fit."""
    results = []
    for array in arrays:
        values = array.astype(np.dtype(dtype).newbyteorder("<"))
        if dtype in INTEGER_TYPES and (values != array).any():
            raise ValueError(f"{array[values != array][0]} does not fit in {dtype}.")
        results.append({"dtype": dtype, "base64": base64.b64encode(values.tobytes()).decode()})
    return results


def unpacked(content: object, dtype: str) -> NDArray[Any]:
    """Decodes an array from bytes or base64. Raises ValueError for anything else."""
    if isinstance(content, str):
        content = base64.b64decode("".join(content.split()), validate=True)
    if not isinstance(content, bytes) or dtype not in INTEGER_TYPES + FLOAT_TYPES:
        raise ValueError(f"It is not an array of {dtype}.")
    return np.frombuffer(content, np.dtype(dtype).newbyteorder("<"))


def as_list(value: Any) -> Any:
    """An array, packed or not, as a list. Any other value stays as it is."""
    if isinstance(value, Mapping) and value.keys() in ({"dtype", "base64"}, {"dtype", "data"}):
        with suppress(ValueError):
            value = unpacked(value.get("base64", value.get("data")), str(value["dtype"]).lower())
    return value.tolist() if isinstance(value, np.ndarray) else value
