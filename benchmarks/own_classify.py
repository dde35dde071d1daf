"""Times `packtrain classify` for compare.py: a warm epoch. Loading, tokenising and saving are not timed."""

import json
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

from labelled import STEPS, texts_in_a_step, write_job
from own_dpo import TrainedError, Watch
from setting import DEVICE, EPOCHS, serve

import packtrain
from packtrain.methods.classify.method import Classify
from packtrain.planner.gpu_memory import empty_cache


def measure(row):
    empty_cache(DEVICE)
    folder, batch_size, watch = Path(row["group"]).resolve(), texts_in_a_step(row), Watch()
    rows = write_job(folder / "model", batch_size)
    options = {"batch_size": batch_size, "num_train_epochs": EPOCHS, "cache_dir": folder / "cache"}
    start = Classify.__init__

    def watched(method, training):
        watch.begin(training)
        start(method, training)

    with patch.object(Classify, "__init__", watched), suppress(TrainedError):
        packtrain.classify(folder / "model", rows, folder / "run", **options)
    _, *warm = (end - begin for begin, end in pairwise(watch.times))
    steps = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    return {
        "milliseconds": 1000 * min(warm) / STEPS,
        "trained_parameters": sum(each.numel() for each in watch.training.engine.model.parameters()),
        "peak_allocated_bytes": max(step["memory/peak_bytes"] for step in steps),
        "peak_reserved_bytes": max(step.get("memory/reserved_bytes", 0) for step in steps),
    }


if __name__ == "__main__":
    serve(measure)
