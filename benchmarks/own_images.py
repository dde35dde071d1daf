"""Times `packtrain sft` and `dpo` on JPEG files for compare.py: a warm epoch, and for DPO a whole reference pass.

Reading and decoding the images is timed. No features are kept from one pass to the next, as in a large corpus.
"""

import json
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

from own_dpo import TrainedError, Watch, figures
from plan import own_options
from setting import DEVICE, EPOCHS, JOB, LONGEST_PAIR, PAIRS_IN_A_STEP, WORKLOAD, serve

import packtrain
from packtrain.methods.dpo import method as recipe
from packtrain.methods.dpo.reference_pass import reference_for
from packtrain.methods.sft.method import Sft
from packtrain.models.vision import features
from packtrain.planner.gpu_memory import empty_cache
from packtrain.tools.bench.timing import seconds


@patch.object(features, "KEPT_BYTES", 0)
def measure(row):
    empty_cache(DEVICE)
    watch, method = Watch(), row["group"]
    inputs, folder = Path(JOB["inputs"]), Path(method, row["name"]).resolve()
    options = {"batch_size": PAIRS_IN_A_STEP, "num_train_epochs": EPOCHS, "max_length": LONGEST_PAIR}
    options |= {"lora_r": WORKLOAD.lora_r, "lora_target_modules": list(WORKLOAD.lora_targets)}
    options |= {"cache_dir": folder / "cache", **own_options(row["name"])}
    watching = (
        watch.from_start_of(Sft) if method == "sft" else patch.object(recipe, "reference_for", watch.reference_for)
    )
    with watching, suppress(TrainedError):
        getattr(packtrain, method)(inputs / "model", inputs / f"{method}.jsonl", folder / "run", **options)

    training, (cold, *warm) = watch.training, (end - start for start, end in pairwise(watch.times))
    steps = map(json.loads, (training.run.path / "metrics.jsonl").read_text().splitlines())
    waits = [step["data_wait_seconds"] for step in steps][training.plan.total // EPOCHS :]  # the last is not logged
    step_seconds = sum(warm) / (training.plan.total // EPOCHS * len(warm))
    found = {
        "share_waiting_for_data": sum(waits) / len(waits) / step_seconds,
        "trained_parameters": sum(each.numel() for each in training.engine.model.parameters() if each.requires_grad),
    }
    if method == "dpo":
        training.options = training.options.model_copy(update={"cache_dir": str(folder / "empty")})
        found["reference_seconds"] = seconds(lambda: reference_for(training), DEVICE)
    return figures(watch, min(warm) + found.get("reference_seconds", 0), cold) | found


if __name__ == "__main__":
    serve(measure)
