"""Times TRL's DPO trainer for compare.py: a warm epoch, with the reference's work for one.

TRL 1.20 cannot train DPO without padding. It has fused AdamW by default, and here recomputes nothing.
`grouped` puts pairs of like length in a step, which changes the steps but spares most of the padding.
`precomputed` scores the reference apart, in large sorted batches.
"""

import json
from functools import partial
from pathlib import Path

import datasets
import torch
import transformers
from setting import DEVICE, EPOCHS, JOB, LONGEST_PAIR, ON_GPU, PAIRS_IN_A_STEP, serve
from trainer_clock import Clock
from transformers.integrations.liger import apply_liger_kernel
from trl import DPOConfig, DPOTrainer

from packtrain.planner.gpu_memory import peak_memory
from packtrain.tools.bench.timing import seconds

if ON_GPU:  # Liger has no CPU kernels
    import liger_kernel.transformers  # noqa: F401 (slow, so before its turn)

SETTINGS = {
    "trl": {"gradient_checkpointing": False, "use_cpu": not ON_GPU, "bf16": ON_GPU},
    "liger": {"use_liger_kernel": ON_GPU},
    "grouped": {"train_sampling_strategy": "group_by_length", "remove_unused_columns": False},
    "precomputed": {"precompute_ref_log_probs": True, "precompute_ref_batch_size": 3 * PAIRS_IN_A_STEP},
}


class Trainer(DPOTrainer):
    reference_seconds = None

    def _precompute_ref_logps(self, *arguments):
        """Twice, to time it warm. A data set in memory gets a new cache file each time."""
        precompute = partial(super()._precompute_ref_logps, *arguments)
        scored = precompute()
        self.reference_seconds = seconds(precompute, DEVICE)
        return scored


def load(folder, arguments):
    model = transformers.Qwen3ForCausalLM.from_pretrained(folder, dtype=torch.bfloat16 if ON_GPU else torch.float32)
    if arguments.use_liger_kernel:  # the trainer would give it to the policy alone, and only once training starts
        apply_liger_kernel(model, {"fused_linear_cross_entropy": False})
    return model


def measure(row):
    inputs, clock = Path(JOB["inputs"]), Clock()
    pairs = json.loads((inputs / "pairs.json").read_text())
    settings = {key: value for word in row["name"].split("+") for key, value in SETTINGS[word].items()}
    settings |= {"per_device_train_batch_size": PAIRS_IN_A_STEP, "num_train_epochs": EPOCHS, "max_length": LONGEST_PAIR}
    arguments = DPOConfig("run", report_to="none", save_strategy="no", disable_tqdm=True, **settings)
    policy = load(inputs / "model", arguments)
    reference = None if arguments.precompute_ref_log_probs else load(inputs / "model", arguments)
    data = datasets.Dataset.from_list(pairs["rows"]).add_column(arguments.length_column_name, pairs["lengths"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(inputs / "model")
    trainer = Trainer(policy, reference, arguments, train_dataset=data, processing_class=tokenizer, callbacks=[clock])
    trainer.train()
    speed = len(trainer.train_dataset) / (min(clock.epoch_seconds[1:]) + (trainer.reference_seconds or 0))
    return {
        "milliseconds": 1000 * PAIRS_IN_A_STEP / speed,
        "pairs": len(trainer.train_dataset),
        "pairs_per_second": speed,
        "reference_seconds": trainer.reference_seconds,
        **peak_memory(DEVICE),
    }


if __name__ == "__main__":
    _ = transformers.Qwen3ForCausalLM  # imported lazily
    serve(measure)
