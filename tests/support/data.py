"""Short ways from data to rows, documents and examples."""

import tempfile
from importlib.metadata import distribution
from itertools import groupby
from pathlib import Path

from packtrain.config.commands import InspectOptions
from packtrain.config.parsing import parse
from packtrain.data.cache import cached
from packtrain.data.corpus import Corpus, prepare_all
from packtrain.data.preparation import Prepared
from packtrain.data.rows import RowError
from packtrain.data.sources import open_sources
from packtrain.data.statistics import DataStatistics
from packtrain.data.store import StoreWriter, chunk_of
from packtrain.data.tokenize.encoding import Encoded, Encoder
from tests.support import tiny


def trl_templates():
    """Found without importing trl."""
    return sorted(Path(distribution("trl").locate_file("trl/chat_templates")).glob("*.jinja"))


def trl_template(name):
    return next(path for path in trl_templates() if path.stem == name)


def options_of(data, **options):
    return parse(InspectOptions, {"model": "none", "data": data, **options})


def source_of(data, **options):
    ((source,), _) = open_sources(options_of(data, **options))
    return source


def rows_with_formats(data, **options):
    for row, format in source_of(data, **options).rows():
        if isinstance(row, RowError):
            raise row
        yield row, format


def rows_of(data, **options):
    return [row.fields for row, _ in rows_with_formats(data, **options)]


def documents_of(data, **options):
    return [format.read(row) for row, format in rows_with_formats(data, **options)]


def sides_of(data, **options):
    return [document.sides for document in documents_of(data, **options)]


def prepare(data, tokenizer=None, max_length=512, **options):
    tokenizer, settings = tokenizer or tiny.tokenizer(), options_of(data, **options)
    prepared = prepare_all(
        open_sources(settings)[0], Encoder(tokenizer, settings, max_length, len(tokenizer)), settings
    )
    return prepared[0] if len(prepared) == 1 else prepared


def stretches(sequence, tokenizer):
    """(scored, text) for each stretch of tokens."""
    groups = groupby(zip(sequence.tokens.tolist(), sequence.weights, strict=True), key=lambda pair: pair[1] > 0)
    return [(scored, tokenizer.decode([token for token, _ in pairs])) for scored, pairs in groups]


def shown(row, tokenizer=None, max_length=512, **options):
    """Each sequence as text, with the scored stretches in brackets."""
    tokenizer = tokenizer or tiny.tokenizer()
    return [
        "".join(f"«{text}»" if scored else text for scored, text in stretches(sequence, tokenizer))
        for example in prepare([row], tokenizer, max_length, **options).store
        for sequence in example.sequences
    ]


def plain(example):
    """An example as something that compares and hashes."""
    return tuple((tuple(tokens.tolist()), tuple(weights.tolist())) for tokens, weights in example.sequences)


def stored(rows):
    """`rows` are examples, or tuples of those that one row was split into."""

    def build(files):
        encoded = [Encoded(row if isinstance(row, tuple) else (row,)) for row in rows]
        StoreWriter(files).add(chunk_of(encoded))
        statistics = DataStatistics()
        for row in encoded:
            statistics.add_row(row)
        return statistics.summary()

    with tempfile.TemporaryDirectory() as folder:
        return Prepared("the data", *cached(Path(folder), None, build))


def corpus_of(*sources, seed=0, **options):
    return Corpus([stored(rows) for rows in sources], seed, **options)
