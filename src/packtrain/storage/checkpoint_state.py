"""A checkpoint's `state.json`: where the run stood, and the checksums of the checkpoint's files."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import NamedTuple

import xxhash
from pydantic import BaseModel, ValidationError

from packtrain.storage.checksums import Checksums
from packtrain.storage.files import check_format
from packtrain.storage.run_layout import METHOD_STATE

STATE = "state.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Position:
    step: int = 0
    updates: int = 0  # the steps that were not skipped
    skips_in_a_row: int = 0
    num_tokens: int = 0

    @property
    def checkpoint(self) -> str:
        return f"checkpoint-{self.step}"


class _Files(BaseModel):
    files: Checksums
    xxh3: str  # of the position and the files' entries


class State(NamedTuple):
    position: Position
    files: Checksums


def state_text(position: Position, files: Checksums) -> str:
    listed = _Files(files=files, xxh3=_checksum(position, files))
    return json.dumps({"format_version": FORMAT_VERSION, **asdict(position), **listed.model_dump()}, indent=2) + "\n"


def read_state(read: Callable[[], bytes], place: str, name: str | None = None) -> State | str:
    """What the `state.json` of the checkpoint at `place` says, or what is wrong with it. It must fit `name`."""
    try:
        record = json.loads(read())
        version = record["format_version"]
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError, RecursionError):
        return f"{STATE} is missing or cannot be read"
    if isinstance(version, int) and version > FORMAT_VERSION:
        check_format(record, f"{place}/{STATE}", FORMAT_VERSION)
    position = Position(**{key: record.get(key) for key in asdict(Position())})
    try:
        listed = _Files.model_validate(record)
    except ValidationError:
        return f"{STATE} is incomplete"
    if listed.xxh3 != _checksum(position, listed.files) or name not in (None, position.checkpoint):
        return f"{STATE} does not describe this checkpoint"
    return State(position, listed.files)


def model_files(files: Checksums) -> Checksums:
    """The files of a checkpoint that a final model has too."""
    return {name: each for name, each in files.items() if not is_training_state(name)}


def is_training_state(file: str) -> bool:
    return re.fullmatch(rf"(optimizer|{METHOD_STATE}).*\.safetensors.*", file) is not None


def checkpoints_among(names: Iterable[str]) -> list[str]:
    """The names that are checkpoints, oldest first."""
    found = {name for name in names if re.fullmatch(r"checkpoint-[0-9]+", name)}
    return sorted(found, key=lambda name: int(name.partition("-")[2]))


def _checksum(position: Position, files: Checksums) -> str:
    entries = {name: file.model_dump() for name, file in files.items()}
    return xxhash.xxh3_128_hexdigest(json.dumps([asdict(position), entries], sort_keys=True).encode())
