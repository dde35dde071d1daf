"""Whole runs of `dpo`: the reference and its cache, resuming, evaluation and what is refused."""

import math
import shutil
import weakref

import pytest
import torch

import packtrain
from packtrain import Engine, UsageError
from packtrain.cli.main import main
from packtrain.engine import policy as policy_module
from packtrain.engine.policy import Policy
from tests.support import adapters, oracle, preferences, shrinking, tiny
from tests.support.runs import metrics_of, repeatable_metrics_of

ROWS = preferences.pairs(12)
FAST = {"batch_size": 4, "learning_rate": 1e-3, "lr_scheduler_type": "constant", "dtype": "float32"}


@pytest.fixture
def base(model_folder, tmp_path):
    return shutil.copytree(model_folder, tmp_path / "base")


@pytest.fixture
def scored(monkeypatch, tmp_path):
    """The number of examples in each call without gradients."""
    monkeypatch.setenv("PACKTRAIN_CACHE", str(tmp_path / "cache"))
    counts, start_logprobs = [], Policy.start_logprobs

    def counting(engine, examples, **options):
        counts.append(len(examples))
        return start_logprobs(engine, examples, **options)

    monkeypatch.setattr(Policy, "start_logprobs", counting)
    return counts


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("llama", {}), ("llama", {"lora_r": 4}), ("gpt2", {}), ("gpt2", {"lora_r": 4, "lora_dropout": 0.2})],
)
def test_a_run_starts_at_ln_2_learns_and_resumes_without_its_first_model(tmp_path, scored, model_type, options):
    base = shrinking.save_model(tmp_path / "base", model_type)  # GPT-2's config has dropout
    options = FAST | options | {"eval_fraction": 0.2}
    last = packtrain.dpo(base, ROWS, tmp_path / "whole", max_steps=9, **options)
    assert metrics_of(tmp_path / "whole")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert last["rewards/accuracies"] == 1
    assert last["eval_rewards/margins"] > 0

    packtrain.dpo(base, ROWS, tmp_path / "resumed", max_steps=3, **options)
    shutil.rmtree(tmp_path / "cache")
    if "lora_r" not in options:
        shutil.rmtree(base)
    packtrain.dpo(data=ROWS, output_dir=tmp_path / "resumed", max_steps=9, resume=True)
    assert repeatable_metrics_of(tmp_path / "resumed") == repeatable_metrics_of(tmp_path / "whole")
    assert sum(scored) == len(ROWS)


def test_the_reference_is_computed_again_only_when_it_would_differ(base, tmp_path, scored):
    runs = iter(range(99))

    def computes(rows=ROWS, **options):
        scored.clear()
        last = packtrain.dpo(base, rows, tmp_path / str(next(runs)), batch_size=12, max_steps=1, **options)
        assert last["loss"] == pytest.approx(math.log(2), abs=1e-6)
        return sum(scored) == 12

    assert computes()
    assert not computes(beta=0.3, seed=1, lora_r=2, micro_batch_tokens=50)
    assert computes(preferences.pairs(12, seed=1))
    assert computes(max_length=40)
    assert computes(dtype="bfloat16")
    assert computes(lora_r=2, load_in_4bit=True)
    chats = [{"instruction": row["prompt"], "chosen": row["chosen"], "rejected": row["rejected"]} for row in ROWS]
    (tmp_path / "other.jinja").write_text("boat " + tiny.CHATML)
    assert computes(chats)
    assert computes(chats, chat_template=tmp_path / "other.jinja")
    (base / "model.safetensors").rename(base / "weights.safetensors")
    (base / "model.safetensors.index.json").write_text('{"metadata": {}, "weight_map": {"any": "weights.safetensors"}}')
    assert not computes()
    shutil.copy(tmp_path / "0" / "model.safetensors", base / "weights.safetensors")
    assert computes()


def test_two_adapters_of_one_base_are_two_references(base, tmp_path, scored):
    for seed in (0, 1):
        adapter = tmp_path / f"adapter-{seed}"
        packtrain.sft(base, tiny.chats(4), adapter, lora_r=2, learning_rate=0.1, max_steps=1, seed=seed)
        last = packtrain.dpo(adapter, ROWS, tmp_path / str(seed), batch_size=12, max_steps=1)
        assert last["loss"] == pytest.approx(math.log(2), abs=1e-6)


def test_kto_gets_the_false_rows_of_a_file_that_sft_has_read(base, tmp_path, scored):
    rows = [{"prompt": row["prompt"], "completion": row["chosen"], "label": n % 2 == 0} for n, row in enumerate(ROWS)]
    data = tiny.write_jsonl(tmp_path / "labelled.jsonl", rows)
    packtrain.sft(base, data, tmp_path / "sft", max_steps=1)
    last = packtrain.dpo(base, data, tmp_path / "kto", loss_type="kto", batch_size=12, max_steps=1)
    assert {"logps/chosen", "logps/rejected"} <= last.keys()


