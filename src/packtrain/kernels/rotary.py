"""From the fused QKV product to attention's inputs: the split, the optional QK-norm and the rotary embedding."""

import torch
from torch import Tensor

from packtrain.kernels import backend
from packtrain.kernels.norm import rms_norm_twin


def split_and_rotate(
    qkv: Tensor,
    rotation: Tensor,
    query_heads: int,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    eps: float,
    offset: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns queries, keys and values, each [tokens, its heads, head_dim].

    qkv: [tokens, query_heads + 2 * key_heads, head_dim]. rotation: [tokens, head_dim] in fp32, the cosines of a
    token's angles and then their sines. The gains, both or neither, are the [head_dim] weights of the QK-norm,
    less `offset`.
    """
    if backend.uses_triton(qkv):
        from packtrain.kernels.triton.rotary import SplitAndRotate

        split: tuple[Tensor, Tensor, Tensor] = SplitAndRotate.apply(
            qkv, rotation, query_heads, query_gain, key_gain, eps, offset
        )
        return split
    key_heads = (qkv.shape[1] - query_heads) // 2
    queries, keys, values = qkv.split([query_heads, key_heads, key_heads], 1)
    queries = _rotate_twin(queries, rotation, query_gain, eps, offset)
    return queries, _rotate_twin(keys, rotation, key_gain, eps, offset), values


def _rotate_twin(heads: Tensor, rotation: Tensor, gain: Tensor | None, eps: float, offset: float) -> Tensor:
    wide = backend.widen(heads)
    first, second = (wide if gain is None else rms_norm_twin(wide, gain, eps, offset)).chunk(2, -1)
    cos, sin = rotation[:, None].chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype)
