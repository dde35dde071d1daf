"""The one way to write a folder: claim it, stage the files, and replace only what packtrain wrote there."""

import logging
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from packtrain.errors import UsageError
from packtrain.storage.checksums import Checksums, checksum_of, checksums_under
from packtrain.storage.files import partial_path, sync, sync_tree, unused_name, write_text
from packtrain.storage.manifest import MANIFEST, Manifest, Replacement, is_weights, plan_replacement, read_manifest

logger = logging.getLogger(__name__)

LOCK = ".lock"
_STAGING = ".files.partial"
# What a killed writer may leave, and what an empty ext4 volume holds.
_NO_CONTENT = {LOCK, _STAGING, MANIFEST, partial_path(Path(MANIFEST)).name, "lost+found"}
# No loader opens a folder that lacks these, so they leave first and arrive last.
_ENTRY_FILES = ("config.json", "adapter_config.json", "index.json")


def locked(folder: Path, refusal: UsageError) -> AbstractContextManager[object]:
    """Makes the folder and takes its lock, or raises `refusal` if another job has it."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        return FileLock(folder / LOCK, timeout=0).acquire()
    except Timeout:
        raise refusal from None


@contextmanager
def claimed(folder: Path, name: Path | None = None) -> Iterator[None]:
    """Keeps other writers out of `folder`, which messages call `name`. A folder made here and left empty is removed."""
    made = [each for each in (folder, *folder.parents) if not each.exists()]
    refusal = UsageError(f"Another job is writing to {name or folder}. Choose another folder.")
    with ExitStack() as stack:
        for each in reversed(made):
            stack.callback(_remove_if_empty, each)
        stack.enter_context(locked(folder, refusal))
        stack.callback((folder / LOCK).unlink, missing_ok=True)
        yield


def is_vacant(folder: Path) -> bool:
    """Whether nothing is there, or a folder that holds only what a killed `new_folder` left."""
    if not folder.is_dir():
        return not os.path.lexists(folder) or (folder.is_symlink() and not folder.exists())
    manifest = read_manifest(folder)
    unfinished = manifest.files if manifest and not manifest.is_whole and not manifest.outgoing else {}
    return {entry.name for entry in folder.iterdir()} <= _NO_CONTENT | {name.split("/")[0] for name in unfinished}


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a folder to fill, whose files are at the vacant `path` once all of them are on disk.

    A folder that exists is filled in place, since it may be a mount point and has its own mode and owner.
    """
    in_place = path.exists()
    with claimed(path if in_place else partial_path(path), path):
        if not is_vacant(path):
            raise UsageError(f"{path} exists, and is not an empty folder. Choose another folder.")
        if in_place:
            with replacing(path) as staging:
                yield staging
            (path / MANIFEST).unlink()  # nothing is written here again
        else:
            with _staged(partial_path(path)) as staging:
                yield staging
                sync_tree(staging)
                staging.rename(path)
                sync(path.parent)
    if not in_place:
        _remove_if_empty(partial_path(path))  # a killed job may have made it


@contextmanager
def replacing(folder: Path, *, known: Checksums | None = None, set_aside: bool = False) -> Iterator[Path]:
    """Yields a folder to fill, whose files replace packtrain's earlier ones in the claimed `folder`.

    `known` says what packtrain wrote, for a folder with no manifest. A user's file that is in the way stops the save
    before anything has changed, or with `set_aside` moves to a subfolder.
    """
    with _staged(folder) as staging:
        yield staging
        earlier = Manifest(files=known or {})
        with suppress(UsageError):  # with a damaged manifest, more files count as the user's
            earlier = read_manifest(folder) or earlier
        new = checksums_under(staging)
        weights = (each.name for each in folder.iterdir() if is_weights(each.name))  # a loader might take any for ours
        paths = {name: folder / name for name in sorted({*new, *earlier.files, *earlier.outgoing, *weights})}
        present = {name: checksum_of(at) if at.is_file() else None for name, at in paths.items() if os.path.lexists(at)}
        plan = plan_replacement(earlier, new, present)
        if plan.in_the_way and not set_aside:
            raise foreign_file(folder, plan.in_the_way[0])
        sync_tree(staging)
        _carry_out(plan, staging, folder, new, was_whole=earlier.is_whole)


@contextmanager
def new_files(folder: Path) -> Iterator[Path]:
    """Yields a folder to fill, whose files replace those in `folder`. For a run's own data, which nobody edits."""
    with _staged(folder) as staging:
        yield staging
        sync_tree(staging)
        move_into(folder, staging, [file.name for file in staging.iterdir()])
        sync(folder)


def foreign_file(folder: Path, name: str) -> UsageError:
    return UsageError(
        f"{folder} holds {name}, which packtrain did not write or which was changed since. Move it away, or choose "
        "another folder."
    )


def shelter_for(names: Collection[str], place: object, taken: Collection[str]) -> str:
    """Chooses and announces the subfolder of `place` that takes the user's files which are in a save's way."""
    shelter = unused_name("kept-files", taken)
    logger.warning("In the way of a save, and kept in %s/%s: %s", place, shelter, ", ".join(names))
    return shelter


def move_into(target: Path, source: Path, names: Iterable[str]) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(target / name)


def _carry_out(plan: Replacement, staging: Path, folder: Path, new: Checksums, *, was_whole: bool) -> None:
    """Moves the files. After a kill at any point, the manifest still names ours, and says if the folder is whole."""
    is_one_rename = was_whole and not plan.in_the_way and len({*plan.incoming, *plan.outgoing}) <= 1
    if plan.in_the_way:  # before the manifest changes, by which they would pass for edits of the new files
        shelter = shelter_for(plan.in_the_way, folder, [each.name for each in folder.iterdir()])
        move_into(folder / shelter, folder, plan.in_the_way)
    _write_manifest(folder, Manifest(files=new, outgoing=plan.outgoing, is_whole=is_one_rename))
    for name in plan.outgoing:
        if name not in new or (name in _ENTRY_FILES and not is_one_rename):
            (folder / name).unlink()
    move_into(folder, staging, sorted(plan.incoming, key=lambda name: name in _ENTRY_FILES))
    sync(folder)
    _write_manifest(folder, Manifest(files=new))


def _write_manifest(folder: Path, manifest: Manifest) -> None:
    write_text(folder / MANIFEST, manifest.model_dump_json(indent=2) + "\n")


@contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    staging = folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)  # left by a killed job
    staging.mkdir(parents=True)
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
