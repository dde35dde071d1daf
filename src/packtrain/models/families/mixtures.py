"""Mixtures of experts in a Llama-like block: Qwen3-MoE, Mixtral, GLM-4-MoE and gpt-oss."""

from dataclasses import replace
from typing import Any

from packtrain.layers.experts import ExpertsSpec
from packtrain.layers.moe import MoeSpec
from packtrain.layers.router import RouterSpec
from packtrain.models.families.architecture import Architecture
from packtrain.models.families.builders import (
    activation_of,
    attention_biases,
    attention_specs,
    mlp_spec,
    sliding_windows,
    stack,
)
from packtrain.ops.expert_gate import ClampedGate


def qwen3_moe(config: Any) -> Architecture:
    count = config.num_hidden_layers
    windows = [config.sliding_window] * count
    mixers = attention_specs(config, windows=windows, qk_norm="per_head", **attention_biases(config))
    router = RouterSpec(config.num_experts, config.num_experts_per_tok, normalises=config.norm_topk_prob)
    moe = MoeSpec(config.hidden_size, router, ExpertsSpec(config.moe_intermediate_size, activation_of(config)))
    sparse = set(range(config.decoder_sparse_step - 1, count, config.decoder_sparse_step)) - {*config.mlp_only_layers}
    feed_forwards = [moe if index in sparse else mlp_spec(config) for index in range(count)]
    return Architecture(stack(config, mixers, feed_forwards), has_router_loss=True)


def mixtral(config: Any) -> Architecture:
    mixers = attention_specs(config, windows=[config.sliding_window] * config.num_hidden_layers)
    router = RouterSpec(config.num_local_experts, config.num_experts_per_tok)
    moe = MoeSpec(config.hidden_size, router, ExpertsSpec(config.intermediate_size, activation_of(config)))
    return Architecture(
        stack(config, mixers, moe),
        key_infixes=((".block_sparse_moe.", ".mlp."),),
        expert_names=("w1", "w3", "w2"),
        has_router_loss=True,
    )


def glm4_moe(config: Any) -> Architecture:
    """Its files hold the layers for multi-token prediction after the model's own."""
    count, width = config.num_hidden_layers, config.moe_intermediate_size
    mixers = attention_specs(
        config,
        rotated_share=config.rope_parameters.get("partial_rotary_factor", 1.0),
        qk_norm="per_head" if config.use_qk_norm else None,
        qkv_bias=config.attention_bias,
    )
    router = RouterSpec(
        config.n_routed_experts,
        config.num_experts_per_tok,
        "sigmoid",
        normalises=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        choice_bias=True,
        groups=config.n_group,
        top_groups=config.topk_group,
    )
    dense = mlp_spec(config)
    shared = replace(dense, intermediate=width * config.n_shared_experts)
    moe = MoeSpec(config.hidden_size, router, ExpertsSpec(width, dense.activation), shared, "shared_experts")
    feed_forwards = [dense if index < config.first_k_dense_replace else moe for index in range(count)]
    drafts = range(count, count + max(getattr(config, "num_nextn_predict_layers", 1), 1))
    return Architecture(stack(config, mixers, feed_forwards), unused=tuple(f"layers.{index}" for index in drafts))


def gpt_oss(config: Any) -> Architecture:
    mixers = attention_specs(config, windows=sliding_windows(config), sinks=True, **attention_biases(config))
    router = RouterSpec(config.num_local_experts, config.num_experts_per_tok, bias=True, name="router")
    gate = ClampedGate(getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0))
    experts = ExpertsSpec(config.intermediate_size, gate, bias=True, is_transposed=True)
    return Architecture(stack(config, mixers, MoeSpec(config.hidden_size, router, experts)), has_router_loss=True)
