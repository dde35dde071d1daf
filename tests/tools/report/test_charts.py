import re

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from packtrain.tools.report.charts import charts_of, step_axis
from packtrain.tools.report.records import Event, Record
from packtrain.tools.report.runs import Run
from packtrain.tools.report.series import Series
from packtrain.tools.report.timeline import MOST_LISTED, timeline_of
from packtrain.tools.report.units import BYTES, COUNT, PLAIN, SECONDS, SHARE
from tests.tools.report.folders import steps, write_run


def chart_of(values, metric="loss"):
    series = Series(np.arange(1.0, len(values) + 1), np.array(values, float))
    run = Run("run", "run0", Record(), {metric: series}, [], {}, None, [], [])
    [[chart]] = charts_of([run], step_axis(len(values))).values()
    return chart, chart.curves[run]["solid"]


def points_of(path):
    return np.array(re.sub("[MZ]", " ", path).split(), float).reshape(-1, 2)


@given(st.lists(st.floats(-9e299, 9e299), min_size=1, max_size=9), st.sampled_from(["loss", "memory/peak_bytes"]))
@example([0.693147, 0.693148], "loss")
@example([5e-324, 5e-324, 1], "loss")
def test_any_values_lie_inside_the_chart_between_distinct_labels(values, metric):
    chart, curve = chart_of(values, metric)
    points = points_of(curve.line)
    assert len(points) == len(values)
    assert ((points >= 0) & (points <= 100)).all()
    assert len(set(chart.axis.labels.values())) == len(chart.axis.labels) > 1


def test_thinning_a_million_steps_keeps_each_extreme_in_its_place():
    values = np.full(10**6, 2.0)
    values[[250_001, 250_002, 750_003]] = 4, np.nan, 1
    chart, curve = chart_of(values)
    band = points_of(curve.band)
    assert (chart.axis.low, chart.axis.high) == (1, 4)
    assert band[band[:, 1].argmin()] == pytest.approx([25, 0], abs=0.5)
    assert band[band[:, 1].argmax()] == pytest.approx([75, 100], abs=0.5)
    assert list(chart.gaps.values()) == ["not finite at step 250,003"]


def test_a_line_breaks_at_null_and_a_lone_value_stays_visible():
    _, curve = chart_of([*[1] * 30, None, 2, None])
    assert (curve.line.count("M"), curve.dots.count("M"), curve.last) == (2, 1, "not finite")


def test_a_spike_does_not_flatten_the_rest():
    _, curve = chart_of([1, 2, 1, 2, 1e4])
    heights = points_of(curve.line)[:, 1]
    assert heights[0] - heights[1] > 5


def test_the_experts_load_has_a_section_only_in_a_run_that_logs_it(tmp_path, report, tab):
    tab.open(report(write_run(tmp_path / "dense", steps(9))))
    assert "Experts" not in tab.texts("h2")
    tab.open(report(write_run(tmp_path / "sparse", steps(9, expert_imbalance=2.75, idle_experts=0.125))))
    assert "Method" not in tab.texts("h2")
    (section,) = (text for text in tab.texts("section") if text.startswith("Experts"))
    assert "2.75" in section
    assert "12.5%" in section


def test_the_page_does_not_grow_with_the_run(tmp_path, report):
    def size_at(count):
        events = [{"kind": ("checkpoint", "skip")[step % 2], "step": step} for step in range(0, count, 5)]
        return report(write_run(tmp_path / str(count), steps(count), events)).stat().st_size

    assert size_at(50_000) < 1.2 * size_at(1000) < 150_000


def test_every_event_is_listed_or_counted():
    kinds = (["checkpoint"] * 50 + ["skip", "out_of_memory"]) * 100
    entries, left_out = timeline_of([Event(kind=kind, step=step) for step, kind in enumerate(kinds)])
    assert len(entries) == MOST_LISTED
    assert sum(entry.count for entry in entries) + left_out == len(kinds)
    assert [(entry.since, entry.event.step) for entry in entries[:3]] == [(0, 49), (None, 50), (None, 51)]
    assert entries[-1].event.step == len(kinds) - 1


@pytest.mark.parametrize(
    ("unit", "value", "text"),
    [
        (PLAIN, 0.69314, "0.6931"),
        (PLAIN, -2e-5, "-2e-5"),
        (PLAIN, 1.5e10, "1.5e10"),
        (COUNT, 52_340, "52.3k"),
        (BYTES, 1.5 * 2**30, "1.5 GiB"),
        (SHARE, 0.483, "48.3%"),
        (SECONDS, 0.002, "2 ms"),
    ],
)
def test_numbers_keep_their_magnitude(unit, value, text):
    assert unit(value) == text