def test_an_interrupted_pass_goes_on_where_it_stopped(base, tmp_path, scored, monkeypatch):
    counting = Policy.start_logprobs

    def interrupted(*given, **options):
        if len(scored) == 2:
            raise KeyboardInterrupt
        return counting(*given, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Policy, "start_logprobs", interrupted)
        with pytest.raises(KeyboardInterrupt):
            packtrain.dpo(base, ROWS, tmp_path / "run", **FAST)
    packtrain.dpo(base, ROWS, tmp_path / "run", **FAST | {"learning_rate": 0})
    assert scored == [4, 4, 4]
    assert [line["loss"] for line in metrics_of(tmp_path / "run")] == pytest.approx([math.log(2)] * 9, abs=1e-5)


def test_a_damaged_reference_in_the_run_is_scored_again(base, tmp_path, caplog):
    options = FAST | {"lr_scheduler_type": "constant", "max_steps": 6}
    expected = packtrain.dpo(base, ROWS, tmp_path / "unbroken", **options)["loss"]
    packtrain.dpo(base, ROWS, tmp_path / "run", **options | {"max_steps": 4})
    path = tmp_path / "run/reference/logprobs.safetensors"
    path.write_bytes(path.read_bytes()[:-192] + bytes(192))
    assert packtrain.dpo(base, ROWS, tmp_path / "run", resume=True, **options)["loss"] == expected
    assert "is damaged" in caplog.text


def test_a_longer_run_gets_the_rest_of_its_reference_from_the_first_model_alone(base, tmp_path, scored):
    packtrain.dpo(base, ROWS, tmp_path / "whole", max_steps=2, cache_dir=tmp_path / "other", **FAST)
    for steps in (1, 2):
        packtrain.dpo(base, ROWS, tmp_path / "run", max_steps=steps, resume=True, **FAST)
    assert scored == [4] * 4
    assert repeatable_metrics_of(tmp_path / "run") == repeatable_metrics_of(tmp_path / "whole")
    shutil.copy(tmp_path / "run" / "model.safetensors", base)
    with pytest.raises(UsageError, match="has changed since it gave"):
        packtrain.dpo(base, ROWS, tmp_path / "run", max_steps=3, resume=True, **FAST)


@pytest.mark.parametrize("other", [False, True])
def test_only_one_model_is_ever_loaded_at_a_time(base, tmp_path, monkeypatch, scored, other):
    alive, load = [], policy_module.load

    def watching(*given, **options):
        assert not any(each() for each in alive)
        alive.append(weakref.ref((loaded := load(*given, **options)).model))
        return loaded

    monkeypatch.setattr(policy_module, "load", watching)
    options = {"ref_model": preferences.nudged(base, tmp_path / "other")} if other else {}
    packtrain.dpo(base, ROWS, tmp_path / "run", max_steps=1, **options)
    assert len(alive) == 1 + other


@pytest.mark.parametrize("loss_type", ["sigmoid,sft", "kto"])
def test_an_evaluation_equals_one_step_however_it_is_cut(base, tmp_path, monkeypatch, loss_type):
    rows = preferences.labelled(12) if loss_type == "kto" else ROWS
    options = {"loss_type": loss_type, "ref_model": preferences.nudged(base, tmp_path / "other")}
    step, _ = preferences.first_step(monkeypatch, base, rows, tmp_path / "whole", **options)
    monkeypatch.setattr("packtrain.engine.examples._EXAMPLES_AT_ONCE", 1)
    cut, _ = preferences.first_step(monkeypatch, base, rows, tmp_path / "cut", eval_data=rows, **options)
    names = [name.removeprefix("eval_") for name in cut if name.startswith("eval_")]
    assert len(names) == 7
    for name in names:
        assert (cut[name], cut[f"eval_{name}"]) == pytest.approx((step[name],) * 2, rel=1e-4, abs=1e-5)


def test_a_side_of_several_turns_is_one_sum(base, tmp_path, monkeypatch):
    """The template rewrites earlier answers, so each trained turn is a sequence of its own."""
    rewriting = tiny.CHATML.replace(
        "{{ m.content }}", "{{ m.content }}{{ '' if loop.last or m.role == 'user' else '.' }}"
    )
    tiny.tokenizer(rewriting).save_pretrained(base)
    (_, long, *_), no = tiny.chats(2), {"role": "assistant", "content": "no"}
    rows = [{"chosen": long["messages"], "rejected": [long["messages"][0], no]}]
    metrics, _ = preferences.first_step(monkeypatch, base, rows, tmp_path / "run")

    model, tokenizer, expected = oracle.load(base), tiny.tokenizer(rewriting), 0
    for turns in (long["messages"][:2], long["messages"]):
        tokens = tokenizer.apply_chat_template(turns)["input_ids"][:-1]
        with torch.no_grad():
            expected += oracle.token_logprobs(model, tokens)[-len(tokenizer.encode(turns[-1]["content"])) - 1 :].sum()
    assert metrics["logps/chosen"] == pytest.approx(expected.item(), 1e-5)


