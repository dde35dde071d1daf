"""Tensor parallelism: each rank keeps some heads, some of the feed-forward's width and some of the vocabulary.

A block's first products are split by their outputs and its last by their inputs, so each half of a block needs one sum
over the ranks in each direction. The blocks' backward pass is written by hand, so they get those sums as functions.
"""

from dataclasses import replace

from packtrain.errors import UsageError
from packtrain.kernels.logsumexp import VocabularyShard
from packtrain.models.block import Block
from packtrain.models.cuts import Cut
from packtrain.models.decoder import Decoder
from packtrain.models.families import Architecture
from packtrain.parallel.ranks import Axis

_BY_OUTPUTS = ("q_proj", "k_proj", "v_proj", "qkv_proj", "gate_proj", "up_proj", "gate_up_proj")
_BY_INPUTS = ("o_proj", "down_proj")


def check_split(shape: Architecture, size: int, name: str) -> None:
    sizes = {"heads of keys": shape.key_heads, "heads": shape.heads, "feed-forward units": shape.intermediate}
    for what, count in sizes.items():
        if count % size:
            raise UsageError(f"{name} has {count} {what}. Give --tensor-parallel a number that divides that.")


def cuts_for(model: Decoder, axis: Axis) -> dict[str, Cut]:
    """Of the whole model's tensors, those of which this rank keeps a part."""
    shape, cuts = model.shape, {}
    keys = shape.key_heads * shape.head_dim
    sections = {"qkv_proj": [shape.heads * shape.head_dim, keys, keys], "gate_up_proj": [shape.intermediate] * 2}
    for name, parameter, rows in (*model.base_slices(), *model.named_slices()) if axis.size > 1 else ():
        parts, height = name.split("."), rows.stop - rows.start
        if layer := next((part for part in parts if part in _BY_OUTPUTS), None):
            if "lora_A" not in parts:
                cuts[name] = _cut(0, sections.get(layer, [height]), axis)
        elif any(part in _BY_INPUTS for part in parts):
            if parameter.ndim > 1 and "lora_B" not in parts:
                cuts[name] = _cut(1, [parameter.shape[1]], axis)
        elif name.removesuffix(".weight") in (model.embedding_name, model.head_name):
            cuts[name] = _cut(0, [height], axis)
    return cuts


def _cut(dim: int, sections: list[int], axis: Axis) -> Cut:
    spans, start = [], 0
    for length in sections:
        spans.append(slice(*(start + length * rank // axis.size for rank in (axis.rank, axis.rank + 1))))
        start += length
    return Cut(dim, tuple(spans), start)


def narrow_block(block: Block, axis: Axis) -> None:
    """Makes it compute with parameters that have been cut."""
    block.self_attn.shape = _narrowed(block.self_attn.shape, axis)
    for projection in (block.self_attn.qkv, block.mlp.gate_up):
        projection.narrow_outputs(axis.size, axis.sum_)
    for projection in (block.self_attn.output, block.mlp.down):
        projection.narrow_inputs(axis.rank, axis.size, axis.sum_)


def narrow_ends(model: Decoder, axis: Axis) -> None:
    model.shape = _narrowed(model.shape, axis)
    vocabulary = model.vocabulary
    shard = VocabularyShard(vocabulary * axis.rank // axis.size, axis.group, -(-vocabulary // axis.size))
    model.embed_tokens.shard = model.lm_head.shard = shard


def _narrowed(shape: Architecture, axis: Axis) -> Architecture:
    return replace(shape, heads=shape.heads // axis.size, key_heads=shape.key_heads // axis.size)
