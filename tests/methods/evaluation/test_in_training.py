"""What an evaluation in training measures and logs, and that it changes no step."""

import json

import pytest
import torch

import packtrain
from packtrain import Engine, UsageError, sft
from packtrain.methods.evaluation.rows import metric_names
from tests.support import labelled, oracle, preferences, scripted, tiny
from tests.support.faults import die_in_step
from tests.support.runs import metrics_of, record_of, repeatable_metrics_of
from tests.support.scripted import chatml_call, episodes_of


def accuracy_of(model, examples):
    hits = []
    for tokens, weights in (sequence for example in examples for sequence in example.sequences):
        ids = torch.tensor(tokens).long()
        hits += (model(ids[None]).logits[0, :-1].argmax(1) == ids[1:])[weights[1:] != 0].tolist()
    return sum(hits) / len(hits)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_baseline_and_each_source_have_transformers_figures(job, tmp_path, family):
    rows = {"old_chats": tiny.chats(5, seed=1), "code": tiny.chats(3, seed=2)}
    files = [tiny.write_jsonl(tmp_path / f"{name}.jsonl", each) for name, each in rows.items()]
    job |= {"model": tiny.save_model(tmp_path / family, family), "dtype": "float32", "micro_batch_tokens": 100}
    sft(**job, eval_data=files, eval_on_start=True)
    first, *_, last = metrics_of(job["output_dir"])
    assert {name for name in first if not name.startswith("eval_")} == {"step", "epoch"}
    assert (first["step"], last["step"]) == (0, 8)
    assert last["eval_mean_token_accuracy"] > 0.1
    for line, folder in ((first, job["model"]), (last, job["output_dir"])):
        model, examples = oracle.load(folder), {name: Engine(folder)._checked(each) for name, each in rows.items()}
        both = [*examples["old_chats"], *examples["code"]]
        expected = {f"eval_{name}_loss": oracle.loss_and_gradients(model, each)[0] for name, each in examples.items()}
        expected["eval_loss"] = oracle.loss_and_gradients(model, both)[0]
        expected["eval_mean_token_accuracy"] = accuracy_of(model, both)
        assert {name: each for name, each in line.items() if name.startswith("eval_")} == pytest.approx(expected, 1e-4)
    assert record_of(job["output_dir"])["evaluation"].items() >= {"rows": 8, "sources": list(rows)}.items()


SAMPLED = {"max_completion_length": 4, "batch_size": 4}
REPLIES = {"eval_reward": "regex:a", "eval_max_new_tokens": 3}
DROPOUT = {"lora_r": 2, "lora_dropout": 0.3}
GRPO = SAMPLED | {"reward": "regex:[a-h]", "num_generations": 2, "num_iterations": 2, "beta": 0.1}


@pytest.mark.parametrize(
    ("method", "rows", "options", "replies"),
    [
        ("sft", tiny.chats, DROPOUT | {"dtype": "bfloat16"}, REPLIES),
        ("dpo", preferences.pairs, {}, REPLIES),
        ("dpo", preferences.labelled, {"loss_type": "kto"}, {}),
        ("grpo", tiny.chats, GRPO, {}),
        ("grpo", tiny.chats, GRPO, REPLIES),
        ("distill", tiny.chats, SAMPLED, REPLIES),
        ("reward", preferences.pairs, DROPOUT, {}),
        ("classify", labelled.rows, DROPOUT, {}),
    ],
)
def test_evaluating_changes_no_training_step(job, tmp_path, method, rows, options, replies):
    job |= {"data": rows(12), "max_steps": 3, **options}
    if method == "distill":
        job["teacher_model"] = preferences.nudged(job["model"], tmp_path / "teacher")
    plain, evaluated = job["output_dir"], tmp_path / "evaluated"
    train = getattr(packtrain, method)
    train(**job)
    evaluation = {"eval_data": [rows(3, seed=1), rows(4, seed=2)], "eval_steps": 1, "eval_on_start": True}
    train(**job | {"output_dir": evaluated}, **evaluation, **replies, early_stopping_patience=9)
    lines = repeatable_metrics_of(evaluated)
    by_source = "eval_the_data_2_reward" if method == "grpo" or replies else "eval_the_data_2_loss"
    assert [line["step"] for line in lines if line[by_source] is not None] == [0, 1, 2, 3]
    steps = [{name: each for name, each in line.items() if not name.startswith("eval_")} for line in lines[1:]]
    assert steps == repeatable_metrics_of(plain)
    [ours], [theirs] = ([file.read_bytes() for file in each.glob("*.safetensors")] for each in (evaluated, plain))
    assert ours == theirs


def test_replies_are_greedy_scored_and_logged_for_the_same_prompts(job):
    model, tokenizer = oracle.load(job["model"]), tiny.tokenizer()

    def greedy(question):
        turns = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, do_sample=False, max_new_tokens=3)[0, prompt["input_ids"].shape[1] :]
        return tokenizer.decode(ids, skip_special_tokens=True)

    def as_transformers(completions, question, answer):
        return [each[0]["content"] == greedy(asked) for each, asked in zip(completions, question, strict=True)]

    rows = ({"question": word, "answer": word.upper()} for word in tiny.WORDS)  # which can be read only once
    options = {"eval_reward": as_transformers, "eval_max_new_tokens": 3, "eval_completions_to_log": 2}
    sft(**job, eval_data=rows, eval_on_start=True, **options)
    first, *_, last = metrics_of(job["output_dir"])
    assert first["eval_reward"] == first["eval_rewards/as_transformers/mean"] == 1 > last["eval_reward"]
    logged = episodes_of(job["output_dir"])
    assert [(each["step"], each["eval"], each["expected"]) for each in logged] == [
        (step, True, answer) for step in (0, 4, 8) for answer in ("THE", "A")
    ]
    assert [each["prompt_id"] for each in logged] == [logged[0]["prompt_id"], logged[1]["prompt_id"]] * 3
    assert logged[0]["prompt_id"] != logged[1]["prompt_id"]


