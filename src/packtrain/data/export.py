"""Writes one epoch as packed MDS shards.

Each sequence is written whole, as a document with its labels, so any reader of packed rows gets correct data.
`tree_sizes` says which documents belong together, and packtrain finds their shared prefixes again.
"""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packtrain.batch import Example
from packtrain.config.training import StepOptions
from packtrain.data.corpus import Corpus
from packtrain.data.formats.tokenised import IGNORED_LABEL
from packtrain.data.packing import pack
from packtrain.data.readers.locations import Location
from packtrain.data.readers.mds import write_shards
from packtrain.data.steps import StepPlan
from packtrain.data.tokenize.encoding import VocabularyHash
from packtrain.errors import UsageError
from packtrain.storage.files import refusing_os_errors
from packtrain.storage.writing import is_vacant, new_folder

_COLUMNS = dict.fromkeys(("input_ids", "position_ids", "seq_lengths", "tree_sizes"), "uint32")
_COLUMNS |= {"labels": "int32", "stop_tokens": "uint32", "vocabulary_hash": "uint32", "vocabulary_bound": "uint32"}
_ROWS_PACKED_AT_ONCE = 128

_Sample = dict[str, NDArray[Any]]


def check_is_free(target: Location) -> None:
    if not (is_vacant(Path(target.path)) if target.is_local else target.is_vacant()):
        raise UsageError(f"{target.name} exists, and is not an empty folder. Choose another for --export.")


def export(
    corpus: Corpus, target: Location, row_tokens: int, stops: Sequence[int], vocabulary: VocabularyHash, *, pairs: bool
) -> int:
    """Writes the shards and returns the number of rows. Each preference pair gets a row of its own."""
    columns = _COLUMNS | {"rejected_documents": "uint32"} if pairs else _COLUMNS
    rows = _pairs(corpus) if pairs else _packed(corpus, row_tokens)
    samples = (row | {"stop_tokens": np.array(stops)} | _hashed(row, vocabulary) for row in rows)
    with refusing_os_errors(f"{target.name} cannot be written", "Choose another for --export."):
        if target.is_local:
            with new_folder(Path(target.path).resolve()) as folder:
                return write_shards(folder, columns, samples)
        with target.writing_to_cache(), tempfile.TemporaryDirectory(dir=target.cache) as temporary:
            count = write_shards(Path(temporary), columns, samples)
            for file in sorted(Path(temporary).iterdir(), reverse=True):  # the index last, as a sign that all are there
                target.upload(file)
            return count


def _packed(corpus: Corpus, row_tokens: int) -> Iterator[_Sample]:
    plan = StepPlan(corpus, StepOptions(batch_tokens=_ROWS_PACKED_AT_ONCE * row_tokens, num_train_epochs=1))
    for number in range(1, plan.total + 1):
        (rows,) = pack(plan[number].examples, row_tokens, split=False)
        yield from (_sample(Example.joined([tree.example for tree in row])) for row in rows)


def _pairs(corpus: Corpus) -> Iterator[_Sample]:
    for store, index in corpus.indices(0, 0, len(corpus)):
        yield _sample(store[index]) | {"rejected_documents": np.array([store.rejected(index)])}


def _hashed(row: _Sample, vocabulary: VocabularyHash) -> _Sample:
    bound = int(row["input_ids"].max()) + 1
    return {"vocabulary_hash": np.array([vocabulary.below(bound)]), "vocabulary_bound": np.array([bound])}


def _sample(example: Example) -> _Sample:
    ids, weights = (np.concatenate(column) for column in zip(*example.sequences, strict=True))
    lengths = [len(sequence.tokens) for sequence in example.sequences]
    roots = [index for index, segment in enumerate(example.segments) if segment.parent < 0]
    return {
        "input_ids": ids,
        "labels": np.where(weights != 0, ids, IGNORED_LABEL),
        "position_ids": np.concatenate([np.arange(length) for length in lengths]),
        "seq_lengths": np.array(lengths),
        "tree_sizes": np.diff([*roots, len(lengths)]),
    }
