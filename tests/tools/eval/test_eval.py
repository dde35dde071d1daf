import json
import shlex

import numpy as np
import pytest

import packtrain
from packtrain.cli.main import main
from packtrain.config.command_line import flags_for
from packtrain.errors import TrainingError
from tests.support import classifiers, labelled, oracle, preferences, seq2seq, tiny
from tests.support.runs import metrics_of, record_of


@pytest.fixture
def evaluate(capsys):
    def run(**options):
        capsys.readouterr()
        assert main(["eval", *shlex.split(flags_for(options))]) == 0
        printed = capsys.readouterr()
        run.table = printed.err
        return [json.loads(line) for line in printed.out.splitlines()]

    return run


def evaluated(line):
    return {name: value for name, value in line.items() if name.startswith("eval_") and "seconds" not in name}


REPLIES = {"eval_reward": "regex:e", "eval_max_new_tokens": 3}, {"reward": "regex:e", "max_new_tokens": 3}
GRPO = {"reward": "regex:[a-h]", "num_generations": 2, "max_completion_length": 4}


def prompts(count):
    return [{"prompt": row["messages"][:1]} for row in tiny.chats(count)]


@pytest.mark.parametrize(
    ("method", "rows", "training", "evaluating"),
    [
        ("sft", tiny.chats, *REPLIES),
        ("sft", tiny.chats, {"lora_r": 2, "seed": 7}, {}),
        ("sft", seq2seq.rows, *REPLIES),
        ("dpo", preferences.pairs, {"beta": 0.3}, {"beta": 0.3}),
        ("dpo", preferences.labelled, {"loss_type": "kto"}, {"loss_type": "kto"}),
        ("grpo", prompts, GRPO | REPLIES[0], REPLIES[1]),
        ("distill", prompts, {"max_completion_length": 4}, {"max_new_tokens": 4}),
        ("distill", tiny.chats, {"lmbda": 0, "beta": 0, "temperature": 2}, {"lmbda": 0, "beta": 0, "temperature": 2}),
        ("reward", preferences.pairs, {}, {}),
        ("classify", labelled.rows, {}, {}),
    ],
)
def test_the_kept_model_has_the_runs_best_figures(job, tmp_path, evaluate, method, rows, training, evaluating):
    everything = rows(20)
    files = [tiny.write_jsonl(tmp_path / f"{name}.jsonl", everything[at::2]) for at, name in enumerate("ab")]
    if rows is seq2seq.rows:
        job["model"] = seq2seq.save_model(tmp_path / "t5", "t5")
    if method == "dpo":
        evaluating = evaluating | {"ref_model": job["model"]}
    shared = {"data": files, "eval_fraction": 0.3, "dtype": "float32"}
    if method == "distill":
        shared["teacher_model"] = preferences.nudged(job["model"], tmp_path / "teacher")

    # Whichever way the metric goes, one of the two runs keeps a step before the last.
    for is_greater_better in (True, False):
        run = tmp_path / f"run-{is_greater_better}"
        best = {"load_best_model_at_end": True, "greater_is_better": is_greater_better, "eval_steps": 1}
        getattr(packtrain, method)(**job | shared | training | best | {"output_dir": run, "max_steps": 3})
        if (step := record_of(run)["model_step"]) < 3:
            break
    best = record_of(run)["best"]
    [line] = evaluate(model=run, **shared, **evaluating)
    assert step == best["step"] < 3
    assert line[best["metric"]] == pytest.approx(best["value"], rel=1e-5)
    assert evaluated(line) == pytest.approx(evaluated(metrics_of(run)[step - 1]), rel=1e-4, abs=1e-6)
    assert line["rows"] == record_of(run)["evaluation"]["rows"] == 6
    assert line["standard_errors"].keys() >= {best["metric"], best["metric"].replace("eval_", "eval_b_")}


