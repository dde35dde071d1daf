"""The time of a step, from its arithmetic and its traffic. The constants come from `benchmarks/planning.py`."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property

from packtrain.batch import Example
from packtrain.data.packing import pack
from packtrain.data.workload import BatchWorkload
from packtrain.distributed.pipeline import micro_batch_limit
from packtrain.layers.tiling import TILE_TOKENS
from packtrain.models.summary import Matmul
from packtrain.ops.head_plan import cheapest_plan
from packtrain.planner.task import FrozenTask, MemoryConfig, Task

# Shares of the GPU's peak arithmetic, or of its memory's speed
_MATMULS, _FP8_MATMULS, _HEAD, _MEMORY = 0.68, 1.15, 0.68, 0.85
_SHORT_ATTENTION, _LONG_ATTENTION, _LONG_TREE_ATTENTION, _LONG_FROM_KEYS = 0.25, 0.42, 0.28, 2500
_TOWER = 0.35  # a vision tower, with its attention; assumed, not measured
_KERNEL_SECONDS = 5e-6  # to fill the GPU and drain it recomputes
_LAUNCH_SECONDS = 90e-6  # of the host, for a kernel outside a graph
_SHARDED_BLOCK_SECONDS = 6e-3  # of the host, for FSDP2's hooks around a block's two passes
_STEP_SECONDS = 1e-3
_CONTENTION = 0.2  # of a collective's time, which the kernels beside it lose; assumed, not measured
_HOST_BYTES_PER_SECOND = 20e9  # to or from pinned memory, over PCIe 4
_ROUTING_KERNELS = 24  # to choose a layer's experts, to sort its rows, and for the backward pass of that
_MOST_BALANCED = 2048  # examples in a step; balancing costs their number times that of the ranks
# Over a matmul's inputs and outputs, by other kernels
_PASSES = {"nothing": 2.25, "cheap": 3.0, "blocks": 4.0, "offload": 4.3}
_EAGER_PASSES = 6  # over memory, for each that a fused kernel makes
_BYTES_FOR_A_LOGIT = 26  # the divergence reads two in fp32 three times, and writes a gradient


class StepTimeModel:
    def __init__(self, task: Task) -> None:
        self._task, self._flops = task, task.peak_flops
        self._bandwidth = 1e9 * task.gpu.gigabytes_per_second * _MEMORY
        self._micro_batches, self._head = cache(self._first_ranks_work), cache(self._head_seconds)
        self._blocks = cache(self._blocks_seconds)

    def step_seconds(self, memory_config: MemoryConfig, times: float = 1) -> float:
        """The time of a step that has `times` as many examples as the sampled ones."""
        task, total = self._task, 0.0
        steps, stages = self._works(memory_config), task.mesh.stages
        blocks, budget = self._blocks(memory_config._replace(head_scratch_mib=None)), task.scratch_bytes(memory_config)
        shares = [len(each) / task.summary.blocks for each in task.stage_blocks]
        for works, in_blocks in zip(steps, blocks, strict=True):
            heads = sum(self._head(work.scored, budget) for work in works)
            heads += sum(self._frozen_seconds(each, work) for each in task.frozen for work in works)
            heads += sum(self._tower_seconds(task, work) for work in works)
            slowest = max(in_blocks * max(shares), in_blocks * shares[-1] + heads)
            on_gpu = slowest * (1 + (stages - 1) / max(len(works), stages))
            total += max(self._with_exchange(on_gpu, len(works)), len(works) * self._host_seconds(memory_config))
        if sampling := task.workload.sampling:  # a pass with no gradient is a third of a step, once for each batch
            total *= 1 + (sampling.scores_reference + (sampling.iterations > 1)) / (3 * sampling.iterations)
        return times * total / len(steps) + self._update_seconds()

    def tokens(self, memory_config: MemoryConfig) -> int:
        """Those that the first rank computes in the sampled steps, with each repetition of a trunk."""
        return sum(work.tokens for works in self._works(memory_config) for work in works)

    def _works(self, memory_config: MemoryConfig) -> list[list[BatchWorkload]]:
        return self._micro_batches(memory_config.micro_batch_tokens, memory_config.offloads)

    def _first_ranks_work(self, micro_batch_tokens: int, keeps_trunks: bool) -> list[list[BatchWorkload]]:
        task, steps = self._task, []
        for tokens, examples, ranks in self._rank_shares:
            limit = micro_batch_limit(micro_batch_tokens, tokens, task.mesh)
            first = pack(examples, limit, split=task.workload.per_token, keeps_trunks=keeps_trunks, ranks=ranks)[0]
            steps.append([BatchWorkload.of(tree.example for tree in trees) for trees in first])
        return steps

    @cached_property
    def _rank_shares(self) -> list[tuple[int, Sequence[Example], int]]:
        """Each step's tokens, some of its examples, and how many ranks share those."""
        ranks, shares = self._task.data_ranks, list[tuple[int, Sequence[Example], int]]()
        for examples in self._task.workload.steps:
            tokens = sum(each.num_tokens for each in examples)
            if len(examples) > _MOST_BALANCED:  # so many even out when they are dealt in turn
                shares.append((tokens, sorted(examples, key=lambda each: -each.num_tokens)[::ranks], 1))
            else:
                shares.append((tokens, examples, ranks))
        return shares

    def _blocks_seconds(self, memory_config: MemoryConfig) -> Sequence[float]:
        return [
            sum(self._pass_seconds(work, memory_config, is_first=not number) for number, work in enumerate(works))
            for works in self._works(memory_config)
        ]

    def _pass_seconds(self, work: BatchWorkload, memory_config: MemoryConfig, *, is_first: bool) -> float:
        """Forward and backward through the blocks."""
        costs, tensor = self.costs(work, memory_config, is_first=is_first), self._task.mesh.tensor
        arithmetic = costs["matmuls"] / _MATMULS + costs["fp8 matmuls"] / _FP8_MATMULS
        keys = work.pairs(None) / max(work.tokens, 1)
        when_long = _LONG_TREE_ATTENTION if any(segment.start for segment in work.segments) else _LONG_ATTENTION
        arithmetic += costs["attention"] / (when_long if keys > _LONG_FROM_KEYS else _SHORT_ATTENTION)
        seconds = (arithmetic / self._flops + costs["bytes"] / self._bandwidth) / tensor
        if memory_config.offloads:  # the copies hide behind the forward pass, a quarter of the time, and the backward
            task = self._task
            sent = task.summary.blocks * work.tokens * task.summary.residual_bytes(task.itemsize)
            seconds = sum(max(share * seconds, sent / _HOST_BYTES_PER_SECOND) for share in (0.25, 0.75))
        return seconds + self._kernels(memory_config) * _KERNEL_SECONDS + self._all_reduce_seconds(work)

    def costs(self, work: BatchWorkload, memory_config: MemoryConfig, *, is_first: bool) -> dict[str, float]:
        """Operations by kind, and the bytes that move while the tensor cores idle."""
        task, summary, itemsize = self._task, self._task.summary, self._task.itemsize
        tokens, recomputes = task.padded(work.tokens, memory_config), memory_config.recomputes
        tiles = max(-(-tokens // TILE_TOKENS) * memory_config.offloads, 1)
        forwards = 1 + recomputes * summary.recomputed_share
        passes = _PASSES[memory_config.recompute if summary.capabilities.exact_plan else "cheap"]
        passes *= 1 if summary.capabilities.exact_plan and task.has_fast_path else _EAGER_PASSES * (1 + recomputes / 3)
        mixing = summary.mixing_flops(work.pairs, task.mesh.tensor)
        costs: dict[str, float] = defaultdict(float, attention=(3 + recomputes) * mixing)
        for matmul, count in task.matmuls_on_tensor_ranks.items():
            rows, size, in_fp8 = tokens * matmul.share_used_by(1) * count, matmul.size, task.in_fp8(matmul)
            costs["fp8 matmuls" if in_fp8 else "matmuls"] += 2 * rows * size * (forwards + 1)
            costs["matmuls"] += 2 * rows * (size * matmul.is_trained + matmul.lora_parameters * (forwards + 2))
            extra = 0.5 * in_fp8 + (matmul.rank > 0) * (2 + recomputes)
            costs["bytes"] += tokens * count * matmul.traffic * itemsize * (passes + extra) / 2
            costs["bytes"] += count * size * 4 * matmul.is_trained * (tiles - is_first)
            if in_fp8 or task.in_four_bits(matmul):
                uses = tiles * (1 if in_fp8 and not matmul.is_trained else forwards + 1)
                costs["bytes"] += count * size * uses * (task.stored_bytes(matmul) + (1 if in_fp8 else itemsize))
            if matmul.experts > 1:
                costs["bytes"] += count * tiles * self._experts_bytes(matmul, tokens, forwards)
        return costs

    def _experts_bytes(self, matmul: Matmul, tokens: int, forwards: float) -> float:
        """An expert has too few rows to hide the traffic of its weights, which each micro-batch pays anew."""
        task = self._task
        weights = matmul.size * (1 if task.in_fp8(matmul) else task.itemsize) + matmul.lora_parameters * task.itemsize
        gradients = 4 * (matmul.trained + matmul.lora_parameters)  # LoRA's sums are always read too
        return matmul.share_used_by(tokens) * weights * (forwards + 1) + gradients

    def _host_seconds(self, memory_config: MemoryConfig) -> float:
        """The CPU time to launch one micro-batch."""
        task = self._task
        if task.replays(memory_config):
            return 0
        hooks = task.summary.blocks * _SHARDED_BLOCK_SECONDS * task.is_under_fsdp
        return (self._kernels(memory_config) * _LAUNCH_SECONDS + hooks) / task.mesh.stages

    def _kernels(self, memory_config: MemoryConfig) -> float:
        """About how many kernels one micro-batch launches."""
        summary, recomputes = self._task.summary, memory_config.recomputes
        matmuls = summary.matmuls.items()
        each = ((6 + 2 * matmul.is_trained + 4 * (matmul.rank > 0) + 2 * self._task.fp8) * n for matmul, n in matmuls)
        return (
            (sum(each) + _ROUTING_KERNELS * summary.mixtures)
            * (1 + recomputes / 3)
            * (1 if summary.capabilities.exact_plan else 2)
        )

    def _head_seconds(self, rows: int, budget: int) -> float:
        task = self._task
        sizes = task.head(max(rows, 1))
        plan = cheapest_plan(sizes, budget, have_statistics=False)
        operations = sizes.cost(plan, have_statistics=False)
        if not task.workload.per_token and sizes.trained and plan.rows < rows:  # the exponentials cannot be kept
            plan = cheapest_plan(sizes, budget, have_statistics=True)
            operations = sizes.cost(plan, have_statistics=True) + 4 * rows * sizes.vocabulary
        chunks = -(-sizes.rows // plan.rows) * -(-sizes.vocabulary // plan.columns)
        return sizes.flops(operations) / (self._flops * _HEAD) + 8 * chunks * _KERNEL_SECONDS

    def _frozen_seconds(self, other: FrozenTask, work: BatchWorkload) -> float:
        """Its forward pass, which is half of a frozen model's step, and a teacher's passes over both models' logits."""
        flops = other.summary.flops(work.tokens, work.scored, work.pairs) / 2
        seconds = flops / (self._flops * (_FP8_MATMULS if other.fp8 else _MATMULS))
        seconds += self._tower_seconds(self._task.of_frozen(other), work)
        if other.role == "teacher":
            return seconds + _BYTES_FOR_A_LOGIT * work.scored * other.summary.vocabulary / self._bandwidth
        sampling = self._task.workload.sampling
        return seconds / (sampling.iterations if sampling else 1)

    def _tower_seconds(self, task: Task, work: BatchWorkload) -> float:
        """One that trains also recomputes its blocks, and takes their gradients."""
        return task.tower_flops(work.tokens) * (4 if task.tower.trained else 1) / (self._flops * _TOWER)

    def _update_seconds(self) -> float:
        task, mesh = self._task, self._task.mesh
        trained = task.summary.trained / (mesh.size // mesh.replicas)
        moved = 8 + (26 if task.master_weights else 6 * task.itemsize)
        moved *= 1 if task.has_fast_path else _EAGER_PASSES
        gathering = self._link_seconds(task.itemsize * task.summary.trained, mesh.zero2)
        summing = self._link_seconds(8 * trained, mesh.replicas)
        return _STEP_SECONDS + trained * moved / self._bandwidth + summing + gathering

    def _with_exchange(self, seconds: float, micro_batches: int) -> float:
        """The time of a step's passes with their all-gathers and reduce-scatters, which mostly run beside them."""
        task, summary, mesh = self._task, self._task.summary, self._task.mesh
        per_byte = self._link_seconds(micro_batches / (mesh.tensor * mesh.stages), mesh.shards * mesh.zero2)
        gathering = per_byte * summary.parameters * task.itemsize * (mesh.shards > 1)
        scattering = per_byte * 4 * summary.trained
        if mesh.zero2 > 1 and not summary.capabilities.model_parallel:  # after the backward pass
            return seconds + scattering
        passes = (seconds / 3, gathering), (2 * seconds / 3, gathering + scattering)
        # Nothing hides the first buckets' weights, or their gradients.
        exposed = (gathering + scattering) * min(summary.table / summary.parameters + 1 / summary.blocks, 1)
        return exposed + sum(max(computing + _CONTENTION * sending, sending) for computing, sending in passes)

    def _all_reduce_seconds(self, work: BatchWorkload) -> float:
        """Tensor parallelism all-reduces the residual once in each direction of a sublayer."""
        task = self._task
        split = sum(count for each, count in task.summary.sublayers().items() if not each.spec.stays_whole)
        sent = 4 * split * work.tokens * task.summary.residual_bytes(task.itemsize)
        return self._link_seconds(sent, task.mesh.tensor)

    def _link_seconds(self, sent: float, ranks: int) -> float:
        return sent * (ranks - 1) / ranks / (0.7e9 * self._task.gpu.link_gigabytes_per_second)