def test_held_out_rows_far_into_a_generator_get_their_own_prompts(job, monkeypatch):
    scripted.scripted(monkeypatch, lambda context, _: context.split("\n")[1].partition("<")[0] + "<|im_end|>")
    rows = ({"question": f"n{at}", "answer": f"n{at}" if at % 3 else " "} for at in range(1100))  # some are dropped
    last = sft(**job | {"data": rows}, eval_fraction=0.05, eval_reward="exact_match", max_steps=1)
    assert last["eval_reward"] == 1


def test_tool_calls_are_matched_with_the_rows_own(job, tmp_path, monkeypatch):
    tool = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}
    said = {
        "same": chatml_call("add", b=2.0, a=1),
        "other value": chatml_call("add", a=True, b=2),
        "twice": chatml_call("add", a=1, b=2) + "\n" + chatml_call("add", a=1, b=2),
        "words": "Three.",
        "rightly none": "Hello.",
    }
    call = {"type": "function", "function": {"name": "add", "arguments": json.dumps({"a": 1, "b": 2})}}
    answers = dict.fromkeys(said, {"tool_calls": [call]}) | {"rightly none": {"content": "Hi."}}  # noqa: RUF024
    rows = [
        {"messages": [{"role": "user", "content": f"[{key}]"}, {"role": "assistant", **answer}], "tools": [tool]}
        for key, answer in answers.items()
    ]
    scripted.scripted(monkeypatch, lambda context, _: next(said[k] for k in said if f"[{k}]" in context) + "<|im_end|>")
    job |= {"model": scripted.save_model(tmp_path / "model"), "data": rows[:1], "max_steps": 1}
    assert sft(**job, eval_data=rows, eval_reward="tool_call")["eval_reward"] == 0.4
    logged = episodes_of(job["output_dir"])
    assert [each["reward"] for each in logged] == [1, 0, 0, 0, 1]
    assert logged[0]["expected"] == 'add({"a": 1, "b": 2})'


def test_the_baseline_is_logged_once_however_the_run_starts_again(job):
    job |= {"eval_fraction": 0.2, "eval_on_start": True, "save_steps": 2}
    die_in_step(1, **job)
    die_in_step(4, **job)
    sft(**job, resume=True)
    assert [line["step"] for line in metrics_of(job["output_dir"])] == list(range(7))


def test_the_seed_does_not_choose_the_held_out_rows_but_an_older_runs_stay(job, tmp_path, monkeypatch):
    job |= {"eval_fraction": 0.2, "learning_rate": 0, "lr_scheduler_type": "constant", "max_steps": 1}
    usual, other = (sft(**job | {"output_dir": tmp_path / str(seed)}, seed=seed)["eval_loss"] for seed in (42, 7))
    assert usual == other

    with monkeypatch.context() as patch:  # as version 0.1 chose and recorded them
        patch.setattr("packtrain.trainer.run_dir.run.HELD_OUT_SEED", 7)
        older = sft(**job, seed=7)["eval_loss"]
    record = record_of(job["output_dir"])
    del record["held_out_seed"], record["evaluation"]
    (job["output_dir"] / "run.json").write_text(json.dumps(record))
    assert older != usual
    for steps in (2, 3):
        assert sft(output_dir=job["output_dir"], resume=True, max_steps=steps)["eval_loss"] == older


def test_a_sources_name_has_no_folder_and_no_secret():
    locations = ["/home/me/Old Chats.jsonl.gz", "b/test.csv", "c/test.csv", "owner/set:train[:5%]", "code/*.jsonl"]
    locations += ["https://me:word@host/d/wiki.parquet?key=a/b", "auxiliary.txt"]
    assert metric_names(locations) == ["old_chats", "test", "test_2", "set_train_5", "code", "wiki", "auxiliary_2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_on_start": True}, "needs something to evaluate on"),
        ({"early_stopping_patience": 1}, "needs something to evaluate on"),
        ({"eval_fraction": 0.1, "greater_is_better": True}, "given alone"),
        ({"eval_fraction": 0.1, "eval_reward": "exact_match", "sharding": "full"}, "samples with the whole model"),
        ({"eval_fraction": 0.1, "eval_reward": "tool_call"}, "finds no call"),
        ({"eval_fraction": 0.1, "eval_reward": "exact_match:city"}, "no text in the column 'city'"),
        ({"eval_fraction": 0.1, "eval_reward": "exact"}, "eval.reward exact is not known"),
        ({"callback": [print]}, "Give one function"),
        ({"callback": lambda _: None, "nproc": 2}, "cannot import the callback"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(job, options, message):
    with pytest.raises(UsageError, match=message):
        sft(**job, **options)
    assert not job["output_dir"].exists()
