"""The real wandb runs only offline. Its failures and hangs are played by a stand-in module."""

import json
import os
import signal
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from packtrain import sft
from packtrain.data.steps import StepPlan
from packtrain.errors import UsageError
from packtrain.train import trackers
from packtrain.train.trackers import Trackers, check_trackers
from tests.support.faults import on_call
from tests.support.runs import metrics_of

STAND_IN = """
import os, pathlib, time
from types import SimpleNamespace as Settings

def stage(name):
    if name == {stage!r}:
        pathlib.Path(__file__).with_name("pid").write_text(str(os.getpid()))
        print("noise", flush=True)
        {action}

def init(**_):
    stage("init")
    log, finish = (lambda *_, name=name, **__: stage(name) for name in ("log", "finish"))
    config = Settings(update=lambda *_, **__: None)
    return Settings(config=config, offline=False, disabled=False, url="its-address", log=log, finish=finish)

def teardown(): pass
"""


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    for name in [each for each in os.environ if each.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("STATS", "META", "MACHINE_INFO"):  # these may ask a cloud's metadata service
        monkeypatch.setenv(f"WANDB_X_DISABLE_{name}", "true")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setattr(trackers, "_CLOSING_SECONDS", 60)  # for a busy machine


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    def install(stage, action):
        (folder := tmp_path / "modules").mkdir()
        (folder / "wandb.py").write_text(STAND_IN.format(stage=stage, action=action))
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv("PYTHONPATH", str(folder))
        return folder / "pid"

    return install


def take(names, folder, steps, loss=0.5):
    with Trackers(names, folder, "my-run", {"seed": 7, "model": Path("m")}, steps[0]) as sent:
        for step in steps:
            sent.log({"step": step, "loss": loss * step, "grad_norm": None})


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]


def wait_until(has_happened):
    deadline = time.monotonic() + 30
    while not has_happened():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def wandb_records(path, kind):
    """The file is a LevelDB log with a 7-byte head. These are shorter than its first block."""
    from wandb.proto.wandb_internal_pb2 import Record

    rest, records = path.read_bytes()[7:], []
    while rest:
        _, length, _ = struct.unpack_from("<IHB", rest)
        records.append(Record.FromString(rest[7 : 7 + length]))
        rest = rest[7 + length :]
    return [getattr(each, kind) for each in records if each.WhichOneof("record_type") == kind]


def values(items):
    return {each.key or each.nested_key[0]: json.loads(each.value_json) for each in items}


def test_a_missing_package_is_named_even_beside_a_folder_of_its_name(tmp_path, monkeypatch):
    check_trackers(["tensorboard", "wandb", "none"])
    (tmp_path / "wandb").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    for name in ("tensorboard", "wandb"):
        monkeypatch.delitem(sys.modules, name, raising=False)
        with pytest.raises(UsageError, match=rf"pip install 'packtrain\[{name}\]'"):
            check_trackers([name])


def test_tensorboard_shows_each_step_of_a_resumed_run_once(tmp_path):
    take(["tensorboard", "none", "tensorboard"], tmp_path, range(1, 6))
    take(["tensorboard"], tmp_path, range(3, 5), loss=2)
    plain = event_accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert plain.Tags()["scalars"] == ["loss"]
    assert [(each.step, each.value) for each in plain.Scalars("loss")] == [(1, 0.5), (2, 1), (3, 6), (4, 8)]
    served = plugin_event_accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [each.step for each in served.Tensors("loss")] == [1, 2, 3, 4]


def test_a_run_gives_tensorboard_what_is_in_its_metrics_file(job):
    sft(**job, eval_fraction=0.2, report_to="tensorboard")
    lines = metrics_of(job["output_dir"])
    assert all(line["memory/peak_bytes"] > 0 and line["data_wait_seconds"] >= 0 for line in lines)
    reader = event_accumulator.EventAccumulator(str(job["output_dir"] / "tensorboard")).Reload()
    assert set(reader.Tags()["scalars"]) == set().union(*lines) - {"step"} > {"loss", "eval_loss"}
    for key in reader.Tags()["scalars"]:
        expected = {line["step"]: line[key] for line in lines if key in line}
        assert {each.step: each.value for each in reader.Scalars(key)} == pytest.approx(expected, rel=1e-6), key


def test_a_wait_for_data_counts_for_the_step_that_waited(job, monkeypatch):
    job |= {"max_steps": 4}
    on_call(monkeypatch, StepPlan, "__getitem__", range(999), lambda _, number: number == 3 and time.sleep(0.5))
    sft(**job)
    waits = [line["data_wait_seconds"] for line in metrics_of(job["output_dir"])]
    assert waits[2] > 0.4 > max(waits[1], waits[3])


def test_tensorboard_has_a_step_before_the_run_ends(tmp_path):
    def scalars():
        return event_accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tags()["scalars"]

    (tmp_path / "tensorboard").mkdir()
    with Trackers(["tensorboard"], tmp_path, "run", {}, 1) as sent:
        sent.log({"step": 1, "loss": 1.0})
        wait_until(scalars)