def test_a_label_is_about_the_whole_last_reply_and_a_weight_of_0_is_no_label(base, tmp_path, monkeypatch):
    roles = ["user", "assistant", "user", "assistant", "tool", "assistant"]
    turns = [{"role": role, "content": word} for role, word in zip(roles, tiny.WORDS, strict=False)]
    rows = [{"messages": turns, "label": False}, {"messages": turns[:2], "label": True, "weight": 0}]
    metrics, _ = preferences.first_step(monkeypatch, base, rows, tmp_path / "run", loss_type="kto")
    whole, first = (each.sum() for each in Engine(base).logprobs([{"messages": turns}, {"messages": turns[:2]}]))
    assert metrics["logps/rejected"] == pytest.approx((whole - first).item(), 1e-5)
    assert "logps/chosen" not in metrics


def test_a_stored_adapters_dropout_is_off(base, tmp_path):
    adapters.trained(base, tmp_path / "adapter", lora_dropout=0.3)
    last = packtrain.dpo(tmp_path / "adapter", ROWS, tmp_path / "run", max_steps=1, dtype="float32")
    assert last["loss"] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize("damage", [lambda old: old[:-3], lambda old: b"x" * len(old), lambda old: old[8:]])
def test_a_damaged_cache_is_computed_again(base, tmp_path, scored, damage):
    packtrain.dpo(base, ROWS, tmp_path / "first", batch_size=12, max_steps=1)
    (entry,) = (tmp_path / "cache" / "references").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    last = packtrain.dpo(base, ROWS, tmp_path / "second", batch_size=12, max_steps=1)
    assert last["loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_a_resumed_run_needs_its_adapters_base_but_not_its_reference(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other = preferences.nudged(base, tmp_path / "other")
    options = FAST | {"ref_model": "other", "lora_r": 2, "resume": True}
    packtrain.dpo(base, ROWS, "run", max_steps=3, **options)
    other.rename("moved")
    packtrain.dpo(base, ROWS, "run", max_steps=4, **options)
    shutil.copy("moved/model.safetensors", base)
    with pytest.raises(UsageError, match="have changed since run was started"):
        packtrain.dpo(base, ROWS, "run", max_steps=5, **options)


def test_pairs_that_the_limit_spoils_are_dropped_and_counted(base, tmp_path, capsys):
    rows = [
        {"prompt": "red " * 20, "chosen": "boat", "rejected": "harbour"},
        {"prompt": "red", "chosen": " boat" * 20 + " a", "rejected": " boat" * 20 + " the"},
        {"prompt": "red", "chosen": " boat", "rejected": " harbour"},
    ]
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", rows)
    assert main(f"dpo --model {base} --data {data} --output-dir {tmp_path}/run --max-length 10".split()) == 0
    assert "leaves a side empty (1), --max-length leaves the sides equal (1)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (tiny.chats(2), {}, "no pairs. dpo takes chosen and rejected columns.*preferred_output"),
        (preferences.labelled(3), {}, "add --loss-type kto"),
        (ROWS, {"loss_type": "kto"}, "labelled true or false. Leave out --loss-type"),
        (tiny.chats(2), {"loss_type": "kto"}, "Give a label column"),
        ([*preferences.labelled(2), {"prompt": "a", "completion": " boat"}], {"loss_type": "kto"}, "3 has no label"),
        (ROWS, {"loss_type": "kto,sft"}, "--loss-type kto alone"),
        (ROWS, {"loss_type": "dpo"}, "--loss-type cannot be 'dpo'"),
        (ROWS, {"loss_type": "hinge", "label_smoothing": 0.1}, "--label-smoothing has no effect"),
        (ROWS, {"loss_type": "orpo", "ref_model": "other"}, "--ref-model has no effect"),
        (ROWS, {"loss_weights": "1,2"}, "one weight for each"),
        (ROWS, {"train_on": "all"}, "--train-on cannot be all"),
        (ROWS, {"ref_model": "./missing"}, "missing is not a folder"),
    ],
)
def test_a_mistake_is_named_and_creates_no_folder(model_folder, tmp_path, rows, options, message):
    with pytest.raises(UsageError, match=message):
        packtrain.dpo(model_folder, rows, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_reference_with_other_tokens_is_refused(base, model_folder, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(base)
    with pytest.raises(UsageError, match="has another tokenizer, as for '<new>'"):
        packtrain.dpo(base, ROWS, tmp_path / "run", ref_model=model_folder)
