"""llama.cpp's real programs. LLAMA_CPP_DIR names its source folder with a .venv, and its programs are on PATH."""

import os
import shutil
import subprocess

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import packtrain
from tests.support.real import SMOL

pytestmark = pytest.mark.full

QUESTION = "Who are you?"
ANSWER = "I am Wick, keeper of the lighthouse."


def test_llama_cpp_gives_the_greedy_reply_of_transformers(tmp_path):
    if not (os.getenv("LLAMA_CPP_DIR") and shutil.which("llama-completion") and shutil.which("llama-quantize")):
        pytest.skip("needs llama.cpp's programs on PATH, and its source in LLAMA_CPP_DIR")
    run = tmp_path / "run"
    rows = [{"instruction": QUESTION, "output": ANSWER}]
    packtrain.sft(SMOL, rows, run, lora_r=8, max_steps=10, batch_size=1, learning_rate=2e-3)

    merged = packtrain.export(run, tmp_path / "merged")
    tokenizer = AutoTokenizer.from_pretrained(merged)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(merged, dtype=torch.float32)
    ids = model.generate(**prompt, do_sample=False, max_new_tokens=30)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(ids, skip_special_tokens=True) == ANSWER

    for kind in ("f32", "q8_0"):
        folder = tmp_path / kind
        packtrain.export(run, folder, format="gguf", quantization=kind, llama_cpp_dir=os.environ["LLAMA_CPP_DIR"])
        assert 'SYSTEM "You are a helpful AI assistant named SmolLM' in (folder / "Modelfile").read_text()
        command = ["llama-completion", "-m", folder / "model.gguf", "--jinja", "-cnv", "-st", "--no-display-prompt"]
        command += ["--temp", "0", "-n", "30", "-t", "1", "-p", QUESTION]
        said = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True).stdout
        assert said.replace("[end of text]", "").strip() == ANSWER
