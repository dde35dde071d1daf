"""Teaches DistilBERT the topic of a sentence, and tests it on sentences about things that it was not trained on."""

import argparse
import json
import random
import tempfile
from pathlib import Path

import transformers

import packtrain

MODEL = "distilbert/distilbert-base-uncased"
TOPICS = {
    "animals": "horses wolves owls sharks rabbits tigers frogs whales bears spiders goats eagles foxes snakes",
    "food": "bread cheese soup pasta rice pancakes curry salad sausages noodles pizza honey pie chocolate",
    "music": "jazz violins opera drums guitars choirs pianos blues trumpets symphonies reggae flutes ballads techno",
    "sport": "tennis football rowing cricket boxing hockey golf rugby cycling skiing baseball judo volleyball fencing",
}
SENTENCES = [
    "I read a long article about {} last night.",
    "My sister knows a lot about {}.",
    "We talked about {} all the way home.",
    "Is there a good book on {}?",
    "He has never cared much for {}.",
]
UNSEEN_THINGS = 4  # of each topic


def rows():
    trained, unseen = [], []
    for topic, words in TOPICS.items():
        things = words.split()
        random.Random(0).shuffle(things)
        for index, thing in enumerate(things):
            some = unseen if index < UNSEEN_THINGS else trained
            some += ({"text": sentence.format(thing), "label": topic} for sentence in SENTENCES)
    return trained, unseen


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-steps", type=int, default=40)
    steps = parser.parse_args().max_steps
    trained, unseen = rows()
    with tempfile.TemporaryDirectory() as folder:
        schedule = {"max_steps": steps, "batch_size": 16, "learning_rate": 1e-4, "eval_steps": 10}
        packtrain.classify(MODEL, trained, folder, eval_data=unseen, **schedule)
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        accuracies = [f"{line['eval_accuracy']:.2f}" for line in lines if "eval_accuracy" in line]
        print("Accuracy on unseen sentences by step:", *accuracies)
        classify = transformers.pipeline("text-classification", folder)
        for row in unseen[:: len(unseen) // len(TOPICS)]:
            [result] = classify(row["text"])
            print(f"{row['text']} {result['label']} ({result['score']:.0%})")


if __name__ == "__main__":
    main()
