"""Chooses among replicas, `zero2` and full sharding."""

from collections.abc import Mapping

from packtrain.planner.search import Planner
from packtrain.planner.task import Task

_WORTH_SHARDING = 1.05  # traffic is reckoned from the link's rating, so a small gain may not be there
_BETWEEN_MACHINES = 25  # GB/s for each GPU, as on 200 Gb/s InfiniBand


def fastest_layout(planners: Mapping[str, Planner], room: float) -> str:
    """Of those that fit, the first that is about as fast as any. If none fits, the one that needs least.

    Keeping the user's memory settings counts before speed. FSDP2 is a last resort, since it refuses some models.
    """
    planners = {name: each for name, each in planners.items() if _is_possible(each.task)} or planners
    if len(planners) == 1:
        return next(iter(planners))
    for override in (False, True):
        estimates = {name: each.best(room, override=override) for name, each in planners.items()}
        if seconds := {name: each.step_seconds for name, each in estimates.items() if each.needed_bytes <= room}:
            seconds = {name: each for name, each in seconds.items() if not planners[name].task.is_under_fsdp} or seconds
            return next(name for name in seconds if seconds[name] <= _WORTH_SHARDING * min(seconds.values()))
    return min(estimates, key=lambda name: estimates[name].needed_bytes)


def _is_possible(task: Task) -> bool:
    return task.mesh.shards == 1 or not task.needs_whole_weights


def on_nodes_of(task: Task, node_size: int) -> Task:
    """The task with the link that its data-parallel ranks have, which between machines is a network."""
    if task.mesh.size <= node_size or task.mesh.tensor > 1:  # tensor ranks use the link within a node
        return task
    link = min(task.gpu.link_gigabytes_per_second, _BETWEEN_MACHINES)
    return task._replace(gpu=task.gpu._replace(link_gigabytes_per_second=link))
