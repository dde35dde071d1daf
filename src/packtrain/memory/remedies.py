"""The changes to a job that would make it fit."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from packtrain.batch import Example
from packtrain.config.engine import EngineOptions
from packtrain.data.demand import Extent, blank_example, blank_group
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
    needed_bytes: int  # at least, with the margin


def remedies(task: Task, options: EngineOptions, room: float) -> list[Remedy]:
    """Each change that is enough alone, in its mildest form. If there is none, the pairs that are, and so on."""
    changes = {"LoRA": _lora, "4 bits": _four_bits, "shorter rows": _shorter_rows, "more GPUs": _more_gpus}
    for count in (1, 2, 3):
        found: list[Remedy] = []
        for names in combinations(changes, count):
            name = " and ".join(names)
            if any(each.name == name.replace("4 bits", "LoRA") for each in found):  # 4 bits come on top of LoRA
                continue
            for flags, changed in _combined(task, [changes[each] for each in names]):
                if (needed := Planner(changed, options).least_needed_bytes()) <= room:
                    found.append(Remedy(name, flags, needed))
                    break
        if found:
            return found
    return []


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
    demand = task.demand
    sides = 1 if demand.per_token else max(len(each.sequences) for step in demand.steps for each in step)
    length = 1 << (max(demand.trained.largest, demand.evaluated.largest) // sides - 1).bit_length()
    while (length := length // 2) >= _SHORTEST_ROWS:
        trained, evaluated = (Extent(min(each.largest, length * sides), each.total) for each in demand[1:3])
        steps = [[blank_example(length, sides)]]
        if demand.sampling:  # whose memory follows from a whole step
            steps = [[_shortened(group, length) for group in step] for step in demand.steps]
        trees = demand.trees._replace(trunk=min(demand.trees.trunk, length))
        shorter = demand._replace(steps=steps, trained=trained, evaluated=evaluated, trees=trees)
        yield f"--max-length {length}", task._replace(demand=shorter)


def _shortened(group: Example, length: int) -> Example:
    """The prompt gives way first."""
    written, length = group.runs[-1].length, min(group.longest, length)
    return blank_group(max(length - written, 1), length, len(group.runs))


def _more_gpus(task: Task) -> Iterator[Step]:
    grid, within = task.grid, task.grid.tensor * task.grid.stages
    shards = task.data_ranks if grid.replicas > 1 else 2 * grid.shards
    while shards * within <= _MOST_GPUS and not (task.outline.is_four_bit or task.demand.sampling):
        flags = f"--nproc {shards * within} --sharding full"  # another kind may be set, and only show on more GPUs
        yield flags, task._replace(grid=grid._replace(replicas=1, shards=shards))
        shards *= 2
