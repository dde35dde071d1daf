"""The memory that the fullest rank allocates at its peak, by part. It follows the code's tensors."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from packtrain.memory.outline import Layer
from packtrain.memory.task import Setup, Task
from packtrain.parallel.pipeline import blocks_of, micro_batch_limit

Parts = dict[str, int]

STATE = ("weights", "gradients", "optimizer")
_WORKSPACE_BYTES = 96 << 20  # cuBLAS takes 32 MiB for each stream and thread that multiplies


class _Stage(NamedTuple):
    blocks: int
    is_first: bool
    is_last: bool
    in_flight: int  # micro-batches whose backward pass is still to come


def footprint(task: Task, setup: Setup) -> Parts:
    outline, stages = task.outline, task.grid.stages
    head = outline.table * outline.blocks / max(outline.in_layers, 1)
    moments = [_loading(task, setup)]
    for number in range(stages):
        blocks = len(blocks_of(outline.blocks, head, number, stages))
        moments += _Rank(task, setup, _Stage(blocks, number == 0, number + 1 == stages, stages - number)).moments()
    return {name: round(size) for name, size in max(moments, key=lambda parts: sum(parts.values())).items() if size}


def state(task: Task) -> Parts:
    """What a rank holds between steps, on average."""
    parts = _state(task, _Stage(task.outline.blocks, True, True, 1))
    return {name: round(size / task.grid.stages) for name, size in parts.items()}


def _state(task: Task, stage: _Stage) -> dict[str, float]:
    outline, itemsize, share = task.outline, task.itemsize, stage.blocks / task.outline.blocks
    embeddings, head = stage.is_first, stage.is_last and not (outline.is_tied and stage.is_first)
    layers = sum(
        (layer.size * task.stored_bytes(layer) + layer.lora_parameters * itemsize) * count
        for layer, count in outline.layers.items()
    )
    weights = share * (layers + outline.small * itemsize) + (embeddings + head) * outline.table * itemsize
    trained = share * outline.trained_in_blocks
    trained += (embeddings * outline.trains_embeddings + head * outline.trains_head) * outline.table
    optimizer = 12 if task.master_weights and task.is_tuned else 2 * itemsize
    sizes = weights, 4 * trained, optimizer * trained
    return {name: size / (task.grid.shards * task.grid.tensor) for name, size in zip(STATE, sizes, strict=True)}


def _loading(task: Task, setup: Setup) -> dict[str, float]:
    """A model that is not cut is loaded whole before its frozen weights are rounded to FP8."""
    grid, sizes = task.grid, [0.0]
    if task.fp8 and grid.size == grid.replicas:
        sizes.append(task.outline.parameters * task.itemsize + max(layer.size for layer in task.outline.layers))
    if task.reference is not None:
        other = task._replace(outline=task.reference)
        scoring = _Rank(other, setup, _Stage(1, True, True, 1)).scoring(task.demand.trained.most_tokens)
        sizes.append(state(other)["weights"] + scoring)
    return {"loading": max(sizes)}


class _Rank:
    """Sizes named `per_...` are in bytes for each token."""

    def __init__(self, task: Task, setup: Setup, stage: _Stage) -> None:
        self._task, self._setup, self._stage = task, setup, stage
        outline, itemsize, tensor = task.outline, task.itemsize, task.grid.tensor
        stream = self._per_stream = outline.hidden * itemsize
        ranks = sum(layer.rank * count for layer, count in outline.layers.items()) / outline.blocks * itemsize
        if (shape := outline.shape) is None:
            # An eager block keeps each product's inputs, and about two tensors the size of its outputs.
            widths = sum((each.inputs + 2 * each.outputs) * each.use * n for each, n in outline.layers.items())
            self._per_block = widths / outline.blocks * itemsize + ranks
            self._per_passing = self._per_block / 2
            return
        queries, keys = (heads * shape.head_dim * itemsize / tensor for heads in (shape.heads, shape.key_heads))
        gated, normalised = shape.intermediate * itemsize / tensor, (queries + keys) * shape.qk_norm
        self._per_block = (4 if shape.norms_updates else 2) * stream + 2 * (queries + keys + gated) + ranks
        self._per_block += 4 * shape.heads / tensor
        self._per_passing = gated + 3 * stream + normalised
        if setup.recompute == "nothing":
            self._per_block += 2 * stream + gated + normalised
        if task.fp8:
            self._per_passing += gated
            self._per_block += 0.6 * stream * (ranks > 0)  # measured: holes that half-size temporaries leave
        if not task.is_tuned:  # the twins make a new tensor for each operation
            self._per_passing += 6 * gated

    def moments(self) -> list[dict[str, float]]:
        """The parts at each moment that may be the peak."""
        task, setup, stage = self._task, self._setup, self._stage
        tokens, stream = self._tokens(task.demand.trained.most_tokens), self._per_stream
        recomputes = setup.recompute == "blocks"
        kept = tokens * stage.in_flight * (stage.blocks * (stream if recomputes else self._per_block) + stream)
        in_blocks = tokens * (self._per_passing + recomputes * self._per_block) + self._unpacked_weights()
        scratch = self._scratch(tokens) * stage.is_last
        held = _state(task, stage) | {"workspaces": _WORKSPACE_BYTES}
        evaluation = self.scoring(task.demand.evaluated.most_tokens)
        if task.replays(setup):  # the graphs' pool is theirs alone, between replays too
            pool = held | {"activations": kept + in_blocks + 2 * tokens * stream}
            is_larger = self._tokens(task.demand.evaluated.most_tokens) > tokens
            return [
                pool | {"head": scratch + 2 * tokens * stream},
                pool | {"head": tokens * (2 * stream + 4 * task.outline.hidden)},
                pool | {"evaluation": evaluation * is_larger},
            ]
        at_head, in_block, at_start = self._gathered()
        return [
            held | {"activations": kept + tokens * stream, "head": scratch + 2 * tokens * stream, "gathered": at_head},
            held | {"activations": kept + in_blocks, "gathered": in_block},
            held | {"activations": 4 * tokens * stream, "gathered": at_start},
            held | {"evaluation": evaluation},
        ]

    def scoring(self, most_tokens: Callable[[int, int], int]) -> float:
        """What a pass with no gradient needs."""
        tokens = self._tokens(most_tokens)
        head = self._task.head(tokens)
        statistics = tokens * head.tiles.scratch_bytes_per_row(head.vocabulary, head.width)
        in_blocks = tokens * (self._per_block + self._per_passing) + self._unpacked_weights()
        return in_blocks + min(statistics, self._task.scratch_bytes(self._setup)) if tokens else 0

    def _tokens(self, most_tokens: Callable[[int, int], int]) -> int:
        task = self._task
        limit = micro_batch_limit(self._setup.micro_batch_tokens, task.demand.trained.total, task.grid)
        return task.padded(most_tokens(limit, task.data_ranks), self._setup)

    def _scratch(self, tokens: int) -> int:
        return min(self._task.scratch_bytes(self._setup), self._task.head(tokens).whole_bytes)

    def _unpacked_weights(self) -> float:
        """A weight in 4 bits is unpacked for each use, and one in FP8 is rounded or transposed."""
        task = self._task
        copies = task.itemsize if task.outline.is_four_bit else task.fp8
        return copies * max((layer.size for layer in task.outline.layers), default=0) / task.grid.tensor

    def _gathered(self) -> tuple[float, float, float]:
        """What FSDP2 adds at the head, in the last block's backward pass, and at the embeddings' gradient."""
        task, outline, stage = self._task, self._task.outline, self._stage
        if task.grid.shards == 1:
            return 0, 0, 0
        itemsize, table = task.itemsize, outline.table / task.grid.tensor
        layers: Counter[Layer] = outline.layers
        block = sum(each.size * task.stored_bytes(each) * n for each, n in layers.items()) / outline.blocks
        sizes = sorted((each.size for each in layers.elements() if each.is_trained), reverse=True)
        largest = sizes[:: outline.blocks][:2]  # whose fp32 gradients may be on their way together
        in_block = (2 * block + 4 * sum(largest)) / task.grid.tensor
        gradient = 4 + itemsize  # summed in fp32, handed over in the weights' type, and reduced in fp32
        at_head = table * (itemsize + gradient * outline.trains_head) * stage.is_last + block / task.grid.tensor
        at_start = table * (itemsize + gradient * outline.trains_embeddings) * stage.is_first
        if outline.is_tied:  # gathered for the whole backward pass, beside the head's gradient
            waiting = table * itemsize * (1 + outline.trains_head)
            return at_head, in_block + waiting, at_start + waiting - table * itemsize
        return at_head, in_block + 4 * table * outline.trains_head * stage.is_last, at_start
