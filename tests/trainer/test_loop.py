"""Whole runs: what they write, and that none is lost."""

import json
import os
import shutil
import signal
import time

import pytest
import torch
from filelock import FileLock

from packtrain import Engine, UsageError, sft
from packtrain.errors import Interrupted, TrainingError
from tests.support import oracle, tiny
from tests.support.faults import assert_resumes_as_unbroken, assert_same_run, die_in_step, on_call, raiser
from tests.support.runs import contents_of, events_of, metrics_of


def test_the_run_folder(job):
    last = sft(
        **job, eval_data=tiny.chats(5, seed=1), save_steps=3, save_total_limit=2, warmup_steps=2, dtype="float32"
    )
    run, lines = job["output_dir"], metrics_of(job["output_dir"])
    assert [line["step"] for line in lines] == list(range(1, 9))
    assert all(
        line.keys() >= {"loss", "grad_norm", "learning_rate", "num_tokens", "tokens_per_second"} for line in lines
    )
    assert [line["learning_rate"] for line in lines[:4]] == pytest.approx([0, 1.5e-3, 3e-3, 2.5e-3])
    assert [line["step"] for line in lines if "eval_loss" in line] == [4, 8]
    assert last == lines[-1]
    assert last["eval_loss"] < lines[3]["eval_loss"] < lines[0]["loss"]
    assert sorted(path.name for path in run.glob("checkpoint-*")) == ["checkpoint-6", "checkpoint-8"]

    record = json.loads((run / "run.json").read_text())
    assert (record["format_version"], record["versions"]["torch"][:2]) == (2, "2.")
    assert record["settings"].items() >= {"dtype": "float32", "max_length": 512, "seed": 42}.items()
    assert last["num_tokens"] == 2 * record["data"]["tokens"]
    held_out = Engine(run)._checked(tiny.chats(5, seed=1))
    for folder in (run, run / "checkpoint-8"):
        assert oracle.loss_and_gradients(oracle.load(folder), held_out)[0] == pytest.approx(last["eval_loss"], rel=1e-4)


def test_an_evaluation_that_a_finished_run_makes_up_is_shown(job, capfd):
    sft(**job)
    last = sft(**job, resume=True, eval_data=tiny.chats(3))
    assert f"step 8/8  eval loss {last['eval_loss']:.4f}" in capfd.readouterr().err


