"""Runs the modules of Qwen3-VL's and Qwen3.5's vision tower over the packed patches of several images.

transformers' own `forward` gives the same result, but reads the images' sizes back from the GPU in every block, attends
to one image at a time, and rotates in ten passes over fp32 copies. Here the sizes stay on the host, which never waits.

The patches of a token's square lie side by side, and the tokens row by row.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from packtrain.batch import Layout, Segment, sent
from packtrain.ops.attention.bidirectional import Packing, bidirectional_attention
from packtrain.ops.attention.contract import QKV
from packtrain.ops.backend import widen
from packtrain.ops.rotary import norm_and_rotate

Grids = Sequence[tuple[int, ...]]  # each image's frames, height and width, in patches


def qwen_features(visual: Any, pixels: Sequence[Tensor], grids: Grids) -> Tensor:
    """[tokens, (1 + deepstack levels) * hidden] from each image's [patches, values], which are on the host."""
    projection = visual.patch_embed.proj  # a convolution with the stride of its kernel, which is a matmul
    weight = projection.weight.flatten(1)
    patches = torch.empty(sum(map(len, pixels)), weight.shape[1], dtype=weight.dtype, pin_memory=weight.is_cuda)
    for rows, values in zip(patches.split_with_sizes([len(each) for each in pixels]), pixels, strict=True):
        rows.copy_(values)
    hidden = functional.linear(sent(patches, weight.device), weight, projection.bias)
    hidden = hidden + _position_embeddings(visual, grids)

    lengths = [height * width for frames, height, width in grids for _ in range(frames)]
    layout = Layout(tuple(Segment(-1, 0, length) for length in lengths))
    packing, rotation = Packing.of(lengths, weight.device).with_tree(layout, hidden), _rotation(visual, grids)
    tapped, levels = list(getattr(visual, "deepstack_visual_indexes", ())), []
    for index, block in enumerate(visual.blocks):
        run = partial(_block, block, rotation, packing)
        if torch.is_grad_enabled():  # see `Tower.recompute_blocks`
            hidden = checkpoint(run, hidden, use_reentrant=False, preserve_rng_state=False)
        else:
            hidden = run(hidden)
        if index in tapped:
            levels.append(visual.deepstack_merger_list[tapped.index(index)](hidden))
    merged: Tensor = visual.merger(hidden)
    return torch.cat([merged, *levels], 1) if levels else merged


def _block(block: Any, rotation: Tensor, packing: Packing, hidden: Tensor) -> Tensor:
    attention, heads = block.attn, block.attn.num_heads
    qkv = attention.qkv(block.norm1(hidden)).unflatten(1, (3 * heads, -1))
    both, values = qkv.split_with_sizes([2 * heads, heads], 1)
    queries, keys = norm_and_rotate(both, None, rotation).chunk(2, 1)
    mixed = bidirectional_attention(QKV(queries, keys, values), packing, attention.scaling)
    hidden = hidden + attention.proj(mixed.flatten(1))
    outputs: Tensor = hidden + block.mlp(block.norm2(hidden))
    return outputs


def _in_squares(values: Tensor, frames: int, merge: int) -> Tensor:
    """[height, width, channels] -> [frames * patches, channels], in the patches' order."""
    height, width, channels = values.shape
    squares = values.view(height // merge, merge, width // merge, merge, channels).transpose(1, 2)
    return squares.expand(frames, *squares.shape).reshape(-1, channels)


def _position_embeddings(visual: Any, grids: Grids) -> Tensor:
    """The learnt square of embeddings, stretched over each image."""
    weight, side = visual.pos_embed.weight, visual.num_grid_per_side
    square = widen(weight)[: side * side].view(1, side, side, -1).permute(0, 3, 1, 2)  # channels last
    stretched = {}
    for frames, *size in set(grids):
        values = functional.interpolate(square, size, mode="bilinear", align_corners=True)[0].permute(1, 2, 0)
        stretched[frames, *size] = _in_squares(values.to(weight.dtype), frames, visual.spatial_merge_size)
    return torch.cat([stretched[grid] for grid in grids])


def _rotation(visual: Any, grids: Grids) -> Tensor:
    """[patches, head_dim], as in `ops/rotary.py`. Half of the angles follow a patch's row, and half its column."""
    frequencies = next(each for name, each in visual.named_buffers() if name.endswith(".inv_freq"))
    places = [
        _in_squares(torch.from_numpy(np.indices(size)).permute(1, 2, 0), frames, visual.spatial_merge_size)
        for frames, *size in grids
    ]
    angles = (sent(torch.cat(places), frequencies.device)[:, :, None] * frequencies.float()).flatten(1)
    return torch.cat([angles.cos(), angles.sin()], 1)
