"""Takes a card's path through steps on changing batches, and prints which kernels each step had to compile.

Run as `python -m tests.support.compile_steps`, in a process without Triton's interpreter.
"""

import json
from dataclasses import replace

import torch

from packtrain.bench.step import random_engine
from packtrain.bench.workloads import WORKLOADS
from packtrain.kernels import backend
from tests.support import tiny
from tests.support.compile_kernels import compile_only

STEPS = [[100, 90], [256], [17], [2], [512, 33, 1, 2, 64], [3] * 70, [1000, 25], [129]]

if __name__ == "__main__":
    kernels = compile_only(90)
    backend.is_tuned = lambda device, dtype: dtype == torch.bfloat16
    for lora_r in (None, 16):
        workload = replace(WORKLOADS["tiny"], lora_r=lora_r)
        engine = random_engine(workload, dtype="bfloat16", micro_batch_tokens=512, cuda_graphs=False)
        new = []
        for lengths in [[400, 400], *STEPS]:
            before = len(kernels)
            engine.forward_backward(tiny.documents(lengths))
            new.append([each.name for each in list(kernels.values())[before:]])
        print(json.dumps(new))
