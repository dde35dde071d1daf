"""Teaches T5-small to rewrite a booking request as a calendar entry, and tests it on names that it has not seen."""

import argparse
import random
import tempfile

import packtrain

MODEL = "google-t5/t5-small"
SYLLABLES = "ba ce di fo gu ha ji ko lu ma ne ri so ta vi wen lor nis ton mar"
UNSEEN_NAMES = "Alice Bruno Diana Felix Laura Martin Sophie Victor"
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
EVENTS = "lunch dinner coffee tennis golf breakfast"
REQUESTS = [
    "Please book {event} with {name} on {day} at {hour}.",
    "{name} wants {event} at {hour} on {day}.",
    "On {day} I have {event} with {name}, at {hour}.",
    "At {hour} this {day}, meet {name} for {event}.",
]


def rows(count, names):
    choose = random.Random(0).choice
    for _ in range(count):
        facts = {"name": choose(names), "day": choose(DAYS.split()), "event": choose(EVENTS.split())}
        facts["hour"] = choose(range(1, 13))
        entry = "{day} {hour}:00 - {name} - {event}".format(**facts)
        yield {"prompt": choose(REQUESTS).format(**facts), "completion": entry}


def test(name, model, unseen):
    written = packtrain.Sampler(model).generate(unseen, temperature=0, max_new_tokens=16)
    right = sum(each.text == row["completion"] for each, row in zip(written, unseen, strict=True))
    print(f"{name}: {right / len(unseen):.0%} right\n  > {unseen[0]['prompt']}\n  {written[0].text}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-steps", type=int, default=40)
    parser.add_argument("--unseen", type=int, default=40, help="how many requests to test on")
    given = parser.parse_args()
    unseen = list(rows(given.unseen, UNSEEN_NAMES.split()))
    test("Before", MODEL, unseen)
    # With only a few names, the model would learn those by heart, and not to copy one.
    invented = [(first + second).title() for first in SYLLABLES.split() for second in SYLLABLES.split()]
    with tempfile.TemporaryDirectory() as folder:
        options = {"max_steps": given.max_steps, "batch_size": 8, "learning_rate": 5e-4}
        metrics = packtrain.sft(MODEL, list(rows(400, invented)), folder, **options)
        print(f"Last loss: {metrics['loss']:.3f}")
        test("After", folder, unseen)


if __name__ == "__main__":
    main()
