"""Inputs whose shapes are known. Opening one reads only its first rows and needs no model, so mistakes show at once."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from packtrain.config.data import DataOptions
from packtrain.data.cache import cache_folder
from packtrain.data.reading.containers import Hints
from packtrain.data.reading.inputs import Input, inputs_in, open_input
from packtrain.data.rows import Row, RowError, Rows, checked_row
from packtrain.data.shapes.advice import advice
from packtrain.data.shapes.columns import Column, parse_columns
from packtrain.data.shapes.detection import detect_shape
from packtrain.data.shapes.documents import Document
from packtrain.data.shapes.names import NAMES
from packtrain.data.shapes.prompts import detect_prompts
from packtrain.data.shapes.shape import Kind, Shape
from packtrain.errors import UsageError, quoted

logger = logging.getLogger(__name__)

_SAMPLE_ROWS, _SAMPLE_SIZE = 1000, 2**23


class ShapedRow(NamedTuple):
    row: Row
    shape: Shape


class Source:
    def __init__(self, given: Input, columns: Sequence[Column], *, skip_bad_rows: bool, prompts: bool = False) -> None:
        self.input, self.name = given, given.name
        self._columns, self._skip_bad_rows = columns, skip_bad_rows
        self._detect = detect_prompts if prompts else detect_shape
        for stream in given.streams:
            self.sample = [row for row in self._first_rows(stream()) if isinstance(row, Row)]
            if self.sample:
                break
        else:
            raise UsageError(f"{self.name} is empty. Give data with at least one row.")

    @cached_property
    def shape(self) -> Shape:
        return self._shape_of(self.sample)

    def require(self, job: str, *kinds: Kind) -> None:
        if self.shape.kind in kinds:
            return
        if self.shape.kind == "prompts":
            raise UsageError(f"{self.name} holds prompts without answers, which {job} needs. {advice(self.sample)}.")
        target = "completion" if self.shape.prompt else "text" if self.shape.raw else "messages"
        side = f"{target}={self.shape.answers[0]}" if self.shape.answers else None
        remedy = f"To take the preferred side alone, add --columns {side}" if side else "Give data with single answers"
        raise UsageError(f"{self.name} holds preference pairs, which {job} does not take. {remedy}, or use dpo.")

    def rows(self) -> Iterator[ShapedRow | RowError]:
        """Each file has a shape of its own, but pairs, prompts and answers do not mix."""
        for stream in self.input.streams:
            first = self._first_rows(rest := stream())
            sample = [row for row in first if isinstance(row, Row)]
            shape = self._shape_of(sample) if sample else self.shape
            if shape.kind != self.shape.kind:
                raise UsageError(
                    f"{sample[0].place}: this file holds {shape.name}, and an earlier one {self.shape.name}. Give "
                    "files of one kind."
                )
            yield from (ShapedRow(row, shape) if isinstance(row, Row) else row for row in chain(first, rest))

    def _first_rows(self, rows: Rows) -> list[Row | RowError]:
        first: list[Row | RowError] = []
        size = 0
        for row in rows:
            if isinstance(row, RowError) and not self._skip_bad_rows:
                raise refusal_of(row)
            first.append(row)
            if len(first) == _SAMPLE_ROWS or (size := size + getattr(row, "size", 0)) > _SAMPLE_SIZE:
                break
        if first and not any(isinstance(row, Row) for row in first):
            raise UsageError(f"{first[0]} None of the file's first {len(first)} rows can be read.")
        return first

    def _shape_of(self, sample: list[Row]) -> Shape:
        return self._detect(sample, self._columns, sample[0].place.rpartition(", ")[0])


def read_document(value: object, place: str) -> Document:
    """A row on its own, in any shape."""
    if isinstance(row := checked_row(value, place, 0), RowError):
        raise row
    return detect_shape([row], (), place).read(row)


def refusal_of(error: RowError) -> UsageError:
    return UsageError(f"{error} --skip-bad-rows skips and counts such rows.")


def open_sources(
    options: DataOptions, eval_data: object = None, *, prompts: bool = False
) -> tuple[list[Source], list[Source]]:
    """The sources of `--data`, and those of `--eval-data`. With `prompts`, rows give only their prompts."""
    columns = parse_columns(options.columns, NAMES)
    named = [column for column in columns if not column.is_position]
    hints = Hints(NAMES.union(*(column.roots for column in named)), len(named) < len(columns), options.encoding)
    cache = cache_folder(options.cache_dir)
    given = inputs_in(options.data)
    if options.data_weights and len(options.data_weights) != len(given):
        raise UsageError(
            f"--data-weights has {len(options.data_weights)} weights for {len(given)} sources. Give one each."
        )
    inputs = [open_input(each, hints, cache, ("train",)) for each in given]
    if eval_data is not None:
        inputs += [open_input(each, hints, cache, ("validation", "test")) for each in inputs_in(eval_data)]

    sources = [Source(each, columns, skip_bad_rows=options.skip_bad_rows, prompts=prompts) for each in inputs]
    for column in columns:  # before the shapes, which a misspelt column would leave unknown
        if not any(column.is_in(source.sample) for source in sources):
            raise UsageError(
                f"{sources[0].name} has no column {quoted(column.path or column.target)}, which --columns names. "
                f"{advice(sources[0].sample)}."
            )
    for source in sources:
        if source.shape.kind != sources[0].shape.kind:
            raise UsageError(
                f"{source.name} holds {source.shape.name}, and {sources[0].name} {sources[0].shape.name}. Give sources "
                "of one kind."
            )
    trained = {each.identity() for each in inputs[: len(given)]} - {None} if eval_data is not None else set()
    for each in inputs[len(given) :]:
        if each.identity() in trained:
            logger.warning("%s is also the training data, so its loss says nothing about unseen rows.", each.name)
    return sources[: len(given)], sources[len(given) :]
