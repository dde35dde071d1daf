"""A result in transformers 4.57, which llama.cpp's converter pins."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from packtrain import Engine, Example
from packtrain.cli.main import main
from packtrain.models.hf.hub import fetch
from tests.support.real import SMOL

pytestmark = pytest.mark.slow

PACKAGES = ("transformers==4.57.6", "huggingface-hub==0.36.2", "tokenizers==0.22.2")  # the rest are this environment's
ANSWER = "Set x =  12 at dusk.<lamp> The keeper trims the wick, winds the clock and writes the weather in the log."
CHAT = [{"role": "user", "content": "How is the lamp lit?"}, {"role": "assistant", "content": ANSWER}]
SCORE = """
import json, sys, torch, transformers
assert transformers.__version__ == "4.57.6"
for folder in sys.argv[2:]:
    ids = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(json.loads(sys.argv[1]))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        print(json.dumps([ids, model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()]))
"""


def train_and_save(folder, **options):
    """Returns the chat's ids, and its loss after one step."""
    engine = Engine(SMOL, dtype="float32", **options)
    ids = engine.pretrained.tokenizer.apply_chat_template(CHAT)["input_ids"]
    examples = [Example.of((ids, np.arange(len(ids)) > 0))]
    engine.forward_backward(examples)
    engine.step()
    engine.save(folder)
    return ids, -engine.logprobs(examples)[0].mean().item()


def test_a_result_has_the_trained_ids_and_loss(tmp_path):
    (tmp_path / "tokens.txt").write_text("<lamp>")
    full, adapter, merged = tmp_path / "full", tmp_path / "adapter", tmp_path / "merged"
    trained = [
        train_and_save(full, learning_rate=1e-5),
        train_and_save(adapter, learning_rate=1e-3, lora_r=4, add_tokens=str(tmp_path / "tokens.txt")),
    ]
    assert main(["export", str(adapter), "--output-dir", str(merged), "--dtype", "float32"]) == 0

    text = AutoTokenizer.from_pretrained(full).apply_chat_template(CHAT, tokenize=False)
    assert trained[0][0] == Tokenizer.from_file(str(fetch(SMOL, "tokenizer.json"))).encode(text).ids
    assert 49152 in trained[1][0]
    for folder, (ids, _) in zip((full, merged), trained, strict=True):
        assert AutoTokenizer.from_pretrained(folder).encode(text) == ids

    install = ["pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", tmp_path / "old", *PACKAGES]
    subprocess.run([sys.executable, "-m", *install], check=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "old"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", SCORE, json.dumps(CHAT), full, merged]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    for line, (ids, loss) in zip(result.stdout.splitlines(), trained, strict=True):
        assert json.loads(line) == [ids, pytest.approx(loss, abs=1e-4)]
