"""The calls by which `kernels.py` times Gated DeltaNet's kernels, in the order in which the sublayer makes them."""

from functools import partial

import torch
from torch import Tensor

from packtrain.batch import Layout
from packtrain.layers.delta import DeltaNetSpec
from packtrain.ops.delta.contract import DeltaInputs
from packtrain.ops.delta.conv import conv_qkv, conv_qkv_backward_
from packtrain.ops.delta.step import DecayWeights, delta_step, log_decay_and_beta, state_size
from packtrain.ops.gated_norm import gated_norm, gated_norm_backward_
from packtrain.ops.movable import Movable
from packtrain.ops.norm import NormWeight
from packtrain.tools.bench.timing import Calls


def delta_net_calls(spec: DeltaNetSpec, layout: Layout, like: Tensor, sequences: int) -> Calls:
    def normal(*shape: int) -> Tensor:
        return like.new_empty(shape).normal_()

    sizes = spec.sizes
    with torch.device("meta"):
        sublayer = spec.build()
    conv, rule = sublayer.plan(layout, like)
    tokens = sum(segment.length for segment in layout.segments)
    channels = sum(sizes.widths)
    taps = normal(channels, spec.taps)
    decay = DecayWeights(normal(sizes.num_value_heads), normal(sizes.num_value_heads))

    conv_inputs = normal(tokens, channels)
    yield "delta rule's convolution", partial(conv_qkv, conv_inputs, taps, conv, sizes)
    gates = log_decay_and_beta(normal(tokens, 2 * sizes.num_value_heads), decay)
    inputs = DeltaInputs(conv_qkv(conv_inputs, taps, conv, sizes), *gates)
    yield "delta rule", partial(rule.forward, inputs)
    heads, chunks = rule.forward(inputs)
    gate = normal(tokens, sizes.widths[2])
    norm = NormWeight(normal(sizes.value_dim), spec.norm.eps)
    yield "gated norm", partial(gated_norm, heads, gate, norm)

    grad_norm = torch.zeros_like(norm.weight, dtype=torch.float32)
    yield "gated norm, backward", partial(gated_norm_backward_, heads, gate, norm, normal(*gate.shape), grad_norm)
    yield "delta rule, backward", partial(rule.backward, inputs, chunks, normal(*heads.shape))
    grads = normal(tokens, channels), torch.zeros_like(taps, dtype=torch.float32)
    yield "delta rule's convolution, backward", partial(conv_qkv_backward_, conv_inputs, taps, conv, sizes, *grads)

    new_tokens = normal(sequences, channels), normal(sequences, 2 * sizes.num_value_heads)
    states = Movable.of(like.new_zeros(sequences, state_size(sizes, spec.taps), dtype=torch.float32))
    slots = torch.arange(sequences, device=like.device)
    yield "delta rule's decoding step", partial(delta_step, *new_tokens, taps, decay, states, slots, sizes)
