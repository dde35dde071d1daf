"""The memory that the fullest rank allocates at its peak, by part."""

import math
from collections.abc import Callable
from typing import NamedTuple

from packtrain.distributed import buckets
from packtrain.distributed.pipeline import micro_batch_limit
from packtrain.layers.grouped_linear import dequantised_at_once
from packtrain.layers.offload import pinned_bytes
from packtrain.layers.tiling import TILE_TOKENS
from packtrain.models.costs import BlockBytes
from packtrain.models.summary import Matmul
from packtrain.models.vision.features import KEPT_BYTES
from packtrain.ops.divergence import bytes_per_logit
from packtrain.ops.head_plan import TAKES_ALL_FROM
from packtrain.planner.task import MemoryConfig, Role, Task
from packtrain.planner.workspace import worst_batch

Parts = dict[str, int]

STATE = ("weights", "gradients", "optimizer")
_WORKSPACE_BYTES = 96 << 20  # cuBLAS takes 32 MiB for each stream and thread that multiplies
_SMALL_PREFILL = 1024  # tokens; the sampler halves its prefills until they fit


class _Stage(NamedTuple):
    blocks: range
    is_first: bool
    is_last: bool
    in_flight: int  # micro-batches whose backward pass is still to come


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
    sizes = weights, 4 * trained / task.mesh.zero2, optimizer * trained / task.mesh.zero2
    return {name: size / (task.mesh.shards * task.mesh.tensor) for name, size in zip(STATE, sizes, strict=True)}


def _exchanged(task: Task, stage: _Stage, *, trains: bool = True) -> float:
    """The whole weights and gradients that pass between ranks. `distributed/sharding.py` lays out their slots."""
    summary, mesh, itemsize = task.summary, task.mesh, task.itemsize
    if mesh.shards * mesh.zero2 == 1:
        return 0
    in_block = sum(each.trained * count for each, count in task.matmuls_on_tensor_ranks.items()) / summary.blocks
    block_bytes = task.matmul_bytes / summary.blocks * (mesh.shards > 1)
    table = summary.table * (itemsize * (mesh.shards > 1))
    embeddings, head = (
        table + 4 * summary.table * each * trains for each in (summary.trains_embeddings, summary.trains_head)
    )
    if task.is_under_fsdp:  # the ends stay gathered, with their gradients in two types, and blocks are copied out
        ends = (embeddings + head * (not summary.is_tied)) * (1.3 if trains else 1)
        return ends + 3 * block_bytes + (4 + itemsize) * in_block * trains
    if not summary.capabilities.model_parallel:  # autograd's whole gradients wait for the end of the pass
        largest = min(max(summary.table * summary.trains_head, buckets.BUCKET_ELEMENTS), summary.trained)
        return trains * (itemsize * summary.trained + 2 * 4 * largest)
    elements = max(block_bytes / itemsize, in_block, 1) / mesh.tensor
    blocks = min(math.ceil(buckets.BUCKET_ELEMENTS / elements), len(stage.blocks))
    bucket = blocks * (block_bytes + 4 * in_block * trains)
    per_layer = summary.per_layer_table * (itemsize * (mesh.shards > 1) + 4 * summary.per_layer.is_trained * trains)
    resident = head * summary.is_tied * stage.is_last
    ends = max(stage.is_first * (embeddings * (not resident) + per_layer), stage.is_last * head * (not resident))
    return (bucket + max(bucket * (blocks < len(stage.blocks)), ends) + resident) / mesh.tensor


