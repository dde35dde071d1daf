import numpy as np
import pytest

from packtrain.tools.report.runs import read_runs
from tests.tools.report.folders import steps, write_run


def read(folder):
    return read_runs([str(folder)])[0]


def test_a_file_cut_at_any_byte_gives_its_whole_lines(tmp_path):
    path = write_run(tmp_path / "run", steps(2)) / "metrics.jsonl"
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(cut := whole[:size])
        run = read(path.parent)
        assert run.last_step == cut.count(b"}")
        assert bool(run.notices) != cut.rstrip().endswith(b"}")
        assert "damaged" not in str(run.notices)


@pytest.mark.parametrize("name", ["metrics.jsonl", "events.jsonl"])
@pytest.mark.parametrize(
    "line", [b'{"step": 2, "lo', b"\0\xff", b"[1]", b'{"step": "two"}', b'{"step": -1}', b"[" * 9999]
)
def test_a_damaged_line_is_named_and_costs_no_other(tmp_path, name, line):
    path = write_run(tmp_path / "run", steps(3), [{"step": step} for step in (1, 2, 3)]) / name
    first, _, last = path.read_bytes().splitlines()
    path.write_bytes(b"\n".join([first, line, last, b""]))
    run = read(path.parent)
    kept = run.metrics["loss"].steps.tolist() if name == "metrics.jsonl" else [event.step for event in run.events]
    assert kept == [1, 3]
    assert [notice.startswith(f"{name}, line 2 is damaged") for notice in run.notices] == [True]


def test_null_absent_and_text_are_told_apart(tmp_path):
    values = [{"kl": 0.5}, {}, {"kl": None}, {"kl": "0.7"}, {"kl": 10**400}, {"kl": 2}]
    run = read(write_run(tmp_path / "run", [{"step": step, **each} for step, each in enumerate(values, 1)]))
    assert run.metrics["kl"].steps.tolist() == [1, 3, 5, 6]
    np.testing.assert_equal(run.metrics["kl"].values, [0.5, np.nan, np.nan, 2])
    assert "'kl' that is no number, first at step 4" in run.notices[0]


def test_a_step_taken_twice_counts_as_the_later_time(tmp_path):
    run = read(write_run(tmp_path / "run", [*steps(3), {"step": 2, "loss": 7}]))
    assert run.metrics["loss"].values.tolist() == [2, 7, 2 / 3]


def test_runs_get_the_shortest_names_that_tell_them_apart(tmp_path):
    folders = [write_run(tmp_path / name) for name in ("a/x/run", "b/x/run", "b/y/run", "other")]
    runs = read_runs([*map(str, folders), "a/../other/"])
    assert [run.name for run in runs] == ["a/x/run", "b/x/run", "y/run", "other"]


@pytest.mark.parametrize(
    ("kinds", "model_step", "status"),
    [
        ([], None, "unfinished"),
        ([], 9, "finished"),
        ([], 5, "unfinished"),
        (["start", "stop", "checkpoint"], None, "stopped"),
        (["start", "failure"], None, "failed"),
        (["start", "failure", "resume"], None, "unfinished"),
        (["start", "stop", "resume", "finish"], 9, "finished"),
    ],
)
def test_the_status_follows_the_latest_attempt(tmp_path, kinds, model_step, status):
    events = [{"kind": kind} for kind in kinds]
    assert read(write_run(tmp_path / "run", steps(3), events, total_steps=9, model_step=model_step)).status == status
