"""Opens the data and recognises its format. That reads only the first rows and needs no model, so it fails early."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, product, zip_longest
from pathlib import Path

from packtrain.config.data import DataOptions
from packtrain.data.cache import cache_folder
from packtrain.data.formats.advice import advice, refusal
from packtrain.data.formats.columns import Column, parse_columns
from packtrain.data.formats.detection import UnclearFormat, format_of
from packtrain.data.formats.documents import LOCAL_FILES, Document, ImageAccess
from packtrain.data.formats.format import Format, Kind
from packtrain.data.formats.labelled import COLUMNS, labelled_advice, labelled_format_of
from packtrain.data.formats.names import ANSWERS, NAMES, SIDES
from packtrain.data.formats.prompts import prompt_format_of, task_format_of
from packtrain.data.readers.inputs import HeldOut, Input, inputs_in, open_input
from packtrain.data.readers.locations import File, is_url
from packtrain.data.rows import Hints, Row, RowError, Rows, checked_row, column_key
from packtrain.errors import UsageError, quoted
from packtrain.wording import counted

_SAMPLE_ROWS, _SAMPLE_SIZE = 1000, 2**23  # the most that is read to recognise a format
_PAIR_FORMATS = (
    "chosen and rejected columns, as text or messages, after an optional prompt, conversations or instruction column; "
    "or OpenAI's input, preferred_output and non_preferred_output"
)


class Source:
    known = NAMES  # the columns that mark a table's header
    is_labelled = False  # as in `Hints`

    def __init__(
        self,
        given: Input,
        columns: Sequence[Column],
        *,
        skip_bad_rows: bool,
        prompts: bool = False,
        images: ImageAccess = LOCAL_FILES,
    ) -> None:
        """Unless `images` names a folder, each file's images are looked for from its own."""
        self.image_access = images if images.folder else images._replace(only_within=given.downloads)
        self.input = given
        self.name = given.name
        self._columns = columns
        self._skip_bad_rows = skip_bad_rows
        self._prompts = prompts
        for stream in given.streams:
            self.sample = [row for row in self._first_rows(stream()) if isinstance(row, Row)]
            if self.sample:
                break
        else:
            raise UsageError(f"{self.name} is empty. Give data with at least one row.")

    @cached_property
    def format(self) -> Format:
        return self._format_of(self.sample)

    def as_prompts(self) -> "Source":
        """The same rows, read for their prompts."""
        skips = self._skip_bad_rows
        return Source(self.input, self._columns, skip_bad_rows=skips, prompts=True, images=self.image_access)

    def require(self, job: str, *kinds: Kind) -> None:
        if self.format.kind in kinds:
            return
        if self.format.kind == "prompts":
            raise UsageError(f"{self.name} holds prompts without answers, which {job} needs. {advice(self.sample)}.")
        target = "completion" if self.format.prompt else "text" if self.format.raw else "messages"
        side = f"{target}={self.format.answers[0]}" if self.format.answers else None
        remedy = f"To take the preferred side alone, add --columns {side}" if side else "Give data with single answers"
        raise UsageError(f"{self.name} holds preference pairs, which {job} does not take. {remedy}, or use dpo.")

    def require_pairs(self, job: str, for_labels: str) -> None:
        """`for_labels` is the remedy if the rows are labelled instead."""
        if self.format.kind != "pairs":
            remedy = for_labels if self.format.is_labelled else "--columns maps other names to those"
            holds = f"{self.name} holds {self.format.name}"
            raise UsageError(f"{holds}, and no pairs. {job} takes {_PAIR_FORMATS}. {remedy}.")

    def require_labels(self) -> None:
        if not self.format.is_labelled:
            give_labels = "Give a label column with no other values, or map one with --columns label=NAME"
            remedy = "Leave out --loss-type" if self.format.kind == "pairs" else give_labels
            raise UsageError(
                f"{self.name} holds {self.format.name}, and kto needs answers labelled true or false. {remedy}."
            )

    def advice(self) -> str:
        return advice(self.sample)

    def rows(self) -> Iterator[tuple[Row | RowError, Format]]:
        """Yields each row with its file's format. Files may differ in format, but not in kind."""
        for stream, part in zip_longest(self.input.streams, self.input.parts):
            rest = stream()
            first = self._first_rows(rest)
            sample = [row for row in first if isinstance(row, Row)]
            format = self._format_of(sample) if sample else self.format
            if format.kind != self.format.kind:
                raise UsageError(
                    f"{sample[0].place}: this file holds {format.name}, and an earlier one {self.format.name}. Give "
                    "files of one kind."
                )
            folder = self.image_access.folder or (_folder_of(part.file) if part else "")
            format = replace(format, images=self.image_access._replace(folder=folder))
            yield from ((row, format) for row in chain(first, rest))

    def _first_rows(self, rows: Rows) -> list[Row | RowError]:
        first: list[Row | RowError] = []
        size = 0
        for row in rows:
            if isinstance(row, RowError) and not self._skip_bad_rows:
                raise row.as_fatal()
            first.append(row)
            size += row.size
            if len(first) == _SAMPLE_ROWS or size > _SAMPLE_SIZE:
                break
        if first and not any(isinstance(row, Row) for row in first):
            others = f" None of the file's first {len(first)} rows can be read." if len(first) > 1 else ""
            raise UsageError(f"{first[0]}{others}")
        return first

    def _format_of(self, sample: list[Row]) -> Format:
        return self.detect(sample, self._columns, sample[0].place.rpartition(", ")[0], prompts=self._prompts)

    @staticmethod
    def detect(rows: Sequence[Row], columns: Sequence[Column], name: str, *, prompts: bool = False) -> Format:
        return detect_format(rows, columns, name, prompts=prompts)


