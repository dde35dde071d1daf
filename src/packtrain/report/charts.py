"""Series as SVG paths, in a square of 100 by 100 that the page stretches to any size."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from packtrain.report.axes import TINY, Axis, linear_axis, log_axis
from packtrain.report.panels import PLANNED, Panel, sections
from packtrain.report.runs import Run
from packtrain.report.series import Floats, Series
from packtrain.report.units import Unit

MOST_POINTS = 150
_MOST_DOTS = 25
_STROKES = ("solid", "dashed", "dotted")
_LOG_RATIO = 30  # of the largest value to the usual one, beyond which a linear axis flattens the curve


@dataclass(frozen=True)
class Curve:
    line: str
    band: str  # between the extremes of each stretch, if the series was thinned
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
    # Only null means that the device has no such figure, but of the loss that the run has diverged.
    return {metric: series for metric, series in found.items() if len(series.finite) or metric == "loss"}


def _value_axis(panel: Panel, values: Floats) -> Axis:
    low, high = (float(values.min()), float(values.max())) if len(values) else (0, 0)
    if panel.from_zero:
        return linear_axis(min(low, 0), max(high, 0), panel.unit)
    if low > TINY and high > _LOG_RATIO * np.median(values):
        return log_axis(low, high, panel.unit)
    return linear_axis(low, high, panel.unit)


def _curve(series: Series, unit: Unit, steps: Axis, axis: Axis) -> Curve:
    thinned = series.thinned(MOST_POINTS)
    known = ~np.isnan(thinned.means)
    means, lows, highs = (
        np.array([f"{x:.2f} {100 - y:.1f}" for x, y in zip(steps.place(thinned.steps), axis.place(each), strict=True)])
        for each in (thinned.means, thinned.lows, thinned.highs)
    )
    unbroken = [part[known[part]] for part in np.split(np.arange(len(known)), np.flatnonzero(~known))]
    unbroken = [part for part in unbroken if len(part)]
    is_spread = bool((thinned.highs > thinned.lows).any())
    dotted = [part for part in unbroken if len(part) == 1 or 2 < len(known) <= _MOST_DOTS]

    def text(value: float) -> str:
        return "not finite" if np.isnan(value) else unit(value)

    return Curve(
        line="".join(f"M{' '.join(means[part])}" for part in unbroken),
        band="".join(f"M{' '.join([*highs[part], *lows[part[::-1]]])}Z" for part in unbroken if is_spread),
        dots="".join(f"M{point}h0" for part in dotted for point in means[part]),
        last=text(series.values[-1]),
        readout=json.dumps(
            [thinned.steps.astype(int).tolist(), "|".join(map(text, thinned.means))],
            separators=(",", ":"),
            ensure_ascii=False,
        ),
    )


def _gaps(drawn: Sequence[Series]) -> str:
    steps = np.unique(np.concatenate([series.steps[np.isnan(series.values)] for series in drawn]))
    more = f" and {len(steps) - 1:,} more" if len(steps) > 1 else ""
    return f"not finite at step {int(steps[0]):,}{more}" if len(steps) else ""
