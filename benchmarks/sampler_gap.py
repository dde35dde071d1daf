"""Samples completions, scores them as GRPO's training pass does, and prints how far apart the two sides are.

For a model that is not at hand, --random takes only its config. Random weights give flat logits, so lower --temperature
until the entropy is that of a real model, about 1.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from random_model import save_with_random_weights
from transformers import AutoConfig

from packtrain import Engine, Example, Sampler
from packtrain.data.prompts import prompt_of
from packtrain.engine.device import device_name
from packtrain.methods.rl.options import CorrectionOptions

QUESTIONS = [
    "Why is the sky blue? Explain it step by step.",
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "A train covers 210 km in 3 hours, and then 160 km in 2. Work out its average speed, showing each step.",
    "Tell a long story about a lighthouse keeper.",
]


def effective_share(weights):
    """The effective sample size, as a share of the samples."""
    return weights.sum() ** 2 / (len(weights) * np.square(weights).sum())


def summary(gaps):
    """`gaps` has the trainer's log-probabilities minus the sampler's, for each completion."""
    cap, gap = CorrectionOptions().importance_sampling_clip_max, np.concatenate(gaps)
    report = {"mean_gap": np.abs(gap).mean(), "p99_gap": np.quantile(np.abs(gap), 0.99), "max_gap": np.abs(gap).max()}
    report["kl"] = (np.expm1(gap) - gap).mean()  # of the sampler from the trainer, for each token
    for level, logs in (("token", gap), ("sequence", np.array([each.sum() for each in gaps]))):
        weights = np.exp(np.minimum(logs, np.log(cap)))
        report[level] = {"share_capped": (logs > np.log(cap)).mean(), "effective_share": effective_share(weights)}
    return report


def measure(model, options):
    engine = Engine(model, dtype=options.dtype)
    chats = ([{"role": "user", "content": question}] for question in QUESTIONS)
    prompts = [prompt_of(chat, "A question", engine.encoder).tokens.tolist() for chat in chats]
    settings = {key: getattr(options, key) for key in ("num_generations", "max_new_tokens", "temperature", "seed")}
    completions = Sampler(engine).generate(prompts, ignore_eos=options.random, **settings)
    own = [(prompts[each.request], each.token_ids) for each in completions]
    examples = [Example.of((prompt + new, [0] * len(prompt) + [1] * len(new))) for prompt, new in own]
    trained = engine.logprobs(examples, temperature=options.temperature)
    tokens = sum(len(each.token_ids) for each in completions)
    return {
        "device": device_name(engine.device),
        "native": engine.model.capabilities.paged_decoding,
        "tokens": tokens,
        "entropy": sum(sum(each.entropies) for each in completions) / tokens,
        **summary([ours.double().numpy() - each.logprobs for ours, each in zip(trained, completions, strict=True)]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--model", required=True, help="a chat model's name or folder; with --random, also a config.json"
    )
    parser.add_argument("--random", action="store_true", help="random weights, for a native family")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--num-generations", type=int, default=8, help=f"for each of {len(QUESTIONS)} prompts")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.random:
            save_with_random_weights(Path(folder), AutoConfig.from_pretrained(options.model))
        print(json.dumps(vars(options) | measure(folder if options.random else options.model, options)))


if __name__ == "__main__":
    main()
