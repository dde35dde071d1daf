"""A stored run whose data gives other tokens than it did is refused, and goes on when the user accepts that."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import packtrain
from packtrain import Engine, UsageError
from packtrain.cli.main import main
from packtrain.errors import TrainingError
from tests.release.stored import RUNS
from tests.release.test_stored import expected  # noqa: F401 (a fixture)
from tests.support import preferences, tiny
from tests.support.runs import contents_of, events_of, metrics_of, repeatable_metrics_of


def rows_of(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def reworded(rows):
    return json.loads(json.dumps(rows).replace("boat", "ship"))


def offered_command(capsys, line):
    assert main(shlex.split(line)) == 2
    message = capsys.readouterr().err
    return message, shlex.split(message.rpartition("run: packtrain ")[2])


@pytest.mark.usefixtures("expected")
@pytest.mark.parametrize("expected", ["format-1"], indirect=True)  # which an earlier release wrote
@pytest.mark.parametrize("method", RUNS)
def test_the_refusal_names_the_version_and_its_command_goes_on_once(method, capsys):
    data, run = RUNS[method][0], Path(method)
    tiny.write_jsonl(Path(data), reworded(rows_of(data))[:17])
    before = contents_of(run)
    message, command = offered_command(capsys, f"{method} --output-dir {method} --resume --data {data} --max-steps 5")
    assert all(words in message for words in ("packtrain 0.1.0", packtrain.__version__, "changelog"))
    assert contents_of(run) == before

    assert main(command) == 0
    assert main([method, "--output-dir", method, "--resume", "--max-steps", "6"]) == 0
    assert [step["step"] for step in metrics_of(run)] == [1, 2, 3, 4, 5, 6]
    assert [event["step"] for event in events_of(run, "data_change")] == [3]
    assert json.loads((run / "checkpoint-6/state.json").read_text())["updates"] == 6

    tiny.write_jsonl(Path(data), rows_of(data)[:9])
    message, _ = offered_command(capsys, f"{method} --output-dir {method} --resume --max-steps 7")
    assert "has changed since" in message
    assert "changelog" not in message


def test_the_optimizer_state_is_kept(expected):  # noqa: F811
    """Only the stored fingerprint is changed, so the next steps must equal those of an unbroken run."""
    record = json.loads(Path("dpo/run.json").read_text())
    record["data"]["fingerprint"] = "as another version read it"
    Path("dpo/run.json").write_text(json.dumps(record))
    assert (
        main(shlex.split("dpo --output-dir dpo --resume --data pairs.jsonl --max-steps 6 --accept-changed-data")) == 0
    )
    assert [step["loss"] for step in metrics_of(Path("dpo"))] == pytest.approx(
        [step["loss"] for step in expected["dpo"]], rel=1e-3
    )


@pytest.mark.usefixtures("expected")
def test_data_that_needs_columns_keeps_them_in_the_command_and_the_run(capsys):
    tiny.write_jsonl(Path("chats.jsonl"), [{"my talk": row["messages"]} for row in reworded(rows_of("chats.jsonl"))])
    line = "sft --output-dir sft --resume --data chats.jsonl --max-steps 4"
    assert main(shlex.split(line)) == 2
    assert "--columns" in capsys.readouterr().err
    assert main(offered_command(capsys, f"{line} --columns 'messages=my talk'")[1]) == 0
    assert main(shlex.split("sft --output-dir sft --resume --max-steps 5")) == 0


def cut_back(run, step):
    """As if the run had been killed after that step's checkpoint."""
    for path in run.glob("checkpoint-*"):
        if int(path.name.partition("-")[2]) > step:
            shutil.rmtree(path)
    for name in ("model.safetensors", ".packtrain.json"):
        (run / name).unlink(missing_ok=True)
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"model_step": None}))


@pytest.mark.parametrize("rows", [3, 30])
def test_the_length_and_the_schedule_stay_when_the_number_of_examples_changes(tmp_path, model_folder, rows):
    job = {"batch_size": 4, "num_train_epochs": 2, "warmup_steps": 0.3, "save_steps": 1, "resume": True}
    packtrain.sft(model_folder, tiny.chats(12), tmp_path, **job)
    planned = [step["learning_rate"] for step in metrics_of(tmp_path)]
    cut_back(tmp_path, 3)
    with pytest.raises(UsageError, match="accept_changed_data=True"):
        packtrain.sft(model_folder, tiny.chats(rows), tmp_path, **job)
    packtrain.sft(model_folder, tiny.chats(rows), tmp_path, **job, accept_changed_data=True)
    accepted = repeatable_metrics_of(tmp_path)
    assert [step["learning_rate"] for step in accepted] == planned

    cut_back(tmp_path, 4)
    packtrain.sft(model_folder, tiny.chats(rows), tmp_path, **job)
    assert repeatable_metrics_of(tmp_path) == accepted


