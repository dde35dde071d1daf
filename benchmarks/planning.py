"""Compares the planner's peak and step time with measured ones, on a GPU that is limited to what it asks for."""

import argparse
import json
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from shrunk import shrunk

from packtrain.batch import Example
from packtrain.data.workload import Workload
from packtrain.engine.device import default_device, device_name
from packtrain.errors import first_line
from packtrain.methods.dpo.data import Preference
from packtrain.methods.dpo.objective import Statistics, preference_objective
from packtrain.methods.dpo.options import PreferenceOptions
from packtrain.planner.gpu_memory import empty_cache
from packtrain.tools.bench import shapes
from packtrain.tools.bench.step import Steps, random_engine
from packtrain.tools.bench.timing import time_steps
from packtrain.tools.bench.workloads import WORKLOADS, Benchmark
from packtrain.trainer.autoconfig import AutoConfigurator
from packtrain.trainer.method import LossBatch


def shape(kind, vocabulary, hidden, intermediate, blocks, heads, num_kv_heads, head_dim, *, tied):
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": intermediate, "head_dim": head_dim}
    counts = {"num_hidden_layers": blocks, "num_attention_heads": heads, "num_key_value_heads": num_kv_heads}
    return {"model_type": kind, "tie_word_embeddings": tied, **sizes, **counts}


MIXTURES = ("moe", "moe-full", "gpt-oss")
MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
QWEN3_5_35B_A3B = shapes.QWEN3_5_4B | {
    "model_type": "qwen3_5_moe_text",
    "tie_word_embeddings": False,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
SHAPES = {
    "Qwen3 0.6B": WORKLOADS["notebook"].shape,
    "Llama 8B": WORKLOADS["lora8b"].shape,
    "Llama 1B": shape("llama", 128_256, 2048, 8192, 16, 32, 8, 64, tied=True),
    "Qwen2.5 1.5B": shape("qwen2", 151_936, 1536, 8960, 28, 12, 2, 128, tied=True),
    "Llama 3B": shape("llama", 128_256, 3072, 8192, 28, 24, 8, 128, tied=True),
    "Qwen3 4B": shape("qwen3", 151_936, 2560, 9728, 36, 32, 8, 128, tied=True),
    "Mistral 7B": shape("mistral", 32_768, 4096, 14_336, 32, 32, 8, 128, tied=False) | {"sliding_window": None},
    "Gemma3 1B": shape("gemma3_text", 262_144, 1152, 6912, 26, 4, 1, 256, tied=True) | {"sliding_window": 512},
    "LFM2 1.2B": WORKLOADS["lfm2"].shape,
    "OLMo2 1B": shape("olmo2", 100_352, 2048, 8192, 16, 16, 16, 128, tied=False),
    "OLMo3 7B": shape("olmo3", 100_278, 4096, 11_008, 32, 32, 32, 128, tied=False),
    "Phi-4-mini": shape("phi3", 200_064, 3072, 8192, 32, 24, 8, 128, tied=True) | {"partial_rotary_factor": 0.75},
    "Gemma3 4B": {
        "model_type": "gemma3",
        "text_config": shape("gemma3_text", 262_208, 2560, 10_240, 34, 8, 4, 256, tied=True) | {"sliding_window": 1024},
    },
    "Qwen3.5 0.8B": WORKLOADS["hybrid"].shape,
    "Qwen3.5 4B": WORKLOADS["hybrid4b"].shape,
    "Gemma4 E2B": WORKLOADS["gemma4"].shape,
    **{name: WORKLOADS[name].shape for name in MIXTURES},
    "Qwen3 30B-A3B": shapes.QWEN3_30B_A3B,
    "gpt-oss 20B": shapes.GPT_OSS_20B | MXFP4,
    "Qwen3.5 35B-A3B": QWEN3_5_35B_A3B,
    "tiny": WORKLOADS["tiny"].shape,
    **{f"tiny {name}": shrunk(WORKLOADS[name]).shape for name in ("hybrid", "gemma4", "moe")},
}
LORA, QLORA = {"lora_r": 16}, {"lora_r": 16, "load_in_4bit": True}


class Job(NamedTuple):
    model: str
    method: str
    tokens: int  # in a step
    row: int  # a median up to 1,024, and above that every row's length
    options: dict
    gib: float | None = None  # of the GPU that the planner is told of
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
    Job("LFM2 1.2B", "sft", 8192, 400, {}),
    Job("LFM2 1.2B", "dpo", 16_384, 16_384, LORA, gib=7),
    Job("OLMo2 1B", "sft", 8192, 400, {}),
    Job("OLMo3 7B", "sft", 8192, 8192, LORA, gib=22),
    Job("Phi-4-mini", "sft", 8192, 400, LORA),
    Job("Gemma3 4B", "sft", 8192, 2048, LORA),
]


