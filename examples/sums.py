"""Teaches SmolLM2 to get sums right in few words, from rewards alone, and tests it on sums that it has not seen."""

import json
import random
import tempfile
from pathlib import Path

import packtrain

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 16


def sums():
    rows = [{"question": f"What is {a} plus {b}?", "answer": a + b} for a in range(2, 20) for b in range(2, 20)]
    random.Random(0).shuffle(rows)
    return rows[24:], rows[:24]


def is_right(text, answer):
    return text.rstrip(". \n").rpartition(" ")[2] == str(answer)


def ends_with_the_sum(completions, answer, **_):
    return [float(is_right(each[0]["content"], total)) for each, total in zip(completions, answer, strict=True)]


def show_score(title, model, rows):
    found = packtrain.Sampler(model).generate(rows, num_generations=4, max_new_tokens=TOKENS, seed=0)
    right = sum(is_right(each.text, rows[each.request]["answer"]) for each in found)
    print(
        f"{title}: {right / len(found):.0%} right. {rows[0]['question']} {[each.text for each in found[:2]]}",
        flush=True,
    )


def main():
    trained, unseen = sums()
    show_score("Before", MODEL, unseen)
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "batch_size": 32,
            "max_completion_length": TOKENS,
            "max_steps": 20,
            "lora_r": 16,
            "learning_rate": 3e-4,
        }
        packtrain.grpo(MODEL, trained, folder, reward=ends_with_the_sum, **options)
        rewards = [json.loads(line)["reward"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
        print("Reward by step:", " ".join(f"{reward:.2f}" for reward in rewards))
        show_score("After", folder, unseen)


if __name__ == "__main__":
    main()
