"""Compares the planner's peak and step time with measured ones, on a card that is limited to what it asks for."""

import argparse
import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from packtrain.batch import Example, Judged
from packtrain.bench.step import Steps, random_engine
from packtrain.bench.timing import time_steps
from packtrain.bench.workloads import WORKLOADS, Workload
from packtrain.config.preferences import PreferenceOptions
from packtrain.data.demand import Demand
from packtrain.memory.readings import release_memory
from packtrain.objectives.comparison import Statistics, comparison
from packtrain.train.engine import Lesson
from packtrain.train.fitting import Fitting
from packtrain.train.placement import default_device, device_name


def shape(kind, vocabulary, hidden, intermediate, blocks, heads, key_heads, head_dim, *, tied):
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": intermediate, "head_dim": head_dim}
    counts = {"num_hidden_layers": blocks, "num_attention_heads": heads, "num_key_value_heads": key_heads}
    return {"model_type": kind, "tie_word_embeddings": tied, **sizes, **counts}


SHAPES = {
    "Qwen3 0.6B": WORKLOADS["notebook"].shape,
    "Llama 8B": WORKLOADS["lora8b"].shape,
    "Llama 1B": shape("llama", 128_256, 2048, 8192, 16, 32, 8, 64, tied=True),
    "Qwen2.5 1.5B": shape("qwen2", 151_936, 1536, 8960, 28, 12, 2, 128, tied=True),
    "Llama 3B": shape("llama", 128_256, 3072, 8192, 28, 24, 8, 128, tied=True),
    "Qwen3 4B": shape("qwen3", 151_936, 2560, 9728, 36, 32, 8, 128, tied=True),
    "Mistral 7B": shape("mistral", 32_768, 4096, 14_336, 32, 32, 8, 128, tied=False) | {"sliding_window": None},
    "Gemma3 1B": shape("gemma3_text", 262_144, 1152, 6912, 26, 4, 1, 256, tied=True) | {"sliding_window": 512},
    "tiny": WORKLOADS["tiny"].shape,
}
LORA, QLORA = {"lora_r": 16}, {"lora_r": 16, "load_in_4bit": True}


class Job(NamedTuple):
    model: str
    method: str
    tokens: int  # in a step
    row: int  # a median up to 1,024, and above that every row's length
    options: dict
    gib: float | None = None  # of the card that the planner is told of
    varies: bool = False  # steps have from a third of the tokens to all of them


# The planner's constants were set with these alone.
FITTED = [
    Job("Qwen3 0.6B", "sft", 8192, 400, {}),
    Job("Qwen3 0.6B", "sft", 1024, 400, {}),
    Job("Qwen3 0.6B", "sft", 8192, 400, {}, gib=8),
    Job("Qwen3 0.6B", "sft", 8192, 400, {"fp8": True}),
    Job("Qwen3 0.6B", "sft", 16_384, 16_384, {}),
    Job("Qwen3 0.6B", "dpo", 8192, 400, {}),
    Job("Llama 8B", "sft", 8192, 400, LORA),
    Job("Llama 8B", "sft", 1024, 400, LORA),
    Job("Llama 8B", "sft", 8192, 400, QLORA, gib=10),
    Job("Llama 3B", "sft", 8192, 8192, QLORA, gib=8),
    Job("Qwen3 4B", "sft", 12_288, 12_288, {"lora_r": 64}, gib=16),
    Job("Qwen3 4B", "dpo", 15_000, 15_000, LORA, gib=18),
]
HELD_OUT = [
    Job("Llama 1B", "sft", 16_384, 800, {}),
    Job("Llama 1B", "dpo", 8192, 2048, LORA),
    Job("Qwen2.5 1.5B", "sft", 8192, 100, {"master_weights": True}),
    Job("Gemma3 1B", "sft", 8192, 4096, {}),
    Job("Llama 3B", "dpo", 4096, 300, {}),
    Job("Qwen3 4B", "sft", 4096, 400, {}),
    Job("Llama 3B", "dpo", 12_000, 12_000, QLORA, gib=10),
    Job("Llama 1B", "dpo", 18_000, 9000, {}),
    Job("Llama 1B", "sft", 20_000, 20_000, LORA, gib=8),
    Job("Qwen2.5 1.5B", "sft", 12_000, 6000, {}, gib=24),
    Job("Mistral 7B", "sft", 10_000, 10_000, QLORA, gib=12),
    Job("Mistral 7B", "sft", 8192, 400, LORA | {"fp8": True}),
    Job("Mistral 7B", "dpo", 4096, 400, QLORA, gib=12),
    Job("Llama 1B", "sft", 12_000, 400, {}, varies=True),
    Job("Qwen2.5 1.5B", "dpo", 12_000, 600, LORA, varies=True),
]
SETS = {"fitted": FITTED, "held-out": HELD_OUT, "tiny": [Job("tiny", method, 512, 50, {}) for method in ("sft", "dpo")]}


