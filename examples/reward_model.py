"""Trains a reward model on SmolLM2 to prefer brief answers, tests it on unseen pairs, and then lets it drive GRPO."""

import argparse
import json
import random
import tempfile
from pathlib import Path

import packtrain

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BRIEF = ["{c}", "{c}.", "It is {c}.", "{a} + {b} = {c}"]
WORDY = [
    "The sum of {a} and {b} is {c}.",
    "To find the sum, we need to add the two numbers",
    "{a} + {b} = {c}. So the answer is {c}.",
    "The answer is {c}. Would you like to try another?",
    "When you add {a} and {b} together, you get {c}.",
    "{a} plus {b} equals {c}, which is a whole number.",
]


def pairs():
    """Each has another sum."""
    chance = random.Random(0)
    sums = [{"a": a, "b": b, "c": a + b} for a in range(2, 20) for b in range(2, 20)]
    chance.shuffle(sums)
    for numbers in sums:
        chosen, rejected = (chance.choice(forms).format(**numbers) for forms in (BRIEF, WORDY))
        yield {
            "prompt": [{"role": "user", "content": "What is {a} plus {b}?".format(**numbers)}],
            "chosen": [{"role": "assistant", "content": chosen}],
            "rejected": [{"role": "assistant", "content": rejected}],
        }


def show(title, run, metric):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    print(f"{title} by step:", *(f"{json.loads(line)[metric]:.2f}" for line in lines), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-steps", type=int, default=10, help="of each of the two runs")
    parser.add_argument("--unseen", type=int, default=24, help="how many pairs to keep for the test")
    given = parser.parse_args()
    rows = list(pairs())
    trained, unseen = rows[given.unseen :], rows[: given.unseen]
    options = {"max_steps": given.max_steps, "lora_r": 16, "learning_rate": 5e-4}
    with tempfile.TemporaryDirectory() as folder:
        judge, policy = Path(folder, "judge"), Path(folder, "policy")
        last = packtrain.reward(MODEL, trained, judge, eval_data=unseen, batch_size=4, **options)
        show("Loss", judge, "loss")
        print(f"Accuracy on unseen pairs: {last['eval_accuracy']:.0%}", flush=True)

        prompts = [{"prompt": row["prompt"]} for row in trained]
        packtrain.grpo(MODEL, prompts, policy, reward=judge, batch_size=16, max_completion_length=16, **options)
        show("Reward", policy, "reward")
        show("Tokens in a reply", policy, "completions/mean_length")


if __name__ == "__main__":
    main()
