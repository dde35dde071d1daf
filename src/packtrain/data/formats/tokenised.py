"""Rows that are already token ids, with their masks and the borders of their documents."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packtrain.data.arrays import INTEGER_TYPES, unpacked
from packtrain.data.formats.documents import Tokens
from packtrain.data.formats.fields import Fields, decoded
from packtrain.data.formats.names import LENGTHS, MASKS
from packtrain.errors import quoted
from packtrain.wording import counted

IGNORED_LABEL = -100
MOST_DOCUMENTS_IN_A_TREE = 1024  # each is compared with all those before it

Integers = NDArray[np.int64]


def read_tokens(fields: Fields, *, paired: bool) -> tuple[Tokens, ...]:
    """Reads a row of token ids. In a pair, the last `rejected_documents` are the rejected side."""
    ids = _integers(fields, fields.first_of("input_ids"))
    real, lengths = _documents(fields, len(ids))
    ids, scored = ids[real], _scored(fields, ids, real)[real]
    if len(ids) and ids.min() < 0:
        raise fields.error("input_ids", f"holds {ids.min()}, which is no token", "Mask tokens in labels instead")
    stops = tuple(_integers(fields, "stop_tokens").tolist())
    stored = next(iter(_integers(fields, "vocabulary_hash").tolist()), None)
    vocabulary = stored, int(_integers(fields, "vocabulary_bound").sum())
    trees = _integers(fields, "tree_sizes") if fields.is_set("tree_sizes") else np.ones(len(lengths), np.int64)
    if trees.sum() != len(lengths) or (trees < 1).any() or (trees > len(lengths)).any():
        raise fields.error("tree_sizes", f"does not add up to the row's {counted(len(lengths), 'document')}")
    if not paired:
        _check_tree(fields, "tree_sizes", trees.max(initial=0))
        return (Tokens(ids, scored, lengths, tuple(trees.tolist()), stops, *vocabulary),)
    chosen = len(lengths) - int(_integers(fields, "rejected_documents").sum())
    if not 0 < chosen < len(lengths):
        raise fields.error("rejected_documents", "leaves a side of the pair empty")
    _check_tree(fields, "rejected_documents", len(lengths))
    sides = (slice(sum(lengths[:chosen])), lengths[:chosen]), (slice(sum(lengths[:chosen]), None), lengths[chosen:])
    return tuple(Tokens(ids[span], scored[span], some, (len(some),), stops, *vocabulary) for span, some in sides)


def _check_tree(fields: Fields, name: str, documents: int) -> None:
    if documents > MOST_DOCUMENTS_IN_A_TREE:
        raise fields.error(name, f"puts {documents} documents in one tree, and the limit is {MOST_DOCUMENTS_IN_A_TREE}")


def _documents(fields: Fields, count: int) -> tuple[NDArray[np.bool_], tuple[int, ...]]:
    """Which tokens are not padding, and the lengths of the documents among them."""
    real = np.ones(count, bool)
    borders = None
    stated = next((name for name in LENGTHS if fields.is_set(name)), None)
    if fields.is_set("attention_mask"):
        mask = _integers(fields, "attention_mask")
        if len(mask) != count or (mask.sum() == count and mask[0] > 1):
            stated = stated or "attention_mask"
        elif mask.min() < 0:
            raise fields.error("attention_mask", "holds a negative number")
        elif (real := mask > 0).any() and mask.max() > 1:  # it numbers the documents
            borders = np.diff(mask[real]) != 0
    total = int(real.sum())
    positions = _integers(fields, "position_ids", count)[real] if fields.is_set("position_ids") else None
    if stated:
        lengths = _integers(fields, stated)
        if (lengths < 0).any() or (lengths > total).any() or lengths.sum() != total:
            problem = f"holds lengths that add up to {lengths.sum()}, and the row has {counted(total, 'token')}"
            raise fields.error(stated, problem)
        return real, tuple(lengths[lengths > 0].tolist())
    if borders is None and positions is not None:
        borders = np.diff(positions) != 1
    starts = [] if borders is None else (np.flatnonzero(borders) + 1).tolist()
    return real, tuple(end - start for start, end in pairwise([0, *starts, total]) if end > start)


def _scored(fields: Fields, ids: Integers, real: NDArray[np.bool_]) -> NDArray[np.bool_]:
    scored = np.ones(len(ids), bool)
    if fields.is_set("labels"):
        labels = _integers(fields, "labels", len(ids))
        scored = (labels != IGNORED_LABEL) & (labels != 2**32 + IGNORED_LABEL)  # as an unsigned column holds it
        if len(wrong := np.flatnonzero(scored & real & (labels != ids))):
            raise fields.error(
                f"labels[{wrong[0]}]",
                f"is {labels[wrong[0]]}, and the token there is {ids[wrong[0]]}",
                f"A label is its own token or {IGNORED_LABEL}; do not shift them",
            )
    for name in filter(fields.is_set, MASKS):
        mask = _integers(fields, name, len(ids))
        if ((mask != 0) & (mask != 1)).any():
            raise fields.error(name, "must hold only 0 and 1")
        scored &= mask == 1
    return scored


def _integers(fields: Fields, name: str, count: int | None = None) -> Integers:
    value = decoded(fields.get(name)) if fields.is_set(name) else []
    if isinstance(value, Mapping):
        holder = Fields(value, fields.place, f"{name}.")
        value = _unpacked(
            fields, name, holder.get(holder.first_of("base64", "data")), holder.first_text("dtype", "type")
        )
    elif isinstance(value, str | bytes):
        value = _unpacked(fields, name, value, fields.first_text(f"{name}_dtype", "dtype"))
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, OverflowError):
        array = np.array(None)
    if array.ndim == 2 and len(array) == 1:  # as a tokenizer returns tensors
        array = array[0]
    is_whole = array.dtype.kind in "iub" or (array.dtype.kind == "f" and np.isin(array, (0, 1)).all())
    if array.ndim != 1 or not is_whole:
        raise fields.error(name, f"must be a list of whole numbers, not {quoted(fields.get(name))}")
    if count is not None and len(array) != count:
        raise fields.error(name, f"has {counted(len(array), 'entry', 'entries')}, and input_ids has {count}")
    return array.astype(np.int64)


def _unpacked(fields: Fields, name: str, value: Any, dtype: str) -> NDArray[Any]:
    if dtype.lower() not in INTEGER_TYPES:
        raise fields.error(
            name,
            f"is not a list, and its type is {repr(dtype[:20]) if dtype else 'not stated'}",
            f"For base64 or bytes, name an integer type in a 'dtype' column, or add --columns {name}={name}:uint32",
        )
    try:
        return unpacked(value, dtype.lower())
    except ValueError:
        raise fields.error(name, f"is not a whole number of {dtype} values in base64") from None