def test_a_last_step_with_fewer_examples_is_divided_by_its_own_count(job, model_folder, monkeypatch):
    steps = []
    on_call(monkeypatch, Engine, "forward_backward", range(99), lambda _, packed: steps.append(packed.examples))
    sft(**job | {"learning_rate": 0, "num_train_epochs": 1, "dtype": "float32"})
    assert list(map(len, steps)) == [6, 6, 6, 2]
    expected = [oracle.loss_and_gradients(oracle.load(model_folder), examples)[0] for examples in steps]
    assert [line["loss"] for line in metrics_of(job["output_dir"])] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float32", "eval_fraction": 0.1, "eval_steps": 2},
        {"dtype": "bfloat16", "batch_size": None, "batch_tokens": 200},
        {"dtype": "bfloat16", "master_weights": True},
    ],
)
def test_a_run_stopped_by_ctrl_c_resumes_as_an_unbroken_one(job, monkeypatch, options):
    job |= options
    handler = signal.getsignal(signal.SIGINT)
    on_call(monkeypatch, Engine, "step", [5], lambda *_: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(Interrupted, match=r"Step 5 is saved. Continue with: packtrain sft --output-dir \S+ --resume"):
        sft(**job)
    assert signal.getsignal(signal.SIGINT) is handler
    assert_resumes_as_unbroken(job)


@pytest.mark.parametrize("save_steps", [2, 100])
def test_a_run_that_died_repeats_the_steps_since_its_checkpoint(job, monkeypatch, save_steps):
    on_call(monkeypatch, Engine, "step", [6], raiser(SystemExit))
    with pytest.raises(SystemExit):
        sft(**job, save_steps=save_steps)
    with (job["output_dir"] / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    (job["output_dir"] / ".checkpoint-5.partial").mkdir()
    assert_resumes_as_unbroken(job)


def test_a_step_that_cannot_be_read_ahead_does_not_cost_the_one_before(job, monkeypatch):
    on_call(monkeypatch, Engine, "pack", [4, 5], raiser(TrainingError("The data is gone.")))
    with pytest.raises(TrainingError, match="Step 3 is saved"):
        sft(**job)
    assert_resumes_as_unbroken(job)


def test_either_name_for_recomputation_replaces_the_other_on_resume(job):
    die_in_step(3, **job, recompute="nothing", save_steps=1)
    die_in_step(3, output_dir=job["output_dir"], resume=True, gradient_checkpointing=True)
    assert sft(output_dir=job["output_dir"], resume=True, recompute="nothing")["step"] == 8
    starts = [event for event in events_of(job["output_dir"]) if event["kind"] in ("start", "resume")]
    assert [(event["step"], event["message"].split()[-1]) for event in starts] == [
        (0, "nothing."),
        (2, "blocks."),
        (4, "nothing."),
    ]


def test_an_option_that_a_run_does_not_record_had_its_default(job):
    sft(**job)
    record = json.loads((path := job["output_dir"] / "run.json").read_text())
    del record["settings"]["weight_decay"]
    path.write_text(json.dumps(record))
    with pytest.raises(UsageError, match=r"--weight-decay 0\.0, not 0\.5"):
        sft(**job, resume=True, weight_decay=0.5)
    assert sft(**job, resume=True)["step"] == 8


def test_saves_follow_the_clock_too(job):
    sft(**job, max_steps=3, save_minutes=1e-9)
    assert len(list(job["output_dir"].glob("checkpoint-*"))) == 3


def test_a_non_finite_step_is_skipped_and_recorded(job, monkeypatch, caplog):
    on_call(monkeypatch, Engine, "step", [3], lambda engine, _: engine.gradients.flat[5].fill_(torch.nan))
    sft(**job)
    lines = metrics_of(job["output_dir"])
    assert [(line["step"], line["grad_norm"]) for line in lines if line.get("skipped")] == [(3, None)]
    assert "Step 3 is skipped" in caplog.text
    assert all(parameter.isfinite().all() for parameter in oracle.load(job["output_dir"]).parameters())


@pytest.mark.parametrize(("max_steps", "last_step"), [(50, 15), (8, 8)])
def test_a_diverged_run_fails_and_keeps_its_good_checkpoints(job, monkeypatch, max_steps, last_step):
    def diverge(engine, *_):
        engine.model.final.norm.weight.data.fill_(torch.inf)

    on_call(monkeypatch, Engine, "forward_backward", [6], diverge)
    with pytest.raises(TrainingError, match=f"not finite in the {last_step - 5} steps up to {last_step}"):
        sft(**job, max_steps=max_steps, save_steps=2, save_total_limit=1)
    assert {path.name for path in job["output_dir"].glob("checkpoint-*")} == {"checkpoint-4", f"checkpoint-{last_step}"}
    with pytest.raises(TrainingError, match="not finite"):
        sft(output_dir=job["output_dir"], resume=True)
    assert not (job["output_dir"] / "model.safetensors").exists()


def test_a_run_resumes_at_a_later_date_and_without_its_template_file(job, tmp_path):
    """Llama 3.2's template writes today's date into every chat."""
    template = tmp_path / "dated.jinja"
    template.write_text("{{ strftime_now('%d %H:%M:%S') }}" + tiny.CHATML)
    sft(**job, chat_template=template, max_steps=2, lr_scheduler_type="constant")
    template.unlink()
    time.sleep(1)
    assert sft(output_dir=job["output_dir"], resume=True, max_steps=3)["step"] == 3


def test_rows_given_in_python_must_be_given_again(job):
    sft(**job, eval_data=tiny.chats(2), max_steps=1)
    with pytest.raises(UsageError, match="Pass eval_data again"):
        sft(output_dir=job["output_dir"], resume=True)


def test_a_finished_model_is_safe_when_its_checkpoints_are_gone(job):
    sft(**job, max_steps=1)
    shutil.rmtree(job["output_dir"] / "checkpoint-1")
    with pytest.raises(UsageError, match="a finished model, and no checkpoint"):
        sft(**job, resume=True)
    with pytest.raises(UsageError, match="holds a run"):
        Engine(job["model"]).save(job["output_dir"])


def test_a_finished_run_resumes_to_nothing_or_goes_on_under_a_constant_schedule(job):
    job |= {"lr_scheduler_type": "constant"}
    last = sft(**job | {"max_steps": 3})
    assert sft(output_dir=job["output_dir"], resume=True) == last
    assert_resumes_as_unbroken(job, max_steps=7)


def test_a_run_that_saved_nothing_is_replaced_and_leaves_none_of_its_options(job, tmp_path):
    die_in_step(3, **job, lora_r=2, weight_decay=0.5)
    with FileLock(job["output_dir"] / ".lock"), pytest.raises(UsageError, match="nother job"):
        sft(**job)
    sft(**job)
    sft(**job | {"output_dir": tmp_path / "fresh"})
    assert_same_run(job["output_dir"], tmp_path / "fresh")


@pytest.mark.parametrize(
    ("data", "output"),
    [("d", "d/a/run"), ("d/", "d"), ("d:train", "d/run"), ("d/*.jsonl", "d"), ("d/**/*.jsonl", "d/run"), ("d*", "d2")],
)
def test_a_run_whose_files_would_become_its_data_is_refused(job, tmp_path, monkeypatch, data, output):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "d").mkdir()
    job["data"].rename(folder / "train.jsonl")
    for given in ({"data": data}, {"data": "d/train.jsonl", "eval_data": [data]}):
        with pytest.raises(UsageError, match="for data, so the run could not resume"):
            sft(**job | given | {"output_dir": output})
    assert not (tmp_path / output / "run.json").exists()


@pytest.mark.parametrize(("data", "output"), [("d", "d2"), ("d/*.jsonl", "d/run"), ("d/train.jsonl", "d")])
def test_a_run_beside_its_data_resumes(job, tmp_path, monkeypatch, data, output):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "d").mkdir()
    job["data"].rename(folder / "train.jsonl")
    sft(**job | {"data": data, "output_dir": output}, max_steps=1, lr_scheduler_type="constant")
    assert sft(output_dir=output, resume=True, max_steps=2)["step"] == 2


