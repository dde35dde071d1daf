"""Tokens are counted as the model computes them, also when it cannot share prefixes."""

import json
import logging
import re
from pathlib import Path

import pytest

import packtrain
from packtrain import Engine
from packtrain.cli.main import main
from packtrain.models.hf.spec import ModelSpec
from tests.support import shrinking, tiny
from tests.support.runs import metrics_of

PAIRS = [
    {
        "prompt": chat["messages"][:1],
        "chosen": chat["messages"][1:2],
        "rejected": [{"role": "assistant", "content": "no"}],
    }
    for chat in tiny.chats(6)
]
HYBRID = {"layer_types": ["conv", "full_attention"]}
LONG_ROPE = {
    "max_position_embeddings": 256,
    "original_max_position_embeddings": 24,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4},
}


def sides_of(pair):
    tokenizer = tiny.tokenizer()
    texts = (
        tokenizer.apply_chat_template(pair["prompt"] + pair[side], tokenize=False) for side in ("chosen", "rejected")
    )
    return [tokenizer.encode(text.rstrip("\n")) for text in texts]


def expected_tokens(limit):
    """A pair's distinct prefixes are the nodes of its tree."""
    total = 0
    for sides in map(sides_of, PAIRS):
        nodes = {tuple(side[: end + 1]) for side in sides for end in range(len(side))}
        total += len(nodes) if max(map(len, sides)) <= limit else sum(map(len, sides))
    return total


@pytest.mark.parametrize(
    ("family", "overrides", "limit"),
    [("llama", {}, 1000), ("lfm2", {}, 1000), ("lfm2_moe", HYBRID, 0), ("phi3", LONG_ROPE, 24)],
)
def test_data_plan_the_log_and_the_run_have_the_true_count(tmp_path, capsys, caplog, family, overrides, limit):
    model, data = tiny.save_model(tmp_path / "m", family, **overrides), tiny.write_jsonl(tmp_path / "d.jsonl", PAIRS)
    tokens, whole = expected_tokens(limit), expected_tokens(0)
    assert family != "phi3" or expected_tokens(1000) < tokens < whole

    with caplog.at_level(logging.INFO, "packtrain"):
        packtrain.dpo(model, data, tmp_path / "run", max_steps=1, batch_size=6)
    assert f" {tokens:,} tokens" in caplog.text
    assert ("saved by sharing" in caplog.text) == (tokens < whole)
    assert metrics_of(tmp_path / "run")[0]["num_tokens"] == tokens
    assert json.loads((tmp_path / "run/run.json").read_text())["data"]["tokens"] == tokens

    (model / "model.safetensors").unlink()
    job = ["--model", str(model), "--data", str(data), "--batch-size", "6", "--json"]
    assert main(["data", *job]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["tokens"], report["shared_tokens"]) == (tokens, whole - tokens)
    longest = max(len(side) for pair in PAIRS for side in sides_of(pair))
    assert report["padded_efficiency"] == pytest.approx(tokens / (12 * longest))
    assert main(["plan", *job, "--method", "dpo", "--gpu", "h100"]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert planned["tokens_per_second"] * planned["step_seconds"] == pytest.approx(tokens)
    assert planned["largest_example_tokens"] == report["longest"]


def test_grpo_counts_the_prompt_for_each_completion(tmp_path):
    model = tiny.save_model(tmp_path / "m", "lfm2_moe", **HYBRID)
    options = {"num_generations": 4, "batch_size": 4, "max_completion_length": 3, "ignore_eos": True}
    last = packtrain.grpo(
        model, [{"prompt": "the red boat"}], tmp_path / "run", reward=lambda: range(4), max_steps=1, **options
    )
    assert last["num_tokens"] == 4 * (len(tiny.tokenizer().encode("the red boat")) + 3)


@pytest.mark.parametrize(
    ("model_type", "overrides", "coefficient"),
    [
        ("lfm2", {"layer_types": ["full_attention"] * 3}, None),
        ("lfm2_moe", {"layer_types": ["full_attention"] * 3}, None),
        ("granitemoehybrid", {"layer_types": ["full_attention"] * 3}, None),
        ("granitemoehybrid", {}, None),
        ("mixtral", {}, None),
        ("olmoe", {}, None),
        ("olmoe", {}, 0),
        ("olmoe", {"output_router_logits": False}, 0.1),
    ],
)
def test_the_config_foretells_the_checks_on_loading(tmp_path, model_type, overrides, coefficient):
    engine = Engine(shrinking.save_model(tmp_path, model_type, **overrides), router_aux_loss_coef=coefficient)
    assert engine.pretrained.capabilities(coefficient).shares_up_to == engine.model.capabilities.shares_up_to


@pytest.mark.parametrize(("verdict", "shares"), [("Exact", True), ("Exact without packing", False)])
def test_the_config_foretells_the_surveys_verdicts(verdict, shares):
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text()
    types = re.search(rf"^\| {verdict} \(\d+\) \| (.*) \|$", manual, re.MULTILINE)[1].split(", ")
    foretold = {each: ModelSpec(shrinking.small_config(each)).capabilities(0).shares_up_to > 0 for each in types}
    assert [each for each in types if foretold[each] != shares] == []
