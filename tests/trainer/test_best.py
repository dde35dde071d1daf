"""Keeping the best step, stopping early and the callback, through kills and resumes."""

import json
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain import Engine, UsageError, export, sft
from packtrain.config.training import BestModelOptions
from packtrain.engine.model_choice import model_in
from packtrain.errors import TrainingError
from packtrain.trainer.best import BestTracker
from packtrain.trainer.checkpoint import saver
from packtrain.trainer.run_dir.run import RunFolder
from tests.support import tiny
from tests.support.faults import die_in_step, on_call, raiser
from tests.support.runs import contents_of, events_of, metrics_of, record_of, repeatable_metrics_of
from tests.support.scores import SCORES, scripted


@pytest.fixture
def job(job):
    """Its evaluations get `SCORES`, whose best of the first eight is at step 3."""
    evaluation = {"eval_data": tiny.write_jsonl(job["data"].with_name("held.jsonl"), tiny.chats(2, seed=1))}
    evaluation |= {"eval_steps": 1, "eval_reward": scripted, "eval_max_new_tokens": 1}
    best = {"metric_for_best_model": "reward", "load_best_model_at_end": True, "save_total_limit": 1}
    return job | evaluation | best | {"lr_scheduler_type": "constant"}


def resumed(job, **changes):
    return sft(output_dir=job["output_dir"], resume=True, eval_reward=scripted, **changes)


def checkpoints_in(run):
    return sorted(int(each.name.partition("-")[2]) for each in run.glob("checkpoint-*"))


def weights_in(folder):
    [file] = folder.glob("*model.safetensors")
    return file.read_bytes()


@given(st.lists(st.none() | st.integers(0, 4).map(float), max_size=12), st.booleans(), st.integers(0, 12))
def test_the_best_is_the_first_extreme_wherever_the_run_is_resumed(values, is_greater_better, cut):
    options = BestModelOptions(eval_fraction=0.1, metric_for_best_model="x", greater_is_better=is_greater_better)
    lines = [{"step": step, "eval_x": value} for step, value in enumerate(values, 1)]
    before, after = BestTracker(options), BestTracker(options)
    for line in lines[:cut]:
        before.add(line)
    after.replay(lines[:cut], [before.best.checkpoint] if before.best else [])  # all others were pruned
    for line in lines[cut:]:
        after.add(line)
    known = [value for value in values if value is not None]
    step = values.index((max if is_greater_better else min)(known)) + 1 if known else 0
    assert (after.best.step if after.best else 0, after.waited) == (step, len(values) - step)


@pytest.mark.parametrize("lora_r", [None, 2])
def test_the_best_step_is_saved_kept_and_made_the_model(job, tmp_path, caplog, lora_r):
    last = sft(**job, lora_r=lora_r, eval_on_start=True)
    run, record = job["output_dir"], record_of(job["output_dir"])
    assert [line["eval_reward"] for line in metrics_of(run)] == SCORES[:9]  # the baseline cannot win
    assert record["best"] == {"step": 3, "metric": "eval_reward", "value": SCORES[3], "greater_is_better": True}
    assert (record["model_step"], record["finished_step"], last["step"]) == (3, 8, 8)
    assert checkpoints_in(run) == [3, 8]
    assert weights_in(run) == weights_in(run / "checkpoint-3") != weights_in(run / "checkpoint-8")
    assert [event["step"] for event in events_of(run, "best")] == [1, 3]
    assert model_in(str(run)) == str(run)
    assert "has not finished" not in caplog.text
    assert "No step beat the starting model, whose eval_reward was 9." in caplog.text
    export(run, tmp_path / "out")
    assert re.search(r"eval_reward\W+5\b", (tmp_path / "out/README.md").read_text())

    before = contents_of(run)
    assert resumed(job) == last
    assert contents_of(run) == before


