"""A decoding step of Gated DeltaNet: one new token of each sequence, with the state updated where it lies.

A sequence's state is flat: the delta rule's matrices, and then the convolution's inputs at the last `taps - 1` tokens.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from packtrain.ops import backend
from packtrain.ops.backend import widen
from packtrain.ops.delta.contract import DeltaSizes
from packtrain.ops.delta.conv import reference_qkv
from packtrain.ops.movable import Movable


class DecayWeights(NamedTuple):
    """Each is [num_value_heads]."""

    log_rate: Tensor
    bias: Tensor


def log_decay_and_beta(gates: Tensor, weights: DecayWeights) -> tuple[Tensor, Tensor]:
    """`gates` is [tokens, 2 * num_value_heads]: the logits of beta, and then those of the decay."""
    for_beta, for_decay = widen(gates).chunk(2, 1)
    return -widen(weights.log_rate).exp() * functional.softplus(for_decay + weights.bias), for_beta.sigmoid()


def state_size(sizes: DeltaSizes, taps: int) -> int:
    return math.prod(sizes.state_shape) + (taps - 1) * sum(sizes.widths)


def state_parts(states: Tensor, sizes: DeltaSizes) -> tuple[Tensor, Tensor]:
    """Views of [slots, *state_shape] and of [slots, taps - 1, channels]."""
    matrices, history = states.tensor_split([math.prod(sizes.state_shape)], 1)
    return matrices.unflatten(1, sizes.state_shape), history.unflatten(1, (-1, sum(sizes.widths)))


def delta_step(
    inputs: Tensor,
    gates: Tensor,
    conv_weight: Tensor,
    weights: DecayWeights,
    states: Movable,
    slots: Tensor,
    sizes: DeltaSizes,
) -> Tensor:
    """[sequences, num_value_heads, value_dim]. `inputs` are the convolution's; they and `gates` may be strided."""
    if backend.uses_triton(inputs) and sizes.has_kernels:
        from packtrain.ops.triton import delta_step as kernels

        return kernels.delta_step(inputs, gates, conv_weight, weights, states, slots, sizes)
    state, before = state_parts(states.rows(slots), sizes)
    queries, keys, values = sizes.heads(widen(reference_qkv(before, inputs, conv_weight, sizes)))
    log_decay, beta = log_decay_and_beta(gates, weights)
    state = state * log_decay.exp()[..., None, None]
    updates = beta[..., None] * (values - (keys[..., None] * state).sum(2))
    state = state + keys[..., None] * updates[:, :, None]
    states.set_rows(slots, torch.cat([state.flatten(1), before[:, 1:].flatten(1), widen(inputs)], 1))
    return (queries[..., None] * state).sum(2).to(inputs.dtype)
