"""A run's events, as a list that a person can read and as marks on the charts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from packtrain.tools.report.charts import Axis
from packtrain.tools.report.records import Event
from packtrain.tools.report.runs import Run

MOST_LISTED = 200
_MOST_UNFOLDED = 2
_ROUTINE = {"checkpoint", "skip", "best"}
_UNMARKED = {"start", "finish", "early_stop", "best"}  # the ends of the curves show them, and one mark the last best
_SHAPED = {"start", "finish", "resume", "out_of_memory", "stop", "failure", *_ROUTINE}


@dataclass(frozen=True)
class Entry:
    event: Event
    count: int = 1  # how many routine events of its kind it stands for, as the last of them
    since: int | None = None  # the step of the first of them


def shape_of(kind: str) -> str:
    return kind if kind in _SHAPED else "other"


def timeline_of(events: Sequence[Event]) -> tuple[list[Entry], int]:
    """The entries to list, and how many events are left out from their middle."""
    entries = list(_folded(events))
    half = MOST_LISTED // 2
    left_out = sum(entry.count for entry in entries[half:-half])
    return entries[:half] + entries[-half:] if left_out else entries, left_out


def _folded(events: Sequence[Event]) -> Iterator[Entry]:
    for is_routine, group in groupby(events, lambda event: event.kind in _ROUTINE):
        stretch = list(group)
        alike = {kind: [event for event in stretch if event.kind == kind] for kind in _ROUTINE}
        for event in stretch:
            if not is_routine or len(same := alike[event.kind]) <= _MOST_UNFOLDED:
                yield Entry(event)
            elif event is same[-1]:
                yield Entry(event, len(same), same[0].step)


def marks_of(run: Run, steps: Axis) -> list[tuple[str, float]]:
    """Each event's icon and position on the axis. Of equal icons that would overlap, one stays."""
    marks: dict[tuple[str, int], tuple[str, float]] = {}
    for event in run.events:
        if event.step is not None and event.kind not in _UNMARKED:
            shape, place = shape_of(event.kind), round(float(steps.place(event.step)), 2)
            marks.setdefault((shape, round(place)), (shape, place))
    best = [("best", round(float(steps.place(run.best.step)), 2))] if run.best else []
    return [*marks.values(), *best]
