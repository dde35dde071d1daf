"""What the report reads of `run.json`, events and completions. Most keys may be absent or null; others are ignored."""

from datetime import datetime
from typing import Annotated, Any

from pydantic import BaseModel, Field, model_validator

LARGEST_STEP = 2**53

Step = Annotated[int, Field(ge=0, le=LARGEST_STEP)]
Amount = Annotated[float, Field(allow_inf_nan=False)]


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
    finish_reason: str = ""
    reward: Amount | None = None
    advantage: Amount | None = None
    rewards: dict[str, Amount | None] = {}
    extra: dict[str, Any] = {}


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


class Record(_Partial):
    method: str = ""
    started: datetime | None = None
    device: str = ""
    total_steps: Step | None = None
    model_step: Step | None = None
    settings: dict[str, Any] = {}
    versions: dict[str, Any] = {}
    data: DataSummary = DataSummary()
    plan: Plan = Plan()
