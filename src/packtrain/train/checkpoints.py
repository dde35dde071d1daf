"""`checkpoint-N/`: a model folder, the optimizer's state in safetensors, and `state.json`, which vouches for both.

The batches, the learning rate, dropout and the rounding noise all follow from the seed and the step's number, so the
only other state is what a method adds.
"""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Annotated, NamedTuple

import xxhash
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor

from packtrain.errors import UsageError, first_line
from packtrain.parallel.ranks import Ranks
from packtrain.storage import check_format, files_under, partial_path
from packtrain.train.layout import COMPLETIONS, EVENTS, METRICS
from packtrain.train.outputs.output import STATE, Output
from packtrain.train.saving import Snapshot

logger = logging.getLogger(__name__)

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


class _File(BaseModel):
    size: int
    xxh3: str


class _State(BaseModel):
    files: dict[Annotated[str, Field(pattern=r"^[^./][^/]*(/[^./][^/]*)*$")], _File]  # none lies outside
    xxh3: str  # of the position and the files' entries


class Found(NamedTuple):
    position: Position  # of the newest good checkpoint, or the start if there are none at all
    damaged: list[str]  # the newer ones


def write_checkpoint(
    output: Output, position: Position, snapshot: Snapshot, tensors: Sequence[Tensor], ranks: Ranks
) -> None:
    """All ranks call it, with the snapshot's tensors or copies of them."""
    name = position.checkpoint
    folder = partial_path(output.path / f"{name}.{ranks.rank}")
    try:
        with ranks.together():
            folder.mkdir()
        snapshot.write(folder, tensors, ranks)
        with ranks.together():
            own = {file.relative_to(folder).as_posix(): _described(file) for file in files_under(folder)}
            if ranks.is_first:
                for log in (METRICS, EVENTS, COMPLETIONS):
                    output.publish(log)
        with ranks.together():  # apart, since publishing also shows that no other job has taken over
            output.deliver(folder, name)
        files = dict(sorted(each for theirs in ranks.gather(own) for each in theirs.items()))
        state = _State(files=files, xxh3=_checksum(position, files))
        with ranks.together():
            if ranks.is_first:
                record = {"format_version": FORMAT_VERSION, **asdict(position), **state.model_dump()}
                output.commit(name, json.dumps(record, indent=2) + "\n")
    except OSError:
        if ranks.is_first:
            with suppress(OSError):  # the next job does it too
                output.tidy()
        raise


def newest_good(output: Output, ranks: Ranks) -> Found:
    """Fetches and checks checkpoints, from the newest back. The ranks that share a folder share the reading."""
    with ranks.together():
        names = output.checkpoints()
    faults: dict[str, str] = {}
    for name in reversed(ranks.gather(names)[0]):
        with ranks.together():
            outcome = _verified(output, name)
        if fault := next((each for each in ranks.gather(outcome) if isinstance(each, str)), None):
            faults[name] = f"{output.name}/{name} is damaged: {fault}."
            if output.sharers.rank == 0:
                output.forget(name)
            continue
        assert isinstance(outcome, Position)
        for fault in faults.values():
            logger.warning("%s Using %s instead.", fault, name)
        return Found(outcome, list(faults))
    if faults:
        raise UsageError(
            f"{next(iter(faults.values()))} No other checkpoint there is whole. Restore one from a copy, or start "
            "again in another --output-dir; if only its optimizer is damaged, with that checkpoint as --model."
        )
    return Found(Position(), [])


def set_aside(output: Output, checkpoint: str) -> None:
    """Its name is needed again, but part of it may be worth saving."""
    taken = output.entries()
    names = (f"damaged-{checkpoint}" + (f".{number}" if number > 1 else "") for number in count(1))
    output.rename(checkpoint, name := next(each for each in names if each not in taken))
    logger.warning("%s is kept as %s. Remove it when you no longer need it.", checkpoint, name)


def _verified(output: Output, name: str) -> Position | str:
    """The checkpoint's position, or what is wrong with this rank's share of it."""
    try:
        record = json.loads(output.read(f"{name}/{STATE}"))
        version = record["format_version"]
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError, RecursionError):
        return f"{STATE} is missing or cannot be read"
    if isinstance(version, int) and version > FORMAT_VERSION:
        check_format(record, f"{output.name}/{name}/{STATE}", FORMAT_VERSION)
    position = Position(**{key: record.get(key) for key in asdict(Position())})
    try:
        state = _State.model_validate(record)
    except ValidationError:
        return f"{STATE} is incomplete"
    if state.xxh3 != _checksum(position, state.files) or position.checkpoint != name:
        return f"{STATE} does not describe this checkpoint"
    largest_first = sorted(state.files.items(), key=lambda each: -each[1].size)
    for file, expected in largest_first[output.sharers.rank :: output.sharers.size]:
        output.fetch(f"{name}/{file}")
        if fault := _fault(output.path / name / file, expected):
            return f"{file} {fault}"
    return position


def _fault(path: Path, expected: _File) -> str | None:
    try:
        if (size := path.stat().st_size) != expected.size:
            return f"has {size:,} bytes instead of {expected.size:,}"
        return None if _described(path) == expected else "does not match its checksum"
    except FileNotFoundError:
        return "is missing"
    except PermissionError:  # says nothing about the file's content
        raise
    except OSError as error:
        return f"cannot be read ({first_line(error)})"


def _described(path: Path) -> _File:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            digest.update(block)
        return _File(size=file.tell(), xxh3=digest.hexdigest())


def _checksum(position: Position, files: dict[str, _File]) -> str:
    entries = {name: file.model_dump() for name, file in files.items()}
    return xxhash.xxh3_128_hexdigest(json.dumps([asdict(position), entries], sort_keys=True).encode())
