"""The changes to a job that would make it fit."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from packtrain.config import EngineOptions
from packtrain.data.demand import Demand, Extent, blank_example
from packtrain.memory.outline import Layer
from packtrain.memory.planner import Planner
from packtrain.memory.task import Task

_LORA_RANK = 16
_SHORTEST_ROWS = 512
_MOST_GPUS = 1024

Step = tuple[str, Task]  # the flags, and what they make of the job
Change = Callable[[Task], Iterator[Step]]  # its steps, from the mildest


class Remedy(NamedTuple):
    name: str
    flags: str
    peak_bytes: int


def remedies(task: Task, options: EngineOptions, room: float) -> list[Remedy]:
    """Each change that is enough alone, in its mildest form. If there is none, the pairs that are, and so on."""
    changes = {"LoRA": _lora, "4 bits": _four_bits, "shorter rows": _shorter_rows, "more GPUs": _more_gpus}
    for count in (1, 2):
        found = []
        for names in combinations(changes, count):
            for flags, changed in _combined(task, [changes[name] for name in names]):
                if (peak := _peak_if_it_fits(changed, options, room)) is not None:
                    found.append(Remedy(" and ".join(names), flags, peak))
                    break
        if found:
            return found
    return []


def _peak_if_it_fits(task: Task, options: EngineOptions, room: float) -> int | None:
    planner = Planner(task, options)
    return planner.best(room, override=True).peak_bytes if planner.least_needed_bytes() <= room else None


def _combined(task: Task, changes: list[Change]) -> Iterator[Step]:
    for flags, changed in changes[0](task):
        if len(changes) == 1:
            yield flags, changed
        else:
            yield from ((f"{flags} {more}", further) for more, further in _combined(changed, changes[1:]))


def _lora(task: Task) -> Iterator[Step]:
    if not task.outline.is_adapter:
        layers: Counter[Layer] = Counter()
        for layer, count in task.outline.layers.items():
            rank = _LORA_RANK * layer.is_linear
            size = rank * (layer.parts * layer.inputs + layer.outputs)
            layers[layer._replace(is_trained=False, rank=rank * layer.parts, lora_parameters=size)] += count
        frozen = replace(task.outline, layers=layers, trains_embeddings=False, trains_head=False, is_adapter=True)
        yield f"--lora-r {_LORA_RANK}", task._replace(outline=frozen)


def _four_bits(task: Task) -> Iterator[Step]:
    if not (task.outline.is_four_bit or task.fp8) and task.grid.tensor * task.grid.stages == 1:
        flags, frozen = next(_lora(task), ("", task))
        flags += " --load-in-4bit" + " --sharding replicated" * (task.grid.shards > 1)
        grid = task.grid._replace(replicas=task.data_ranks, shards=1)
        yield flags.strip(), frozen._replace(outline=replace(frozen.outline, is_four_bit=True), grid=grid)


def _shorter_rows(task: Task) -> Iterator[Step]:
    demand, sides = task.demand, 1 if task.demand.per_token else 2
    length = 1 << (max(demand.trained.largest, demand.evaluated.largest) // sides - 1).bit_length()
    while (length := length // 2) >= _SHORTEST_ROWS:
        trained, evaluated = (Extent(min(largest, length * sides), total) for largest, total in demand[1:3])
        shorter = Demand([[blank_example(length, sides)]], trained, evaluated, demand.per_token)
        yield f"--max-length {length}", task._replace(demand=shorter)


def _more_gpus(task: Task) -> Iterator[Step]:
    grid, within = task.grid, task.grid.tensor * task.grid.stages
    shards = task.data_ranks if grid.replicas > 1 else 2 * grid.shards
    while shards * within <= _MOST_GPUS and not task.outline.is_four_bit:
        flags = f"--nproc {shards * within}" + " --sharding full" * (grid.replicas > 1)
        yield flags, task._replace(grid=grid._replace(replicas=1, shards=shards))
        shards *= 2
