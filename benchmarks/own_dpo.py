"""Times `packtrain dpo` for compare.py: an epoch and a whole reference pass, first cold and then warm.

Loading, tokenising and saving are not timed, as for TRL.
"""

import json
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import torch
from plan import own_options
from setting import DEVICE, EPOCHS, JOB, LONGEST_PAIR, PAIRS_IN_A_STEP, serve

import packtrain
from packtrain.data.corpus import summary_of
from packtrain.methods.dpo import method as recipe
from packtrain.methods.dpo.reference_pass import reference_for
from packtrain.planner.gpu_memory import empty_cache
from packtrain.tools.bench.timing import seconds


class TrainedError(Exception):
    """Ends the run before it saves."""


class Watch:
    """Notes when the real command has loaded its model, and when it ends each epoch."""

    def __init__(self):
        self.times, self.losses = [], []

    def begin(self, training):
        self.training, self._step = training, training.engine.step
        training.engine.step = self.step
        _ = training.engine.model
        self._note_time()

    def from_start_of(self, method_class):
        """A context in which it begins once such a method has been made."""
        make = method_class.__init__

        def watched(method, training):
            make(method, training)
            self.begin(training)

        return patch.object(method_class, "__init__", watched)

    def reference_for(self, training):
        self.begin(training)
        return reference_for(training)

    def step(self, *arguments, **options):
        metrics, epoch = self._step(*arguments, **options), self.training.plan.total // EPOCHS
        if "skipped" in metrics:
            raise RuntimeError("A step was not finite, so its time would mean nothing.")
        self.losses.append(metrics["loss"])
        if len(self.losses) % epoch == 0:
            self._note_time()
            if len(self.losses) == EPOCHS * epoch:
                raise TrainedError
        return metrics

    def _note_time(self):
        torch.get_device_module(DEVICE).synchronize()
        self.times.append(time.perf_counter())


def arguments_for(row):
    """The model, the data and the run folder, and then the options."""
    empty_cache(DEVICE)
    inputs, folder = Path(JOB["inputs"]), Path(row["name"]).resolve()
    rows = json.loads((inputs / "pairs.json").read_text())["rows"]
    options = {"batch_size": PAIRS_IN_A_STEP, "num_train_epochs": EPOCHS, "max_length": LONGEST_PAIR}
    options |= {"cache_dir": folder / "cache", **own_options(row["name"])}
    return (inputs / "model", rows, folder / "run"), options


def figures(watch, warm_seconds, cold_seconds):
    data = summary_of(watch.training.data.prepared)
    steps = [json.loads(line) for line in (watch.training.run.path / "metrics.jsonl").read_text().splitlines()]
    speed = data["rows_kept"] / warm_seconds
    return {
        "milliseconds": 1000 * PAIRS_IN_A_STEP / speed,
        "pairs": data["rows_kept"],
        "pairs_per_second": speed,
        "cold_pairs_per_second": data["rows_kept"] / cold_seconds,
        "share_of_tokens_saved": data["shared_tokens"] / (data["shared_tokens"] + data["tokens"]),
        "first_loss": float(watch.losses[0]),
        "peak_allocated_bytes": max(step["memory/peak_bytes"] for step in steps),
        "peak_reserved_bytes": max(step.get("memory/reserved_bytes", 0) for step in steps),
    }


def measure(row):
    watch, (places, options) = Watch(), arguments_for(row)
    with patch.object(recipe, "reference_for", watch.reference_for), suppress(TrainedError):
        packtrain.dpo(*places, **options)
    training, (cold, *warm) = watch.training, (end - start for start, end in pairwise(watch.times))
    training.options = training.options.model_copy(update={"cache_dir": str(options["cache_dir"].with_name("empty"))})
    reference = seconds(lambda: reference_for(training), DEVICE)
    return figures(watch, min(warm) + reference, cold) | {"reference_seconds": reference}


if __name__ == "__main__":
    serve(measure)
