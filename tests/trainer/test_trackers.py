"""The real wandb runs only offline. Its failures are played by a stand-in module."""

import json
import os
import struct
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from packtrain import sft
from packtrain.data.steps import StepPlan
from packtrain.errors import UsageError
from packtrain.models.decoder import Decoder
from packtrain.trainer.logging.trackers import TrackedRun, Trackers, check_trackers
from tests.support.faults import on_call
from tests.support.runs import metrics_of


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
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "60")  # for a busy machine


@pytest.fixture
def stand_in(monkeypatch):
    """A wandb that is online, and has no open run."""
    wandb = MagicMock(run=None, Settings=SimpleNamespace)
    given = SimpleNamespace(mode="online", run_id=None, run_name=None, project=None, finish_timeout=0)
    wandb.setup.return_value.settings = given
    wandb.init.return_value.url = "its-address"
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    return wandb


def take(names, folder, steps, loss=0.5):
    with Trackers(names, TrackedRun(folder, "my-run", {}, steps[0])) as sent:
        for step in steps:
            sent.log({"step": step, "loss": loss * step, "grad_norm": None})


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]


def run_script(script, folder, *arguments):
    """The real wandb hooks itself into its process for good, so it gets another."""
    imports = "import pathlib\nfrom packtrain.trainer.logging.trackers import TrackedRun, Trackers\n"
    command = [sys.executable, "-c", imports + script, *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True, timeout=120)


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


def test_work_that_is_queued_ahead_is_no_wait_for_data(job, monkeypatch):
    """Such as the vision tower's, on the next step's images."""
    calls = []
    monkeypatch.setattr(Decoder, "anticipate", lambda *_: calls.append(time.sleep(0.5)))
    sft(**job | {"max_steps": 2})
    assert len(calls) == 1
    assert metrics_of(job["output_dir"])[1]["data_wait_seconds"] < 0.4


def test_tensorboard_has_a_step_before_the_run_ends(tmp_path):
    with Trackers(["tensorboard"], TrackedRun(tmp_path, "run", {}, 1)) as sent:
        sent.log({"step": 1, "loss": 1.0})
        assert event_accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tags()["scalars"]


def test_wandb_gets_a_resumed_run_under_the_same_id_and_no_command_line_and_prints_nothing(tmp_path):
    (tmp_path / "wandb").mkdir()
    (tmp_path / "wandb/run-id").write_text("earlier")
    script = """
import contextlib
with Trackers(["wandb"], TrackedRun(pathlib.Path(), "my-run", {"seed": 7, "model": "m"}, 1)) as sent:
    sent.log({"step": 1, "loss": 0.5, "grad_norm": None})
    sent.log({"step": 2, "loss": 1.0})
with contextlib.suppress(KeyError), Trackers(["wandb"], TrackedRun(pathlib.Path(), "my-run", {}, 3)) as sent:
    sent.log({"step": 3, "loss": 9.0})
    raise KeyError
"""
    result = run_script(script, tmp_path, "--password=hush-hush")
    assert (result.stdout, result.stderr) == ("", "")
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"hush-hush" in file.read_bytes()]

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
import wandb
with wandb.init(dir="mine") as run:
    run.log({"loss": 5}, step=100)
    with Trackers(["wandb"], TrackedRun(pathlib.Path("ours"), "run", {}, 1)) as sent:
        sent.log({"step": 1, "loss": 6})
    run.log({"loss": 7})
"""
    run_script(script, tmp_path)
    (path,) = tmp_path.glob("*/wandb/offline-run-*/*.wandb")
    rows = [values(each.item) for each in wandb_records(path, "history")]
    assert [(row.get("step"), row["loss"]) for row in rows][-2:] == [(1, 6), (None, 7)]


@pytest.mark.parametrize(
    ("stage", "error", "reason"),
    [
        ("init", OSError("no https://me:secret@server/"), "no https://***@server/"),
        ("log", SystemExit("refused"), "refused"),
        ("finish", TimeoutError("too slow"), "too slow"),
    ],
)
def test_a_failure_is_one_warning_and_spares_the_others(stand_in, tmp_path, caplog, stage, error, reason):
    opened = stand_in.init.return_value
    opened.finish.side_effect = ValueError("a consequence")
    getattr(stand_in if stage == "init" else opened, stage).side_effect = error
    take(["wandb", "tensorboard"], tmp_path, range(1, 5))
    (warning,) = warnings_in(caplog)
    assert f"sent to wandb: {reason}" in warning
    assert opened.finish.called == (stage != "init")
    assert len(event_accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")) == 4


def test_a_folder_that_cannot_be_written_is_one_warning(tmp_path, caplog):
    (tmp_path / "tensorboard").touch()
    take(["tensorboard"], tmp_path, range(1, 4))
    assert len(warnings_in(caplog)) == 1


def test_the_address_of_the_wandb_run_is_said(stand_in, tmp_path, caplog):
    caplog.set_level("INFO")
    take(["wandb"], tmp_path, range(1, 3))
    assert caplog.messages == ["The wandb run is at its-address"]


def test_wandb_without_a_key_does_not_prompt(stand_in, tmp_path, caplog):
    stand_in.login = lambda prompt=True, **_: prompt
    take(["wandb"], tmp_path, range(1, 3))
    assert "run `wandb login`" in warnings_in(caplog)[0]
    assert not stand_in.init.called


def test_wandb_gets_a_time_limit_and_the_users_settings_win(stand_in, tmp_path):
    take(["wandb"], tmp_path, range(1, 3))
    assert stand_in.init.call_args.kwargs["settings"].finish_timeout > 0
    given = {"run_id": "mine", "run_name": "named", "project": "lab", "finish_timeout": 99}
    vars(stand_in.setup().settings).update(given)
    take(["wandb"], tmp_path, range(3, 5))
    assert vars(stand_in.init.call_args.kwargs["settings"]).items() >= given.items()
