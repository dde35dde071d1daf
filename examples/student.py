"""Distils SmolLM2's instruct model into its base on the base's own samples, and tests it on prompts it has not seen."""

import argparse
import json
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
    parser.add_argument("--max-steps", type=int, default=16)
    parser.add_argument("--unseen", type=int, default=12, help="how many prompts to keep for the test")
    given = parser.parse_args()
    trained, unseen = prompts(given.unseen)
    options = {"teacher_model": TEACHER, "chat_template": TEACHER, "max_completion_length": TOKENS, "lora_r": 16}
    with tempfile.TemporaryDirectory() as folder:
        # The warm-up's first step has a rate of 0, so the first evaluation is of the untrained student.
        schedule = {"max_steps": given.max_steps, "warmup_steps": 1, "learning_rate": 1e-3, "eval_steps": 1}
        packtrain.distill(STUDENT, trained, folder, eval_data=unseen, **options, **schedule)
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
        print("Reverse KL on unseen prompts by step:", *(f"{json.loads(line)['eval_loss']:.2f}" for line in lines))
        for name, model in (("Teacher", TEACHER), ("Student", folder)):
            (reply,) = packtrain.Sampler(model).generate(unseen[:1], temperature=0, max_new_tokens=TOKENS)
            print(f"{name}: {unseen[0]['question']} {reply.text!r}")


if __name__ == "__main__":
    main()
