"""Comparing runs by their evaluations."""

import random

import pytest

import packtrain
from packtrain.tools.report import completions
from packtrain.tools.report.evaluations import comparison_notices
from packtrain.tools.report.runs import read_runs
from tests.support.runs import metrics_of
from tests.tools.report.folders import completion, evaluated, reply, steps, write_run

LOSSES = {0: 0.5, 2: 2.0, 4: 1.0, 6: 1.5}  # the baseline is lowest, and does not compete


def with_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.mark.parametrize(
    ("model_step", "files", "shown"),
    [
        (4, ["adapter_model.safetensors"], "kept as the run's model"),
        (6, ["model.safetensors", "checkpoint-4/state.json"], "kept in checkpoint-4; the model is of step 6"),
        (6, ["model.safetensors", "checkpoint-6/state.json"], "not kept the model is of step 6"),
        (None, ["checkpoint-4/partial", "checkpoint-2/state.json"], "not kept"),
        (4, [], "no weights in this folder"),
    ],
)
def test_the_best_step_is_kept_only_if_its_weights_are_there(tmp_path, report, tab, model_step, files, shown):
    folder = write_run(tmp_path / "run", evaluated(6, eval_loss=LOSSES), model_step=model_step)
    tab.open(report(with_files(folder, *files)))
    assert tab.texts(".outcome td") == ["4 by eval_loss", shown, "0.5 \u2192 1 worse"]


def test_a_recorded_best_decides_and_every_figure_is_of_that_step(tmp_path, report, tab):
    metrics = evaluated(
        6, eval_loss=LOSSES, eval_reward={0: 0, 2: 0.5, 4: 0.25, 6: 0.75}, eval_odd={0: 9, 2: 3, 4: 4, 6: 5}
    )
    best = {"step": 2, "metric": "eval_odd", "greater_is_better": False}
    ended = {"model_step": 2, "finished_step": 6, "total_steps": 9, "stopped_by": "early_stopping"}
    tab.open(report(write_run(tmp_path / "a", metrics, best=best, **ended), write_run(tmp_path / "b", metrics[1:])))
    assert tab.texts(".summary th .status") == ["finished early", "unfinished"]
    assert tab.texts(".outcome tbody th")[2:] == ["eval_reward", "eval_odd", "eval_loss"]
    assert tab.texts(".outcome b") == ["2", "6", "0.5", "0.75", "3", "5", "2", "1.5"]
    assert (tab.texts("b.better"), tab.texts("b.worse")) == (["0.5", "3"], ["2"])


def test_runs_on_other_or_unknown_rows_get_a_notice(tmp_path, report, tab, capsys):
    def run(name, fingerprint=None, metrics=None):
        rows = fingerprint and {"fingerprint": fingerprint, "rows": 12}
        return str(write_run(tmp_path / name, metrics or evaluated(6, eval_loss=LOSSES), evaluation=rows))

    a, b, other, old, unevaluated = run("a", "0a"), run("b", "0a"), run("c", "0c"), run("old"), run("u", None, steps(3))
    assert comparison_notices(read_runs([a, b, unevaluated])) == comparison_notices(read_runs([old])) == []
    tab.open(report(a, other, b, old))
    different, unknown = tab.texts(".notice")
    assert "different rows" in different
    assert "a and b on 12 rows; c on 12 rows" in different
    assert "not recorded for old" in unknown
    assert different in capsys.readouterr().err


def test_each_prompt_has_its_replies_before_at_the_best_step_and_of_the_model(tmp_path, report, tab):
    def run(name, prompts, model_step):
        lines = [reply(step, prompt, f"{name if step else 'base'} {step}") for step in LOSSES for prompt in prompts]
        return write_run(tmp_path / name, evaluated(6, eval_loss=LOSSES), completions=lines, model_step=model_step)

    tab.open(report(run("a", ["Alone?", "Who?"], 6), run("b", ["Who?"], 4)))
    assert tab.texts(".asked") == ["Who?", "Alone?"]
    assert tab.texts(".progress .name") == ["a", "b", "a"]
    assert tab.texts(".progress .verbatim")[:5] == ["base 0", "a 4", "a 6", "base 0", "b 4"]
    labels = ["before training", "step 4 best", "step 6 the model", "before training", "step 4 best the model"]
    assert tab.texts(".progress .facts:first-child")[:5] == labels
    assert tab.texts(".expected")[0] == "expected Wick"
    assert (tab.texts("#completions"), tab.complaints) == ([], [])


def test_any_steps_replies_are_found_in_a_file_of_many_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(completions, "WINDOW_BYTES", 2048)
    draw, lines = random.Random(0), []
    for step in range(120):
        lines += [completion(step)] * draw.choice([0, 1, 30])
        lines += [reply(step, prompt, "a" * draw.randrange(300)) for prompt in "xyz"]
    path = write_run(tmp_path / "run", completions=lines) / "completions.jsonl"
    for step in range(120):
        assert [(each.step, each.prompt_id) for each in completions.read_replies(path, [step])] == [
            (step, p) for p in "xyz"
        ]
    assert completions.read_replies(path, [120]) == []


def test_an_option_that_an_older_run_lacks_is_no_difference(tmp_path, report, tab):
    older = write_run(tmp_path / "older", steps(2), settings={"output_dir": "a"})
    tab.open(report(older, write_run(tmp_path / "newer", steps(2), settings={"output_dir": "b", "ddp_timeout": 1800})))
    assert tab.texts("#differences p") == ["The runs have the same settings."]


def test_a_model_that_ties_with_an_earlier_step_is_the_best(tmp_path):
    metrics = evaluated(6, eval_reward={2: 1, 4: 0, 6: 1})
    runs = read_runs([str(write_run(tmp_path / str(step), metrics, model_step=step)) for step in (4, 6)])
    assert [run.best.step for run in runs] == [2, 6]


def test_a_real_run_shows_the_best_that_it_kept_and_its_replies(job, report, tab):
    job |= {"eval_fraction": 0.2, "eval_steps": 2, "max_steps": 6, "eval_on_start": True}
    packtrain.sft(
        **job,
        eval_reward="exact_match",
        eval_max_new_tokens=3,
        load_best_model_at_end=True,
        metric_for_best_model="eval_loss",
        greater_is_better=True,
    )
    losses = {line["step"]: line["eval_loss"] for line in metrics_of(job["output_dir"]) if "eval_loss" in line}
    step = max(losses.keys() - {0}, key=losses.get)
    assert step < 6
    tab.open(report(job["output_dir"]))
    figures = f"{losses[0]:.4g} \u2192 {losses[step]:.4g} worse"
    assert tab.texts(".outcome td")[:3] == [f"{step} by eval_loss", "kept as the run's model", figures]
    assert tab.texts(".progress .facts:first-child")[:2] == ["before training", f"step {step} best the model"]
    assert (tab.texts(".summary th .status"), tab.texts(".notice")) == (["finished"], [])
