"""Takes a GPU's path through steps on changing batches, and prints which kernels each step had to compile.

Run as `python -m tests.support.compile_steps`, in a process without Triton's interpreter.
"""

import json
from dataclasses import replace

import torch

from packtrain.ops import backend
from packtrain.tools.bench.step import random_engine
from packtrain.tools.bench.workloads import WORKLOADS
from tests.support import tiny
from tests.support.compile_kernels import compile_only

STEPS = [[100, 90], [256], [17], [2], [512, 33, 1, 2, 64], [3] * 70, [1000, 25], [129]]
GEMMA = {"hidden_size": 64, "num_attention_heads": 2, "global_head_dim": 512, "hidden_size_per_layer_input": 16}
QWEN = {"hidden_size": 64, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
MIXTURE = {"hidden_size": 64, "num_local_experts": 128, "num_experts_per_tok": 128}  # as many rows as in padded batches

if __name__ == "__main__":
    kernels = compile_only(90)
    backend.has_fast_path = lambda device, dtype: dtype == torch.bfloat16
    others = [
        tiny.config("gemma4_text", **GEMMA),
        tiny.config("qwen3_5_text", **QWEN),
        tiny.config("gpt_oss", **MIXTURE),
    ]
    for changes in ({}, {"lora_r": 16}, *({"shape": each.to_dict()} for each in others)):
        workload = replace(WORKLOADS["tiny"], **changes)
        engine = random_engine(workload, dtype="bfloat16", micro_batch_tokens=512, cuda_graphs=False)
        new = []
        for lengths in [[400, 400], *STEPS]:
            before = len(kernels)
            engine.forward_backward(tiny.documents(lengths))
            new.append([each.name for each in list(kernels.values())[before:]])
        print(json.dumps(new))