def variations(model, name):
    """The workload of that name, and then each change that brings in another part of the plan."""
    workload = WORKLOADS[name]
    own = {"lora_r": workload.lora_r, "lora_targets": workload.lora_targets} if workload.lora_r else {}
    return [
        Job(model, "sft", 8192, 400, own),
        Job(model, "sft", 8192, 400, own | {"recompute": "nothing"}),
        Job(model, "sft", 8192, 400, own | {"recompute": "blocks"}),
        Job(model, "sft", 8192, 400, own | {"fp8": True}),
        Job(model, "sft", 8192, 400, LORA),  # on every linear layer
        Job(model, "sft", 16_384, 16_384, own),
        Job(model, "dpo", 8192, 400, own),
    ]


def mixture(name):
    """LoRA is on every linear layer already, and the router's loss is one more part."""
    jobs = variations(name, name)
    del jobs[4]
    return [*jobs, Job(name, "sft", 8192, 400, jobs[0].options | {"router_aux_loss_coef": 0.001})]


# Whole models on GPUs of 24, 16 and 80 GB: what CUDA leaves of an L4, an RTX 4080 and an H100.
CAPPED = [
    Job("Qwen3 30B-A3B", "sft", 16_384, 2048, {"lora_r": 8, "load_in_4bit": True}, gib=21.8),
    Job("gpt-oss 20B", "sft", 16_384, 2048, {"lora_r": 8, "load_in_4bit": True}, gib=15.3),
    Job("Qwen3.5 35B-A3B", "sft", 16_384, 2048, {"lora_r": 8}, gib=79),
]
# For `long_rows.py` and `trace_plans.py`. Here, with their three passes, they would take an hour.
_RANK_32 = QLORA | {"lora_r": 32}
LONG = [
    Job("Llama 8B", "sft", 32_768, 32_768, _RANK_32 | {"recompute": "offload"}),
    Job("Llama 8B", "sft", 80_000, 80_000, _RANK_32, gib=21.8),
    Job("Llama 8B", "sft", 350_000, 350_000, _RANK_32, gib=79),
]
_OFFLOAD = {"recompute": "offload"}
OFFLOADED = [
    Job("Qwen3 0.6B", "sft", 65_536, 65_536, _OFFLOAD),
    Job("Llama 3B", "dpo", 60_000, 60_000, LORA | _OFFLOAD),
    *(
        Job(model, "sft", 65_536, 65_536, LORA | _OFFLOAD)
        for model in ("Qwen3.5 4B", "Gemma4 E2B", "Gemma3 4B", "LFM2 1.2B", "OLMo2 1B", "moe", "gpt-oss")
    ),
]
SETS = {
    "fitted": FITTED,
    "held-out": HELD_OUT,
    "hybrid": variations("Qwen3.5 0.8B", "hybrid"),
    "hybrid4b": variations("Qwen3.5 4B", "hybrid4b"),
    "gemma4": variations("Gemma4 E2B", "gemma4"),
    **{name: mixture(name) for name in MIXTURES},
    "capped": CAPPED,
    "long": LONG,
    "offloaded": OFFLOADED,
    "tiny": [
        Job("tiny", "sft", 512, 50, {}),
        Job("tiny", "dpo", 512, 50, {}),
        Job("tiny hybrid", "dpo", 512, 50, {}),
        Job("tiny gemma4", "dpo", 512, 50, LORA | {"lora_targets": WORKLOADS["gemma4"].lora_targets}),
        Job("tiny moe", "dpo", 512, 50, LORA | {"router_aux_loss_coef": 0.001}),
    ],
}


