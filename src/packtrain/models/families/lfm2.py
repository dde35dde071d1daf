"""LFM2: short convolutions, with attention in some layers."""

from typing import Any

from packtrain.layers.block import Branch, LayerSpec
from packtrain.layers.conv import ShortConvSpec
from packtrain.layers.mlp import MlpSpec
from packtrain.layers.norm import NormSpec
from packtrain.models.families.architecture import Architecture
from packtrain.models.families.builders import attention_specs


def lfm2(config: Any) -> Architecture:
    hidden, width, norm = config.hidden_size, config.intermediate_size, NormSpec(config.norm_eps)
    if config.block_auto_adjust_ff_dim:
        width = int(2 * width / 3)
        if config.block_ffn_dim_multiplier is not None:
            width = int(config.block_ffn_dim_multiplier * width)
            width += -width % config.block_multiple_of
    names: Any = {"output_name": "out_proj", "norm_names": ("q_layernorm", "k_layernorm")}
    attention = Branch("self_attn", attention_specs(config, norm, qk_norm="per_head", **names)[0], "operator_norm")
    conv = Branch("conv", ShortConvSpec(hidden, hidden, config.conv_L_cache, config.conv_bias), "operator_norm")
    mlp = Branch("feed_forward", MlpSpec(hidden, width, gate_up_names=("w1", "w3"), down_name="w2"), "ffn_norm")
    layers = (LayerSpec((conv if kind == "conv" else attention, mlp), hidden, norm) for kind in config.layer_types)
    return Architecture(tuple(layers), final_norm_name="embedding_norm")
