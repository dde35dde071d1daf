"""The record of what packtrain wrote into a folder that it may write into again, and what it may replace there."""

from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from packtrain.errors import UsageError
from packtrain.storage.checksums import Checksum, Checksums

MANIFEST = ".packtrain.json"
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors")


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    files: Checksums = {}  # as they were written; the user may have edited some since
    outgoing: Checksums = {}  # while a save is under way, the earlier files that it replaces
    is_whole: bool = True  # false while the folder may hold parts of two saves


def read_manifest(folder: Path) -> Manifest | None:
    if not (path := folder / MANIFEST).is_file():
        return None
    try:
        return Manifest.model_validate_json(path.read_bytes())
    except ValidationError:
        raise UsageError(
            f"{path} is damaged, or from a newer packtrain. Remove it to use the folder unchecked."
        ) from None


def is_weights(name: str) -> bool:
    return any(fnmatch(name.removeprefix("adapter_"), pattern) for pattern in WEIGHT_FILES)


class Replacement(NamedTuple):
    """What a save does to each file."""

    incoming: list[str]  # new files to move in; the rest are there already, or as the user edited them
    outgoing: Checksums  # packtrain's own, which are replaced or removed
    in_the_way: list[str]  # the user's


def plan_replacement(earlier: Manifest, new: Checksums, present: Mapping[str, Checksum | None]) -> Replacement:
    """A three-way merge of the earlier save, the new one and the `present` files, where None stands for a folder.

    A file that the user edited stays if the save brings nothing new for it. Edited weights never stay.
    """
    plan = Replacement([name for name in new if name not in present], {}, [])
    for name, found in present.items():
        if found is not None and found == new.get(name):
            continue
        if found is not None and found in (earlier.files.get(name), earlier.outgoing.get(name)):
            plan.outgoing[name] = found
        elif is_weights(name) or new.get(name) not in (None, earlier.files.get(name)):
            plan.in_the_way.append(name)
        else:
            continue
        if name in new:
            plan.incoming.append(name)
    return plan