def _tower(task: Task, *, trains: bool = True) -> float:
    """A vision tower's whole weights, with its gradients and optimizer state, or if it is frozen the kept features."""
    tower, mesh, itemsize = task.tower, task.mesh, task.itemsize
    if not (tower.trained and trains):
        return tower.parameters * itemsize + KEPT_BYTES * (tower.parameters > 0)
    ranks, optimizer = mesh.shards * mesh.zero2, 12 if task.master_weights and task.has_fast_path else 2 * itemsize
    # When it is sharded, it has a whole gradient and whole weights beside its shards. Autograd has a gradient too.
    weights = tower.parameters * itemsize * (1 + (mesh.shards > 1) / mesh.shards)
    return weights + tower.trained * ((4 + optimizer) / ranks + 4 * (ranks > 1) + itemsize)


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
        whole = _Stage(range(other.summary.blocks), True, True, 1)
        sizes.append(
            state(other)["weights"] + _exchanged(other, whole, trains=False) + scoring + _tower(other, trains=False)
        )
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
        held = _state(task, stage) | {"workspaces": _WORKSPACE_BYTES, "gathered": _exchanged(task, stage)}
        evaluation, sampling = self.scoring(task.workload.evaluated.most_tokens), dict[str, float]()
        teaching = self._frozen_pass("teacher", tokens)
        held["vision tower"] = _tower(task) * stage.is_first
        held["images"], encoding = self._image_bytes(tokens)
        for other in task.frozen:
            frozen = task.of_frozen(other)
            held[other.role] = held.get(other.role, 0) + other.is_held * (
                state(frozen)["weights"] + _tower(frozen, trains=False)
            )
        if task.teacher is not None:
            held["teacher"] += tokens * task.teacher.summary.residual_bytes(task.itemsize)
        if task.workload.sampling:  # the prompts, and then the reward models, run while the cache is held
            held["reference"] = held["weights"] * task.workload.sampling.holds_reference
            sampling["sampling"] = sampler_bytes + max(
                self._prefill_bytes(tokens), self._frozen_pass("reward model", tokens)
            )
        if task.workload.longest_reply:
            sampling["sampling"] = max(sampling.get("sampling", 0), self._replying_bytes(tokens))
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
                pool | {"images": held["images"] + encoding},
                pool | {"teacher's pass": teaching},
            ]
        at_embeddings = tokens * (4 * residual + self._entry.saved + self._entry.transient)
        return [
            held | {"activations": kept + tokens * residual, "head": in_head},
            held | {"activations": kept + in_blocks},
            held | {"activations": at_embeddings},
            held | {"evaluation": evaluation},
            held | sampling,
            held | {"images": held["images"] + encoding},
            held | {"teacher's pass": teaching},
        ]

    def _image_bytes(self, tokens: int) -> tuple[float, float]:
        """What a micro-batch's images hold during its whole pass, and what encoding them takes besides."""
        task, tower, stage = self._task, self._task.tower, self._stage
        if task.workload.images is None or not stage.is_first:
            return 0, 0
        in_images = task.workload.images.most_tokens(tokens)
        # The features, and DeepStack's levels beside the embeddings, in a graph's input and as their gradient
        held = self._per_residual * (in_images * (1 + tower.levels) + 3 * tokens * tower.levels)
        held += task.itemsize * tower.saved(in_images) * (tower.trained > 0)
        return stage.in_flight * held, task.itemsize * tower.transient(in_images) * (2 if tower.trained else 1)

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

    def _replying_bytes(self, most_tokens: int) -> float:
        """For an evaluation's replies. The sampler makes do with the free memory, if the longest fits there alone."""
        task, longest = self._task, self._task.workload.longest_reply
        layout, tokens = task.summary.cache_layout(task.itemsize), min(longest, most_tokens, _SMALL_PREFILL)
        prefill = self._forward_bytes(tokens) + layout.gathered_bytes([longest], tokens)
        return layout.least_bytes(longest) + max(prefill, self._frozen_pass("reward model", min(longest, most_tokens)))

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
        ranks = task.data_ranks
        if self._memory_config.offloads and task.workload.per_token and task.workload.trees.forks:
            limit, ranks = limit + task.workload.trees.trunk, 1  # one rank may get a whole tree, and the others little
        return task.padded(most_tokens(limit, ranks), self._memory_config)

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
        """FP8 makes a rounded copy."""
        return block.transient + block.largest_transient * self._task.fp8 + self._per_reference_copies(block)

    def _per_reference_copies(self, block: BlockBytes) -> float:
        """The reference implementations make a new tensor for each operation."""
        return 0 if self._task.has_fast_path else 6 * block.largest_transient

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


class _OffloadingRank(_Rank):
    """Under `--recompute offload`, the peak is in a block: at one of its tiles, or in its mixer's backward pass."""

    def __init__(self, task: Task, memory_config: MemoryConfig, stage: _Stage) -> None:
        super().__init__(task, memory_config, stage)
        self._parts = task.summary.offloaded_bytes(task.itemsize, task.mesh.tensor)

    def host_bytes(self) -> int:
        tokens = self._tokens(self._task.workload.trained.most_tokens)
        return self._stage.in_flight * len(self._stage.blocks) * pinned_bytes(tokens * self._per_residual)

    def _in_blocks(self, tokens: int) -> float:
        task, residual = self._task, self._per_residual
        worst = worst_batch(task, self._memory_config, tokens)
        # The input, the prefetched one, the residual's gradient after the mixer, and the sides' gradients
        per_held = 3 * residual + self._per_shared + self._entry.sides
        moments = []
        for whole, tiled, beside_tiles in self._parts:
            in_mixer = max((each.backward_bytes(worst, tokens, task.itemsize) for each in whole.sublayers), default=0)
            in_mixer += tokens * self._per_reference_copies(whole)
            in_tiles = tokens * beside_tiles + self._tile_bytes(tiled, tokens)
            moments.append(tokens * (per_held + whole.saved) + max(in_mixer, in_tiles))
        return max(moments)

    def _forward_bytes(self, tokens: int) -> float:
        moments = [tokens * (self._entry.saved + self._entry.transient)]
        per_held = self._per_residual + self._entry.sides + self._per_shared
        for whole, tiled, beside_tiles in self._parts:
            moments.append(tokens * (per_held + whole.saved + whole.transient + self._per_reference_copies(whole)))
            moments.append(tokens * (per_held + self._per_residual + beside_tiles) + self._tile_bytes(tiled, tokens))
        return max(moments)

    def _tile_bytes(self, tiled: BlockBytes, tokens: int) -> float:
        per_token = tiled.saved + self._per_transient(tiled) + self._per_lora
        return min(tokens, TILE_TOKENS) * per_token + self._unpacked_weights()
