"""The memory that the fullest rank allocates at its peak, by part."""

from collections.abc import Callable
from typing import NamedTuple

from packtrain.distributed.pipeline import micro_batch_limit
from packtrain.layers.block import TILE_TOKENS
from packtrain.layers.grouped_linear import dequantised_at_once
from packtrain.layers.offload import pinned_bytes
from packtrain.models.costs import BlockBytes
from packtrain.models.summary import Matmul
from packtrain.ops.divergence import bytes_per_logit
from packtrain.ops.head_plan import TAKES_ALL_FROM, cheapest_plan, sums_in_own_type
from packtrain.planner.task import MemoryConfig, Role, Task
from packtrain.planner.workspace import worst_batch

Parts = dict[str, int]

STATE = ("weights", "gradients", "optimizer")
_WORKSPACE_BYTES = 96 << 20  # cuBLAS takes 32 MiB for each stream and thread that multiplies


class _Stage(NamedTuple):
    blocks: range
    is_first: bool
    is_last: bool
    in_flight: int  # micro-batches whose backward pass is still to come


class _Gathered(NamedTuple):
    """The all-gathered weights and unreduced gradients that FSDP2 holds at each moment."""

    between_units: float = 0
    at_head: float = 0
    in_block: float = 0  # of the backward pass
    at_embeddings: float = 0
    without_gradients: float = 0


def footprint(task: Task, memory_config: MemoryConfig, sampler_bytes: int = 0) -> Parts:
    moments = [_loading(task, memory_config)]
    for stage in _stages(task):
        moments += _rank(task, memory_config, stage).moments(sampler_bytes)
    return {name: round(size) for name, size in max(moments, key=lambda parts: sum(parts.values())).items() if size}


def host_bytes(task: Task, memory_config: MemoryConfig) -> int:
    """The pinned memory in which the fullest rank's offloaded inputs wait."""
    if not memory_config.offloads:
        return 0
    return max(_OffloadingRank(task, memory_config, stage).host_bytes() for stage in _stages(task))


def _stages(task: Task) -> list[_Stage]:
    count = task.mesh.stages
    return [_Stage(blocks, at == 0, at + 1 == count, count - at) for at, blocks in enumerate(task.stage_blocks)]


def _rank(task: Task, memory_config: MemoryConfig, stage: _Stage) -> "_Rank":
    offloads = memory_config.offloads and task.summary.capabilities.offload
    return (_OffloadingRank if offloads else _Rank)(task, memory_config, stage)


def state(task: Task) -> Parts:
    """What a rank holds between steps, on average."""
    parts = _state(task, _Stage(range(task.summary.blocks), True, True, 1))
    return {name: round(size / task.mesh.stages) for name, size in parts.items()}


def _state(task: Task, stage: _Stage) -> dict[str, float]:
    summary, itemsize, share = task.summary, task.itemsize, len(stage.blocks) / task.summary.blocks
    embeddings, head = stage.is_first, stage.is_last and not (summary.is_tied and stage.is_first)
    held = task.matmuls_on_tensor_ranks
    tables = (embeddings + head) * summary.table + embeddings * summary.per_layer_table
    weights = share * (task.matmul_bytes + summary.small * itemsize) + tables * itemsize
    repeated = sum(matmul.trained * count for matmul, count in (held - summary.matmuls).items())
    trained = share * (summary.trained_in_blocks + repeated) + embeddings * summary.trained_in_per_layer_table
    trained += (embeddings * summary.trains_embeddings + head * summary.trains_head) * summary.table
    optimizer = 12 if task.master_weights and task.has_fast_path else 2 * itemsize
    sizes = weights, 4 * trained, optimizer * trained
    return {name: size / (task.mesh.shards * task.mesh.tensor) for name, size in zip(STATE, sizes, strict=True)}


def _loading(task: Task, memory_config: MemoryConfig) -> dict[str, float]:
    """One weight at a time is read whole before it is rounded."""
    sizes = [0.0]
    if task.fp8 or task.summary.is_four_bit:
        rounded = (matmul.size for matmul in task.summary.matmuls if not matmul.is_mxfp4)
        sizes.append(state(task)["weights"] + task.itemsize * max(rounded))
    if task.reference is not None:
        other = task._replace(summary=task.reference)
        scoring = _rank(other, memory_config, _Stage(range(1), True, True, 1)).scoring(
            task.workload.trained.most_tokens
        )
        sizes.append(state(other)["weights"] + scoring)
    return {"loading": max(sizes)}


