"""Gives transformers' Qwen3.5 the kernels of flash-linear-attention (fla), also within compiled blocks."""

from importlib import import_module

import torch
from fla.modules.causal_conv1d import causal_conv1d
from transformers.models.qwen3_5 import modeling_qwen3_5


def convolve(channels_first, weight, bias=None, activation=None, **_):
    """transformers' `causal_conv1d_fn`, whose own fast form needs a package that has to be compiled."""
    outputs, _ = causal_conv1d(channels_first.mT, weight, bias, activation=activation)
    return outputs.mT


def use_fla():
    # transformers would hide a failure of this import, and run its far slower plain torch.
    import_module("fla.ops.gated_delta_rule")
    # fla refuses its backward pass on Hopper before Triton 3.7.1, where the result is wrong. Only the time is wanted.
    import_module("fla.ops.common.chunk_o").TRITON_ABOVE_3_7_1 = True
    # While torch.compile traces it, transformers takes its plain-torch delta rule.
    delta_rule = modeling_qwen3_5.torch_chunk_gated_delta_rule
    modeling_qwen3_5.torch_chunk_gated_delta_rule = torch.compiler.disable(delta_rule)
    modeling_qwen3_5.causal_conv1d_fn = torch.compiler.disable(convolve)
