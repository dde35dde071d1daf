"""Which files a location means: all that a glob matches, or a folder's data files, in one split."""

import json
import logging
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from packtrain.data.reading.containers import EXTENSIONS, TEXTS, extension_of
from packtrain.data.reading.locations import File, Location
from packtrain.data.reading.mds import Shard, read_index
from packtrain.data.rows import MOST_ROW_SIZE
from packtrain.errors import UsageError, quoted

logger = logging.getLogger(__name__)

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# As `datasets` names the files of a split such as train_sft, which is not the same split as train_gen.
_OF_A_LONGER_SPLIT = re.compile(r"((?:train|validation|test)_[a-z]\w*)-\d{5}-of-\d{5}")
_NOT_DATA = re.compile(
    r"(?i)(^|/)(\.|_delta_log/|_temporary/|(readme|licen[cs]e|dataset_(infos?|dict)|_success|_\w*metadata)(\.\w+)?$)"
)
_OF_A_MANIFEST = re.compile(r"(/(index|state)\.json|\.arrow|\.mds(\.\w+)?)$")


class Part(NamedTuple):
    file: File
    shard: Shard | None = None  # if the file is one of an MDS index
    zipped: bool = False


def find_parts(location: Location, split: str | None, usual_splits: Sequence[str]) -> list[Part] | None:
    """None if the location names nothing. A folder with several splits gives the first of `usual_splits` it has."""
    matches = location.matches()
    if location.path not in matches:  # a glob passes over what a folder does, and stands for the files in its folders
        fixed = len(posixpath.dirname(re.split(r"[*?\[]", location.path)[0]))
        parents = {posixpath.dirname(path) for path in matches}
        matches = {
            path: info for path, info in matches.items() if not (path in parents or _NOT_DATA.search(path[fixed:]))
        }
    files = {path: location.as_file(path, info) for path, info in matches.items() if info["type"] != "directory"}
    if split and files:
        raise UsageError(f"{location.name} is a file, and has no splits. Leave out ':{split}'.")
    parts = list(_expanded(list(files.values())))
    for folder in (path.rstrip("/") for path in matches if path not in files):
        parts += _folder_parts(location, folder, split, usual_splits)
    if not parts and len(matches) > len(files):
        raise UsageError(
            f"{location.name} holds no data files. Give one with {', '.join(sorted(EXTENSIONS))} or MDS files."
        )
    _warn_of_copies(location.name, parts)
    return list({part.file.path: part for part in parts}.values()) if matches else None


def _warn_of_copies(name: str, parts: list[Part]) -> None:
    stems = Counter(re.sub(r"(\.[a-z]\w*)+$", "", path) for path in {part.file.path for part in parts})
    if twice := [posixpath.basename(stem) for stem, count in stems.items() if count > 1]:
        logger.warning("%s has %s in several formats, and all are read. A glob takes one.", name, _some(twice))


def choose_split(name: str, present: Collection[str], split: str | None, usual: Sequence[str]) -> str:
    wanted = [split, _SPLITS.get(split)] if split else [*usual, *(present if len(present) == 1 else ())]
    if chosen := next((each for each in wanted if each in present), None):
        if not split and len(present) > 1:
            logger.info("%s has the splits %s; reading %s.", name, ", ".join(sorted(present)), chosen)
        return chosen
    if not present:
        raise UsageError(f"{name} has no split {split!r}, nor any other. Leave out ':{split}'.")
    raise UsageError(f"{name} has the splits {', '.join(sorted(present))}. Choose one, as in {name}:{min(present)}.")


