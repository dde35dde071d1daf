"""Times TRL's GRPO trainer without vLLM for compare.py: the faster of two steps after the first.

It has fused AdamW and recomputes nothing. `flash` keeps its attention off cuDNN, and `continuous` samples with
transformers' continuous batching.
"""

import json
import time
from contextlib import nullcontext
from pathlib import Path

import datasets
import numpy as np
import torch
import transformers
from setting import COMPLETIONS_IN_A_STEP, DEVICE, GROUP, JOB, NEW_TOKENS, ON_GPU, length_reward, serve
from torch.nn.attention import sdpa_kernel
from trl import GRPOConfig, GRPOTrainer

from packtrain.planner.gpu_memory import peak_memory
from packtrain.tools.bench.generation import WITHOUT_CUDNN

SETTINGS = {
    "trl": {"gradient_checkpointing": False, "use_cpu": not ON_GPU, "bf16": ON_GPU},
    "flash": {},
    "continuous": {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"block_size": 32, "num_blocks": 2048, "max_batch_tokens": 2048},
    },
}


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        torch.get_device_module(DEVICE).synchronize()
        self.times.append(time.perf_counter())


def measure(row):
    inputs, clock = Path(JOB["inputs"]), Clock()
    settings = {key: value for word in row["name"].split("+") for key, value in SETTINGS[word].items()}
    settings |= {"per_device_train_batch_size": COMPLETIONS_IN_A_STEP, "num_generations": GROUP, "max_steps": 3}
    settings |= {"max_completion_length": NEW_TOKENS, "logging_steps": 1}
    arguments = GRPOConfig("run", report_to="none", save_strategy="no", disable_tqdm=True, **settings)
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    model = transformers.Qwen3ForCausalLM.from_pretrained(inputs / "model", dtype=dtype)
    data = datasets.Dataset.from_list(json.loads((inputs / "prompts.json").read_text()))
    tokenizer = transformers.AutoTokenizer.from_pretrained(inputs / "model")
    trainer = GRPOTrainer(model, length_reward, arguments, data, processing_class=tokenizer, callbacks=[clock])
    with sdpa_kernel(WITHOUT_CUDNN) if "flash" in row["name"] else nullcontext():
        trainer.train()
    lengths = [step["completions/mean_length"] for step in trainer.state.log_history[:3]]
    generated = COMPLETIONS_IN_A_STEP * np.mean(lengths)
    return {"milliseconds": 1000 * np.diff(clock.times).min(), "generated_tokens": generated, **peak_memory(DEVICE)}


if __name__ == "__main__":
    _ = transformers.Qwen3ForCausalLM  # imported lazily
    serve(measure)
