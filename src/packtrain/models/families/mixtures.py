"""Mixtures of experts in a Llama-like block: Qwen3-MoE, Mixtral, GLM-4-MoE and gpt-oss."""

from dataclasses import replace
from typing import Any

from packtrain.layers.experts import ExpertsSpec
from packtrain.layers.moe import MoeSpec
from packtrain.models.families.architecture import Architecture
from packtrain.models.families.builders import (
    activation_of,
    attention_biases,
    attention_specs,
    impossible,
    mlp_spec,
    router_spec,
    sliding_windows,
    stack,
)
from packtrain.ops.expert_gate import ClampedGate


def qwen3_moe(config: Any) -> Architecture:
    count = config.num_hidden_layers
    windows = [config.sliding_window] * count
    mixers = attention_specs(config, windows=windows, qk_norm="per_head", **attention_biases(config))
    if not config.decoder_sparse_step:
        raise impossible(config, "It is the distance between layers with experts", "decoder_sparse_step")
    sparse = {index for index in range(count) if config.num_experts and (index + 1) % config.decoder_sparse_step == 0}
    sparse -= set(config.mlp_only_layers)
    feed_forwards = [_qwen3_experts(config) if index in sparse else mlp_spec(config) for index in range(count)]
    return Architecture(stack(config, mixers, feed_forwards), has_router_loss=bool(sparse))


def _qwen3_experts(config: Any) -> MoeSpec:
    router = router_spec(config, "num_experts", normalises=config.norm_topk_prob)
    return MoeSpec(config.hidden_size, router, ExpertsSpec(config.moe_intermediate_size, activation_of(config)))


def mixtral(config: Any) -> Architecture:
    mixers = attention_specs(config, windows=[config.sliding_window] * config.num_hidden_layers)
    router = router_spec(config, "num_local_experts")
    moe = MoeSpec(config.hidden_size, router, ExpertsSpec(config.intermediate_size, activation_of(config)))
    return Architecture(
        stack(config, mixers, moe),
        key_infixes=((".block_sparse_moe.", ".mlp."),),
        expert_names=("w1", "w3", "w2"),
        has_router_loss=True,
    )


def glm4_moe(config: Any) -> Architecture:
    """Its files hold the layers for multi-token prediction after the model's own."""
    count = config.num_hidden_layers
    mixers = attention_specs(
        config,
        rotated_share=config.rope_parameters.get("partial_rotary_factor", 1.0),
        qk_norm="per_head" if config.use_qk_norm else None,
        qkv_bias=config.attention_bias,
    )
    first_sparse = config.first_k_dense_replace
    feed_forwards = [mlp_spec(config) if index < first_sparse else _glm4_experts(config) for index in range(count)]
    drafts = range(count, count + max(getattr(config, "num_nextn_predict_layers", 1), 1))
    return Architecture(stack(config, mixers, feed_forwards), unused=tuple(f"layers.{index}" for index in drafts))


def _glm4_experts(config: Any) -> MoeSpec:
    router = router_spec(
        config,
        "n_routed_experts",
        scores="sigmoid",
        normalises=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        choice_bias=True,
        groups=config.n_group,
        top_groups=config.topk_group,
    )
    if router.groups < 1 or router.experts % router.groups or router.experts < 2 * router.groups:
        raise impossible(config, "The experts must form equal groups of two or more", "n_routed_experts", "n_group")
    if router.top_groups > router.groups or router.top_groups * router.experts // router.groups < router.top_k:
        keys = "n_routed_experts", "n_group", "topk_group", "num_experts_per_tok"
        raise impossible(config, "A token's groups must exist, and hold as many experts as it chooses", *keys)
    experts = ExpertsSpec(config.moe_intermediate_size, activation_of(config))
    shared = replace(mlp_spec(config), intermediate=experts.width * config.n_shared_experts)
    return MoeSpec(config.hidden_size, router, experts, shared, "shared_experts")


def gpt_oss(config: Any) -> Architecture:
    mixers = attention_specs(config, windows=sliding_windows(config), sinks=True, **attention_biases(config))
    router = router_spec(config, "num_local_experts", bias=True, name="router")
    gate = ClampedGate(getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0))
    experts = ExpertsSpec(config.intermediate_size, gate, bias=True, is_transposed=True)
    return Architecture(stack(config, mixers, MoeSpec(config.hidden_size, router, experts)), has_router_loss=True)
