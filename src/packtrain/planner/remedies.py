"""The changes to a job that would make it fit."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from packtrain.batch import Example
from packtrain.config.engine import EngineOptions
from packtrain.data.workload import Extent, blank_example, blank_group
from packtrain.planner.search import Planner
from packtrain.planner.task import Task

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
    if options.share_weights is not None:  # which takes only replicas, with unquantised weights
        del changes["4 bits"], changes["more GPUs"]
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
    if not task.summary.is_adapter:
        yield f"--lora-r {_LORA_RANK}", task._replace(summary=task.summary.with_lora(_LORA_RANK))


def _four_bits(task: Task) -> Iterator[Step]:
    if not (task.summary.is_four_bit or task.fp8) and task.mesh.tensor * task.mesh.stages == 1:
        flags, frozen = next(_lora(task), ("", task))
        flags += " --load-in-4bit" + " --sharding replicated" * (task.mesh.shards > 1)
        mesh = task.mesh._replace(replicas=task.data_ranks, shards=1, zero2=1)
        yield flags.strip(), frozen._replace(summary=replace(frozen.summary, is_four_bit=True), mesh=mesh)


def _shorter_rows(task: Task) -> Iterator[Step]:
    workload = task.workload
    sides = 1 if workload.per_token else max(len(each.sequences) for step in workload.steps for each in step)
    length = 1 << (max(workload.trained.largest, workload.evaluated.largest) // sides - 1).bit_length()
    while (length := length // 2) >= _SHORTEST_ROWS:
        trained, evaluated = (Extent(min(each.largest, length * sides), each.total) for each in workload[1:3])
        steps = [[blank_example(length, sides)]]
        if workload.sampling:  # whose memory follows from a whole step
            steps = [[_shortened(group, length) for group in step] for step in workload.steps]
        trees = workload.trees._replace(trunk=min(workload.trees.trunk, length))
        shorter = workload._replace(steps=steps, trained=trained, evaluated=evaluated, trees=trees)
        yield f"--max-length {length}", task._replace(workload=shorter)


def _shortened(group: Example, length: int) -> Example:
    """The prompt gives way first."""
    written, length = group.segments[-1].length, min(group.longest, length)
    return blank_group(max(length - written, 1), length, len(group.segments))


def _more_gpus(task: Task) -> Iterator[Step]:
    mesh, within = task.mesh, task.mesh.tensor * task.mesh.stages
    name, dimension = ("zero2", "zero2") if task.needs_whole_weights else ("full", "shards")
    size = task.data_ranks * (2 if getattr(mesh, dimension) == task.data_ranks else 1)
    while size * within <= _MOST_GPUS and not task.summary.is_four_bit:
        flags = f"--nproc {size * within} --sharding {name}"  # another kind may be set, and only show on more GPUs
        yield flags, task._replace(mesh=mesh._replace(**{"replicas": 1, "shards": 1, "zero2": 1, dimension: size}))
        size *= 2
