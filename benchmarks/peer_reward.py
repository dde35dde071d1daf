"""Times TRL's reward trainer for compare.py: a warm epoch, with fused AdamW and no recomputation.

`grouped` puts pairs of like length in a step. `tight` pads only to the longest side, and not to a multiple of 128.
"""

import json
from contextlib import nullcontext
from pathlib import Path

import datasets
import peer_dpo
import torch
import transformers
from setting import DEVICE, EPOCHS, JOB, LONGEST_PAIR, ON_GPU, PAIRS_IN_A_STEP, serve
from torch.nn.attention import sdpa_kernel
from trainer_clock import Clock
from trl import RewardConfig, RewardTrainer

from packtrain.planner.gpu_memory import peak_memory
from packtrain.tools.bench.generation import WITHOUT_CUDNN

SETTINGS = peer_dpo.SETTINGS | {"tight": {"pad_to_multiple_of": None}}


def measure(row):
    inputs, clock = Path(JOB["inputs"]), Clock()
    pairs = json.loads((inputs / "pairs.json").read_text())
    settings = {key: value for word in row["name"].split("+") for key, value in SETTINGS[word].items()}
    settings |= {"per_device_train_batch_size": PAIRS_IN_A_STEP, "num_train_epochs": EPOCHS, "max_length": LONGEST_PAIR}
    settings["liger_kernel_config"] = {"fused_linear_cross_entropy": False}  # which would look for a language head
    arguments = RewardConfig("run", report_to="none", save_strategy="no", disable_tqdm=True, **settings)
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    model = transformers.Qwen3ForSequenceClassification.from_pretrained(inputs / "model", dtype=dtype, num_labels=1)
    data = datasets.Dataset.from_list(pairs["rows"]).add_column(arguments.length_column_name, pairs["lengths"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(inputs / "model")
    trainer = RewardTrainer(model, arguments, train_dataset=data, processing_class=tokenizer, callbacks=[clock])
    with sdpa_kernel(WITHOUT_CUDNN) if "tight" in row["name"] else nullcontext():  # it builds a plan for each length
        trainer.train()
    speed = len(trainer.train_dataset) / min(clock.epoch_seconds[1:])
    return {
        "milliseconds": 1000 * PAIRS_IN_A_STEP / speed,
        "pairs": len(trainer.train_dataset),
        "pairs_per_second": speed,
        **peak_memory(DEVICE),
    }


if __name__ == "__main__":
    _ = transformers.Qwen3ForSequenceClassification  # imported lazily
    serve(measure)
