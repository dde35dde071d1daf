"""Runs `packtrain sft` on the notebook model with too little memory, and compares its losses with an undisturbed run's.

The allocator's limit stands in for a smaller GPU, and lowering it takes memory away in mid-run. With --rival a second
process takes what is free instead, which leaves CUDA itself short too.
"""

import argparse
import json
import multiprocessing
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from planning import limit_card
from random_model import save_random_model

import packtrain
from packtrain.engine.device import default_device, device_name
from packtrain.engine.engine import Engine
from packtrain.engine.gradients import Gradients
from packtrain.layers.cuda_graphs import Graphs
from packtrain.layers.heads import LanguageModelHead
from packtrain.models.decoder import Decoder
from packtrain.planner.gpu_memory import empty_cache
from packtrain.planner.search import CONTEXT_BYTES
from packtrain.tools.bench.workloads import WORKLOADS

STEPS, LEFT_GIB = 8, 9
MOMENTS = {  # before which call of what
    "before the first step": (Engine, "forward_backward", 1),
    "in the first capture": (Graphs, "_capture", 1),
    "in a later capture": (Graphs, "_capture", 2),
    "in a forward pass": (Decoder, "forward", 4),
    "at the head": (LanguageModelHead, "forward", 6),
    "in a backward pass": (torch.Tensor, "backward", 5),
    "before an update": (Gradients, "finish", 3),
    "while packing ahead": (Engine, "pack", 6),
    "in the first evaluation": (Engine, "evaluate", 1),
    "in the last evaluation": (Engine, "evaluate", 2),
}
CASES = [*(f"{gib} GiB" for gib in (24, 12, 8)), *MOMENTS]


def rows(workload, steps):
    """Each token follows from the one before, so that the loss falls."""
    generator, lengths = np.random.default_rng(0), replace(WORKLOADS[workload], steps=steps).lengths(equal=False)
    return [
        {"input_ids": ((generator.integers(64) + np.arange(max(n, 2))) % 64 + 20).tolist()} for s in lengths for n in s
    ]


def hold(left, held=[]):  # noqa: B006 (it lasts as long as the rival)
    """Runs in the rival, which takes all but `left` bytes of what is free."""
    held.clear()
    torch.cuda.empty_cache()
    if (size := torch.cuda.mem_get_info()[0] - left) > 0:
        held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))


def taking_memory(owner, name, number, rival):
    original, calls = getattr(owner, name), count(1)

    def call(*arguments, **keywords):
        if next(calls) == number:
            torch.cuda.empty_cache()
            if rival:
                rival.submit(hold, max((LEFT_GIB << 30) - torch.cuda.memory_reserved(), 16 << 20)).result()
            else:
                limit_card(default_device(), LEFT_GIB << 30)
        return original(*arguments, **keywords)

    return patch.object(owner, name, call)


def run(scratch, workload, case, rival):
    device, folder = default_device(), scratch / "run"
    if rival:
        rival.submit(hold, np.inf).result()
    limit_card(device, (int(case.split()[0]) << 30) - CONTEXT_BYTES if case.endswith("GiB") else np.inf)
    empty_cache(device)
    options = {"batch_tokens": WORKLOADS[workload].tokens, "max_steps": STEPS, "learning_rate": 2e-5}
    options |= {"eval_data": rows(workload, 2), "eval_steps": STEPS // 2, "cache_dir": scratch / "cache"}
    with taking_memory(*MOMENTS[case], rival) if case in MOMENTS else nullcontext():
        packtrain.sft(scratch / "model", rows(workload, 24), folder, **options)
    metrics, events = (
        [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]
        for name in ("metrics", "events")
    )
    plan = json.loads((folder / "run.json").read_text())["plan"]
    shutil.rmtree(folder)
    return {
        "losses": [line[key] for line in metrics for key in ("loss", "eval_loss") if key in line],
        "plan": plan,
        "peak_bytes": max(line["memory/peak_bytes"] for line in metrics),
        "recoveries": [event["message"] for event in events if event["kind"] == "out_of_memory"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", type=int, choices=range(len(CASES)), default=range(len(CASES)))
    parser.add_argument("--workload", choices=["notebook", "tiny"], default="notebook", help="tiny is for a CPU")
    parser.add_argument("--rival", action="store_true", help="needs a GPU of its own")
    options = parser.parse_args()
    second = ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) if options.rival else nullcontext()
    with tempfile.TemporaryDirectory() as folder, second as rival:
        save_random_model(Path(folder, "model"), options.workload)
        expected = run(Path(folder), options.workload, "undisturbed", rival)
        print(json.dumps({"device": device_name(default_device()), **expected}), flush=True)
        for case in (CASES[number] for number in options.cases):
            found = run(Path(folder), options.workload, case, rival)
            gap = np.abs(np.divide(found.pop("losses"), expected["losses"]) - 1).max()
            print(json.dumps({"case": case, "largest_gap": gap, **found}), flush=True)


if __name__ == "__main__":
    main()
