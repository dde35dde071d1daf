"""Which files a location means: all that a glob matches, or a folder's data files, in one split."""

import json
import logging
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from packtrain.data.readers.containers import EXTENSIONS, TEXTS, extension_of, without_extension
from packtrain.data.readers.locations import File, Location, refuse_section
from packtrain.data.readers.mds import Shard, read_index
from packtrain.data.rows import IMAGE_NAME, MOST_ROW_SIZE
from packtrain.errors import UsageError, quoted

logger = logging.getLogger(__name__)

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# As `datasets` names the files of a split such as train_sft, which is not the same split as train_gen.
_OF_A_LONGER_SPLIT = re.compile(r"((?:train|validation|test)_[a-z]\w*)-\d{5}-of-\d{5}")
# Also ordinary words, as in dev_tools.jsonl. They mark a split only in a folder where some name plainly does.
_ORDINARY_WORDS = {"dev", "testing", "valid"}
_FILLERS = {"", "data", "dataset", "set", "split", "part", "shard", "of"}
# Passed over, unless a glob spells such a name out. The first two kinds might be data, so a line names them.
_HIDDEN = re.compile(r"(^|/)\.")
_ABOUT_THE_DATA = re.compile(r"(?i)(^|/)(readme|licen[cs]e)(\.(md|txt|text|rst))?$")
_BOOKKEEPING = re.compile(
    r"(^|/)(_delta_log/|_temporary/|(dataset_(infos?|dict)\.json|_SUCCESS|_\w*metadata|~\$[^/]*\.(xls\w?|ods))$)"
)
_OF_A_MANIFEST = re.compile(r"(/(index|state)\.json|\.arrow|\.mds(\.\w+)?)$")


class Part(NamedTuple):
    file: File
    shard: Shard | None = None  # if the file is one of an MDS index
    zipped: bool = False
    section: str | None = None  # a workbook's sheet, or a list of rows in a JSON object


def find_parts(
    location: Location, split: str | None, usual_splits: Sequence[str], is_held_out: Callable[[Part], bool]
) -> list[Part] | None:
    """The files that a location names, or None. Of a folder's splits, the first in `usual_splits` is taken."""
    matches = location.matches()
    if location.path not in matches:  # a glob passes over what a folder does, and stands for the files in its folders
        fixed = len(posixpath.dirname(re.split(r"[*?\[]", location.path)[0]))
        parents = {posixpath.dirname(path) for path in matches}
        tails = {path[fixed:]: path for path in matches if path not in parents}
        matches = {
            tails[tail]: matches[tails[tail]] for tail in _data_among(location.name, tails, location.path[fixed:])
        }
    files = {path: location.as_file(path, info) for path, info in matches.items() if info["type"] != "directory"}
    parts = [part._replace(section=split) for part in _expanded(list(files.values()))]
    if any(part.shard for part in parts):
        refuse_section(location.name, split)
    for folder in (path.rstrip("/") for path in matches if path not in files):
        parts += _folder_parts(location, folder, split, usual_splits, is_held_out)
    if not parts and len(matches) > len(files):
        raise UsageError(
            f"{location.name} holds no data files. Give one with {', '.join(sorted(EXTENSIONS))} or MDS files."
        )
    distinct: dict[object, Part] = {}
    for part in parts:
        distinct.setdefault(part.file.address, part)
    parts = list(distinct.values())
    _check_formats(location, parts, is_glob=location.path not in matches)
    return parts if matches else None


def _data_among(name: str, paths: Collection[str], glob: str = "") -> list[str]:
    """The paths that are not hidden, a README, a licence or a writer's bookkeeping."""
    kinds = [kind for kind in (_BOOKKEEPING, _HIDDEN, _ABOUT_THE_DATA) if not kind.search(glob)]
    kind_of = {path: next((kind for kind in kinds if kind.search(path)), None) for path in paths}
    if passed := [path.lstrip("/") for path, kind in kind_of.items() if kind in (_HIDDEN, _ABOUT_THE_DATA)]:
        logger.info("%s: passed over, as hidden, a README or a licence: %s", name, some_of(passed))
    return [path for path, kind in kind_of.items() if kind is None]


def _check_formats(location: Location, parts: list[Part], *, is_glob: bool) -> None:
    """Refuses files such as a.csv and a.jsonl.gz, which may be copies. A glob gets only a warning."""
    stems = Counter(without_extension(part.file.path) for part in parts)
    twice = [part.file for part in parts if stems[without_extension(part.file.path)] > 1]
    if not twice:
        return
    problem = f"{location.name} has {some_of(file.name for file in twice)}, which may be copies in several formats"
    if not is_glob:
        raise UsageError(
            f"{problem}. Move the copies away, or give the files that you mean, or '{location.name.rstrip('/')}/**' "
            "for all."
        )
    logger.warning("%s. The glob takes them all.", problem)


def choose_split(name: str, present: Collection[str], split: str | None, usual: Sequence[str]) -> str:
    wanted = [split, _SPLITS.get(split)] if split else [*usual, *(present if len(present) == 1 else ())]
    if chosen := next((each for each in wanted if each in present), None):
        if not split and len(present) > 1:
            logger.info("%s has the splits %s; reading %s.", name, ", ".join(sorted(present)), chosen)
        return chosen
    if not present:
        raise UsageError(f"{name} has no split {split!r}, nor any other. Leave out ':{split}'.")
    raise UsageError(f"{name} has the splits {', '.join(sorted(present))}. Choose one, as in {name}:{min(present)}.")


