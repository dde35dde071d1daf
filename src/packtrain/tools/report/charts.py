"""Series as SVG paths on axes with round ticks, in a square of 100 by 100 that the page stretches to any size."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from packtrain.tools.report.panels import PLANNED, Panel, sections
from packtrain.tools.report.runs import Run
from packtrain.tools.report.series import Floats, Series
from packtrain.tools.report.units import COUNT, Unit, digits

_TINY = 1e-200  # as good as zero; ticks far below it would underflow
MOST_POINTS = 150
_MOST_DOTS = 25
_STROKES = ("solid", "dashed", "dotted")
_LOG_RATIO = 30  # of the largest value to the usual one, beyond which a linear axis flattens the curve


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    labels: dict[float, str]
    is_log: bool = False

    def place(self, values: Floats | float) -> Floats:
        """From 0 at the low end to 100 at the high one."""
        scale = np.log if self.is_log else np.positive
        return np.asarray(100 * (scale(values) - scale(self.low)) / (scale(self.high) - scale(self.low)))

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return [(round(float(self.place(value)), 2), label) for value, label in self.labels.items()]


def step_axis(last: int) -> Axis:
    last = max(last, 1)
    return Axis(0, last, {step: COUNT(step) for step in range(0, last + 1, math.ceil(_round_step(last / 5)))})


def _linear_axis(low: float, high: float, unit: Unit) -> Axis:
    size = max(abs(low), abs(high))
    if size < _TINY:
        low, high, size = 0, 1, 1
    factor, suffix = unit.multiple_for(size)
    margin = size / 20 if high - low < size / 2000 else 0  # labels could not tell finer ticks apart
    low, high = (low - margin) / factor, (high + margin) / factor
    step = _round_step((high - low) / 5)
    ticks = [index * step for index in range(math.floor(low / step + 1e-6), math.ceil(high / step - 1e-6) + 1)]
    labels = {tick * factor: digits(tick, 6) + suffix * bool(tick) for tick in ticks}
    return Axis(min(labels), max(labels), labels)


def _log_axis(low: float, high: float, unit: Unit) -> Axis:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    powers = range(first, last + 1, math.ceil((last - first) / 5))
    return Axis(10.0**first, 10.0**last, {10.0**power: unit(10.0**power) for power in powers}, is_log=True)


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * multiple for multiple in (1, 2, 5, 10) if power * multiple >= least * (1 - 1e-9))


@dataclass(frozen=True)
class Curve:
    line: str
    band: str  # between the extremes of each bin, if the series was thinned
    dots: str
    last: str
    readout: str  # JSON: the steps, and the text for each


@dataclass(frozen=True)
class Chart:
    title: str
    axis: Axis
    legend: dict[str, str]  # labels by stroke
    curves: dict[Run, dict[str, Curve]]  # by stroke
    gaps: dict[Run, str]


def charts_of(runs: Sequence[Run], steps: Axis) -> dict[str, list[Chart]]:
    panels = sections({metric for run in runs for metric in run.metrics})
    charts = {
        title: [chart for each in group if (chart := _chart(each, runs, steps))] for title, group in panels.items()
    }
    return {title: group for title, group in charts.items() if group}


def _chart(panel: Panel, runs: Sequence[Run], steps: Axis) -> Chart | None:
    drawn = {run: found for run in runs if (found := _series_of(run, panel))}
    if not drawn:
        return None
    axis = _value_axis(panel, np.concatenate([each.finite for found in drawn.values() for each in found.values()]))
    strokes = dict(zip(panel.labels, _STROKES, strict=False))
    curves = {
        run: {strokes[metric]: _curve(series, panel.unit, steps, axis) for metric, series in found.items()}
        for run, found in drawn.items()
    }
    legend = {
        strokes[name]: label for name, label in panel.labels.items() if any(name in each for each in drawn.values())
    }
    return Chart(panel.title, axis, legend, curves, {run: _gaps(list(found.values())) for run, found in drawn.items()})


def _series_of(run: Run, panel: Panel) -> dict[str, Series]:
    metrics = run.metrics
    if (planned := run.record.plan.peak_bytes) and run.last_step:
        metrics = metrics | {PLANNED: Series(np.array([0.0, run.last_step]), np.full(2, planned))}
    found = {metric: metrics[metric] for metric in panel.labels if metric in metrics}
    # A series of only nulls is a figure that the device lacks. For the loss it shows a diverged run, and is drawn.
    return {metric: series for metric, series in found.items() if len(series.finite) or metric == "loss"}


def _value_axis(panel: Panel, values: Floats) -> Axis:
    low, high = (float(values.min()), float(values.max())) if len(values) else (0, 0)
    if panel.from_zero:
        return _linear_axis(min(low, 0), max(high, 0), panel.unit)
    if low > _TINY and high > _LOG_RATIO * np.median(values):
        return _log_axis(low, high, panel.unit)
    return _linear_axis(low, high, panel.unit)


def _curve(series: Series, unit: Unit, steps: Axis, axis: Axis) -> Curve:
    middles, means, lows, highs = series.thinned(MOST_POINTS)
    known = ~np.isnan(means)
    line, bottom, top = (
        np.array([f"{x:.2f} {100 - y:.1f}" for x, y in zip(steps.place(middles), axis.place(each), strict=True)])
        for each in (means, lows, highs)
    )
    unbroken = [part[known[part]] for part in np.split(np.arange(len(known)), np.flatnonzero(~known))]
    unbroken = [part for part in unbroken if len(part)]
    is_spread = bool((highs > lows).any())
    dotted = [part for part in unbroken if len(part) == 1 or 2 < len(known) <= _MOST_DOTS]

    def text(value: float) -> str:
        return "not finite" if np.isnan(value) else unit(value)

    readout = [middles.astype(int).tolist(), "|".join(map(text, means))]
    return Curve(
        line="".join(f"M{' '.join(line[part])}" for part in unbroken),
        band="".join(f"M{' '.join([*top[part], *bottom[part[::-1]]])}Z" for part in unbroken if is_spread),
        dots="".join(f"M{point}h0" for part in dotted for point in line[part]),
        last=text(series.values[-1]),
        readout=json.dumps(readout, separators=(",", ":"), ensure_ascii=False),
    )


def _gaps(drawn: Sequence[Series]) -> str:
    steps = np.unique(np.concatenate([series.steps[np.isnan(series.values)] for series in drawn]))
    more = f" and {len(steps) - 1:,} more" if len(steps) > 1 else ""
    return f"not finite at step {int(steps[0]):,}{more}" if len(steps) else ""
