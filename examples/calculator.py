"""Teaches SmolLM2 to multiply with a tool, from rewards alone, and tests it on numbers and goods that it has not seen.

Each prompt shows one call, so that the model sometimes tries one. Only the final answer is rewarded.
"""

import argparse
import json
import logging
import random
import tempfile
from pathlib import Path

import packtrain

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = (
    "What is {a} times {b}?",
    "How many {goods} are in {a} boxes of {b}?",
    "We buy {a} {goods} at {b} each. What do we pay?",
)
GOODS = ("nails", "apples", "pens", "eggs", "tiles", "candles")
UNSEEN_GOODS = ("lemons", "bricks", "stamps", "spoons")
CALL = {"type": "function", "function": {"name": "multiply", "arguments": {"a": 23, "b": 47}}}
SHOWN = [
    {"role": "user", "content": "What is 23 times 47?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "1081"},
    {"role": "assistant", "content": "1081"},
]


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return int(a) * int(b)


def tasks(pairs, goods, generator):
    def task(a, b):
        question = generator.choice(QUESTIONS).format(a=a, b=b, goods=generator.choice(goods))
        return {"prompt": [*SHOWN, {"role": "user", "content": question}], "answer": a * b}

    return [task(a, b) for a, b in pairs]


def train(folder, rows, unseen, **options):
    """Returns the metrics of each step. The last has those on the unseen tasks."""
    template = Path(__file__).with_suffix(".jinja")
    options |= {"max_completion_length": 40, "batch_size": 32, "lora_r": 16, "chat_template": template}
    packtrain.grpo(MODEL, rows, folder, tools=[multiply], reward="number", eval_data=unseen, **options)
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def show_score(title, metrics):
    right, calls = metrics["eval_reward"], metrics["eval_tools/call_frequency"]
    print(f"{title}: {right:.0%} right, with {calls:.2f} calls in an episode.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-steps", type=int, default=15)
    parser.add_argument("--unseen", type=int, default=16, help="how many tasks to keep for the test")
    given = parser.parse_args()
    logging.getLogger("packtrain").setLevel(logging.ERROR)  # the untrained model's bad calls would get warnings
    generator = random.Random(0)
    pairs = generator.sample([(a, b) for a in range(12, 100) for b in range(12, 100)], 1000)
    unseen = tasks(pairs[: given.unseen], UNSEEN_GOODS, generator)
    rows = tasks(pairs[given.unseen :], GOODS, generator)
    with tempfile.TemporaryDirectory() as folder:
        show_score("Before", train(f"{folder}/before", rows[:1], unseen, max_steps=1, learning_rate=0)[-1])
        steps = train(f"{folder}/run", rows, unseen, max_steps=given.max_steps, learning_rate=3e-4)
        print("Reward by step:", " ".join(f"{each['reward']:.2f}" for each in steps))
        show_score("After", steps[-1])
        episode = json.loads(Path(folder, "run/completions.jsonl").read_text().splitlines()[-1])
        for turn in (
            episode["prompt"][-1],
            *episode.get("turns", [{"role": "assistant", "content": episode["completion"]}]),
        ):
            print(f"  {turn['role']}: {turn['content']}", *(call["function"] for call in turn.get("tool_calls", ())))


if __name__ == "__main__":
    main()
