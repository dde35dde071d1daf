"""Run folders, read without changing or locking them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from packtrain.credentials import public_name
from packtrain.errors import UsageError, quoted
from packtrain.storage.files import read_json
from packtrain.storage.run_layout import COMPLETIONS, EVENTS, FORMAT_VERSION, METRICS
from packtrain.tools.report.best import Best, best_of
from packtrain.tools.report.completions import read_completions, read_replies
from packtrain.tools.report.records import Completion, Event, Record, read_lines
from packtrain.tools.report.series import Series, read_series

_COLOURS = 8  # in the style sheet
_STATUS_AFTER = {"finish": "finished", "failure": "failed", "stop": "stopped", "start": None, "resume": None}


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    colour: str  # a class of the style sheet
    record: Record
    metrics: dict[str, Series]
    events: list[Event]
    completions: dict[int, list[Completion]]  # of a few steps
    best: Best | None
    replies: list[Completion]  # of the first evaluation, the best and the model's
    notices: list[str]

    @property
    def last_step(self) -> int:
        return int(self.metrics["step"].steps[-1]) if self.metrics else 0

    @property
    def has_baseline(self) -> bool:
        return bool(self.metrics) and self.metrics["step"].at(0) is not None

    @property
    def status(self) -> str:
        """By the last event. A killed job and a running one leave the same folder, so both are "unfinished"."""
        told = next((_STATUS_AFTER[each.kind] for each in reversed(self.events) if each.kind in _STATUS_AFTER), None)
        record = self.record
        has_ended = record.stopped_by or (record.finished_step or record.model_step) == record.total_steps
        return told or ("finished" if record.model_step and has_ended else "unfinished")


def read_runs(locations: Sequence[str]) -> list[Run]:
    records = {folder.resolve(): _read_record(folder) for folder in map(_run_folder, locations)}
    runs = []
    for number, (folder, record) in enumerate(records.items()):
        notices: list[str] = []
        metrics = read_series(folder / METRICS, notices)
        events = list(read_lines(folder / EVENTS, Event.model_validate, notices))
        if not metrics:
            notices.append(f"{METRICS} has no step yet. Report again after the first.")
        completions = read_completions(folder / COMPLETIONS, notices)
        best = best_of(folder, record, metrics)
        replies = read_replies(folder / COMPLETIONS, _steps_to_compare(record, metrics, best))
        name, colour = _name(folder, list(records)), f"run{number % _COLOURS}"
        runs.append(Run(name, colour, record, metrics, events, completions, best, replies, notices))
    return runs


def _steps_to_compare(record: Record, metrics: dict[str, Series], best: Best | None) -> set[int]:
    """The first evaluation, the best, and that of the model or else the latest."""
    evaluated = {int(step) for name, series in metrics.items() if name.startswith("eval_") for step in series.steps}
    if not evaluated:
        return set()
    last = record.model_step if record.model_step in evaluated else max(evaluated)
    return {min(evaluated), best.step if best else last, last}


def _run_folder(location: str) -> Path:
    if "://" in location:
        raise UsageError(
            f"{public_name(location)} is not a local folder. Copy its run.json, {METRICS} and {EVENTS} into one, "
            "and give that."
        )
    folder = Path(location)
    try:
        if (folder / "run.json").is_file():
            return folder
        if not folder.exists():
            raise UsageError(f"{location} does not exist. Give the --output-dir of a run that has started.")
        nearest = min([*folder.parent.glob("run.json"), *folder.glob("*/run.json")], default=None)
    except (OSError, RuntimeError) as error:
        raise UsageError(
            f"{location} cannot be read ({type(error).__name__}). Check the path and its rights."
        ) from None
    remedy = f"Did you mean {nearest.parent}?" if nearest else "Give the --output-dir of a run that has started."
    raise UsageError(f"{location} is not a run folder: it has no run.json. {remedy}")


def _read_record(folder: Path) -> Record:
    path = folder / "run.json"
    try:
        return Record.model_validate(read_json(path, newest_format=FORMAT_VERSION))
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise UsageError(f"{path} has a damaged {quoted(key)}. Restore it from a copy.") from None


def _name(folder: Path, folders: Sequence[Path]) -> str:
    """The shortest end of the folder's path that no other run has."""
    others = [other.parts for other in folders if other != folder]
    depth = 1
    while any(parts[-depth:] == folder.parts[-depth:] for parts in others):
        depth += 1
    return str(Path(*folder.parts[-depth:]))
