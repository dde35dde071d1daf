"""What a block costs. Its memory is found by running its own forward pass on the meta device."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from packtrain.batch import Layout, Segment
from packtrain.config.engine import Recompute
from packtrain.layers.block import Block, LayerSpec, Stage
from packtrain.layers.context import Context
from packtrain.layers.entry import EntrySpec
from packtrain.layers.linear import LinearBase
from packtrain.layers.mixer import Mixer
from packtrain.layers.moe import MoeBase
from packtrain.layers.rotary import rotaries_of
from packtrain.layers.sublayer import Sublayer
from packtrain.layers.tape import Tape
from packtrain.layers.tiling import Tiling

_TOKENS = 8


class BlockBytes(NamedTuple):
    """For each token."""

    saved: float  # until the backward pass
    transient: float  # held for a moment besides
    largest_saved: float = 0  # of one tensor, whose room is free once its sublayer's backward pass has run
    largest_transient: float = 0  # of one sublayer
    sublayers: tuple[Sublayer, ...] = ()  # which know their kernels' workspace
    sides: float = 0  # of the side tensors that it writes, which are part of `saved` and outlive it in any pass


class OffloadedBytes(NamedTuple):
    """For each token, while a block runs as in `layers/tiling.py`."""

    whole: BlockBytes  # of what takes all rows at once
    tiled: BlockBytes
    beside_tiles: float = 0  # the result of `mix` unless it is saved, and its gradient


@lru_cache(256)
def sublayers_of(spec: LayerSpec) -> tuple[Sublayer, ...]:
    """On the meta device, to be asked for their costs."""
    with torch.device("meta"):
        return tuple(Block(spec).sublayers)


@lru_cache(256)
def block_bytes(spec: LayerSpec, recompute: Recompute, itemsize: int) -> BlockBytes:
    if recompute == "offload":  # all else waits on the host
        recomputed = block_bytes(spec, "blocks", itemsize)
        return recomputed._replace(saved=recomputed.sides)
    block, residual, context = _on_meta(spec, itemsize)
    block.recompute = recompute
    saved, sides = _traced(block, residual, context)
    transient = [each.transient_width * itemsize for each in block.sublayers]
    # The block's own are the residual's gradient before and after a norm, and that of the norm's result.
    own = 3 * spec.hidden * itemsize
    return BlockBytes(sum(saved), sum(transient) + own, max(saved), max(transient), sublayers_of(spec), sides)


@lru_cache(256)
def offloaded_bytes(spec: LayerSpec, itemsize: int) -> OffloadedBytes:
    """Traces the branches as they run untiled, and moves the share of `mix` from the tiled part to the whole one."""
    block, _, context = _on_meta(spec, itemsize)
    tiling = Tiling.of(block.branches)
    whole, tiled = (
        block_bytes(spec._replace(branches=each), "cheap", itemsize) if each else BlockBytes(0, 0)
        for each in (spec.branches[: len(tiling.whole)], spec.branches[len(tiling.whole) :])
    )
    if tiling.mixing is None:
        return OffloadedBytes(whole, tiled)
    mixer = tiling.mixing.mixer
    saved, unsaved_result = _traced_mix(mixer, context, itemsize)
    transient = mixer.transient_width * itemsize
    whole = whole._replace(
        saved=whole.saved + saved,
        transient=whole.transient + transient,
        largest_transient=max(whole.largest_transient, transient),
        sublayers=(*whole.sublayers, mixer),
    )
    tiled = tiled._replace(saved=tiled.saved - saved, transient=tiled.transient - transient)
    return OffloadedBytes(whole, tiled, unsaved_result + mixer.output.inputs * itemsize)


@lru_cache(16)
def entry_bytes(spec: EntrySpec | None, itemsize: int) -> BlockBytes:
    if spec is None:
        return BlockBytes(0, 0)
    inputs = _rows(spec.hidden + sum(table.width for table in spec.tables), itemsize)
    with inputs.device:
        entry = spec.build().to(inputs.dtype)
    saved, sides = _traced(entry, inputs, Context({}, {}))
    # The sides' gradients, apart and joined, and the inputs' gradient
    return BlockBytes(sum(saved), 2 * sides + inputs.nbytes / _TOKENS, sides=sides)


def prefill_bytes(entry: EntrySpec | None, layers: Sequence[LayerSpec], itemsize: int) -> float:
    """For each token, the most that a pass without gradients holds: one stage's activations, and the side tensors."""
    stages = [entry_bytes(entry, itemsize), *(block_bytes(each, "cheap", itemsize) for each in layers)]
    return max(each.saved + each.transient - each.sides for each in stages) + sum(each.sides for each in stages)


