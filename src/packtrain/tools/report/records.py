"""What the report reads of `run.json`, and of the JSON Lines files that a job may still be appending to.

Most keys may be absent or null, and unknown ones are ignored.
"""

import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, BinaryIO, TypeVar

from pydantic import BaseModel, Field, model_validator
from pydantic_core import from_json

from packtrain.errors import UsageError

LARGEST_STEP = 2**53

Step = Annotated[int, Field(ge=0, le=LARGEST_STEP)]
Amount = Annotated[float, Field(allow_inf_nan=False)]
Entry = TypeVar("Entry")


class _Partial(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: object) -> object:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class Process(_Partial):
    pid: int | None = None
    owner: str | int = ""
    name: str = ""
    bytes: Amount | None = None


class MemoryReport(_Partial):
    request_bytes: Amount | None = None
    capacity_bytes: Amount | None = None
    free_bytes: Amount | None = None
    fragmented_bytes: Amount | None = None
    parts: dict[str, Amount | None] = {}
    other_processes: list[Process] = []
    snapshot: str = ""


class Event(_Partial):
    kind: str = "event"
    step: Step | None = None
    time: datetime | None = None
    message: str = ""
    rank: int | None = None
    memory: MemoryReport | None = None


class Completion(_Partial):
    step: Step
    prompt: str | list[dict[str, Any]] = ""
    completion: str = ""
    turns: list[dict[str, Any]] = []  # of an episode
    finish_reason: str = ""
    reward: Amount | None = None
    advantage: Amount | None = None
    rewards: dict[str, Amount | None] = {}
    extra: dict[str, Any] = {}
    eval: bool = False
    prompt_id: str = ""  # the same for one evaluation prompt in every run
    expected: str = ""


class Plan(_Partial):
    peak_bytes: Amount | None = None
    parts: dict[str, Amount | None] = {}
    micro_batch_tokens: int | None = None
    recompute: str | None = None
    head_scratch_mib: float | None = None


class DataSummary(_Partial, extra="allow"):
    dropped: dict[str, Amount | None] = {}
    lengths: dict[int, Amount | None] = {}
    sources: list[dict[str, Any]] = []


class EvaluationRows(_Partial):
    fingerprint: str = ""
    rows: int = 0


class RecordedBest(_Partial):
    step: Step
    metric: str
    greater_is_better: bool = False


class Record(_Partial):
    method: str = ""
    started: datetime | None = None
    device: str = ""
    total_steps: Step | None = None
    model_step: Step | None = None
    finished_step: Step | None = None  # the last step, where the model is of an earlier one
    stopped_by: str = ""
    evaluation: EvaluationRows | None = None
    best: RecordedBest | None = None
    settings: dict[str, Any] = {}
    versions: dict[str, Any] = {}
    data: DataSummary = DataSummary()
    plan: Plan = Plan()


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """Opens one of a run's logs. One that the run has not written is empty."""
    try:
        with path.open("rb") if os.path.lexists(path) else io.BytesIO() as file:
            yield file
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Mend that, or leave this run out.") from error


def read_lines(path: Path, check: Callable[[Any], Entry], notices: list[str]) -> Iterator[Entry]:
    """Yields `check` of each line. Lines that are no JSON, or for which it raises ValueError, only get a notice."""
    damaged: list[int] = []
    with opened(path) as file:
        for number, line in enumerate(file, 1):
            try:
                yield check(parsed(line))
            except (ValueError, RecursionError):
                if not line.strip():
                    continue
                if not line.endswith(b"\n"):
                    notices.append(f"{path.name} ends inside line {number:,}. Report again once it is written.")
                    break  # its other half may arrive meanwhile, and would look like a line
                damaged.append(number)
    if damaged:
        more = f", like {len(damaged) - 1:,} more" if damaged[1:] else ""
        notices.append(
            f"{path.name}, line {damaged[0]:,} is damaged and left out{more}. Mend the file, or restore it from a copy."
        )


def parsed(line: bytes) -> Any:
    try:
        return from_json(line)  # several times as fast
    except ValueError:  # it refuses the lone surrogates that Python writes for a file name that is not UTF-8
        return json.loads(line)
