"""Qwen3.5 and its successors: Gated DeltaNet, with gated attention in some layers, and an MLP or experts."""

from dataclasses import replace
from typing import Any

from packtrain.layers.block import Branch, LayerSpec
from packtrain.layers.delta import DeltaNetSpec
from packtrain.layers.experts import ExpertsSpec
from packtrain.layers.gated_attention import GatedAttentionSpec
from packtrain.layers.mlp import MlpSpec
from packtrain.layers.moe import MoeSpec
from packtrain.layers.norm import NormSpec
from packtrain.models.fallback.outline import is_multimodal
from packtrain.models.families.architecture import Architecture
from packtrain.models.families.builders import attention_biases, attention_specs, mlp_spec, router_spec
from packtrain.models.families.qwen3_vl import qwen_vision
from packtrain.ops.delta.contract import DeltaSizes

SUPPORTED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "layer_types": ("full_attention", "linear_attention"),
    "linear_conv_kernel_dim": tuple(range(2, 9)),
    "partial_rotary_factor": (0.25, 0.5, 0.75, 1),
}


def obstacle(config: Any) -> str | None:
    """Each key head must serve the same number of value heads."""
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    return f"linear_num_value_heads {values} for {keys} key heads" if values % keys else None


def qwen3_5_text(config: Any, prefix: str = "model") -> Architecture:
    """The multimodal rotation has three axes. Text has one position on all three, so it is the plain rotation."""
    norm = NormSpec(config.rms_norm_eps, offset=1.0)
    share = config.rope_parameters.get("partial_rotary_factor", 1.0)
    gated = attention_specs(
        config, norm, kind=GatedAttentionSpec, rotated_share=share, qk_norm="per_head", **attention_biases(config)
    )
    sizes = DeltaSizes(
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
    )
    delta = DeltaNetSpec(config.hidden_size, sizes, config.linear_conv_kernel_dim, NormSpec(config.rms_norm_eps))
    mixers = {
        "full_attention": Branch("self_attn", gated[0], "input_layernorm"),
        "linear_attention": Branch("linear_attn", delta, "input_layernorm"),
    }
    is_sparse = config.model_type == "qwen3_5_moe_text"
    mlp = Branch("mlp", _moe_spec(config) if is_sparse else mlp_spec(config), "post_attention_layernorm")
    layers = tuple(LayerSpec((mixers[kind], mlp), config.hidden_size, norm) for kind in config.layer_types)
    # Either class reads the other's files. Neither uses the head for multi-token prediction.
    carried = [(name, None) for name in ("mtp.", "visual.", "model.visual.")]
    text = [(name, f"{prefix}.") for name in ("model.language_model.", "language_model.", "model.", "")]
    key_prefixes = *carried, ("lm_head.", "lm_head."), *text
    return Architecture(layers, prefix=prefix, key_prefixes=key_prefixes, has_router_loss=is_sparse)


def _moe_spec(config: Any) -> MoeSpec:
    router, hidden = router_spec(config, "num_experts"), config.hidden_size
    shared = MlpSpec(hidden, config.shared_expert_intermediate_size)
    return MoeSpec(hidden, router, ExpertsSpec(config.moe_intermediate_size), shared, gates_shared=True)


def qwen3_5(config: Any) -> Architecture:
    """The text model inside the multimodal one, under the names of the class that the config gives."""
    if not is_multimodal(config):
        return qwen3_5_text(config.text_config)
    return replace(qwen3_5_text(config.text_config, "model.language_model"), vision=qwen_vision(config, (11, 11, 10)))
