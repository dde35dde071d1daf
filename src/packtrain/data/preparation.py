"""From a source to a store of examples: reads rows here, tokenises them on all cores, and keeps the result."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, BinaryIO, Literal, NamedTuple

from packtrain.config.data import DataOptions
from packtrain.data.cache import cache_folder, cached
from packtrain.data.rows import RowError
from packtrain.data.sources import ShapedRow, Source, refusal_of
from packtrain.data.store import Chunk, Store, StoreWriter, chunk_of
from packtrain.data.tally import Tally, log_summary
from packtrain.data.tokens.encoding import Draft, Encoded, Encoder
from packtrain.data.workers import map_in_order, usable_cores
from packtrain.errors import UsageError
from packtrain.progress import Bar

TASK_ROWS, _TASK_SIZE = 512, 2**20

Labels = Literal["drop false", "keep", "require"]
_Task = list[ShapedRow | RowError]


class Prepared(NamedTuple):
    name: str
    store: Store
    summary: dict[str, Any]


def prepare(source: Source, encoder: Encoder, options: DataOptions, *, labels: Labels = "drop false") -> Prepared:
    identity = source.input.identity()
    encode = partial(_encode, encoder, options.skip_bad_rows, labels)

    def build(files: Mapping[str, BinaryIO]) -> dict[str, Any]:
        writer, tally = StoreWriter(files), Tally()
        processes = options.dataset_num_proc or usable_cores()
        with Bar(quiet_seconds=2) as bar:
            for chunk, counted in map_in_order(encode, tasks_of(source.rows()), processes):
                writer.add(chunk)
                tally.merge(counted)
                share = source.input.progress()
                text = "tokenising: {rows_read:,} rows, {tokens:,} tokens".format_map(tally.counts)
                bar.update(share, text if share is None else f"{share:.0%}  {text}")
        if source.input.identity() != identity:
            raise UsageError(f"{source.name} changed while it was being read. Start again when it is complete.")
        dropped = {reason: tally.dropped[reason] for reason in writer.reasons}  # the order is the store's
        return tally.summary() | {"dropped": dropped, "fingerprint": writer.fingerprint}

    settings = options.columns, options.encoding, options.skip_bad_rows, labels
    store, summary = cached(
        cache_folder(options.cache_dir), identity and repr((identity, encoder.identity, settings)), build
    )
    log_summary(source.name, summary, encoder.max_length)
    return Prepared(source.name, store, summary)


def tasks_of(rows: Iterable[ShapedRow | RowError]) -> Iterator[_Task]:
    task: _Task = []
    size = 0
    for each in rows:
        task.append(each)
        size += each.row.size if isinstance(each, ShapedRow) else 0
        if len(task) == TASK_ROWS or size > _TASK_SIZE:
            yield task
            task, size = [], 0
    if task:
        yield task


def _encode(encoder: Encoder, skip_bad_rows: bool, labels: Labels, task: _Task) -> tuple[Chunk, Tally]:
    tally = Tally()

    def drafted(each: ShapedRow | RowError) -> Draft | Encoded:
        try:
            if isinstance(each, RowError):
                raise each
            tally.shapes.add(each.shape.name)
            document = each.shape.read(each.row)
            if document.dropped:
                return Encoded(dropped=document.dropped)
            if labels == "require":
                if document.is_excluded:
                    return Encoded(dropped="its weight is 0")
                if document.label is None:
                    raise RowError(f"{document.place} has no label. Label it true or false.")
                document = document.with_last_reply_only()  # which is what a chat's label is about
            if labels == "drop false" and not document.desirable:
                return Encoded(dropped="labelled false")
            draft = encoder.draft(document)
        except RowError as error:
            if not skip_bad_rows:
                raise refusal_of(error) from None
            tally.bad_rows.append(str(error))
            return Encoded(dropped="malformed")
        tally.add_document(document)
        return draft

    steps = [drafted(each) for each in task]
    finished = encoder.finish([each for each in steps if isinstance(each, Draft)])
    rows = [next(finished) if isinstance(each, Draft) else each for each in steps]
    for row in rows:
        tally.add_row(row)
    return chunk_of(rows), tally
