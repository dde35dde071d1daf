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
    """Encodes all at once. Zeros fill each part up to whole groups of 3 bytes, and then give way to its `=` signs."""
    kind = np.dtype(dtype).newbyteorder("<")
    given = np.concatenate([array for array in arrays if len(array)] or [np.zeros(0, kind)])
    values = given.astype(kind)
    if dtype in INTEGER_TYPES and (values != given).any():
        raise ValueError(f"{given[values != given][0]} does not fit in {dtype}.")
    sizes = np.array([len(array) * kind.itemsize for array in arrays], np.int64)
    gaps = -sizes % 3
    filled = np.insert(values.view(np.uint8), np.repeat(sizes.cumsum(), gaps), 0)
    text, ends = base64.b64encode(filled.data).decode(), (sizes + gaps).cumsum() // 3 * 4
    return [
        {"dtype": dtype, "base64": text[start : end - gap] + "=" * gap}
        for start, end, gap in zip([0, *ends.tolist()], ends.tolist(), gaps.tolist(), strict=False)
    ]


def unpacked(content: object, dtype: str) -> NDArray[Any]:
    """From bytes or base64. Raises ValueError for anything else."""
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