def _folder_of(file: File) -> str:
    """For a pipe it is the working folder."""
    if file.location.is_local:
        return posixpath.dirname(file.path) if file.version else str(Path.cwd())
    return posixpath.dirname(str(file.location.filesystem.unstrip_protocol(file.path)).partition("?")[0])


class TaskSource(Source):
    """Rows for an environment. They need no prompt, since its `reset` may write that."""

    @staticmethod
    def detect(rows: Sequence[Row], columns: Sequence[Column], name: str, *, prompts: bool = False) -> Format:
        return task_format_of(rows, columns, name) or detect_format(rows, columns, name, prompts=True)


class LabelledSource(Source):
    """A classifier's rows."""

    known = NAMES | COLUMNS
    is_labelled = True

    def advice(self) -> str:
        return labelled_advice(self.sample)

    @staticmethod
    def detect(rows: Sequence[Row], columns: Sequence[Column], name: str, *, prompts: bool = False) -> Format:
        return labelled_format_of(rows, columns, name)


class ScoredSource(LabelledSource):
    """The rows of a model that gives scores. It may be a reward model, so they may also be answers or pairs."""

    @staticmethod
    def detect(rows: Sequence[Row], columns: Sequence[Column], name: str, *, prompts: bool = False) -> Format:
        present = {column.target for column in columns if column.path}
        if present.isdisjoint(("text", "messages")):
            present.update(column_key(key) for row in rows for key in row.fields)
        detect = labelled_format_of if present.isdisjoint((*ANSWERS, *SIDES, "input_ids")) else detect_format
        return detect(rows, columns, name)


def detect_format(rows: Sequence[Row], columns: Sequence[Column], name: str, *, prompts: bool = False) -> Format:
    """Recognises the rows' format, or refuses them with the `--columns` that would settle it."""
    detect = prompt_format_of if prompts else format_of
    try:
        return detect(rows, columns, name)
    except UnclearFormat as unclear:
        raise refusal(unclear, rows, name, detect) from None


