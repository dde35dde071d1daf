"""Llama, and the families that differ from it in a few settings."""

from typing import Any

from packtrain.layers.rotary import NO_ROTATION, SHARED_ROTATION
from packtrain.models.families.architecture import Architecture
from packtrain.models.families.builders import (
    POST_NORMS,
    attention_biases,
    attention_specs,
    mlp_spec,
    sliding_windows,
    stack,
)


def llama(config: Any, **attention: Any) -> Architecture:
    mixers = attention_specs(config, **attention_biases(config), **attention)
    return Architecture(stack(config, mixers, mlp_spec(config, bias=config.mlp_bias)))


def mistral(config: Any) -> Architecture:
    return Architecture(
        stack(config, attention_specs(config, windows=[config.sliding_window] * config.num_hidden_layers))
    )


def qwen2(config: Any) -> Architecture:
    return Architecture(stack(config, attention_specs(config, windows=sliding_windows(config), qkv_bias=True)))


def qwen3(config: Any) -> Architecture:
    return Architecture(
        stack(
            config,
            attention_specs(config, windows=sliding_windows(config), qk_norm="per_head", **attention_biases(config)),
        )
    )


def smollm3(config: Any) -> Architecture:
    rotations = [SHARED_ROTATION if rotates else NO_ROTATION for rotates in config.no_rope_layers]
    return llama(config, windows=sliding_windows(config), rotations=rotations[: config.num_hidden_layers])


def granite(config: Any) -> Architecture:
    layers = llama(config, scale=config.attention_multiplier).layers
    layers = tuple(layer._replace(branch_scale=config.residual_multiplier) for layer in layers)
    return Architecture(layers, embedding_scale=config.embedding_multiplier, logit_divisor=config.logits_scaling)


def phi3(config: Any) -> Architecture:
    """Phi-4-mini is of this type too, and rotates only part of each head."""
    windows = [config.sliding_window] * config.num_hidden_layers
    share = config.rope_parameters.get("partial_rotary_factor", 1.0)
    mixers = attention_specs(config, windows=windows, rotated_share=share, qkv_names=("qkv_proj",))
    return Architecture(stack(config, mixers, mlp_spec(config, gate_up_names=("gate_up_proj",))))


def olmo2(config: Any, **attention: Any) -> Architecture:
    mixers = attention_specs(config, qk_norm="all_heads", **attention_biases(config), **attention)
    return Architecture(stack(config, mixers, norms=POST_NORMS))


def olmo3(config: Any) -> Architecture:
    return olmo2(config, windows=sliding_windows(config), rotations=config.layer_types)
