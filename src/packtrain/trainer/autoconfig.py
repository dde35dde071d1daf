"""Chooses an engine's memory settings for what its GPU has free: before the first step, and again after an OOM."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import torch

from packtrain.batch import Example
from packtrain.console.terminal import gib
from packtrain.data.workload import Workload, uncut_tokens
from packtrain.distributed.mesh import MeshShape
from packtrain.engine.engine import Engine
from packtrain.errors import UsageError
from packtrain.models.hf.spec import ModelSpec
from packtrain.models.summary import ModelSummary
from packtrain.planner import gpu_memory as readings
from packtrain.planner.gpus import gpu_at
from packtrain.planner.layouts import fastest_layout, on_nodes_of
from packtrain.planner.memory_model import host_bytes, state
from packtrain.planner.oom_report import format_processes, others_on
from packtrain.planner.remedies import remedies
from packtrain.planner.search import Estimate, Planner
from packtrain.planner.task import FrozenTask, MemoryConfig, Task
from packtrain.rank_info import rank_info
from packtrain.trainer.checkpoint.host_copy import memory_beside_copies

logger = logging.getLogger(__name__)

_LEAST_SCRATCH_MIB = 64
_SHARE_OF_HOST = 0.9  # pinned memory cannot be swapped out, and a process over its limit is killed without a save
_DOUBT = 1.05  # a job is refused only if it is over by more than the planner's error


class AutoConfigurator:
    """On the CPU nothing is planned before memory runs out."""

    def __init__(
        self,
        engine: Engine,
        workload: Callable[[], Workload],
        ref_model: str | None = None,
        frozen: Callable[[MeshShape], tuple[FrozenTask, ...]] = lambda _: (),
    ) -> None:
        self.engine, self._workload, self._ref_model = engine, workload, ref_model
        self._frozen = frozen
        self._foreign = 0  # bytes that this process holds for other purposes

    @cached_property
    def planner(self) -> Planner:
        engine, options = self.engine, self.engine.options
        if (source := getattr(engine, "pretrained", None)) is None:
            summary = ModelSummary.of(ModelSpec(engine.model.config), options)
        else:
            summary = ModelSummary.of(source, options).grown(source.added, engine.markers or ())
        reference = None if self._ref_model is None else ModelSummary.of_reference(self._ref_model, options)
        place = gpu_at(engine.device), engine.ranks.mesh, engine.dtype.itemsize
        task = Task(summary, self._workload(), *place, options.fp8, options.master_weights, reference)
        return Planner(self._on(task, engine.ranks.mesh), options)

    def _on(self, task: Task, mesh: MeshShape) -> Task:
        task = task._replace(mesh=mesh, frozen=self._frozen(mesh))
        return task._replace(host_room=host_room(task, min(rank_info().node_size, mesh.size)))

    def choose_layout(self, layouts: Mapping[str, MeshShape]) -> str:
        """Arranges the ranks in the fastest that fits, and returns its name. All call it, before the weights load."""
        engine, ranks = self.engine, self.engine.ranks
        name = next(iter(layouts))
        if len(layouts) > 1 and (usable_bytes := readings.usable_bytes(engine.device)) is not None:
            room = min(ranks.gather(usable_bytes - _allocated(engine.device)))
            tasks = {key: self._on(self.planner.task, mesh) for key, mesh in layouts.items()}
            node_size = rank_info().node_size
            planners = {key: Planner(on_nodes_of(task, node_size), engine.options) for key, task in tasks.items()}
            name = ranks.on_first(lambda: fastest_layout(planners, room))
            self.planner = Planner(tasks[name], engine.options)
        if layouts[name] != ranks.mesh:
            assert not engine.is_loaded
            ranks.arrange(layouts[name])
        if ranks.data.size > 1:
            logger.info("The layout of the %d ranks is --sharding %s.", ranks.size, name)
        return name

    def choose(self) -> Estimate | None:
        """Applies the fastest settings that fit on all ranks, and refuses a job that cannot fit. All ranks call it."""
        engine = self.engine
        if (usable_bytes := readings.usable_bytes(engine.device)) is None:
            return None
        task = self.planner.task
        if (least := min(engine.ranks.gather(task.host_room))) < task.host_room:  # all must choose the same
            self.planner = Planner(task._replace(host_room=least), engine.options)
        planner, ours = self.planner, state(task)["weights"] * engine.is_loaded
        self._foreign = max(_allocated(engine.device) - ours, 0)
        room = min(engine.ranks.gather(usable_bytes - self._foreign))
        if (best := planner.best(room)).needed_bytes > room:
            given, best = best, planner.best(room, override=True)
            self._check(best, room)
            if best.peak_bytes < given.peak_bytes:
                logger.warning(
                    "%s needs %s, and %s are free.", given.memory_config.flags, gib(given.needed_bytes), gib(room)
                )
        if engine.options.recompute == "offload" and (shortage := planner.host_shortage()):
            logger.warning("%s So the memory options are replaced.", shortage)
        logger.info("Planned %s of the %s that are free: %s", gib(best.peak_bytes), gib(room), best.memory_config.flags)
        if pinned := host_bytes(task, best.memory_config):
            logger.info("The blocks' inputs take up to %s of the host's memory.", gib(pinned))
        if hint := planner.hint(best, room):
            logger.info(hint)
        engine.use(best.memory_config)
        return best

    def _check(self, smallest: Estimate, room: int) -> None:
        task = self.planner.task
        certain = smallest.peak_bytes / _DOUBT if task.summary.capabilities.exact_plan else sum(state(task).values())
        if certain > room:
            changes = "; or ".join(each.flags for each in remedies(task, self.engine.options, room))
            raise UsageError(
                f"This job needs at least {gib(smallest.needed_bytes)} on each GPU, and {gib(room)} are free. "
                + "".join(f"{each} " for each in format_processes(others_on(self.engine.device)))
                + "".join(f"{each} " for each in filter(None, [self.planner.host_shortage()]))
                + (f"It would fit with {changes}." if changes else "Choose a smaller model or a larger GPU.")
                + " `packtrain plan` shows what takes the memory."
            )
        if smallest.needed_bytes > room:
            logger.warning("This job may not fit: it needs about %s.", gib(smallest.needed_bytes))

    def smaller(self, examples: Sequence[Example], fullest: int) -> MemoryConfig | None:
        """The settings to try after `examples` ran out of memory, or None if nothing is left to make smaller.

        `fullest` is the tokens in their largest micro-batch, or 0 if none was made yet.
        """
        planner, memory_config = self.planner, self.engine.memory_config
        if (usable_bytes := readings.usable_bytes(self.engine.device)) is not None:
            best = planner.best(room := usable_bytes - self._foreign, override=True)
            best = best._replace(memory_config=best.memory_config._replace(cuda_graphs=memory_config.cuda_graphs))
            is_explained = best.needed_bytes <= room < planner.estimate(memory_config).needed_bytes
            if is_explained and best.memory_config != memory_config:
                return best.memory_config
        # The planner was wrong, or sees no way.
        largest = max((uncut_tokens(each, planner.task.workload.per_token) for each in examples), default=0)
        tokens = min(memory_config.micro_batch_tokens, fullest or sum(each.num_tokens for each in examples))
        has_whole_trees = memory_config.offloads and fullest > largest and tokens > 1  # whose trunks come on top
        if tokens > largest or has_whole_trees:
            return memory_config._replace(micro_batch_tokens=max(tokens // 2, 1))
        if not memory_config.recomputes:
            return memory_config._replace(recompute="blocks")
        if (scratch := planner.task.scratch_bytes(memory_config) >> 20) > _LEAST_SCRATCH_MIB:
            return memory_config._replace(head_scratch_mib=max(min(scratch, 512) // 4, _LEAST_SCRATCH_MIB))
        if planner.task.replays(memory_config):
            return memory_config._replace(cuda_graphs=False)
        if not memory_config.offloads and planner.can_offload(memory_config):
            return memory_config._replace(recompute="offload")
        return None


def _allocated(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def host_room(task: Task, ranks_here: int) -> float:
    """The host memory that each of this machine's ranks may pin for offloading, before any has loaded its model."""
    held = state(task)
    staged = ranks_here * (held["optimizer"] + held["gradients"] * task.itemsize // 4)  # a checkpoint's tensors
    return _SHARE_OF_HOST * memory_beside_copies(staged) / ranks_here
