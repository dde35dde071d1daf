"""`reward`, `score` on its result, and reward models in `grpo`."""

import json
import re
import shutil

import datasets
import pytest
import torch
import trl
from safetensors.torch import load_file, save_file

import packtrain
from packtrain import UsageError
from packtrain.cli.main import main
from tests.support import classifiers, encoders, oracle, preferences, tiny
from tests.support.runs import metrics_of, repeatable_metrics_of

PAIRS = classifiers.chat_pairs(7)
WITH_MARGINS = [row | {"margin": 0.4 * index} for index, row in enumerate(PAIRS)]
SMALL = {"batch_size": 3, "learning_rate": 3e-3, "max_steps": 4, "full_determinism": True}
PROMPTS = [{"messages": row["messages"][:-1]} for row in tiny.chats(4)]
SAMPLED = {"num_generations": 3, "batch_size": 6, "max_completion_length": 5, "num_completions_to_log": 6}
SAMPLED |= {"max_steps": 1, "learning_rate": 0.01, "lr_scheduler_type": "constant", "full_determinism": True}
OTHER_TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    """Of another family than the policy, and with another template. A colon must not make it code."""
    folder = tmp_path_factory.mktemp("judge") / "judge:v1"
    return classifiers.save_classifier(folder, "qwen3", tokenizer=tiny.tokenizer(OTHER_TEMPLATE, adds_bos=True))


def completions_of(folder):
    return list(map(json.loads, (folder / "completions.jsonl").read_text().splitlines()))


def test_a_margin_that_only_later_rows_have_counts(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("packtrain.data.sources._SAMPLE_ROWS", 2)
    rows = [*PAIRS[:3], PAIRS[3] | {"margin": 400}]
    assert packtrain.reward(model_folder, rows, tmp_path, batch_size=4, max_steps=1)["loss"] == pytest.approx(
        100, abs=9
    )


@pytest.mark.parametrize(
    ("family", "rows", "options"),
    [
        ("llama", WITH_MARGINS, {"center_rewards_coefficient": 0.1, "max_length": 40}),
        ("gpt2", preferences.pairs(5), {}),
    ],
)
def test_a_step_equals_trls(tmp_path, monkeypatch, family, rows, options):
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token  # so TRL does not read the end token that it appends to plain text
    start = classifiers.save_classifier(tmp_path / "start", family, tokenizer=tokenizer, pad_token_id=0)
    arguments = trl.RewardConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, report_to="none", **options)
    model, tokenizer = classifiers.load(start)
    trainer = trl.RewardTrainer(
        model, arguments, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    kept = list(trainer.train_dataset)
    loss = trainer.compute_loss(model.train(), trainer.data_collator(kept))
    loss.backward()

    metrics, gradients = preferences.first_step(
        monkeypatch, start, rows, tmp_path / "run", method="reward", micro_batch_tokens=64, **options
    )
    gradients = {name: each * len(rows) / len(kept) for name, each in gradients.items()}
    expected = {name: each.grad for name, each in model.named_parameters()}
    oracle.assert_same_step((metrics["loss"], gradients), (loss, expected))
    for name in ("accuracy", "margin", "min_reward", "mean_reward", "max_reward"):
        assert metrics[name] == pytest.approx(trainer._metrics["train"][name][0], rel=1e-4), name
    data = json.loads((tmp_path / "run" / "run.json").read_text())["data"]
    assert data["dropped"] == ({"longer than --max-length": len(rows) - len(kept)} if options else {})
    assert data["shared_tokens"] > 0
    assert "margin" not in data["ignored_columns"]


def test_it_learns_and_score_prints_what_transformers_gives(model_folder, tmp_path, capsys):
    settings = SMALL | {"max_steps": 12, "eval_data": PAIRS}
    assert packtrain.reward(model_folder, PAIRS, tmp_path / "run", **settings)["eval_accuracy"] == 1
    model, tokenizer = classifiers.load(tmp_path / "run")
    assert (model.config.id2label, model.config.problem_type) == ({0: "reward"}, "regression")

    def scored(rows, *flags):
        capsys.readouterr()
        data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        assert main(["score", "--model", str(tmp_path / "run"), "--data", str(data), *flags]) == 0
        return list(map(json.loads, capsys.readouterr().out.splitlines()))

    lines = scored(PAIRS)
    for side in ("chosen", "rejected"):
        expected = classifiers.logits(model, tokenizer, [row[side] for row in PAIRS])[:, 0]
        assert oracle.error([line[side]["score"] for line in lines], expected) < 1e-5
    short, long = scored([{"text": "the red"}, {"text": "the red boat " * 9}], "--max-length", "8")
    assert short["score"] == pytest.approx(classifiers.logits(model, tokenizer, ["the red"]).item(), rel=1e-4)
    assert long["dropped"] == "longer than --max-length"
    arguments = ["--data", str(tmp_path / "rows.jsonl"), "--max-length", "8", "--long-chats", "cut"]
    assert main(["score", "--model", str(tmp_path / "run"), *arguments]) == 0  # the same file, which is now cached
    assert json.loads(capsys.readouterr().out.splitlines()[1])["cut"]


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("llama", {"lora_r": 4}), ("gpt2", {"lora_r": 4})])
def test_a_resumed_run_repeats_an_unbroken_one(tmp_path, family, options):
    base = tiny.save_model(tmp_path / "base", family, pad_token_id=None, tie_word_embeddings=False)
    settings = SMALL | {"lr_scheduler_type": "constant"} | options
    packtrain.reward(base, WITH_MARGINS, tmp_path / "whole", **settings)
    for steps in (1, 4):
        packtrain.reward(base, WITH_MARGINS, tmp_path / "parts", resume=True, **settings | {"max_steps": steps})
    assert repeatable_metrics_of(tmp_path / "parts") == repeatable_metrics_of(tmp_path / "whole")
    changed = [row | {"margin": 1} for row in PAIRS]
    with pytest.raises(UsageError, match="data or its chat template has changed"):
        packtrain.reward(base, changed, tmp_path / "parts", resume=True, **settings | {"max_steps": 5})