def test_an_extended_run_goes_on_from_its_last_step(job, tmp_path):
    sft(**job, max_steps=5)
    resumed(job, max_steps=10)
    sft(**job | {"output_dir": (unbroken := tmp_path / "unbroken")}, max_steps=10)
    run = job["output_dir"]
    assert repeatable_metrics_of(run) == repeatable_metrics_of(unbroken)
    assert (record_of(run)["model_step"], checkpoints_in(run)) == (9, [9, 10])
    assert weights_in(run) == weights_in(unbroken) == weights_in(run / "checkpoint-9")
    assert not [each for each in run.iterdir() if each.is_dir() and not each.name.startswith("checkpoint-")]


def test_without_loading_it_the_best_is_only_kept(job):
    sft(**job | {"load_best_model_at_end": False, "greater_is_better": False}, max_steps=5)
    run = job["output_dir"]
    assert (record_of(run)["best"]["step"], record_of(run)["model_step"], checkpoints_in(run)) == (2, 5, [2, 5])
    assert weights_in(run) == weights_in(run / "checkpoint-5")


def test_patience_ends_a_run_until_it_is_raised(job):
    last = sft(**job, early_stopping_patience=2)
    run = job["output_dir"]
    assert (last["step"], record_of(run)["stopped_by"], record_of(run)["model_step"]) == (5, "early_stopping", 3)
    assert [event["kind"] for event in events_of(run)][-3:] == ["early_stop", "checkpoint", "finish"]
    before = contents_of(run)
    assert resumed(job) == sft(**job, early_stopping_patience=2, resume=True) == last
    assert contents_of(run) == before
    assert resumed(job, early_stopping_patience=3)["step"] == 6
    assert resumed(job, early_stopping_patience=None)["step"] == 8
    assert "stopped_by" not in record_of(run)


@pytest.mark.parametrize("moment", ["a step", "the record of the best", "the last checkpoint", "the model"])
def test_the_best_and_the_patience_survive_a_kill(job, monkeypatch, moment):
    job |= {"early_stopping_patience": 3, "save_steps": 4}
    with monkeypatch.context() as patch:
        owner, name, call = {
            "a step": (Engine, "step", 6),
            "the record of the best": (RunFolder, "note_best", 2),
            "the last checkpoint": (saver, "write_checkpoint", 4),
            "the model": (RunFolder, "save_model", 1),
        }[moment]
        on_call(patch, owner, name, [call], raiser(SystemExit))
        with pytest.raises(SystemExit):
            sft(**job)
    assert resumed(job)["step"] == 6
    run = job["output_dir"]
    assert [line["eval_reward"] for line in metrics_of(run)] == SCORES[1:7]
    assert (record_of(run)["best"]["step"], checkpoints_in(run)) == (3, [3, 6])
    assert weights_in(run) == weights_in(run / "checkpoint-3")


@pytest.mark.parametrize(("eval_steps", "patience", "kept"), [(1, 3, [3, 6]), (3, 2, [3, 7])])
def test_the_best_and_the_patience_outlive_the_metrics_file(job, eval_steps, patience, kept):
    die_in_step(6, **job | {"eval_steps": eval_steps}, save_steps=5, early_stopping_patience=patience)
    (job["output_dir"] / "metrics.jsonl").unlink()
    resumed(job, eval_steps=1)
    assert checkpoints_in(job["output_dir"]) == kept


def test_a_worse_step_does_not_replace_a_model_whose_checkpoint_was_removed(job):
    sft(**job, max_steps=5)
    run = job["output_dir"]
    best = weights_in(run)
    shutil.rmtree(run / "checkpoint-3")
    resumed(job, max_steps=8)
    record = record_of(run)
    assert (record["best"]["step"], record["model_step"], record["finished_step"]) == (3, 3, 8)
    assert (weights_in(run), model_in(str(run))) == (best, str(run))


def test_a_best_step_that_was_lost_costs_no_patience(job):
    job |= {"save_total_limit": None, "save_steps": 1, "early_stopping_patience": 3}
    die_in_step(4, **job)
    (job["output_dir"] / "checkpoint-3/model.safetensors").write_bytes(b"")
    assert sft(**job | {"eval_reward": lambda completions: [0.0] * len(completions)}, resume=True)["step"] == 4