class _Rank:
    """One rank's memory. Sizes named `per_...` are in bytes for each token."""

    def __init__(self, task: Task, memory_config: MemoryConfig, stage: _Stage) -> None:
        self._task, self._memory_config, self._stage = task, memory_config, stage
        summary, itemsize, tensor = task.summary, task.itemsize, task.mesh.tensor
        self._per_residual = summary.residual_bytes(itemsize)
        recomputes = memory_config.recomputes
        ranks = sum(each.top_k * each.rank * count for each, count in summary.matmuls.items())
        per_lora = ranks / summary.blocks * itemsize
        if task.fp8 and per_lora:  # measured: holes that half-size temporaries leave
            per_lora += 0.6 * self._per_residual
        kept = summary.block_bytes(memory_config.recompute, itemsize, tensor)
        self._per_embedded = summary.embedded_bytes(itemsize)
        self._entry = summary.entry_bytes(itemsize)
        self._per_kept = self._entry.saved + sum(
            kept[index].saved + per_lora * (not recomputes) for index in stage.blocks
        )
        # The router loss's sums enter and leave the blocks, and so does their gradient. Inside, all are in fp32.
        self._per_kept += summary.router_sums * (4 * itemsize + 3 * 4)
        self._per_shared = sum(kept[index].sides for index in stage.blocks)  # that blocks hand to later ones
        self._per_lora = per_lora
        self._running = set(summary.block_bytes("cheap", itemsize, tensor) if recomputes else kept)

    def moments(self, sampler_bytes: int) -> list[dict[str, float]]:
        """The parts at each moment that may be the peak."""
        task, memory_config, stage = self._task, self._memory_config, self._stage
        tokens, residual = self._tokens(task.workload.trained.most_tokens), self._per_residual
        kept = tokens * stage.in_flight * (self._per_kept + residual)
        in_blocks = self._in_blocks(tokens)
        in_head = self._scratch(tokens) * stage.is_last + 2 * tokens * residual
        held = _state(task, stage) | {"workspaces": _WORKSPACE_BYTES}
        evaluation, sampling = self.scoring(task.workload.evaluated.most_tokens), dict[str, float]()
        teaching = self._frozen_pass("teacher", tokens)
        for other in task.frozen:
            held[other.role] = held.get(other.role, 0) + other.is_held * state(task.of_frozen(other))["weights"]
        if task.teacher is not None:
            held["teacher"] += tokens * task.teacher.summary.residual_bytes(task.itemsize)
        if task.workload.sampling:  # the prompts, and then the reward models, run while the cache is held
            held["reference"] = held["weights"] * task.workload.sampling.holds_reference
            sampling["sampling"] = sampler_bytes + max(
                self._prefill_bytes(tokens), self._frozen_pass("reward model", tokens)
            )
        if task.replays(memory_config):  # the graphs' pool is theirs alone, between replays too
            pool = held | {"activations": kept + in_blocks + tokens * (self._per_embedded + residual)}
            per_layer = task.summary.per_layer
            in_fp32 = task.summary.residual_bytes(4) + 4 * per_layer.width * per_layer.has_gradient
            is_larger = self._tokens(task.workload.evaluated.most_tokens) > tokens
            return [
                pool | {"head": in_head},
                pool | {"head": tokens * (2 * self._per_embedded + in_fp32)},
                pool | {"evaluation": evaluation * is_larger},
                pool | sampling,
                pool | {"teacher's pass": teaching},
            ]
        gathered = self._with_per_layer_table(self._gathered(tokens))
        at_embeddings = tokens * (4 * residual + self._entry.saved + self._entry.transient)
        return [
            held | {"activations": kept + tokens * residual, "gathered": gathered.between_units},
            held | {"activations": kept + tokens * residual, "head": in_head, "gathered": gathered.at_head},
            held | {"activations": kept + in_blocks, "gathered": gathered.in_block},
            held | {"activations": at_embeddings, "gathered": gathered.at_embeddings},
            held | {"evaluation": evaluation, "gathered": gathered.without_gradients},
            held | sampling,
            held | {"teacher's pass": teaching},
        ]

    def _frozen_pass(self, role: Role, tokens: int) -> float:
        """The activations of such a model's pass, which ends before the next pass begins."""
        tasks = (self._task.of_frozen(each) for each in self._task.frozen if each.role == role)
        ranks = (_rank(each, self._memory_config, _Stage(range(1), True, True, 1)) for each in tasks)
        return max((each._forward_bytes(tokens) for each in ranks), default=0)

    def _prefill_bytes(self, most_tokens: int) -> float:
        task, steps = self._task, self._task.workload.steps
        prompts = max(sum(each.num_tokens - each.num_scored for each in step) for step in steps)
        sequences = max(sum(len(each.segments) for each in step[:: task.data_ranks]) for step in steps)
        lengths = [task.workload.trained.largest] * sequences
        gathered = task.summary.cache_layout(task.itemsize).gathered_bytes(lengths, most_tokens)
        return self._forward_bytes(min(prompts, most_tokens)) + gathered

    def scoring(self, most_tokens: Callable[[int, int], int]) -> float:
        """The memory of a pass with no gradient, the head included."""
        tokens = self._tokens(most_tokens)
        statistics = self._task.head(tokens).statistics_bytes
        scratch = min(statistics, self._task.scratch_bytes(self._memory_config))
        if tokens and self._task.teacher is not None:
            return max(self._forward_bytes(tokens), self._frozen_pass("teacher", tokens)) + self._scratch(tokens)
        return self._forward_bytes(tokens) + scratch if tokens else 0

    def _tokens(self, most_tokens: Callable[[int, int], int]) -> int:
        task = self._task
        limit = micro_batch_limit(self._memory_config.micro_batch_tokens, task.workload.trained.total, task.mesh)
        if self._memory_config.offloads and task.workload.per_token:
            limit += task.workload.trees.trunk
        return task.padded(most_tokens(limit, task.data_ranks), self._memory_config)

    def _scratch(self, tokens: int) -> int:
        budget, whole = self._task.scratch_bytes(self._memory_config), self._task.head(tokens).whole_bytes
        if self._task.teacher is not None:
            per_logit = bytes_per_logit(is_fused=self._task.has_fast_path)
            return min(budget, tokens * self._task.summary.vocabulary * per_logit)
        return budget if whole >= TAKES_ALL_FROM * budget else whole

    def _unpacked_weights(self) -> float:
        """A weight in 4 bits is unpacked for each use, and one in FP8 is rounded or transposed."""
        task = self._task

        def for_a_weight(matmul: Matmul) -> float:
            if task.in_four_bits(matmul):
                return (
                    task.itemsize * dequantised_at_once(matmul.experts, matmul.size // matmul.experts) / matmul.experts
                )
            # Trained experts are scaled in their own type, and rounded from there.
            return task.in_fp8(matmul) * (1 + task.itemsize * (matmul.is_trained and matmul.experts > 1))

        sizes = (for_a_weight(each) * each.size * each.copies(task.mesh.tensor) for each in task.summary.matmuls)
        return max(sizes, default=0) / task.mesh.tensor

    def _per_transient(self, block: BlockBytes) -> float:
        """FP8 makes a rounded copy, and the reference implementations make a new tensor for each operation."""
        return block.transient + block.largest_transient * (self._task.fp8 + 6 * (not self._task.has_fast_path))

    def _forward_bytes(self, tokens: int) -> float:
        most = max(block.saved + self._per_transient(block) for block in self._running)
        sides = self._entry.sides + self._per_shared
        return (
            tokens * (max(most + sides, self._entry.saved + self._entry.transient) + self._per_lora)
            + self._unpacked_weights()
        )

    def _in_blocks(self, tokens: int) -> float:
        return max(self._backward_bytes(block, tokens) for block in self._running) + self._unpacked_weights()

    def _backward_bytes(self, block: BlockBytes, tokens: int) -> float:
        """What that block's backward pass holds beyond the saved activations."""
        task, recomputes = self._task, self._memory_config.recomputes
        worst = worst_batch(task, self._memory_config, tokens)
        workspace = max((each.workspace_bytes(worst) for each in block.sublayers), default=0) * task.has_fast_path
        # It may fit where a freed activation was. Outside a graph, autograd holds those until the block is done.
        if (recomputes or task.replays(self._memory_config)) and workspace <= tokens * block.largest_saved:
            workspace = 0
        recomputed = recomputes * (block.saved + self._per_lora)
        return (
            tokens * (self._per_transient(block) + recomputed + self._per_shared) + workspace
        )  # with sides' gradients

    def _with_per_layer_table(self, gathered: _Gathered) -> _Gathered:
        """It is a unit of FSDP2's, gathered before the first block and after its backward pass, even if frozen."""
        task, summary, mesh = self._task, self._task.summary, self._task.mesh
        if mesh.shards == 1:
            return gathered
        table = summary.per_layer_table * task.itemsize / mesh.tensor
        gathering = 2 * table + summary.table * task.itemsize / mesh.tensor if table else 0
        # Its gradient is summed in fp32 and rounded, and then copied into fp32 again to be reduced.
        backward = table * (2 + 4 / task.itemsize * summary.per_layer.has_gradient)
        return gathered._replace(
            at_embeddings=gathered.at_embeddings + backward,
            without_gradients=max(gathered.without_gradients, gathering),
        )

    def _gathered(self, tokens: int) -> _Gathered:
        """FSDP2 gathers a unit into a buffer and copies it out. The buffer lasts until the next unit is gathered."""
        task, summary, stage, mesh = self._task, self._task.summary, self._stage, self._task.mesh
        if mesh.shards == 1:
            return _Gathered()
        table = summary.table * task.itemsize / mesh.tensor
        block = task.matmul_bytes / summary.blocks / mesh.tensor
        trained = (each.size * each.copies(mesh.tensor) for each in summary.matmuls.elements() if each.is_trained)
        sizes = sorted(trained, reverse=True)
        reducing = 4 * (1 + 1 / mesh.shards)  # bytes for a weight's whole gradient in fp32, and this rank's part
        under_way = reducing * sum(sizes[:: summary.blocks][:2]) / mesh.tensor
        embeddings, head = table * stage.is_first, table * stage.is_last
        has_rows = summary.added_rows > 0  # under FSDP2, a table gets a whole gradient even for one trained row
        gradient = head * (summary.trains_head or has_rows)
        plan = cheapest_plan(task.head(tokens), task.scratch_bytes(self._memory_config), have_statistics=False)
        summed = gradient * (1 if sums_in_own_type(tokens, plan) else 4 / task.itemsize)
        reduced = gradient * reducing / task.itemsize
        looked_up = embeddings * (summary.trains_embeddings or has_rows) * (1 + 4 / task.itemsize)
        if summary.is_tied:  # it stays gathered, and the head's gradient waits for that of the embeddings
            resident = table + max(table + 2 * block, 3 * block)
            between, in_block = max(resident, 2 * table + summed + gradient), table + gradient + 2 * block + under_way
            return _Gathered(between, table + block + summed, in_block, table + gradient + looked_up, resident)
        resident = max(embeddings + 2 * block, 3 * block, block + 2 * head)
        between = max(resident, 2 * head + summed, block + gradient + max(reduced, head + summed))
        in_block = max(2 * block + gradient * 4 / task.itemsize, block + embeddings) + under_way
        return _Gathered(between, 2 * head + summed, in_block, embeddings + looked_up, resident)


class _OffloadingRank(_Rank):
    """Under `--recompute offload`, the peak is in a block: at one of its tiles, or in its mixer's backward pass."""

    def __init__(self, task: Task, memory_config: MemoryConfig, stage: _Stage) -> None:
        super().__init__(task, memory_config, stage)
        self._parts = task.summary.whole_and_tiled_bytes(task.itemsize, task.mesh.tensor)

    def host_bytes(self) -> int:
        tokens = self._tokens(self._task.workload.trained.most_tokens)
        return self._stage.in_flight * len(self._stage.blocks) * pinned_bytes(tokens * self._per_residual)

    def _in_blocks(self, tokens: int) -> float:
        task, residual = self._task, self._per_residual
        worst = worst_batch(task, self._memory_config, tokens)
        # The prefetched input, the residual between the two parts or its gradient, and the sides' gradients
        per_held = 2 * residual + self._per_lora + self._per_shared + self._entry.sides
        moments = []
        for whole, tiled in self._parts:
            in_mixer = max((each.backward_bytes(worst, tokens, task.itemsize) for each in whole.sublayers), default=0)
            in_mixer += tokens * (self._per_transient(whole) - whole.transient)
            in_tiles = self._tile_bytes(tiled, tokens) + self._tile_sums(tiled)
            moments.append(tokens * (per_held + whole.saved) + max(in_mixer, in_tiles, 2 * tokens * residual))
        return max(moments) + self._unpacked_weights()

    def _forward_bytes(self, tokens: int) -> float:
        moments = [tokens * (self._entry.saved + self._entry.transient)]
        for whole, tiled in self._parts:
            per_held = self._entry.sides + self._per_shared + self._per_lora
            moments.append(tokens * (per_held + whole.saved + self._per_transient(whole)))
            moments.append(tokens * (per_held + 2 * self._per_residual) + self._tile_bytes(tiled, tokens))
        return max(moments) + self._unpacked_weights()

    def _tile_bytes(self, tiled: BlockBytes, tokens: int) -> float:
        return min(tokens, TILE_TOKENS) * (tiled.saved + self._per_transient(tiled))

    def _tile_sums(self, tiled: BlockBytes) -> int:
        """A sharded weight's gradient is summed over the tiles, whole and in fp32, before it is sent."""
        if self._task.mesh.shards == 1 or self._task.summary.is_adapter:
            return 0
        return 4 * sum(linear.weight.numel() for each in tiled.sublayers for linear in each.handwritten_linears)