def test_wandb_gets_a_resumed_run_under_the_same_id_and_prints_nothing(tmp_path, capfd, caplog):
    (tmp_path / "wandb").mkdir()
    (tmp_path / "wandb/run-id").write_text("earlier")
    take(["wandb"], tmp_path, range(1, 3))
    with pytest.raises(ZeroDivisionError), pytest.MonkeyPatch.context() as patch:  # noqa: PT012
        patch.setattr(trackers, "_STOPPING_SECONDS", 60)
        with Trackers(["wandb"], tmp_path, "my-run", {}, 3) as sent:
            sent.log({"step": 3, "loss": 9.0})
            raise ZeroDivisionError
    assert (capfd.readouterr(), warnings_in(caplog)) == (("", ""), [])

    first, second = files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    (run,), (resumed,) = (wandb_records(each, "run")[:1] for each in files)
    assert run.run_id == resumed.run_id != "earlier"
    assert (run.project, run.display_name) == ("packtrain", "my-run")
    assert values(wandb_records(first, "config")[0].update) == {"seed": 7, "model": "m"}
    rows = [values(each.item) for path in (first, second) for each in wandb_records(path, "history")]
    assert [(row["_step"], row["loss"]) for row in rows] == [(1, 0.5), (2, 1), (3, 9)]
    assert [wandb_records(each, "exit")[0].exit_code for each in files] == [0, 1]


def test_a_wandb_run_of_the_users_is_used_and_left_open(tmp_path):
    script = """
import pathlib, wandb
from packtrain.train.trackers import Trackers
with wandb.init(dir="mine") as run:
    run.log({"loss": 5}, step=100)
    with Trackers(["wandb"], pathlib.Path("ours"), "run", {}, 1) as sent:
        sent.log({"step": 1, "loss": 6})
    run.log({"loss": 7})
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True, timeout=120)
    (path,) = tmp_path.glob("*/wandb/offline-run-*/*.wandb")
    rows = [values(each.item) for each in wandb_records(path, "history")]
    assert [(row.get("step"), row["loss"]) for row in rows][-2:] == [(1, 6), (None, 7)]


@pytest.mark.parametrize(
    ("stage", "action", "reason"),
    [
        ("init", "raise OSError('no https://me:secret@server/')", "no https://***@server/"),
        ("init", "input('Your key: ')", "EOF"),
        ("log", "raise SystemExit('refused')", "refused"),
        ("log", "os._exit(9)", "its process has ended"),
        ("finish", "raise ValueError('refused')", "refused"),
    ],
)
def test_a_failure_is_one_warning_and_spares_the_others(stand_in, tmp_path, monkeypatch, caplog, stage, action, reason):
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    stand_in(stage, action)
    take(["wandb", "tensorboard"], tmp_path, range(1, 500))
    (warning,) = warnings_in(caplog)
    assert f"sent to wandb: {reason}" in warning
    assert len(event_accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")) == 499


def test_a_folder_that_cannot_be_written_is_one_warning(tmp_path, caplog):
    (tmp_path / "tensorboard").touch()
    take(["tensorboard"], tmp_path, range(1, 4))
    assert len(warnings_in(caplog)) == 1


def test_the_address_of_the_wandb_run_is_said(stand_in, tmp_path, caplog):
    stand_in("", "pass")
    caplog.set_level("INFO")
    take(["wandb"], tmp_path, range(1, 3))
    assert caplog.messages == ["The wandb run is at its-address"]


def test_a_tracker_that_hangs_is_dropped_while_the_run_goes_on(tmp_path, monkeypatch, caplog):
    release = threading.Event()
    opened = SimpleNamespace(config=SimpleNamespace(update=lambda *_, **__: release.wait(60)))
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(run=opened))
    monkeypatch.setattr(trackers, "_STUCK_SECONDS", 0.1)
    start = time.monotonic()
    with Trackers(["wandb"], tmp_path, "run", {}, 1) as sent:
        wait_until(lambda: sent.log({"step": 1}) or caplog.messages)
    assert time.monotonic() - start < 10
    release.set()
    assert warnings_in(caplog) == [
        "Nothing more is sent to wandb: it has stopped answering. metrics.jsonl has every step."
    ]


def test_a_slow_step_is_not_taken_for_a_hang(tmp_path, monkeypatch, caplog):
    with Trackers(["tensorboard"], tmp_path, "run", {}, 1) as sent:
        wait_until(lambda: [*tmp_path.glob("tensorboard/*")])
        monkeypatch.setattr(trackers, "_STUCK_SECONDS", 0.2)
        time.sleep(0.5)
        sent.log({"step": 1, "loss": 1.0})
    assert not caplog.messages


def test_ctrl_c_does_not_wait_for_a_wandb_that_hangs(stand_in, tmp_path):
    pid_file = stand_in("init", "time.sleep(100)")
    script = """
import pathlib, time
from packtrain.train import trackers
trackers._STOPPING_SECONDS = 0.1
with trackers.Trackers(["wandb"], pathlib.Path("run"), "run", {}, 1):
    time.sleep(100)
"""
    run = subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    wait_until(lambda: pid_file.exists() and pid_file.read_text())
    try:
        run.send_signal(signal.SIGINT)
        printed, said = run.communicate(timeout=8)
    finally:
        os.kill(int(pid_file.read_text()), signal.SIGKILL)
    assert (printed, said.count(b"did not finish in time")) == (b"", 1)


def test_a_hanging_wandb_process_ends_after_its_run_was_killed(stand_in, tmp_path):
    stand_in("init", "time.sleep(100)")
    script = f"""
from packtrain.train import trackers
import pathlib
trackers._UPLOAD_SECONDS = 0.1
ours, theirs = trackers.Pipe()
ours.send((pathlib.Path({str(tmp_path)!r}), "run", {{}}, 1))
ours.close()
trackers._serve_wandb(theirs)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, timeout=30)
