"""Distils SmolLM2's instruct model into its base on the base's own samples, and tests it on prompts it has not seen."""

import argparse
import random
import tempfile
from pathlib import Path

import packtrain

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 12
QUESTIONS = ["What is {}?", "Describe {}.", "Tell me a fact about {}.", "Why do people like {}?"]
TOPICS = "rain coffee chess Rome jazz bread snow tennis gold honey Mars poetry tea glass sailing cheese"


def prompts(unseen):
    """The unseen ones are on other topics."""
    topics = TOPICS.split()
    random.Random(0).shuffle(topics)
    rows = [{"question": question.format(topic)} for topic in topics for question in QUESTIONS]
    return rows[unseen:], rows[:unseen]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-steps", type=int, default=10)
    parser.add_argument("--unseen", type=int, default=12, help="how many prompts to keep for the test")
    given = parser.parse_args()
    trained, unseen = prompts(given.unseen)
    options = {"teacher_model": TEACHER, "chat_template": TEACHER, "max_completion_length": TOKENS, "lora_r": 16}
    options |= {"eval_data": unseen}
    with tempfile.TemporaryDirectory() as folder:
        for title, steps, rate in (("Before", 1, 0), ("After", given.max_steps, 1e-3)):
            run = Path(folder, title)
            last = packtrain.distill(STUDENT, trained, run, max_steps=steps, learning_rate=rate, **options)
            print(f"{title}: a reverse KL of {last['eval_loss']:.2f} on unseen prompts", flush=True)
        for name, model in (("Teacher", TEACHER), ("Student", run)):
            (reply,) = packtrain.Sampler(model).generate(unseen[:1], temperature=0, max_new_tokens=TOKENS)
            print(f"{name}: {unseen[0]['question']} {reply.text!r}")


if __name__ == "__main__":
    main()