def as_pair(example):
    """Its first third becomes the prompt, and each of the others an answer."""
    prompt, *answers = np.array_split(np.resize(example.sequences[0].tokens, max(example.num_tokens, 3)), 3)
    return Example.of(*((np.r_[prompt, each], np.r_[0 * prompt, np.ones(len(each))]) for each in answers))


def lessons_of(job, workload, device):
    for number, whole in enumerate(workload.batches(equal=False)):
        examples = whole[: len(whole) * (number % 3 + 1) // 3] if job.varies else whole
        if job.method == "sft":
            yield Lesson(examples)
        else:
            pairs = [Judged(as_pair(each), 1) for each in examples]
            objective = comparison(pairs, np.zeros((len(pairs), 2)), Statistics(1, 1, 1), PreferenceOptions(), device)
            yield Lesson([each.example for each in pairs], objective)


def limit_card(device, size):
    if device.type == "cuda":
        share = min(size / torch.cuda.get_device_properties(device).total_memory, 1.0)
        torch.cuda.set_per_process_memory_fraction(share, device)


def measure(job, steps):
    device, options = default_device(), dict(job.options)
    limit_card(device, np.inf)
    release_memory(device)
    workload = Workload(SHAPES[job.model], job.tokens, steps, job.row, job.row, options.pop("lora_r", None))
    workload = replace(workload, median_length=None) if job.row > 1024 else workload
    engine, lessons = random_engine(workload, **options), list(lessons_of(job, workload, device))
    demand = partial(Demand.of_steps, [each.examples for each in lessons], per_token=job.method == "sft")
    release_memory(device)
    limit_card(device, 2**30 * (job.gib or np.inf))
    fitting = Fitting(engine, demand)
    estimate = fitting.choose() or fitting.planner.estimate(engine.setup)
    limit_card(device, estimate.needed_bytes)
    result = time_steps(Steps(engine, lessons), range(steps), device)
    planned = {"planned_bytes": estimate.peak_bytes, "planned_milliseconds": 1000 * estimate.step_seconds}
    return job._asdict() | planned | result | engine.setup._asdict()


def describe(result):
    peak, planned = (result[key] or np.nan for key in ("peak_allocated_bytes", "planned_bytes"))
    time, expected = result["milliseconds"], result["planned_milliseconds"]
    setup = "{micro_batch_tokens} {recompute} {head_scratch_mib}".format_map(result)
    memory = f"{peak / 2**30:.2f} GiB, plan {planned / peak - 1:+.1%}"
    return f"{setup}: {memory}; {time:.1f} ms, plan {expected / time - 1:+.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=["fitted", "held-out"], help="tiny is for a CPU")
    parser.add_argument("--steps", type=int, default=3, help="in a pass; there are three passes")
    parser.add_argument("--output", type=Path, help="a JSON file, written again after each job")
    options, results = parser.parse_args(), []
    for name, job in ((each, job) for each in options.sets for job in SETS[each]):
        try:
            results.append(measure(job, options.steps) | {"set": name, "device": device_name(default_device())})
            print(*job, describe(results[-1]), flush=True)
        except torch.OutOfMemoryError as error:
            results.append(job._asdict() | {"failed": str(error)})
            print(*job, "ran out of memory", flush=True)
        if options.output:
            options.output.write_text(json.dumps(results, indent=2))
    raise SystemExit(any("failed" in result for result in results))


if __name__ == "__main__":
    main()
