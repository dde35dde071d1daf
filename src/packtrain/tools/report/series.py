"""`metrics.jsonl` as one series for each metric, and series thinned to what a chart can show."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from types import NoneType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packtrain.errors import quoted
from packtrain.tools.report.records import LARGEST_STEP, read_lines

Floats = NDArray[np.float64]

_LINES_AT_ONCE = 2048
_NUMERIC = {int, float, bool, NoneType}
_LARGEST = 1e300  # sums and spans of values below this do not overflow


@dataclass(frozen=True)
class Series:
    steps: Floats  # rising
    values: Floats  # NaN where the file has null

    @property
    def finite(self) -> Floats:
        return self.values[~np.isnan(self.values)]

    def at(self, step: int) -> float | None:
        found = self.values[self.steps == step]
        return float(found[0]) if len(found) and not np.isnan(found[0]) else None

    def thinned(self, most: int) -> tuple[Floats, Floats, Floats, Floats]:
        """The middle step, mean, minimum and maximum of up to `most` bins. The extremes keep every spike visible."""
        edges = np.linspace(0, len(self.steps), min(most, len(self.steps)) + 1).astype(int)
        starts = edges[:-1]
        known = ~np.isnan(self.values)
        with np.errstate(invalid="ignore"):
            means = np.add.reduceat(np.where(known, self.values, 0), starts) / np.add.reduceat(known, starts)
        lows, highs = (extreme.reduceat(self.values, starts) for extreme in (np.fmin, np.fmax))
        return self.steps[(starts + edges[1:]) // 2], means, lows, highs


def read_series(path: Path, notices: list[str]) -> dict[str, Series]:
    pieces: defaultdict[str, list[tuple[Floats, Floats]]] = defaultdict(list)
    not_numeric: dict[str, int] = {}
    lines = read_lines(path, _with_step, notices)
    while rows := list(islice(lines, _LINES_AT_ONCE)):
        all_steps = np.array([row["step"] for row in rows], float)
        for name in set().union(*rows):
            values = [row[name] for row in rows if name in row]
            steps = all_steps if len(values) == len(rows) else all_steps[[name in row for row in rows]]
            if not _NUMERIC.issuperset(map(type, values)):
                numeric = np.array([type(value) in _NUMERIC for value in values])
                not_numeric.setdefault(name, int(steps[~numeric][0]))
                steps, values = steps[numeric], [value for value in values if type(value) in _NUMERIC]
            pieces[name].append((steps, _floats(values)))
    for name, step in sorted(not_numeric.items()):
        notices.append(
            f"{path.name} has a {quoted(name)} that is no number, first at step {step:,}. Those are left out."
        )
    return {name: _in_order(*map(np.concatenate, zip(*pieces.pop(name), strict=True))) for name in sorted(pieces)}


def _with_step(row: Any) -> dict[str, Any]:
    if not (isinstance(row, dict) and type(row.get("step")) in (int, float) and 0 <= row["step"] <= LARGEST_STEP):
        raise ValueError("no step")
    return row


def _floats(values: list[Any]) -> Floats:
    try:
        floats = np.array(values, float)
    except OverflowError:
        floats = np.array([value if abs(value or 0) < _LARGEST else None for value in values], float)
    return np.where(np.abs(floats) < _LARGEST, floats, np.nan)


def _in_order(steps: Floats, values: Floats) -> Series:
    """Sorts by step. Of a step that was taken twice, the later line counts."""
    if (np.diff(steps) > 0).all():
        return Series(steps, values)
    steps, latest = np.unique(steps[::-1], return_index=True)
    return Series(steps, values[::-1][latest])