def _folder_parts(
    location: Location, folder: str, split: str | None, usual: Sequence[str], is_held_out: Callable[[Part], bool]
) -> list[Part]:
    name = location.name_of(folder)
    files = {posixpath.relpath(file.path, folder): file for file in location.files_under(folder)}
    if "dataset_dict.json" in files:
        chosen = choose_split(name, _listed(files["dataset_dict.json"], "splits"), split, usual)
        return _folder_parts(location, f"{folder}/{chosen}", None, usual, is_held_out)

    files = {path: files[path] for path in _data_among(name, files)}
    splits_of = {path: _split_named_in(path, split) for path in files if extension_of(path) in EXTENSIONS}
    present = {each for each in splits_of.values() if each}
    if split or (len(present) > 1 and all(splits_of.values())):
        chosen = choose_split(name, present, split, usual)
        if others := [path for path, each in splits_of.items() if each != chosen]:
            logger.info("%s: not in the split %s: %s", name, chosen, some_of(others))
        files = {path: file for path, file in files.items() if _split_named_in(path, split) == chosen}
    elif "index.json" not in files and not all(splits_of.values()):
        for path in _test_sets(splits_of):
            if not is_held_out(Part(files[path])):
                raise UsageError(
                    f"{name}: {path} looks like a {splits_of[path]} set, and not every file names its split. Give a "
                    f"glob for the files that you mean, or '{name}/**' for all."
                )
    return list(_expanded(list(files.values()), in_folder=True))


def _test_sets(splits_of: dict[str, str | None]) -> list[str]:
    """Those of a folder's files that may be meant for evaluation."""
    words_of = {path: set(_words(without_extension(path))) - _FILLERS for path in splits_of}
    unsplit = {frozenset(words_of[path]) for path, split in splits_of.items() if split is None}
    has_splits = any(
        "train" in words or words <= _SPLITS.keys() or frozenset(words - _SPLITS.keys()) in unsplit
        for path, words in words_of.items()
        if splits_of[path]
    )
    trained = {frozenset(words - {"train"}) for words in words_of.values() if "train" in words}

    def is_test_set(path: str) -> bool:
        if extension_of(path) in TEXTS:  # a document's name may hold any word, so test.txt needs a train.txt
            return frozenset(words_of[path] - _SPLITS.keys()) in trained
        return has_splits or bool(words_of[path] & (_SPLITS.keys() - _ORDINARY_WORDS))

    return [path for path, split in splits_of.items() if split not in (None, "train") and is_test_set(path)]


def _words(name: str) -> list[str]:
    return re.split(r"[_.\d /-]+", name.lower())


def _split_named_in(path: str, asked: str | None) -> str | None:
    """The split that a path names. A folder's name counts before its file's."""
    for name in path.split("/"):
        if longer := _OF_A_LONGER_SPLIT.match(name):
            return longer[1]
        if asked and re.search(rf"(^|[_.-]){re.escape(asked)}([_.-]|$)", name):
            return asked
        if usual := next((_SPLITS[word] for word in _words(name) if word in _SPLITS), None):
            return usual
    return None


def _expanded(files: list[File], *, in_folder: bool = False) -> Iterator[Part]:
    """The files as parts. An MDS index or a saved dataset's state stands for its whole folder."""
    claimed: tuple[str, ...] = ()
    for file in sorted(filter(_is_manifest, files), key=lambda file: (file.path.count("/"), file.path)):
        if not file.path.startswith(claimed):
            claimed += (f"{posixpath.dirname(file.path)}/",)
            yield from _mds_parts(file) if file.path.endswith("index.json") else _saved_parts(file)
    if in_folder:
        _refuse_captions([file for file in files if not file.path.startswith(claimed)])
    left_out = []
    for file in files:
        if file.path.startswith(claimed):
            left_out += [] if _OF_A_MANIFEST.search(file.path) else [file.name]
        elif in_folder and extension_of(file.path) not in EXTENSIONS:
            left_out.append(file.name)
        else:
            yield Part(file)
    if images := [name for name in left_out if IMAGE_NAME.search(name)]:
        logger.warning("These images are used only where a row names them: %s", some_of(images))
    if others := [name for name in left_out if not IMAGE_NAME.search(name)]:
        logger.warning("Left out, as not data files or not in their folder's index: %s", some_of(others))


def _refuse_captions(files: list[File]) -> None:
    """As plain text, a.txt beside a.png would be learnt without its image."""
    images = {posixpath.splitext(file.path)[0] for file in files if IMAGE_NAME.search(file.path)}
    texts = [file for file in files if extension_of(file.path) == ".txt"]
    if texts and all(without_extension(file.path) in images for file in texts):
        raise UsageError(
            f"{texts[0].name} seems to be the caption of an image beside it, which would be left out. Give a file of "
            "rows with an image and an answer, or for the texts alone a glob such as 'FOLDER/**/*.txt'."
        )


def _is_manifest(file: File) -> bool:
    key = {"index.json": "shards", "state.json": "_data_files"}.get(posixpath.basename(file.path))
    return key is not None and re.search(rb'"%b"\s*:' % key.encode(), _content(file)) is not None


def _content(file: File) -> bytes:
    with file.open() as opened:
        return opened.read(8 * MOST_ROW_SIZE)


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


def some_of(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")
