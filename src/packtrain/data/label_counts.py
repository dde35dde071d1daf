"""Counts the labels of a classifier's data. That needs no model, and decides the head before anything is tokenised."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from packtrain.config.data import DataOptions
from packtrain.data.cache import cache_folder, cached
from packtrain.data.formats.labelled import LabelledFormat, labelled_advice
from packtrain.data.formats.labels import Label
from packtrain.data.rows import RowError
from packtrain.data.sources import Source
from packtrain.errors import UsageError

_MOST_LABELS = 200_000  # different ones, of a source; only numbers and lists come near it


class LabelCounts(NamedTuple):
    name: str  # of the sources
    labels: Counter[Label]  # how many rows have each
    places: dict[Label, str]  # the first of those rows
    declared: tuple[str, ...]  # the classes that `datasets` lists, if any


def count_labels(sources: Sequence[Source], options: DataOptions) -> LabelCounts:
    labels: Counter[Label] = Counter()
    places: dict[Label, str] = {}
    declared: dict[str, None] = {}
    for source in sources:
        identity = source.input.identity()
        key = identity and repr(("labels", identity, options.columns, options.encoding, options.skip_bad_rows))
        _, found = cached(cache_folder(options.cache_dir), key, partial(_counted, source, options))
        if not found["labels"]:
            raise UsageError(f"{source.name}: no row has a text and a label. {labelled_advice(source.sample)}.")
        for written, count, place in found["labels"]:
            label = written if isinstance(written, str) else tuple(written)
            labels[label] += count
            places.setdefault(label, place)
        declared |= dict.fromkeys(found["declared"])
    return LabelCounts(", ".join(source.name for source in sources), labels, places, tuple(declared))


def _counted(source: Source, options: DataOptions, _tables: object) -> dict[str, Any]:
    """The summary of a cache entry that has no tokens."""
    counts: Counter[Label] = Counter()
    places: dict[Label, str] = {}
    declared: dict[str, None] = {}
    names: set[str] = set()
    for row, format in source.rows():
        assert isinstance(format, LabelledFormat)
        try:
            if isinstance(row, RowError):
                raise row
            document = format.read(row)
        except RowError as error:
            if not options.skip_bad_rows:
                raise error.as_fatal() from None
            continue
        if (label := document.target) is None or document.dropped:
            continue
        if label not in counts:
            declared |= dict.fromkeys(format.class_names)
            # Past the limit, only a list that brings a new class still matters.
            if len(counts) >= _MOST_LABELS and (isinstance(label, str) or names.issuperset(label)):
                continue
            names.update(label if isinstance(label, tuple) else ())
            places[label] = row.place
        counts[label] += 1
    labels = [(label, count, places[label]) for label, count in counts.items()]
    return {"labels": labels, "declared": list(declared), "dropped": {}}