def _folder_parts(location: Location, folder: str, split: str | None, usual: Sequence[str]) -> list[Part]:
    name = location.name_of(folder)
    files = {posixpath.relpath(file.path, folder): file for file in location.files_under(folder)}
    if "dataset_dict.json" in files:
        splits = _listed(files["dataset_dict.json"], "splits")
        return _folder_parts(location, f"{folder}/{choose_split(name, splits, split, usual)}", None, usual)

    files = {path: file for path, file in files.items() if not _NOT_DATA.search(path)}
    splits_of = {path: _split_named_in(path, split) for path in files if extension_of(path) in EXTENSIONS}
    present = {each for each in splits_of.values() if each}
    if split or (len(present) > 1 and all(splits_of.values())):
        chosen = choose_split(name, present, split, usual)
        files = {path: file for path, file in files.items() if _split_named_in(path, split) == chosen}
    elif "index.json" not in files and not all(splits_of.values()):
        for path, each in splits_of.items():  # a document's name may hold any word
            if each not in (None, "train") and extension_of(path) not in TEXTS:
                raise UsageError(
                    f"{name}: {path} looks like a {each} set, and not every file names its split. Give a glob for the "
                    f"files that you mean, or '{name}/**' for all."
                )
    return list(_expanded(list(files.values()), in_folder=True))


def _split_named_in(path: str, asked: str | None) -> str | None:
    """A folder's name counts before its files'."""
    for name in path.split("/"):
        if longer := _OF_A_LONGER_SPLIT.match(name):
            return longer[1]
        if asked and re.search(rf"(^|[_.-]){re.escape(asked)}([_.-]|$)", name):
            return asked
        if usual := next((_SPLITS[word] for word in re.split(r"[_.\d -]+", name.lower()) if word in _SPLITS), None):
            return usual
    return None


def _expanded(files: list[File], *, in_folder: bool = False) -> Iterator[Part]:
    """An MDS index or a saved dataset's state stands for its whole folder."""
    claimed: tuple[str, ...] = ()
    for file in sorted(filter(_is_manifest, files), key=lambda file: (file.path.count("/"), file.path)):
        if not file.path.startswith(claimed):
            claimed += (f"{posixpath.dirname(file.path)}/",)
            yield from _mds_parts(file) if file.path.endswith("index.json") else _saved_parts(file)
    left_out = []
    for file in files:
        if file.path.startswith(claimed):
            left_out += [] if _OF_A_MANIFEST.search(file.path) else [file.name]
        elif in_folder and extension_of(file.path) not in EXTENSIONS:
            left_out.append(file.name)
        else:
            yield Part(file)
    if left_out:
        logger.warning("Left out, as not data files or not in their folder's index: %s", _some(left_out))


def _is_manifest(file: File) -> bool:
    mark = {"index.json": b'"shards"', "state.json": b'"_data_files"'}.get(posixpath.basename(file.path))
    return mark is not None and mark in _content(file)


def _content(file: File) -> bytes:
    try:
        with file.location.local_copy(file).open("rb") as opened:
            return opened.read(8 * MOST_ROW_SIZE)
    except OSError as error:
        raise UsageError(f"{file.name}: {error.strerror or 'not found'}. Check the path.") from None


def _listed(file: File, key: str, field: str | None = None) -> list[str]:
    try:
        items: list[Any] = [each[field] if field else each for each in json.loads(_content(file))[key]]
        if all(posixpath.basename(each) == each and each.strip(".") for each in items):
            return items
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise UsageError(f"{file.name} does not list its {key} as `datasets` does. Save the dataset again.")


def _beside(manifest: File, *names: str) -> tuple[File, str]:
    """The first of `names` that exists, and that name."""
    for name in names:
        if file := manifest.location.file(posixpath.join(posixpath.dirname(manifest.path), name)):
            return file, name
    raise UsageError(f"{manifest.name} lists {quoted(names[0])}, which is missing. Copy the whole folder.")


def _mds_parts(index: File) -> Iterator[Part]:
    for shard in read_index(_content(index), index.name):
        # The writer leaves only the compressed file, and a server may answer 403 when asked for the other.
        file, name = _beside(index, *(stored.basename for stored in (shard.zip_data, shard.raw_data) if stored))
        yield Part(file, shard, zipped=name != shard.raw_data.basename)


def _saved_parts(state: File) -> Iterator[Part]:
    return (Part(_beside(state, name)[0]) for name in _listed(state, "_data_files", "filename"))


def _some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")