def test_a_value_that_is_not_finite_is_never_best(job, caplog):
    sft(**job | {"eval_reward": lambda completions: [None] * len(completions)}, early_stopping_patience=2)
    record = record_of(job["output_dir"])
    assert (record.get("best"), record["model_step"], record["stopped_step"]) == (None, 2, 2)
    assert "No checkpoint has a finite eval_reward" in caplog.text


def test_a_damaged_best_is_not_made_the_model(job):
    die_in_step(6, **job | {"save_total_limit": None}, save_steps=5)
    run = job["output_dir"]
    (run / "checkpoint-3/model.safetensors").write_bytes(b"")
    with pytest.raises(TrainingError, match="checkpoint-3 has the best model, and is damaged"):
        resumed(job)
    assert not (run / "model.safetensors").exists()
    shutil.rmtree(run / "checkpoint-3")
    resumed(job)
    assert record_of(run)["model_step"] == 5


@pytest.mark.slow
def test_the_best_is_kept_on_s3(job, s3):
    job |= {"output_dir": s3.url, "early_stopping_patience": 3, "save_steps": 4}
    die_in_step(6, **job)
    last = resumed(job)
    assert resumed(job) == last
    output = RunFolder(job["output_dir"], "sft", resume=True).output
    assert (last["step"], output.checkpoints()) == (6, ["checkpoint-3", "checkpoint-6"])
    assert output.read("model.safetensors") == output.read("checkpoint-3/model.safetensors")
    assert json.loads(output.read("run.json")).items() >= {"model_step": 3, "stopped_step": 6}.items()


def test_another_evaluation_is_refused_or_begins_the_comparison_anew(job):
    sft(**job, max_steps=4)
    other = {"eval_data": tiny.chats(3, seed=2), "max_steps": 8}
    with pytest.raises(UsageError, match="the evaluated rows have changed"):
        resumed(job, **other)
    with pytest.raises(UsageError, match="--eval-max-new-tokens has changed"):
        resumed(job, eval_max_new_tokens=2)
    resumed(job, **other, accept_changed_data=True)
    assert record_of(job["output_dir"])["model_step"] == 5
    resumed(job, eval_data=other["eval_data"], max_steps=9)
    assert checkpoints_in(job["output_dir"]) == [3, 9]  # the best on the old rows stays


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metric_for_best_model": "rewrad"}, "Did you mean eval_reward"),
        ({"eval_reward": [], "eval_max_new_tokens": None}, "Add .*eval.reward"),
    ],
)
def test_a_metric_that_is_not_evaluated_is_refused_before_the_first_step(job, changes, message):
    with pytest.raises(UsageError, match=message):
        sft(**job | changes)
    assert not job["output_dir"].exists()


def test_the_metric_is_no_path(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "eval_reward").touch()
    sft(**job, max_steps=1)
    assert record_of(job["output_dir"])["settings"]["metric_for_best_model"] == "eval_reward"


def test_the_callback_sees_each_line_and_ends_the_run_for_as_long_as_it_asks_to(job):
    seen = []

    def callback(metrics):
        seen.append(metrics)
        return metrics["step"] in (0, 3) or "a true value that is not True"

    last = sft(**job | {"eval_steps": 2}, eval_on_start=True, callback=callback)
    run = job["output_dir"]
    assert seen[:3] == metrics_of(run)[:3]
    assert [line["step"] for line in seen] == [0, 1, 2, 3]
    assert last["eval_reward"] == SCORES[3]  # the last step is always evaluated
    assert record_of(run).items() >= {"stopped_by": "callback", "model_step": 3}.items()
    before = contents_of(run)
    assert resumed(job, callback=callback) == last
    assert contents_of(run) == before
    assert resumed(job, callback=lambda metrics: metrics["step"] == 5)["step"] == 5
    assert resumed(job)["step"] == 8
    assert "stopped_by" not in record_of(run)


def test_a_callback_that_fails_loses_no_step(job):
    with pytest.raises(TrainingError, match=r"callback failed at step 2: ZeroDivisionError.* Step 2 is saved"):
        sft(**job, callback=lambda metrics: 1 / (metrics["step"] - 2))
    assert resumed(job, max_steps=3)["step"] == 3
