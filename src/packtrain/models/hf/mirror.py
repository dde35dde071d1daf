"""A model, a checkpoint or a run on S3, mirrored in Hugging Face's cache as far as it is needed.

It keeps its URL as its name, in run.json and as an adapter's base, so that another machine finds it too. The mirror has
the bucket's layout. It fetches a file again if its ETag has changed, and drops one that the bucket no longer has.
"""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock
from huggingface_hub import constants

from packtrain.config.env_file import load_env_file
from packtrain.errors import UsageError, first_line
from packtrain.storage.checkpoint_state import STATE, checkpoints_among, is_training_state
from packtrain.storage.files import read_json, write_text
from packtrain.storage.run_layout import COMPLETIONS, UNFINISHED
from packtrain.storage.s3_settings import is_on_s3, s3_settings

if TYPE_CHECKING:
    from packtrain.storage.bucket import Bucket

logger = logging.getLogger(__name__)

_NEVER_READ = (".bin", ".pt", ".pth", ".pickle", ".gguf", ".onnx", ".h5", ".msgpack", COMPLETIONS)
_MARKS = {"config.json", "adapter_config.json", "run.json", STATE}


def local_folder(name: str, *, weights: bool = False) -> str:
    """`name`, or if that is on S3 its mirror, with the small files up to date, and with `weights` those too."""
    return _mirrored(name, weights) if is_on_s3(name) else name


def look_again() -> None:
    """Forgets what S3 has answered. Opening a model asks for dozens of files, and lists their folder only once."""
    _mirrored.cache_clear()


@cache
def _mirrored(name: str, weights: bool) -> str:
    with _bucket(name) as bucket:
        entries = bucket.entries()
        if not (_MARKS.intersection(entries) or checkpoints_among(entries)):  # before listing what may be a data lake
            raise UsageError(f"{name} holds no model, checkpoint or run. Check the bucket and the prefix.")
        if STATE not in entries and _is_unfinished(name):
            raise UsageError(f"{name} is only partly uploaded, or partly removed. Give its run, or another checkpoint.")
        etags = bucket.etags()
        root, folder = _place_of(name)
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(root.with_suffix(".lock")):  # a node's ranks share the mirror
            wanted = [file for file in etags if _is_wanted(file, weights=weights)]
            _update(bucket, etags, wanted, folder, root.with_suffix(".json"))
    return str(folder)


def entries_of(name: str) -> list[str]:
    """The files and folders in a folder, be it here or on S3."""
    if not is_on_s3(name):
        return [entry.name for entry in Path(name).iterdir()]
    with _bucket(name) as bucket:
        return bucket.entries()


def _is_unfinished(url: str) -> bool:
    """Whether its run marks it so. A checkpoint of transformers' `Trainer` has such a name too, and no state.json."""
    run, _, name = url.rstrip("/").rpartition("/")
    if run.endswith(":/") or not checkpoints_among([name]):
        return False
    with _bucket(run) as bucket, suppress(PermissionError):  # the keys may open only the checkpoint
        return UNFINISHED + name in bucket.files(UNFINISHED)
    return False


def _update(bucket: "Bucket", etags: dict[str, str], wanted: list[str], folder: Path, record: Path) -> None:
    held = read_json(record) if record.exists() else {}  # the ETag and the size of each file here, by its path
    for path in [each for each in folder.rglob("*") if each.is_file()]:
        # A crash may have cut the copy short, which must not pass for damage in the bucket.
        if held.get(str(path)) != [etags.get(path.relative_to(folder).as_posix()), path.stat().st_size]:
            path.unlink()
    for file in wanted:
        if not (path := folder / file).exists():
            if file.endswith(".safetensors"):
                logger.info("Downloading %s to %s.", file, folder)
            bucket.download(file, path)
            held[str(path)] = [etags[file], path.stat().st_size]
            write_text(record, json.dumps(held))


def _is_wanted(file: str, *, weights: bool) -> bool:
    *folders, name = file.split("/")
    if folders:
        is_state = name == STATE and len(folders) == 1 and bool(checkpoints_among(folders))
        return is_state or (folders == ["additional_chat_templates"] and name.endswith(".jinja"))
    if name in (".", "..") or name.endswith(_NEVER_READ) or is_training_state(name):
        return False
    return weights or not name.endswith(".safetensors")


def _place_of(url: str) -> tuple[Path, Path]:
    """The mirrors of the URL's bucket and of its prefix."""
    bucket, *parts = url.partition("://")[2].rstrip("/").split("/")
    if {"", ".", ".."}.intersection(parts):
        raise UsageError(f"{url} has a part that no folder can be named after. Copy the model to a plain prefix.")
    digest = hashlib.sha256(f"{s3_settings()[0]} {bucket}".encode()).hexdigest()[:16]
    root = Path(constants.HF_ASSETS_CACHE, "packtrain", digest)
    return root, root.joinpath(*parts)


@contextmanager
def _bucket(url: str) -> Iterator["Bucket"]:
    if not find_spec("boto3"):
        raise UsageError("A model on S3 needs a package that is missing: pip install 'packtrain[s3]'")
    from packtrain.storage.bucket import Bucket

    load_env_file()
    try:
        yield Bucket(url)
    except OSError as error:
        raise UsageError(
            f"{url} cannot be fetched: {first_line(error)}. Check the connection, the bucket and the credentials, "
            f"and that the disk of {constants.HF_ASSETS_CACHE} is not full."
        ) from None