def test_models_side_by_side_have_paired_errors_over_rows(model_folder, tmp_path, evaluate):
    rows = preferences.pairs(12)
    data = tiny.write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    )
    other = preferences.nudged(model_folder, tmp_path / "other")
    first, second, again = evaluate(model=[model_folder, other, model_folder], data=data, micro_batch_tokens=60)

    terms = []
    for line, folder in ((first, model_folder), (second, other)):
        logprobs, lengths = (each.detach().numpy() for each in preferences.side(oracle.load(folder), rows, "chosen"))
        loss = -logprobs.sum() / lengths.sum()
        terms.append((-logprobs - loss * lengths) / lengths.mean())
        assert line["eval_loss"] == pytest.approx(loss, rel=1e-5)
        assert line["standard_errors"]["eval_loss"] == pytest.approx(terms[-1].std(ddof=1) / np.sqrt(12), rel=1e-3)
    assert "differences" not in first
    assert second["differences"]["eval_loss"] == second["eval_loss"] - first["eval_loss"]
    paired = (terms[1] - terms[0]).std(ddof=1) / np.sqrt(12)
    assert second["difference_standard_errors"]["eval_loss"] == pytest.approx(paired, rel=1e-3)
    assert again["difference_standard_errors"]["eval_loss"] == pytest.approx(0, abs=1e-12)
    assert f"{second['differences']['eval_loss']:+.4f} ± {paired:.4f}" in evaluate.table


def test_a_diverged_run_names_its_best_step_and_its_loss_has_no_error(job, evaluate):
    best = {"eval_fraction": 0.2, "eval_steps": 1, "load_best_model_at_end": True, "lr_scheduler_type": "linear"}
    with pytest.raises(TrainingError, match="The best is step 1,"):
        packtrain.sft(**job | best | {"learning_rate": 1e30}, warmup_steps=1)  # whose first step changes nothing
    _, line = evaluate(model=[job["output_dir"] / "checkpoint-1", job["output_dir"]], data=job["data"])
    keys = "standard_errors", "differences", "difference_standard_errors"
    assert [each["eval_loss"] for each in (line, *map(line.get, keys))] == [None] * 4


def test_rows_that_a_run_may_have_trained_on_get_a_warning(job, evaluate):
    packtrain.sft(**job, eval_fraction=0.2, max_steps=1)
    for fraction, is_warned in ((0.2, False), (0.3, True)):
        evaluate(model=job["output_dir"] / "checkpoint-1", data=job["data"], eval_fraction=fraction)
        assert ("may have trained on them" in evaluate.table) == is_warned


def test_an_adapter_and_its_checkpoint_bring_their_system_prompt_and_the_base_is_given_it(job, evaluate):
    shared = {"data": job["data"], "eval_fraction": 0.3}
    packtrain.sft(
        **job | shared, lora_r=2, system="the red boat", eval_on_start=True, eval_steps=1, save_steps=1, max_steps=2
    )
    run = job["output_dir"]
    logged = [line["eval_loss"] for line in metrics_of(run)]
    models = [job["model"], run / "checkpoint-1", run]
    losses = [line["eval_loss"] for line in evaluate(model=models, system="the red boat", **shared)]
    assert (losses, "other tokens" in evaluate.table) == (pytest.approx(logged, rel=1e-5), False)
    base, *losses = [line["eval_loss"] for line in evaluate(model=models, **shared)]
    assert (losses, "other tokens" in evaluate.table) == (pytest.approx(logged[1:], rel=1e-5), True)
    assert base != pytest.approx(logged[0], rel=1e-5)


def test_replies_are_added_on_request(model_folder, chats_file, evaluate):
    options = {"reward": "exact_match", "max_new_tokens": 2, "num_completions_to_log": 1}
    [line] = evaluate(model=model_folder, data=chats_file, **options)
    [reply] = line["completions"]
    assert [*reply["prompt"], {"role": "assistant", "content": reply["expected"]}] == tiny.chats(1)[0]["messages"]


def test_mistakes_get_their_remedies_before_any_result(model_folder, chats_file, tmp_path, capsys):
    classifier = classifiers.save_classifier(tmp_path / "classifier")
    for options, remedy in (
        ({"data": tiny.write_jsonl(tmp_path / "prompts.jsonl", prompts(3))}, "eval without --reward"),
        ({"data": tiny.write_jsonl(tmp_path / "pairs.jsonl", preferences.pairs(3))}, "Add --ref-model"),
        ({"model": [model_folder, tmp_path / "missing"]}, "missing"),
        ({"model": [model_folder, classifier]}, "Evaluate them apart"),
        ({"lmbda": 0}, "need --teacher-model"),
        ({"model": classifier, "teacher_model": model_folder}, "--teacher-model"),
        ({"model": classifier, "reward": "exact_match"}, "--reward"),
    ):
        capsys.readouterr()
        assert main(["eval", *shlex.split(flags_for({"model": model_folder, "data": chats_file} | options))]) == 2
        printed = capsys.readouterr()
        assert (printed.out, remedy in printed.err) == ("", True), printed.err
