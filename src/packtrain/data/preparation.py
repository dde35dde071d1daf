"""The route from a source to a store of examples: read, recognise the format, render, tokenise, store.

This process reads the files. Worker processes take the rows in tasks, and send back their part of the store's tables.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, Literal, NamedTuple

from packtrain.config.data import DataOptions
from packtrain.console.progress import Bar
from packtrain.data.cache import cache_folder, cached
from packtrain.data.formats.documents import Chat, Document
from packtrain.data.formats.format import Format
from packtrain.data.images.loading import Stamp, stamp_of
from packtrain.data.rows import Row, RowError
from packtrain.data.sources import Source
from packtrain.data.statistics import DataStatistics, log_summary, reasons_in
from packtrain.data.store import Chunk, Store, StoreWriter, chunk_of
from packtrain.data.tokenize.encoding import Encoded, Encoder
from packtrain.data.workers import map_in_order, usable_cores
from packtrain.errors import UsageError
from packtrain.wording import counted

TASK_ROWS = 512
_TASK_ROWS_WITH_IMAGES = 32  # each takes milliseconds, so a small file is worth all cores too
_TASK_SIZE = 2**20

Labels = Literal["drop false", "keep", "require"]
Task = list[tuple[Row | RowError, Format]]


class Prepared(NamedTuple):
    name: str
    store: Store
    summary: dict[str, Any]

    def require_rows(self, problem: str, remedy: str, max_length: int) -> None:
        """Refuses a source whose rows were all dropped. `remedy` applies unless the length limit dropped some."""
        if not len(self.store):
            reasons = reasons_in(self.summary)
            remedy = f"Raise it from {max_length}" if "--max-length" in reasons else remedy
            raise UsageError(f"{self.name} {problem}: {reasons}. {remedy}.")


def prepare(source: Source, encoder: Encoder, options: DataOptions, *, labels: Labels = "drop false") -> Prepared:
    """Tokenises a source on all cores, or opens the cached result."""
    identity = source.input.identity()

    def encode(task: Task) -> tuple[Chunk, DataStatistics]:
        _, rows, statistics = encode_rows(task, encoder, options, partial(by_label, labels))
        return chunk_of(rows), statistics

    def chunks() -> Iterator[tuple[Chunk, DataStatistics]]:
        yield from map_in_order(encode, tasks_of(source), options.dataset_num_proc or usable_cores())
        if source.input.identity() != identity:
            raise UsageError(f"{source.name} changed while it was being read. Start again when it is complete.")

    settings = options.columns, options.encoding, options.skip_bad_rows, labels, source.image_access
    return store_chunks(source, chunks(), encoder, options, identity and repr((identity, encoder.identity, settings)))


def tasks_of(source: Source) -> Iterator[Task]:
    task: Task = []
    size = 0
    most_rows = _TASK_ROWS_WITH_IMAGES if _begins_with_images(source) else TASK_ROWS
    for row, format in source.rows():
        task.append((row, format))
        size += row.size
        if len(task) == most_rows or size > _TASK_SIZE:
            yield task
            task, size = [], 0
    if task:
        yield task


def _begins_with_images(source: Source) -> bool:
    with suppress(UsageError):  # it is reported when the row is read
        sides = source.format.read(source.sample[0]).sides
        return source.format.has_images or any(isinstance(side, Chat) and side.images for side in sides)
    return source.format.has_images


def encode_rows(
    task: Task, encoder: Encoder, options: DataOptions, select: Callable[[Document], Document]
) -> tuple[list[Document], list[Encoded], DataStatistics]:
    """Each row's document and result, also for a dropped row. `select` may change a document, or drop it."""
    documents = []
    rendered = []
    image_files: dict[int, tuple[Stamp, ...]] = {}
    statistics = DataStatistics()
    for number, (row, format) in enumerate(task):
        try:
            if isinstance(row, RowError):
                raise row
            if format.raw and format.prompt and encoder.is_given_a_system_prompt:
                raise UsageError(
                    f"{row.place}: its prompt is plain text, which gets no chat template and so no --system. Add "
                    "--columns question=prompt to make it a user's turn, or leave out --system."
                )
            statistics.formats.add(format.name)
            document = select(format.read(row))
            if encoder.images and (stamps := _image_files(document)):
                image_files[number] = stamps
            rendered.append(encoder.render(document))
        except RowError as error:
            if not options.skip_bad_rows:
                raise error.as_fatal() from None
            statistics.bad_rows.append(str(error))
            document = Document((), row.place, {}, dropped="malformed")
            rendered.append([])
        documents.append(document)
        statistics.add_document(document)
    results = encoder.tokenise(documents, rendered)
    for number, stamps in image_files.items():
        results[number] = results[number]._replace(image_files=stamps)
    for encoded in results:
        statistics.add_row(encoded)
    return documents, results, statistics


def _image_files(document: Document) -> tuple[Stamp, ...]:
    images = (image for side in document.sides if isinstance(side, Chat) for image in side.images)
    return tuple(filter(None, map(stamp_of, images)))


def store_chunks(
    source: Source,
    chunks: Iterable[tuple[Chunk, DataStatistics]],
    encoder: Encoder,
    options: DataOptions,
    cache_key: str | None = None,
) -> Prepared:
    """Writes the chunks to a store. If the cache has a store under `cache_key`, they are never computed."""

    def build(files: Mapping[str, BinaryIO]) -> dict[str, Any]:
        writer = StoreWriter(files)
        total = DataStatistics()
        with Bar(quiet_seconds=2) as bar:
            for chunk, statistics in chunks:
                writer.add(chunk)
                total.add_summary(statistics.summary())
                share = source.input.progress()
                rows, tokens = counted(total.counts["rows_read"], "row"), counted(total.counts["tokens"], "token")
                text = f"tokenising: {rows}, {tokens}"
                bar.update(share, text if share is None else f"{share:.0%}  {text}")
        dropped = {reason: total.dropped[reason] for reason in writer.reasons}  # the store numbers them in this order
        return total.summary() | {"dropped": dropped, "fingerprint": writer.fingerprint}

    store, summary = cached(cache_folder(options.cache_dir), cache_key, build)
    store.read_images_with(encoder.images)
    log_summary(source.name, summary, encoder.max_length)
    return Prepared(source.name, store, summary)


def by_label(labels: Labels, document: Document) -> Document:
    if labels == "require":
        if document.is_excluded:
            return Document((), document.place, {}, dropped="its weight is 0")
        if document.dropped:
            return document
        if document.label is None:
            raise RowError(f"{document.place} has no label. Label it true or false.")
        if isinstance(chat := document.sides[0], Chat):  # a chat's label is about its last reply
            return document._replace(sides=(chat.trained_from_last("user"),))
    if labels == "drop false" and document.is_label_unclear and not document.is_excluded:
        raise UsageError(  # about the whole file, so --skip-bad-rows does not apply
            f"{document.place}: its label is 0, -1 or no, which may mark a bad answer or only name a class. Add "
            "--columns label=label to drop such rows as bad answers, or --columns label= to train on every row."
        )
    if labels == "drop false" and not document.desirable:
        return Document((), document.place, {}, dropped="labelled false")
    return document
