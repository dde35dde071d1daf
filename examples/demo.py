"""Teaches SmolLM2 to be the assistant of a made-up lighthouse, and asks it the same questions before and after.

The chats in lighthouse.jsonl are model-written. The replies come from plain transformers, loading the run folder.
"""

import argparse
import json
import tempfile
from pathlib import Path

import transformers

import packtrain

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Hi, who are you?", "When is the lighthouse open?"]  # neither is in the data


def show_replies(title, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    print(f"\n{title}")
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**prompt, max_new_tokens=32, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        print(f"  > {question}\n  {' '.join(tokenizer.decode(tokens, skip_special_tokens=True).split())}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-steps", type=int, default=-1, help="for a shorter run than three epochs")
    settings = {"batch_size": 4, "learning_rate": 2e-4, "max_steps": parser.parse_args().max_steps}
    transformers.logging.disable_progress_bar()
    show_replies("Before", MODEL)
    print()
    with tempfile.TemporaryDirectory() as folder:
        packtrain.sft(MODEL, Path(__file__).with_name("lighthouse.jsonl"), folder, **settings)
        losses = [json.loads(line)["loss"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
        print("\nLoss by step:", " ".join(f"{loss:.2f}" for loss in losses))
        show_replies("After", folder)


if __name__ == "__main__":
    main()
