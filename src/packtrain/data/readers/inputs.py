"""What `--data` names, as streams of rows: files less those of `--eval-data`, a Hub dataset, or rows from Python."""

import filecmp
import logging
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
from fsspec.utils import glob_translate

from packtrain.config.env_file import load_env_file
from packtrain.credentials import public_name, redacted
from packtrain.data.readers.arrow import read_batches
from packtrain.data.readers.containers import EXTENSIONS, extension_of, read_file, without_extension
from packtrain.data.readers.folders import Part, choose_split, find_parts, some_of
from packtrain.data.readers.locations import File, Location, is_url
from packtrain.data.readers.mds import read_shard
from packtrain.data.readers.tables import column_names
from packtrain.data.rows import Hints, Rows, checked_row
from packtrain.errors import UsageError, first_line

_REPLAYED_ROWS = 1024
_WITH_SPLIT = re.compile(r"(.+?):(\w[\w.+\-\[\]:%]*)")
_WITH_SHEET = re.compile(r"(.+):([^:/?@]+)")  # a sheet's name may hold spaces and brackets
_BEFORE_QUERY = re.compile(r"(https?://[^/?]+/[^?]*):([^:/?]+)(\?.*)")
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/([\w.+#-]+))?")

logger = logging.getLogger(__name__)


class HubSlice(NamedTuple):
    split: tuple[str, ...]  # the dataset, its subset and the split's name
    start: int
    stop: int

    def overlaps(self, other: "HubSlice") -> bool:
        return self.split == other.split and max(self.start, other.start) < min(self.stop, other.stop)


@dataclass(frozen=True)
class Input:
    name: str
    streams: Sequence[Callable[[], Rows]]  # one for each file
    identity: Callable[[], str | None] = lambda: None  # changes when the rows do; None if that cannot be known
    progress: Callable[[], float | None] = lambda: None  # the share read so far
    parts: Sequence[Part] = ()
    hub_slices: Sequence[HubSlice] = ()
    downloads: tuple[Path, ...] = ()  # the folders in which a Hub dataset's own files lie


class HeldOut:
    """The files of --eval-data."""

    def __init__(self, parts: Iterable[Part] = ()) -> None:
        self._by_address: dict[object, list[Part]] = defaultdict(list)
        self._by_stem: dict[object, list[Part]] = defaultdict(list)
        self._by_size: dict[int, list[Part]] = defaultdict(list)
        for part in parts:
            self._by_address[part.file.address].append(part)
            self._by_stem[_stem(part.file)].append(part)
            self._by_size[_size(part.file)].append(part)

    def has(self, part: Part) -> bool:
        """Whether a part is held out, under any name or as a copy. In a folder or glob, a shared stem counts."""
        file = part.file
        named = self._by_address.get(file.address, [])
        if file.path != file.location.path:
            named = named + self._by_stem.get(_stem(file), [])
        if any(_share_rows(part, each) for each in named):
            return True
        alike = self._by_size.get(_size(file), []) if self._by_size else []
        return any(_share_rows(part, each) and _are_copies(file, each.file) for each in alike)

    def leave_out(self, parts: list[Part]) -> list[Part]:
        is_held = [self.has(part) for part in parts]
        if any(is_held):
            held = (part.file.name for part, found in zip(parts, is_held, strict=True) if found)
            logger.warning("Left out of training, as also in --eval-data: %s", some_of(held))
        return [part for part, found in zip(parts, is_held, strict=True) if not found]


def _stem(file: File) -> tuple[str, str]:
    return file.location.endpoint, without_extension(file.path)


def _share_rows(one: Part, other: Part) -> bool:
    """False only for two different sections of a file, such as two sheets."""
    return one.section is None or other.section is None or one.section.casefold() == other.section.casefold()


def _size(file: File) -> int:
    """The file's size. A pipe, and some URLs, must be fetched to learn it."""
    if file.size and (file.version or not file.location.is_local):
        return file.size
    try:
        return file.location.local_copy(file).stat().st_size
    except OSError:  # reading the file will say what is wrong with it
        return 0


def _are_copies(one: File, other: File) -> bool:
    try:
        paths = one.location.local_copy(one), other.location.local_copy(other)
        return _size(one) > 0 and filecmp.cmp(*paths, shallow=False)
    except OSError:
        return False


def inputs_in(data: object) -> list[object]:
    """Splits `data` into inputs. A list of rows is one input, and a list of anything else is several."""
    return list(data) if isinstance(data, list | tuple) and data and not isinstance(data[0], Mapping) else [data]


def open_input(data: object, hints: Hints, cache: Path, usual_splits: Sequence[str], held_out: HeldOut) -> Input:
    """Opens a location, a Hub dataset or rows from Python. Files in `held_out` are left out, possibly all."""
    if not isinstance(data, str | os.PathLike):
        return _in_python(data, hints)
    written = os.path.expanduser(data)  # noqa: PTH111
    if not written.strip():
        raise UsageError("The data's location is empty. If it is a shell variable, set it.")
    for where, split in _readings(written):
        location = Location(where, cache)
        if (parts := find_parts(location, split, usual_splits, held_out.has)) is not None:
            parts = held_out.leave_out(parts)
            files = _Files(parts, hints)
            streams = [partial(files.rows, part) for part in parts]
            return Input(public_name(written), streams, files.identity, files.progress, parts)
    if hub := _hub_name(where):
        return _from_hub(written, hub, split, usual_splits, hints)
    raise UsageError(f"{public_name(written)}: No such file or folder. Check the path.")


def is_pipe(data: object) -> bool:
    """Whether `data` names a local file that can be read only once."""
    if not isinstance(data, str | os.PathLike):
        return False
    path = os.path.expanduser(data)  # noqa: PTH111
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)  # noqa: PTH110, PTH112, PTH113


def would_read(data: object, files: Iterable[str]) -> bool:
    """Whether `data` covers one of these files, which need not exist yet, by a glob or a parent folder."""
    if not isinstance(data, str | os.PathLike) or not (written := os.fspath(data)).strip() or os.path.isfile(written):  # noqa: PTH113
        return False
    sources = [_resolved(where) for where, _ in _readings(written)]
    paths = [_resolved(each) for each in files]
    names = {str(each) for path in paths for each in (path, *path.parents)}
    patterns = list(map(re.escape, map(str, sources)))
    with suppress(ValueError):  # reading it will say what is wrong with the glob
        patterns += [glob_translate(str(each)) for each in sources]
    return any(re.fullmatch(pattern, name) for pattern in patterns for name in names)


def _resolved(written: str) -> PurePosixPath:
    return PurePosixPath(written if is_url(written) else os.path.realpath(os.path.expanduser(written)))  # noqa: PTH111


def recorded(written: str) -> str:
    """The location as a run stores it: valid from any working folder, and without secrets."""
    if is_url(written) or _hub_name(_readings(written)[-1][0]):
        return public_name(written)
    return os.path.abspath(written)  # noqa: PTH100


def _readings(written: str) -> list[tuple[str, str | None]]:
    """The ways to read `written` as (location, split or sheet), the likelier first."""
    if found := _BEFORE_QUERY.fullmatch(written):
        where = found[1] + found[3]
    elif found := _WITH_SPLIT.fullmatch(written) or _WITH_SHEET.fullmatch(written):
        where = found[1]
    else:
        return [(written, None)]
    # A server may answer 403 or worse for a name that it lacks, so `book.xlsx:Sheet` is not tried as a file there.
    if is_url(where) and "?" not in found[1] and extension_of(where) in EXTENSIONS:
        return [(where, found[2])]
    return [(written, None), (where, found[2])]


def _hub_name(written: str) -> re.Match[str] | None:
    looks_local = extension_of(written) in EXTENSIONS or os.path.exists(written.partition("/")[0])  # noqa: PTH110
    return None if looks_local else _HUB_NAME.fullmatch(written)


class _Files:
    def __init__(self, parts: list[Part], hints: Hints) -> None:
        self._parts = parts
        self._hints = hints
        self._total = sum(part.file.size for part in parts)
        self._done = 0
        self._open: BinaryIO | None = None

    def identity(self) -> str | None:
        """A key of all the files. Local ones are looked at again, so that a change during reading shows."""
        files = [file.location.file(file.path) if file.location.is_local else file for file, *_ in self._parts]
        identities = [file.identity if file else "gone" for file in files]
        return repr((identities, [(part.shard, part.section) for part in self._parts])) if all(identities) else None

    def progress(self) -> float | None:
        reading = self._open.tell() if self._open and not self._open.closed else 0
        return min((self._done + reading) / self._total, 1) if self._total else None

    def rows(self, part: Part) -> Rows:
        file, shard, zipped, section = part
        if part is self._parts[0]:
            self._done = 0
        try:
            with file.open() as opened:
                self._open = opened
                if shard:
                    yield from read_shard(opened, file.name, shard, zipped=zipped)
                else:
                    yield from read_file(opened, file.name, section, self._hints)
        except UnicodeError as error:  # in UTF-16 and UTF-32, where bad bytes cannot be marked
            raise UsageError(
                f"{file.name}: {first_line(error)}. Check --encoding. With no byte-order mark it must name the byte "
                "order, as in --encoding utf-16-le."
            ) from None
        self._done += file.size


def _from_hub(written: str, hub: re.Match[str], split: str | None, usual_splits: Sequence[str], hints: Hints) -> Input:
    load_env_file()
    import datasets  # it takes a second to import
    from huggingface_hub import constants

    try:
        dataset = datasets.load_dataset(hub[1], hub[2], split=split)
    except Exception as error:  # a missing name, subset or split, or any failure of the network or the disk
        lines = redacted(str(error) or repr(error)).splitlines()[:2]  # the second may list the subsets
        remedy = "Check the name, which is written owner/dataset[/subset][:split]"
        if isinstance(error, ConnectionError):
            remedy = "Check the path, or the connection. Offline, only a dataset that was loaded before can be read"
        elif isinstance(error, datasets.exceptions.DatasetNotFoundError):
            remedy += ". For a private or gated dataset, set HF_TOKEN to that of an account with access"
        raise UsageError(
            f"{written} is not a file or folder here, and loading it from Hugging Face failed: "
            f"{first_line(Exception(' '.join(lines)))}. {remedy}."
        ) from None
    if isinstance(dataset, Mapping):
        dataset = dataset[split := choose_split(written, list(dataset), None, usual_splits)]
    identity = repr((dataset.cache_files, split)) if dataset.cache_files else None  # their paths hold the revision
    slices = _slices_of(dataset, hub[1], str(split))
    caches = Path(constants.HF_HUB_CACHE).resolve(), Path(datasets.config.HF_DATASETS_CACHE).resolve()
    rows = partial(_dataset_rows, dataset, written, hints)
    return Input(written, [rows], lambda: identity, hub_slices=slices, downloads=caches)


def _slices_of(dataset: Any, name: str, split: str) -> list[HubSlice]:
    """The rows that a split such as `train[:10%]+test` stands for."""
    from datasets import ReadInstruction

    lengths = {each: info.num_examples for each, info in dataset.info.splits.items()}
    asked = ReadInstruction.from_spec("+".join(lengths) if split == "all" else split)
    return [
        HubSlice((name.lower(), dataset.config_name, each.splitname), each.from_, each.to)
        for each in asked.to_absolute(lengths)
    ]


def _dataset_rows(dataset: Any, name: str, hints: Hints) -> Rows:
    tables = dataset.with_format("arrow").iter(256)  # so that no image is decoded
    return read_batches((batch for table in tables for batch in table.to_batches()), name, hints)


def _in_python(data: object, hints: Hints) -> Input:
    name = "the data"
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(data, datasets.Dataset) and data.format["type"] != "custom":
        shown = data if data.format["output_all_columns"] else data.select_columns(data.format["columns"])
        return Input(name, [partial(_dataset_rows, shown, name, hints)])
    if hasattr(data, "__arrow_c_stream__"):  # pandas, polars and pyarrow tables
        if hasattr(data, "set_axis") and hasattr(data, "columns"):  # pandas lets two columns share a name
            data = data.set_axis(column_names(list(map(str, data.columns)), name, hints.known), axis=1)
        try:
            return Input(name, [partial(read_batches, pa.table(data).to_batches(), name, hints)])
        except (pa.ArrowException, OverflowError) as error:
            if not hasattr(data, "to_dict"):
                raise UsageError(f"The table cannot be read: {first_line(error)}. Give its rows as dicts.") from None
            data = data.to_dict("records")  # pandas lets a column hold any objects
    if not isinstance(data, Iterable) or isinstance(data, Mapping | bytes):
        raise UsageError(f"The data is a {type(data).__name__}. Give a path, a list of dicts, or one dataset split.")
    return Input(name, [_replayable(data, name, None if hints.is_labelled or hints.rereads else _REPLAYED_ROWS)])


def _replayable(values: Iterable[Any], name: str, kept: int | None) -> Callable[[], Rows]:
    """A generator runs only once, so the rows that are read ahead are `kept` for the real pass. None keeps all."""
    rest = iter(values)
    first = list(islice(rest, kept))

    def rows() -> Rows:
        for number, value in enumerate(chain(first, rest), 1):
            cells = value.values() if isinstance(value, Mapping) else ()
            yield checked_row(value, f"{name}, row {number}", sum(len(c) for c in cells if isinstance(c, str)))

    return rows
