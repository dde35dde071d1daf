"""A reward model's data: pairs, each with an optional margin."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from packtrain.batch import Example
from packtrain.data.formats.documents import Document
from packtrain.data.preparation import Prepared, Task, by_label, encode_rows, prepare, store_chunks, tasks_of
from packtrain.data.rows import RowError, column_key
from packtrain.data.sources import Source
from packtrain.data.statistics import DataStatistics
from packtrain.data.store import Chunk, Store, chunk_of
from packtrain.data.tokenize.encoding import Encoder
from packtrain.data.workers import map_in_order, usable_cores
from packtrain.data.workload import blank_example
from packtrain.errors import quoted
from packtrain.methods.data import MethodData, Spec
from packtrain.methods.reward.options import RewardModelOptions
from packtrain.models.classes import Classes

_MARGIN = "margin"
_REWARD = Classes(("reward",), "regression")


class PairData(MethodData):
    kinds = ("causal", "classifier", "encoder")
    splits_examples = False
    options: RewardModelOptions

    def __init__(self, options: RewardModelOptions) -> None:
        super().__init__(options)
        self.margins: dict[Store, NDArray[np.float64]] = {}  # by example, for the sources that have them

    def check_format(self, source: Source) -> None:
        source.require_pairs("reward", "For rows with labels, use classify")

    def model_to_train(self, model: Spec) -> Spec:
        """Any model with one score is trained further, whatever that score is called."""
        own = model.classes
        return model.with_classes(own if own is not None and len(own.names) == 1 else _REWARD)

    def blank(self, max_length: int) -> Example:
        return blank_example(max_length, 2)

    def prepare(self, sources: Sequence[Source], encoder: Encoder) -> list[Prepared]:
        found = []
        for source in sources:
            prepared = None
            if not _has_margin(key for row in source.sample for key in row.fields):
                prepared = prepare(source, encoder, self.options)
            if prepared is None or _has_margin(prepared.summary["ignored_columns"]):  # in a later row
                prepared = self._with_margins(source, encoder)
            found.append(prepared)
            prepared.require_rows("has no pair left", "Give pairs whose sides differ", encoder.max_length)
        return found

    def _with_margins(self, source: Source, encoder: Encoder) -> Prepared:
        """The cache has no place for margins, so such a source is tokenised each time."""
        options = self.options
        margins: list[float] = []

        def encode(task: Task) -> tuple[Chunk, DataStatistics, list[float]]:
            documents, rows, statistics = encode_rows(task, encoder, options, _with_number_as_margin)
            statistics.ignored.discard(_MARGIN)
            kept = [document.columns[_MARGIN] for document, row in zip(documents, rows, strict=True) if row.examples]
            return chunk_of(rows), statistics, kept

        def chunks() -> Iterator[tuple[Chunk, DataStatistics]]:
            workers = options.dataset_num_proc or usable_cores()
            for chunk, statistics, kept in map_in_order(encode, tasks_of(source), workers):
                margins.extend(kept)
                yield chunk, statistics

        prepared = store_chunks(source, chunks(), encoder, options)
        self.margins[prepared.store] = values = np.array(margins, "<f8")
        both = prepared.summary["fingerprint"].encode() + values.tobytes()
        prepared.summary["fingerprint"] = hashlib.sha256(both).hexdigest()
        return prepared


def _has_margin(columns: Iterable[str]) -> bool:
    return _MARGIN in map(column_key, columns)


def _with_number_as_margin(document: Document) -> Document:
    """An empty cell means no margin."""
    others = {key: value for key, value in document.columns.items() if column_key(key) != _MARGIN}
    given = next((value for key, value in document.columns.items() if key not in others), None)
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(margin := 0.0 if given is None or given == "" else float(given)):
            return by_label("drop false", document._replace(columns=others | {_MARGIN: margin}))
    raise RowError(f"{document.place}: its margin is {quoted(given)}. Give a finite number.")
