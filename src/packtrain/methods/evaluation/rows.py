"""The rows that are evaluated: their sources' names in metrics, their fingerprint, and their prompts."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packtrain.data.corpus import Indices, Selection
from packtrain.data.preparation import Prepared
from packtrain.data.readers.containers import without_extension
from packtrain.data.readers.inputs import recorded
from packtrain.data.sources import Source

_ROW_BITS = 40
_TAKEN = ("auxiliary", "mean", "min", "max")  # as in eval_auxiliary_loss and eval_mean_reward


class Part(NamedTuple):
    """What one source gives to an evaluation."""

    name: str  # in metrics
    source: Source
    prepared: Prepared
    indices: Indices  # of its examples, ascending

    @property
    def rows(self) -> NDArray[np.int64]:
        """The number of each example's row."""
        return self.prepared.store.rows_of(self.indices)


class EvaluatedRows:
    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.selection = Selection((part.prepared.store, part.indices) for part in parts)

    @classmethod
    def of(cls, selection: Selection, sources: Sequence[tuple[Source, Prepared]]) -> "EvaluatedRows":
        by_store = {prepared.store: (source, prepared) for source, prepared in sources}
        found = [(*by_store[store], np.asarray(indices)) for store, indices in selection.parts if len(indices)]
        names = metric_names([source.name for source, _, _ in found])
        return cls([Part(name, *each) for name, each in zip(names, found, strict=True)])

    def __bool__(self) -> bool:
        return bool(self.parts)

    def first(self, most: int) -> "EvaluatedRows":
        """At most so many examples of each source."""
        return EvaluatedRows([part._replace(indices=part.indices[:most]) for part in self.parts])

    @property
    def keys(self) -> NDArray[np.int64]:
        """For each example, a number that stands for its row under any tokenizer."""
        keys = (row_keys(number, part.rows) for number, part in enumerate(self.parts))
        return np.concatenate([np.zeros(0, np.int64), *keys])

    def by_source(self, keys: NDArray[np.int64]) -> Iterator[tuple[str, NDArray[np.bool_]]]:
        """Yields each source's name and which of the `keys` are its rows. A source that is alone needs no metrics."""
        if len(self.parts) > 1:
            yield from ((part.name, keys >> _ROW_BITS == number) for number, part in enumerate(self.parts))

    @property
    def summary(self) -> dict[str, Any]:
        """`evaluation` in run.json. A resumed run compares the fingerprint, so it must be the same in every release."""
        digest = hashlib.sha256()
        for part in self.parts:
            digest.update(part.prepared.summary["fingerprint"].encode() + part.indices.astype("<i8").tobytes())
        names = [part.name for part in self.parts]
        return {"fingerprint": digest.hexdigest(), "rows": len(np.unique(self.keys)), "sources": names}


def row_keys(source: int, rows: NDArray[np.int64]) -> NDArray[np.int64]:
    return rows + (source << _ROW_BITS)


def metric_names(locations: Sequence[str]) -> list[str]:
    """Metrics are published with a model, so a source goes by the last word of its location, with any split."""
    names: list[str] = []
    for location in locations:
        *folders, last = recorded(location).partition("?")[0].split("/")
        file, _, split = last.partition(":")
        candidates = (re.findall(r"[^\W_]+", each) for each in (without_extension(file), *reversed(folders), "data"))
        name = "_".join([*next(filter(None, candidates)), *re.findall(r"[^\W_]+", split)]).lower()
        numbered = (f"{name}_{number}" if number > 1 else name for number in count(1))
        names.append(next(each for each in numbered if each not in (*names, *_TAKEN)))
    return names
