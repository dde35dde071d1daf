"""Times an agent's episodes on Qwen3-4B's shape: sampling them, sampling with tools that sleep, and training on them.

Each of 8 tasks has 8 episodes: a prompt of 2,000 tokens, then 8 turns of 64 sampled tokens, with 400 tokens of tool
output between them. Weights and tokens are random. Each part prints one JSON line.
"""

import argparse
import json
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from packtrain import Example, Sampler
from packtrain.engine.device import default_device, device_name
from packtrain.planner.gpu_memory import empty_cache, peak_memory, reset_peak_memory
from packtrain.tools.bench import shapes
from packtrain.tools.bench.generation import sampling_engine
from packtrain.tools.bench.step import random_engine, time_engine
from packtrain.tools.bench.workloads import WORKLOADS

_TOKENS = 1000  # ids are drawn from so many
_GROUPS_IN_A_STEP, _STEPS = 2, 2


class Sizes(NamedTuple):
    tasks: int
    samples: int
    prompt: int
    turns: int
    sampled: int  # in a turn
    tool_output: int
    longest_sleep: float

    @property
    def length(self):
        return self.prompt + self.turns * (self.sampled + self.tool_output) - self.tool_output


FULL, TINY = Sizes(8, 8, 2000, 8, 64, 400, 1.0), Sizes(2, 2, 40, 3, 4, 10, 0.05)


def play(sampler, sizes, sleeps):
    """The seconds that all episodes take. `sleeps` is [episodes, turns - 1], or None for tools that answer at once."""
    generator = np.random.default_rng(0)
    prompts = generator.integers(_TOKENS, size=(sizes.tasks, sizes.prompt)).repeat(sizes.samples, 0)
    outputs = generator.integers(_TOKENS, size=(len(prompts), sizes.turns - 1, sizes.tool_output)).tolist()
    histories, turns = prompts.tolist(), [0] * len(prompts)
    ready, asked, calls = list(range(len(prompts))), {}, {}
    started = time.perf_counter()
    with sampler.caching(), ThreadPoolExecutor(len(prompts)) as tools:
        while ready or asked or calls:
            asked |= {sampler.add(histories[at], max_new_tokens=sizes.sampled, ignore_eos=True): at for at in ready}
            ready = []
            for completion in sampler.step():
                at = asked.pop(completion.request)
                histories[at] += completion.token_ids
                if (turn := turns[at]) < sizes.turns - 1:
                    histories[at] += outputs[at][turn]
                    turns[at] += 1
                    if sleeps is None:
                        ready.append(at)
                    else:
                        calls[tools.submit(time.sleep, sleeps[at, turn])] = at
            ready += map(calls.pop, wait(calls, 0 if asked else None, FIRST_COMPLETED).done if calls else ())
    seconds = time.perf_counter() - started
    if {len(each) for each in histories} != {sizes.length}:
        raise RuntimeError("Some episodes were cut short, so their time would mean nothing.")
    return seconds


def sampling(workload, sizes):
    engine = sampling_engine(workload)
    sampler = Sampler(engine)
    sleeps = np.random.default_rng(1).uniform(0, sizes.longest_sleep, (sizes.tasks * sizes.samples, sizes.turns - 1))
    warm_up = play(sampler, sizes, sleeps)  # which meets batches of all sizes, and captures their CUDA graphs
    reset_peak_memory(engine.device)
    plain, sleeping = play(sampler, sizes, None), play(sampler, sizes, sleeps)
    slowest = sleeps.sum(1).max()
    return {
        "seconds": plain,
        "seconds_with_sleeps": sleeping,
        "slowest_episodes_sleep": slowest,
        "share_of_that_added": (sleeping - plain) / slowest,
        "warm_up_seconds": warm_up,
        **peak_memory(engine.device),
    }


def training(workload, sizes):
    """With LoRA. A group is one tree, and only its sampled tokens are scored."""
    generator = np.random.default_rng(0)
    after_prompt = np.arange(sizes.length) - sizes.prompt
    weights = (after_prompt >= 0) & (after_prompt % (sizes.sampled + sizes.tool_output) < sizes.sampled)

    def group():
        tokens = generator.integers(_TOKENS, size=(sizes.samples, sizes.length))
        tokens[:, : sizes.prompt] = tokens[0, : sizes.prompt]
        return Example.of(*((each, weights) for each in tokens))

    steps = [[group() for _ in range(_GROUPS_IN_A_STEP)] for _ in range(_STEPS)]
    engine = random_engine(replace(workload, lora_r=16), max_length=sizes.length)
    return time_engine(engine, steps, passes=1)


def main():
    parts = {"sampling": sampling, "training": training}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument(
        "--model", help="a name, a folder or a config.json, whose shape is taken in place of Qwen3-4B's"
    )
    parser.add_argument("--tiny", action="store_true", help="a tiny model and short episodes, to try the script")
    options = parser.parse_args()
    sizes, shape = (TINY, shapes.TINY) if options.tiny else (FULL, shapes.QWEN3_4B)
    workload = replace(WORKLOADS["notebook"], shape=shape, generated=(sizes.length, 0))
    if options.model:
        workload = workload.shaped_like(options.model)
    for name in options.parts:
        result = parts[name](workload, sizes)
        print(json.dumps({"part": name, "device": device_name(default_device()), **result}), flush=True)
        empty_cache(default_device())


if __name__ == "__main__":
    main()