def _on_meta(spec: LayerSpec, itemsize: int) -> tuple[Block, Tensor, Context]:
    """The block with its inputs."""
    residual = _rows(spec.hidden, itemsize)
    with residual.device:
        block = Block(spec).to(residual.dtype)
    layout, positions = Layout((Segment(-1, 0, _TOKENS),)), residual.new_empty(_TOKENS, dtype=torch.int64)
    rotations: Any = {each: each(layout, positions) for each in rotaries_of(each.spec for each in block.sublayers)}
    context = Context(rotations, {each.spec: each.plan(layout, residual) for each in block.sublayers})
    for sublayer in block.sublayers:
        context.sides |= {name: _rows(width, itemsize) for name, width in sublayer.spec.reads.items()}
    return block, residual, context


def _rows(width: int, itemsize: int) -> Tensor:
    return torch.empty(_TOKENS, width, dtype=torch.bfloat16 if itemsize == 2 else torch.float32, device="meta")


def _traced(stage: Stage, inputs: Tensor, context: Context) -> tuple[list[float], float]:
    """For each token, the bytes of each tensor that the stage keeps, and of the side tensors among them.

    A side tensor counts where it is written, since the context holds it from there on, and not where it is read.
    """
    storages: set[torch.UntypedStorage] = set()

    def note(tensor: Tensor) -> None:
        storages.add(tensor.untyped_storage())

    given = {each.untyped_storage() for each in (*stage.parameters(), *context.sides.values())}
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda _: inputs):
        outputs = stage(inputs, context)
    storages.discard(outputs.untyped_storage())  # which counts for the next stage
    written = {each.untyped_storage() for each in context.sides.values()} - given
    saved = [each.nbytes() / _TOKENS for each in (storages - given) | written]
    return saved, sum(each.nbytes() for each in written) / _TOKENS


def _traced_mix(mixer: Mixer, context: Context, itemsize: int) -> tuple[float, float]:
    """For each token, the bytes that `mix` keeps, and those of its result if that is not among them."""
    projected, tape = _rows(mixer.projection.outputs, itemsize), Tape()
    kept: list[Tensor | None] = []
    given = {each.untyped_storage() for each in (*mixer.parameters(), *context.sides.values())}
    with torch.no_grad(), torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: projected):
        result = mixer.taped_mix(projected, context, tape).untyped_storage()
    kept += *tape.saved, *context.sides.values()
    storages = {each.untyped_storage() for each in kept if each is not None} - given
    return sum(each.nbytes() for each in storages) / _TOKENS, result.nbytes() * (result not in storages) / _TOKENS


def recomputed_share(spec: LayerSpec) -> float:
    """The share of a block's matmuls that activation checkpointing repeats. It may be able to skip the last."""
    sublayers = sublayers_of(spec)
    sizes = {
        linear: top_k * linear.inputs * linear.outputs
        for sublayer in sublayers
        for linear, top_k in top_k_by_linear(sublayer).items()
    }
    skips_last = spec.branches[-1].post_norm is None and type(sublayers[-1]).refill_tape is not Sublayer.refill_tape
    return 1 - sizes[sublayers[-1].handwritten_linears[-1]] / sum(sizes.values()) if skips_last else 1


def top_k_by_linear(module: nn.Module) -> dict[Any, int]:
    """For each linear layer in it, how many rows it multiplies for a token."""
    top_k: dict[Any, int] = {each: 1 for each in module.modules() if isinstance(each, LinearBase)}
    for each in module.modules():
        if isinstance(each, MoeBase):
            top_k |= dict.fromkeys(each.handwritten_linears, each.spec.router.top_k)
    return top_k