def read_document(
    value: object, place: str, *, prompts: bool = False, kind: type[Source] = Source, images: ImageAccess = LOCAL_FILES
) -> Document:
    """Reads a single row that was given in Python, in any format that such a source takes."""
    if isinstance(row := checked_row(value, place, 0), RowError):
        raise row
    return replace(kind.detect([row], (), place, prompts=prompts), images=images).read(row)


def image_access(options: DataOptions) -> ImageAccess:
    folder = options.image_dir or ""
    if folder and not is_url(folder):
        folder = str(Path(folder).expanduser().absolute())
    return ImageAccess(reads_files=True, folder=folder, fetches=options.fetch_images)


def open_sources(
    options: DataOptions,
    eval_data: object = None,
    *,
    prompts: bool = False,
    kind: type[Source] = Source,
    rereads: bool = False,
) -> tuple[list[Source], list[Source]]:
    """The sources of `--data`, and those of `--eval-data`. With `prompts`, rows give only their prompts.

    With `rereads`, rows from Python are kept for a second pass.
    """
    columns = parse_columns(options.columns)
    named = [column for column in columns if not column.is_position]
    positions = {position for column in columns if column.is_position for position in column.roots}
    known = kind.known.union(*(column.roots for column in named))
    hints = Hints(known, positions, options.encoding, kind.is_labelled, rereads)
    trained, evaluated = _open_inputs(options, eval_data, hints)
    inputs = trained + evaluated

    images = image_access(options)
    sources = [
        kind(each, columns, skip_bad_rows=options.skip_bad_rows, prompts=prompts, images=images) for each in inputs
    ]
    for column in columns:  # before the formats, which a misspelt column would leave unknown
        if not any(column.is_in(source.sample) for source in sources):
            raise UsageError(
                f"{sources[0].name} has no column {quoted(column.path or column.target)}, which --columns names. "
                f"{sources[0].advice()}."
            )
    for source in sources:
        if source.format.kind != sources[0].format.kind:
            raise UsageError(
                f"{source.name} holds {source.format.name}, and {sources[0].name} {sources[0].format.name}. "
                "Give sources of one kind."
            )
    return sources[: len(trained)], sources[len(trained) :]


def _open_inputs(options: DataOptions, eval_data: object, hints: Hints) -> tuple[list[Input], list[Input]]:
    """The inputs to train on, less any files that are evaluated on, and the inputs to evaluate on."""
    cache = cache_folder(options.cache_dir)
    given = [] if options.data is None and eval_data is not None else inputs_in(options.data)  # as for `eval`
    if options.data_weights and len(options.data_weights) != len(given):
        weights, wanted = counted(len(options.data_weights), "weight"), counted(len(given), "source")
        raise UsageError(f"--data-weights has {weights} for {wanted}. Give one each.")
    held = [] if eval_data is None else inputs_in(eval_data)
    evaluated = [open_input(each, hints, cache, ("validation", "test"), HeldOut()) for each in held]
    held_out = HeldOut(part for each in evaluated for part in each.parts)
    inputs = [open_input(each, hints, cache, ("train",), held_out) for each in given]

    for one, other in product(inputs, evaluated):
        if any(ours.overlaps(theirs) for ours, theirs in product(one.hub_slices, other.hub_slices)):
            raise UsageError(
                f"--data {one.name} and --eval-data {other.name} share rows. Give two splits, or slices such as "
                "':train[:90%]' and ':train[90%:]', or use --eval-fraction in place of --eval-data."
            )
    trained = [each for each in inputs if each.streams]
    emptied = next((each.name for each in inputs if not each.streams), None)
    if given and not trained:
        raise UsageError(
            f"All of --data {emptied} is also in --eval-data, so nothing is left to train on. Give --eval-data other "
            "files or another sheet, or use --eval-fraction in its place."
        )
    if emptied and options.data_weights:
        raise UsageError(f"All of {emptied} is also in --eval-data. Remove it from --data, and its --data-weights.")
    return trained, evaluated
