"""Real weights."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import packtrain
from packtrain import Engine, Example
from tests.support import oracle
from tests.support.generation import greedy, trainers_logprobs
from tests.support.real import GPT2, ROOT, SMOL, public_file
from tests.support.runs import metrics_of

pytestmark = pytest.mark.slow


def reply(folder, question):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(**prompt, max_new_tokens=48, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :])


def test_a_step_equals_transformers_for_any_micro_batch_size():
    rows = [json.loads(line) for line in (ROOT / "examples/lighthouse.jsonl").read_text().splitlines()[-4:]]
    rows.append({"text": "The keeper trimmed the wick at dusk, and the beam swept the bay until morning. " * 8})
    rows.append({"instruction": "Is it dark?", "output": "No"})  # a micro-batch of two scored tokens
    engine = Engine(SMOL, dtype="float32")
    examples = engine._checked(rows)
    prompt, _ = examples[0].sequences[0]
    branches = [[*prompt[:40], *answer] for answer in ([504, 1420, 314, 335, 30, 2], [2683, 28, 357, 314, 2])]
    examples.append(Example.of(*((tokens, np.arange(len(tokens)) >= 40) for tokens in branches)))
    expected = oracle.loss_and_gradients(oracle.load(SMOL), examples)
    for tokens in (1, 150, 4096):
        engine.use(engine.memory_config._replace(micro_batch_tokens=tokens))
        oracle.assert_same_step(oracle.engine_loss_and_gradients(engine, examples), expected)


@pytest.mark.parametrize("whole_file", [False, pytest.param(True, marks=pytest.mark.full)])
def test_it_learns_the_identity_in_a_public_file(tmp_path, whole_file):
    data, steps = public_file("sharegpt_dummy_conversation.json"), 60  # one row in ten asks its name
    if not whole_file:
        openings = (row["conversations"][:2] for row in json.loads(data.read_text()))
        data, steps = [{"conversations": turns} for turns in openings if "Vicuna" in turns[1]["value"]], 12
    packtrain.sft(SMOL, data, tmp_path, max_steps=steps, batch_size=4 if whole_file else 2, learning_rate=2e-4)
    assert "Vicuna" not in reply(SMOL, "What is your name?")
    answer = reply(tmp_path, "What is your name?")
    assert "Vicuna" in answer
    assert "LMSYS" in answer
    assert answer.endswith("<|im_end|>")
    losses = [line["loss"] for line in metrics_of(tmp_path)]
    assert sum(losses[-5:]) < sum(losses[:5]) / 2


def test_gpt2_is_exact_on_the_fallback_and_learns(tmp_path):
    rows = [{"text": f"The keeper of light number {number} is called Wick Bramblefoot."} for number in range(4)]
    engine = Engine(GPT2, dtype="float32")
    examples = engine._checked(rows)
    expected = oracle.loss_and_gradients(oracle.load(GPT2), examples)
    oracle.assert_same_step(oracle.engine_loss_and_gradients(engine, examples), expected)
    assert engine.model.route.reasons == []

    packtrain.sft(GPT2, rows, tmp_path, num_train_epochs=8, learning_rate=3e-4)
    prompt = AutoTokenizer.from_pretrained(tmp_path)("The keeper of light number 7 is", return_tensors="pt")
    tokens = oracle.load(tmp_path).generate(**prompt, max_new_tokens=8, do_sample=False)
    assert "Wick Bramblefoot" in AutoTokenizer.from_pretrained(tmp_path).decode(tokens[0])


def test_after_fetch_a_host_with_no_network_can_train(tmp_path):
    def run(line, **variables):
        environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "hub")} | variables
        return subprocess.run([sys.executable, "-m", "packtrain", *line.split()], env=environment).returncode

    train = f"sft --model {SMOL} --data {ROOT}/examples/questions.csv --output-dir {tmp_path}/run --max-steps 1"
    assert run(train, HF_HUB_OFFLINE="1") == 2
    assert run(f"fetch {SMOL}") == 0
    assert run(train, HF_HUB_OFFLINE="1") == 0


def test_greedy_tokens_and_scores_are_transformers_beside_other_requests():
    engine, questions = Engine(SMOL, dtype="float32"), ["Hi!", "Name three rivers, and say where they flow.", "2 + 2?"]
    sampler, tokenizer = packtrain.Sampler(engine), AutoTokenizer.from_pretrained(SMOL)
    chats = [[{"role": "user", "content": each}] for each in questions]
    prompts = [tokenizer.apply_chat_template(each, add_generation_prompt=True)["input_ids"] for each in chats]
    sampler.add(questions[1], temperature=0.6, max_new_tokens=20, num_generations=3)
    for prompt, found in zip(prompts, sampler.generate(questions, temperature=0, max_new_tokens=30), strict=True):
        assert found.token_ids == greedy(SMOL, prompt, 30)[0][: len(found.token_ids)]
        assert len(found.token_ids) == 30 or found.token_ids[-1] == tokenizer.eos_token_id
    sampled = list(sampler.results())
    for found, theirs in zip(sampled, trainers_logprobs(engine, [prompts[1]] * 3, sampled, 0.6), strict=True):
        assert found.logprobs == pytest.approx(theirs, abs=1e-4)
