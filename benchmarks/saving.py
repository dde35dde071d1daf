"""Measures how long a checkpoint holds training up, when it is written in the background and when it is not."""

import argparse
import json
import statistics
import tempfile
from itertools import cycle
from pathlib import Path

from random_model import save_random_model

from packtrain.engine.device import device_name
from packtrain.engine.engine import Engine
from packtrain.storage.checkpoint_state import Position
from packtrain.tools.bench.step import Steps
from packtrain.tools.bench.timing import seconds
from packtrain.tools.bench.workloads import WORKLOADS
from packtrain.trainer.checkpoint.saver import Retention, Saver
from packtrain.trainer.logging.events import Events
from packtrain.trainer.logging.metrics import MetricsFile
from packtrain.trainer.method import LossBatch
from packtrain.trainer.run_dir.outputs.folder import FolderOutput


def measure(scratch, name, saves):
    save_random_model(scratch / "model", name)
    engine, batches = Engine(scratch / "model", lora_r=WORKLOADS[name].lora_r), WORKLOADS[name].batches(equal=True)
    (run := scratch / "run").mkdir()
    MetricsFile(run, 0)
    saver, steps = Saver(engine, FolderOutput(run), 0, Events()), Steps(engine, list(map(LossBatch, batches)))
    numbers = cycle(range(len(batches)))

    def step():
        return seconds(lambda: steps(next(numbers)), engine.device)

    def save(number, *, in_background):
        return seconds(
            lambda: saver.save(Position(number), keep=Retention(1), state={}, in_background=in_background),
            engine.device,
        )

    for _ in batches:  # compiles and captures
        step()
    usual, rows = statistics.median(step() for _ in batches), []
    for number in range(1, saves + 1):
        stall, beside = save(number, in_background=True), []
        while saver.saved_step < number and not saver.has_failed:
            beside.append(step())
        saver.wait()
        lost = stall + sum(beside) - usual * len(beside)
        rows.append({"stall_seconds": stall, "writing_seconds": sum(beside), "steps_meanwhile": len(beside)})
        rows[-1] |= {"slowest_step_seconds": max(beside, default=None), "lost_seconds": lost}
    return {
        "workload": name,
        "device": device_name(engine.device),
        "checkpoint_bytes": sum(file.stat().st_size for file in run.glob("checkpoint-*/*")),
        "step_seconds": usual,
        "in_background": rows,
        "in_foreground_seconds": save(saves + 1, in_background=False),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="lost_seconds adds the steps' slowdown to the stall.")
    add = parser.add_argument
    add("--workload", choices=WORKLOADS, default="notebook", help="tiny tries the script on a CPU")
    add("--saves", type=int, default=3)
    add("--folder", type=Path, help="on the disk to measure, with room for the model and two checkpoints")
    add("--output", type=Path, help="a JSON file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        print(report := json.dumps(measure(Path(folder), options.workload, options.saves), indent=2))
    if options.output:
        options.output.write_text(report)


if __name__ == "__main__":
    main()
