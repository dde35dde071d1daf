"""Times `packtrain grpo` for compare.py: the mean of its steps after the first. Loading and saving are left out."""

import json
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
from plan import own_options
from setting import COMPLETIONS_IN_A_STEP, DEVICE, GROUP, JOB, NEW_TOKENS, length_reward, serve

import packtrain
from packtrain.planner.gpu_memory import empty_cache
from packtrain.trainer.state import RunState

STEPS = 11


class TrainedError(Exception):
    """Ends the run before it saves."""


def measure(row):
    empty_cache(DEVICE)
    inputs, folder, times = Path(JOB["inputs"]), Path(row["name"]).resolve(), []

    def end_step(*_, **__):
        times.append(time.perf_counter())
        if len(times) == STEPS:
            raise TrainedError

    options = {"batch_size": COMPLETIONS_IN_A_STEP, "num_generations": GROUP, "max_completion_length": NEW_TOKENS}
    options |= {"max_steps": STEPS, "ignore_eos": True, "reward": length_reward, **own_options(row["name"])}
    with patch.object(RunState, "end_step", end_step), suppress(TrainedError):
        packtrain.grpo(inputs / "model", json.loads((inputs / "prompts.json").read_text()), folder, **options)
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    plan = json.loads((folder / "run.json").read_text())["plan"]
    return {
        "milliseconds": 1000 * np.diff(times).mean(),
        "generated_tokens": COMPLETIONS_IN_A_STEP * np.mean([step["completions/mean_length"] for step in steps]),
        "sampling_seconds": np.mean([step["sampling/seconds"] for step in steps[1:]]),
        "logprob_gap": np.mean([step["sampling/sampling_logp_difference/mean"] for step in steps]),
        "first_step_seconds": steps[0]["num_tokens"] / steps[0]["tokens_per_second"],
        "peak_allocated_bytes": max(step["memory/peak_bytes"] for step in steps),
        "peak_reserved_bytes": max(step.get("memory/reserved_bytes", 0) for step in steps),
        "plan": plan,
    }


if __name__ == "__main__":
    serve(measure)
