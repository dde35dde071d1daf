"""Teaches SmolVLM what buoys mean, on pictures that this script draws, and tests it on pictures it has not seen.

A buoy's shape gives the speed, and its colour the side. A model that ignored the picture would get one in six right.
"""

import argparse
import itertools
import json
import random
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

import packtrain

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What does this buoy tell me to do?"
SIDES = {"red": "port", "green": "starboard"}
SPEEDS = {3: "hurry", 4: "drift", 40: "turn"}  # by the shape's corners; the last is a circle
SIZE = 96


def picture(corners, colour, chance):
    sea = tuple(chance.randint(low, low + 60) for low in (130, 160, 195))
    image, radius = Image.new("RGB", (SIZE, SIZE), sea), chance.randint(20, 34)
    centre = [chance.randint(radius, SIZE - radius) for _ in range(2)]
    ImageDraw.Draw(image).regular_polygon((*centre, radius), corners, rotation=chance.randint(-12, 12), fill=colour)
    return image


def rows(count, seed):
    chance = random.Random(seed)
    kinds = itertools.islice(itertools.cycle(itertools.product(SPEEDS, SIDES)), count)
    return [
        {
            "image": picture(corners, colour, chance),
            "question": QUESTION,
            "answer": f"It is {colour}: {SPEEDS[corners]} to {SIDES[colour]}.",
        }
        for corners, colour in kinds
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-steps", type=int, default=42)
    parser.add_argument("--seen", type=int, default=36, help="how many pictures to train on")
    parser.add_argument("--unseen", type=int, default=18, help="how many pictures to test on")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        packtrain.sft(
            MODEL,
            rows(given.seen, seed=0),
            run,
            max_image_tokens=64,  # one view of the whole picture, with no tiles
            lora_r=16,
            learning_rate=1e-3,
            batch_size=min(6, given.seen),
            max_steps=given.max_steps,
            eval_data=rows(given.unseen, seed=1),
            eval_on_start=True,
            eval_steps=given.max_steps,
            eval_reward="exact_match",
            eval_max_new_tokens=12,
            eval_completions_to_log=2,
        )
        metrics, replies = (
            list(map(json.loads, (run / name).read_text().splitlines()))
            for name in ("metrics.jsonl", "completions.jsonl")
        )
    for title, line in (("Before", metrics[0]), ("After", metrics[-1])):
        print(f"{title}: {line['eval_reward']:.0%} right on unseen pictures, with a loss of {line['eval_loss']:.2f}")
        for reply in replies:
            if reply["step"] == line["step"]:
                print(f"  {reply['completion'].strip()!r} for {reply['expected']!r}")


if __name__ == "__main__":
    main()
