"""The time of a step, from its arithmetic and its traffic. The constants come from `benchmarks/planning.py`."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property

from packtrain.batch import Example
from packtrain.data.demand import Work
from packtrain.data.packing import pack
from packtrain.kernels.head_plan import cheapest_plan
from packtrain.memory.task import Setup, Task
from packtrain.parallel.pipeline import micro_batch_limit

# Shares of the card's peak arithmetic, or of its memory's speed
_PRODUCTS, _FP8_PRODUCTS, _HEAD, _MEMORY = 0.68, 1.15, 0.68, 0.85
_SHORT_ATTENTION, _LONG_ATTENTION, _LONG_TREE_ATTENTION, _LONG_FROM_KEYS = 0.25, 0.42, 0.28, 2500
_KERNEL_SECONDS = 5e-6  # to fill the card and drain it again
_LAUNCH_SECONDS = 90e-6  # of the host, for a kernel outside a graph
_SHARDED_BLOCK_SECONDS = 6e-3  # of the host, for FSDP2's hooks around a block's two passes
_STEP_SECONDS = 1e-3
_MOST_BALANCED = 2048  # examples in a step; balancing costs their number times that of the ranks
_EAGER_PASSES = 6  # over memory, for each that a fused kernel makes


class Pace:
    def __init__(self, task: Task) -> None:
        self._task, self._flops = task, task.peak_flops
        self._bandwidth = 1e9 * task.gpu.gigabytes_per_second * _MEMORY
        self._micro_batches, self._head = cache(self._first_ranks_work), cache(self._head_seconds)
        self._blocks = cache(self._blocks_seconds)

    def step_seconds(self, setup: Setup, times: float = 1) -> float:
        """Of a step with so many `times` the examples of the sampled ones."""
        task, total = self._task, 0.0
        steps, stages = self._micro_batches(setup.micro_batch_tokens), task.grid.stages
        blocks, budget = self._blocks(setup._replace(head_scratch_mib=None)), task.scratch_bytes(setup)
        for works, in_blocks in zip(steps, blocks, strict=True):
            heads = sum(self._head(work.scored, budget) for work in works)
            on_card = (in_blocks + heads) / stages * (1 + (stages - 1) / max(len(works), stages))
            total += max(on_card, len(works) * max(self._host_seconds(setup), self._gathering_seconds()))
        if sampling := task.demand.sampling:  # a pass with no gradient is a third of a step, once for each batch
            total *= 1 + (sampling.scores_reference + (sampling.iterations > 1)) / (3 * sampling.iterations)
        return times * total / len(steps) + self._update_seconds()

    def _first_ranks_work(self, micro_batch_tokens: int) -> list[list[Work]]:
        task, steps = self._task, []
        for tokens, examples, ranks in self._shares:
            limit = micro_batch_limit(micro_batch_tokens, tokens, task.grid)
            first = pack(examples, limit, split=task.demand.per_token, ranks=ranks)[0]
            steps.append([Work.of(tree.example for tree in trees) for trees in first])
        return steps

    @cached_property
    def _shares(self) -> list[tuple[int, Sequence[Example], int]]:
        """Each step's tokens, some of its examples, and how many ranks share those."""
        ranks, shares = self._task.data_ranks, list[tuple[int, Sequence[Example], int]]()
        for examples in self._task.demand.steps:
            tokens = sum(each.num_tokens for each in examples)
            if len(examples) > _MOST_BALANCED:  # so many even out when they are dealt in turn
                shares.append((tokens, sorted(examples, key=lambda each: -each.num_tokens)[::ranks], 1))
            else:
                shares.append((tokens, examples, ranks))
        return shares

    def _blocks_seconds(self, setup: Setup) -> Sequence[float]:
        return [
            sum(self._pass_seconds(work, setup, is_first=not number) for number, work in enumerate(works))
            for works in self._micro_batches(setup.micro_batch_tokens)
        ]

    def _pass_seconds(self, work: Work, setup: Setup, *, is_first: bool) -> float:
        """Forward and backward through the blocks."""
        costs, tensor = self.costs(work, setup, is_first=is_first), self._task.grid.tensor
        arithmetic = costs["products"] / _PRODUCTS + costs["fp8 products"] / _FP8_PRODUCTS
        keys = work.pairs(None) / max(work.tokens, 1)
        when_long = _LONG_TREE_ATTENTION if any(run.start for run in work.runs) else _LONG_ATTENTION
        arithmetic += costs["attention"] / (when_long if keys > _LONG_FROM_KEYS else _SHORT_ATTENTION)
        seconds = (arithmetic / self._flops + costs["bytes"] / self._bandwidth) / tensor
        return seconds + self._kernels(setup) * _KERNEL_SECONDS + self._sums_seconds(work)

    def costs(self, work: Work, setup: Setup, *, is_first: bool) -> dict[str, float]:
        """Operations by kind, and the bytes that move while the tensor cores idle."""
        task, outline, itemsize = self._task, self._task.outline, self._task.itemsize
        tokens, again = task.padded(work.tokens, setup), setup.recompute == "blocks"
        forwards = 1 + again * 0.75  # a block's last product is not made again
        # The passes over a product's inputs and outputs, by the kernels between products
        passes = {"nothing": 2.25, "cheap": 3.0, "blocks": 4.0}[setup.recompute if outline.shape else "cheap"]
        passes *= 1 if outline.shape and task.is_tuned else _EAGER_PASSES * (1 + again / 3)
        costs: dict[str, float] = defaultdict(float, attention=(3 + again) * outline.attention_flops(work))
        for layer, count in outline.layers.items():
            rows, size = tokens * layer.use * count, layer.size
            costs["fp8 products" if task.fp8 else "products"] += 2 * rows * size * (forwards + 1)
            costs["products"] += 2 * rows * (size * layer.is_trained + layer.lora_parameters * (forwards + 2))
            extra = 0.5 * task.fp8 + (layer.rank > 0) * (2 + again)
            costs["bytes"] += rows * (layer.inputs + layer.outputs) * itemsize * (passes + extra) / 2
            costs["bytes"] += count * size * 4 * layer.is_trained * (not is_first)
            if outline.is_four_bit or task.fp8:
                uses = forwards + 1 if outline.is_four_bit or layer.is_trained else 1
                costs["bytes"] += count * size * uses * (task.stored_bytes(layer) + (1 if task.fp8 else itemsize))
        return costs

    def _host_seconds(self, setup: Setup) -> float:
        """For a micro-batch."""
        task = self._task
        hooks = task.outline.blocks * _SHARDED_BLOCK_SECONDS * (task.grid.shards > 1)
        return 0 if task.replays(setup) else (self._kernels(setup) * _LAUNCH_SECONDS + hooks) / task.grid.stages

    def _kernels(self, setup: Setup) -> float:
        outline, again = self._task.outline, setup.recompute == "blocks"
        layers = outline.layers.items()
        each = (
            (6 + 2 * layer.is_trained + 4 * (layer.rank > 0) + 2 * self._task.fp8) * n
            for layer, n in layers
            if layer.is_linear
        )
        return sum(each) * (1 + again / 3) * (1 if outline.shape else 2)

    def _head_seconds(self, rows: int, budget: int) -> float:
        task = self._task
        sizes = task.head(max(rows, 1))
        plan = cheapest_plan(sizes, budget, have_statistics=False)
        operations = sizes.cost(plan, have_statistics=False)
        if not task.demand.per_token and sizes.trained and plan.rows < rows:  # the exponentials cannot be kept
            plan = cheapest_plan(sizes, budget, have_statistics=True)
            operations = sizes.cost(plan, have_statistics=True) + 4 * rows * sizes.vocabulary
        chunks = -(-sizes.rows // plan.rows) * -(-sizes.vocabulary // plan.columns)
        return operations * sizes.width / (self._flops * _HEAD) + 8 * chunks * _KERNEL_SECONDS

    def _update_seconds(self) -> float:
        task, grid = self._task, self._task.grid
        trained = task.outline.trained / (grid.size // grid.replicas)
        moved = 8 + (26 if task.master_weights else 6 * task.itemsize)
        moved *= 1 if task.is_tuned else _EAGER_PASSES
        return _STEP_SECONDS + trained * moved / self._bandwidth + self._link_seconds(8 * trained, grid.replicas)

    def _gathering_seconds(self) -> float:
        """For a micro-batch. It overlaps with the arithmetic."""
        task, grid = self._task, self._task.grid
        sent = 2 * task.outline.parameters * task.itemsize + 4 * task.outline.trained
        return self._link_seconds(sent / (grid.tensor * grid.stages), grid.shards)

    def _sums_seconds(self, work: Work) -> float:
        """Over the tensor ranks: four in each block, of the stream."""
        task = self._task
        sent = 8 * task.outline.blocks * work.tokens * task.outline.hidden * task.itemsize
        return self._link_seconds(sent, task.grid.tensor)

    def _link_seconds(self, sent: float, ranks: int) -> float:
        return sent * (ranks - 1) / ranks / (0.7e9 * self._task.gpu.link_gigabytes_per_second)