def test_a_finished_run_keeps_its_metrics_even_once_its_weights_are_deleted(job):
    sft(**job, max_steps=1)
    shutil.rmtree(job["output_dir"] / "checkpoint-1")
    (job["output_dir"] / "model.safetensors").unlink()
    with pytest.raises(UsageError, match="already holds a run"):
        sft(**job)


def test_a_run_resumes_with_moved_data_and_without_the_base_model(job, tmp_path):
    base = shutil.copytree(job["model"], tmp_path / "base")
    sft(**job | {"model": base}, max_steps=2, lr_scheduler_type="constant")
    shutil.rmtree(base)
    moved = job["data"].rename(tmp_path / "moved.jsonl")
    assert sft(data=moved, output_dir=job["output_dir"], resume=True, max_steps=4, micro_batch_tokens=50)["step"] == 4


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"resume": False}, "already holds a run. Add --resume"),
        ({"learning_rate": 1e-3}, "started with --learning-rate 0.003, not 0.001"),
        ({"batch_size": 4}, "started with --batch-size 6, not 4"),
        ({"data": tiny.chats(20, seed=1)}, "The data or its chat template has changed"),
        ({"max_steps": 5}, "a schedule for 8, which is not how one for 5 begins"),
        ({"num_train_epochs": 3}, "a schedule for 8, which is not how one for 12 begins"),
    ],
)
def test_another_run_never_overwrites_this_one(job, changes, message):
    sft(**job)
    before = contents_of(job["output_dir"])
    with pytest.raises(UsageError, match=message):
        sft(**job | {"resume": True} | changes)
    assert contents_of(job["output_dir"]) == before


def test_two_jobs_cannot_share_a_folder(job):
    job["output_dir"].mkdir()
    with FileLock(job["output_dir"] / ".lock"), pytest.raises(UsageError, match="Another job is training"):
        sft(**job)