def as_pair(example):
    """Its first third becomes the prompt, and each of the others an answer."""
    prompt, *answers = np.array_split(np.resize(example.sequences[0].tokens, max(example.num_tokens, 3)), 3)
    return Example.of(*((np.r_[prompt, each], np.r_[0 * prompt, np.ones(len(each))]) for each in answers))


def loss_batches_of(job, workload):
    for number, whole in enumerate(workload.batches(equal=False)):
        examples = whole[: len(whole) * (number % 3 + 1) // 3] if job.varies else whole
        if job.method == "sft":
            yield LossBatch(examples)
        else:
            pairs = [Preference(as_pair(each), 1).with_columns(0, 0) for each in examples]
            yield LossBatch(pairs, preference_objective(Statistics(1, 1, 1), PreferenceOptions()))


def limit_card(device, size):
    if device.type == "cuda":
        share = min(size / torch.cuda.get_device_properties(device).total_memory, 1.0)
        torch.cuda.set_per_process_memory_fraction(share, device)


def benchmark_of(job, steps, blocks=None):
    """Returns it with the engine's other options."""
    options, shape = dict(job.options), SHAPES[job.model] | ({"num_hidden_layers": blocks} if blocks else {})
    if job.row > 32_768:  # some shapes have no more positions
        shape = shape | {"max_position_embeddings": max(job.row, 131_072)}
    lora = options.pop("lora_r", None), options.pop("lora_targets", ())
    return Benchmark(shape, job.tokens, steps, None if job.row > 1024 else job.row, job.row, *lora), options


def measure(job, steps):
    device, (workload, options) = default_device(), benchmark_of(job, steps)
    empty_cache(device)
    limit_card(device, 2**30 * (job.gib or np.inf))
    engine, loss_batches = random_engine(workload, **options), list(loss_batches_of(job, workload))
    workload = partial(Workload.of_steps, [each.examples for each in loss_batches], per_token=job.method == "sft")
    empty_cache(device)
    autoconfig = AutoConfigurator(engine, workload)
    estimate = autoconfig.choose() or autoconfig.planner.estimate(engine.memory_config)
    limit_card(device, min(estimate.needed_bytes, 2**30 * (job.gib or np.inf)))
    result = time_steps(Steps(engine, loss_batches), range(steps), device)
    planned = {"planned_bytes": estimate.peak_bytes, "planned_milliseconds": 1000 * estimate.step_seconds}
    return job._asdict() | planned | result | engine.memory_config._asdict()


def describe(result):
    peak, planned = (result[key] or np.nan for key in ("peak_allocated_bytes", "planned_bytes"))
    time, expected = result["milliseconds"], result["planned_milliseconds"]
    memory_config = "{micro_batch_tokens} {recompute} {head_scratch_mib}".format_map(result)
    memory = f"{peak / 2**30:.2f} GiB, plan {planned / peak - 1:+.1%}"
    return f"{memory_config}: {memory}; {time:.1f} ms, plan {expected / time - 1:+.1%}"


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
        except Exception as error:  # the other jobs are still worth their time
            results.append(job._asdict() | {"failed": str(error)})
            print(*job, f"failed: {first_line(error)}", flush=True)
        if options.output:
            options.output.write_text(json.dumps(results, indent=2))
    raise SystemExit(any("failed" in result for result in results))


if __name__ == "__main__":
    main()