@pytest.mark.parametrize("command", ["reward", "classify"])
def test_no_option_for_images_is_offered(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert not re.search("image|vision", capsys.readouterr().out)
    assert main([command, "--max-image-tokens", "64"]) == 2


def test_files_that_hold_options_for_images_still_open(model_folder, tmp_path):
    run = tmp_path / "run"
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", PAIRS)
    packtrain.reward(model_folder, data, run, max_steps=1, lr_scheduler_type="constant")
    record = json.loads((run / "run.json").read_text())
    record["settings"] |= {"image_dir": None, "fetch_images": False, "max_image_tokens": None, "vision_tower": "frozen"}
    (run / "run.json").write_text(json.dumps(record))
    (config := tmp_path / "more.toml").write_text('max_steps = 2\nimage-dir = "photos"')
    assert main(["reward", "--output-dir", str(run), "--resume", "--config", str(config)]) == 0
    assert len(metrics_of(run)) == 2


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
@pytest.mark.parametrize(
    ("family", "sharding", "options"),
    [("llama", "replicated", {"lora_r": 4}), ("llama", "full", {}), ("gpt2", "full", {})],
)
def test_two_ranks_take_the_steps_of_one(tmp_path, family, sharding, options):
    base = tiny.save_model(tmp_path / "base", family)
    settings = SMALL | {"adam_epsilon": 1e-4, "eval_data": PAIRS} | options  # the third step has one pair
    packtrain.reward(base, WITH_MARGINS, tmp_path / "one", **settings)
    packtrain.reward(base, WITH_MARGINS, tmp_path / "two", nproc=2, sharding=sharding, **settings)
    for ours, theirs in zip(*(repeatable_metrics_of(tmp_path / each) for each in ("one", "two")), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6)
    one, two = (load_file(next((tmp_path / each).glob("*model.safetensors"))) for each in ("one", "two"))
    torch.testing.assert_close(one, two, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (tiny.chats(2), {}, "and no pairs. reward takes"),
        ([PAIRS[0] | {"margin": "wide"}], {}, "row 1: its margin is 'wide'"),
        ([PAIRS[0] | {"Margin": "wide"}], {}, "row 1: its margin is 'wide'"),
        (PAIRS, {"max_length": 4}, r"no pair left: longer than --max-length \(7\). Raise it"),
        (PAIRS, {"tensor_parallel": 2, "nproc": 2}, "--tensor-parallel"),
    ],
)
def test_mistakes_are_refused_before_a_folder_is_made(model_folder, tmp_path, rows, options, message):
    with pytest.raises(UsageError, match=message):
        packtrain.reward(model_folder, rows, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("prompts", [PROMPTS, [{"prompt": "the red"}, {"prompt": "a boat"}]])
def test_grpo_gets_the_scores_that_transformers_gives(model_folder, judge, tmp_path, monkeypatch, prompts):
    monkeypatch.chdir(judge.parent)
    packtrain.grpo(model_folder, prompts, tmp_path, reward=judge.name, **SAMPLED)
    lines = completions_of(tmp_path)
    sides = [
        each["prompt"] + (text if isinstance(each["prompt"], str) else [{"role": "assistant", "content": text}])
        for each in lines
        for text in [each["completion"]]
    ]
    expected = classifiers.logits(*classifiers.load(judge), sides)[:, 0]
    assert oracle.error([each["rewards"]["judge:v1"] for each in lines], expected) < 1e-5
    assert metrics_of(tmp_path)[0]["rewards/judge:v1/cut_ratio"] == 0
    assert str(judge.parent) not in (tmp_path / "README.md").read_text()


def test_an_encoder_becomes_a_reward_model_and_drives_grpo(model_folder, tmp_path):
    packtrain.reward(encoders.save_model(tmp_path / "base", "bert"), preferences.pairs(6), tmp_path / "judge", **SMALL)
    prompts = [{"prompt": "the red"}, {"prompt": "a boat"}]
    packtrain.grpo(model_folder, prompts, tmp_path / "run", reward=tmp_path / "judge", **SAMPLED)
    lines = completions_of(tmp_path / "run")
    texts = [each["prompt"] + each["completion"] for each in lines]
    expected = classifiers.logits(*classifiers.load(tmp_path / "judge"), texts)[:, 0]
    assert oracle.error([each["reward"] for each in lines], expected) < 1e-4


def test_a_text_beyond_the_reward_models_positions_loses_its_start(model_folder, tmp_path):
    tokenizer = tiny.tokenizer(adds_bos=True)
    judge = classifiers.save_classifier(tmp_path / "judge", "gpt2", tokenizer=tokenizer, max_position_embeddings=32)
    prompts = [{"prompt": "the red boat " * 12}] * 2
    assert (
        packtrain.grpo(model_folder, prompts, tmp_path / "run", reward=judge, **SAMPLED)["rewards/judge/cut_ratio"] == 1
    )
    model, _ = classifiers.load(judge)
    for line in completions_of(tmp_path / "run"):
        ids = tokenizer.encode(line["prompt"] + line["completion"])
        assert line["reward"] == pytest.approx(model(torch.tensor([ids[:1] + ids[-31:]])).logits.item(), abs=1e-4)


def test_grpo_resumes_without_being_given_the_model_again_if_that_is_unchanged(model_folder, judge, tmp_path):
    judge, data = shutil.copytree(judge, tmp_path / "judge"), tiny.write_jsonl(tmp_path / "rows.jsonl", PROMPTS)
    packtrain.grpo(model_folder, data, tmp_path / "whole", reward=judge, **SAMPLED | {"max_steps": 2})
    packtrain.grpo(model_folder, data, tmp_path / "parts", reward=judge, **SAMPLED)
    packtrain.grpo(output_dir=tmp_path / "parts", resume=True, max_steps=2)
    assert repeatable_metrics_of(tmp_path / "parts") == repeatable_metrics_of(tmp_path / "whole")
    weights = load_file(judge / "model.safetensors")
    save_file({name: each * 2 for name, each in weights.items()}, judge / "model.safetensors")
    with pytest.raises(UsageError, match="judge have changed"):
        packtrain.grpo(output_dir=tmp_path / "parts", resume=True, max_steps=3)


def test_grpo_refuses_what_is_no_reward_model(model_folder, tmp_path):
    for reward, message in (
        (model_folder, "is a causal language model, and --reward needs a classifier"),
        (classifiers.save_classifier(tmp_path / "three", labels=3), "has 3 labels"),
        (classifiers.save_classifier(tmp_path / "plain", tokenizer=tiny.tokenizer(None)), "has no chat template"),
        (tmp_path / "missing", "missing"),
    ):
        with pytest.raises(UsageError, match=message):
            packtrain.grpo(model_folder, PROMPTS, tmp_path / "run", reward=reward, **SAMPLED)
        assert not (tmp_path / "run").exists()


def test_the_plan_counts_a_reward_model_without_a_language_model_head(model_folder, tmp_path, capsys):
    def plan(method, *flags):
        assert main(["plan", "--method", method, "--gpu", "h100", "--json", "--max-length", "64", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    config = tiny.config("llama", hidden_size=1536, num_hidden_layers=8, vocab_size=50_000, tie_word_embeddings=False)
    config.save_pretrained(tmp_path / "causal")
    config.architectures, config.num_labels = ["LlamaForSequenceClassification"], 1
    config.save_pretrained(tmp_path / "judge")
    with torch.device("meta"):
        size = classifiers.AutoModelForSequenceClassification.from_config(config).num_parameters()
    trained = plan("reward", "--model", str(tmp_path / "causal"))
    assert trained["parameters"] == trained["trained_parameters"] == size
    assert trained["parts"]["weights"] == pytest.approx(2 * size, rel=0.001)
    with_model, without = (
        plan("grpo", "--model", str(model_folder), "--reward", each) for each in (str(tmp_path / "judge"), "regex:a")
    )
    assert with_model["parts"]["reward model"] == pytest.approx(2 * size, rel=0.001)
    assert with_model["peak_bytes"] - without["peak_bytes"] >= 2 * size