@pytest.mark.parametrize(("change", "evaluates"), [("reworded", True), ("more kept", True), ("more rows", False)])
def test_no_row_that_was_trained_on_is_evaluated(tmp_path, model_folder, monkeypatch, change, evaluates):
    def chats(count, answer, labelled_false=0):
        """Each row is known by its length."""
        return [
            {"prompt": "a", "completion": f" {answer}" * (number + 1), "label": number >= labelled_false}
            for number in range(count)
        ]

    trained, evaluated = set(), set()
    pack, evaluate = Engine.pack, Engine.evaluate

    def packing(*given, **options):
        packed = pack(*given, **options)
        trained.update(example.num_scored for example in packed.examples)
        return packed

    def evaluating(engine, examples, objective, **others):
        examples = list(examples)
        evaluated.update(example.num_scored for example in examples)
        return evaluate(engine, examples, objective, **others)

    monkeypatch.setattr(Engine, "pack", packing)
    monkeypatch.setattr(Engine, "evaluate", evaluating)
    job = {"batch_size": 40, "lr_scheduler_type": "constant", "resume": True}
    before = chats(20, "red", labelled_false=6 * (change == "more kept"))
    packtrain.sft(model_folder, before, tmp_path, max_steps=1, eval_fraction=0.4, **job)
    evaluated.clear()
    after = chats(25 if change == "more rows" else 20, "boat")
    packtrain.sft(model_folder, after, tmp_path, max_steps=2, accept_changed_data=True, **job)
    assert bool(evaluated) == evaluates
    assert not evaluated & trained
    assert "eval_loss" in packtrain.sft(model_folder, after, tmp_path, max_steps=3, eval_data=tiny.chats(2), **job)


def test_dpo_scores_changed_pairs_with_a_copy_of_its_reference_and_no_other(tmp_path, model_folder):
    start, run = shutil.copytree(model_folder, tmp_path / "start"), tmp_path / "run"
    job = {"learning_rate": 1e-2, "lr_scheduler_type": "constant", "batch_size": 4, "resume": True}
    packtrain.dpo(start, preferences.pairs(4), run, max_steps=1, **job)
    changed = reworded(preferences.pairs(4))
    packtrain.dpo(run / "checkpoint-1", changed, tmp_path / "new", max_steps=1, ref_model=model_folder, **job)
    shutil.rmtree(start)

    again = {"data": changed, "output_dir": run, "max_steps": 2, "resume": True, "accept_changed_data": True}
    with pytest.raises(UsageError, match="add --ref-model"):
        packtrain.dpo(**again)
    with pytest.raises(UsageError, match="has changed since it gave"):
        packtrain.dpo(**again, ref_model=run / "checkpoint-1")
    last = packtrain.dpo(**again, ref_model=model_folder)
    assert last["loss"] == pytest.approx(metrics_of(tmp_path / "new")[0]["loss"], rel=1e-4)


def test_grpo_samples_its_batch_again_even_if_the_accepting_job_fails_first(tmp_path, model_folder):
    seen = []

    def working(prompts, completions, **_):
        seen.append(prompts[0])
        return list(map(len, completions))

    def broken(**_):
        raise ValueError

    job = {"num_iterations": 3, "max_completion_length": 4, "lr_scheduler_type": "constant", "resume": True}
    packtrain.grpo(model_folder, [{"prompt": "the boat"}], tmp_path, reward=working, max_steps=1, **job)
    job |= {"model": model_folder, "data": [{"prompt": "dawn"}], "output_dir": tmp_path, "max_steps": 3}
    with pytest.raises(TrainingError):
        packtrain.grpo(reward=broken, accept_changed_data=True, **job)
    packtrain.grpo(reward=working, **job)
    assert list(dict.fromkeys(seen)) == ["the boat", "dawn"]


def test_the_flag_needs_resume(tmp_path, model_folder):
    with pytest.raises(UsageError, match="add --resume"):
        packtrain.sft(model_folder, tiny.chats(2), tmp_path, accept_changed_data=True)
