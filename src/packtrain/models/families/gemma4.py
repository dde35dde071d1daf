"""Gemma 4 in all sizes, with or without experts. Its global layers have larger heads than its sliding ones."""

from dataclasses import replace
from typing import Any

from packtrain.layers.block import UNNAMED, Branch, LayerSpec
from packtrain.layers.experts import ExpertsSpec
from packtrain.layers.mlp import MlpSpec
from packtrain.layers.norm import NormSpec
from packtrain.layers.parallel_moe import ParallelMoeSpec
from packtrain.layers.per_layer_inputs import PerLayerGateSpec, PerLayerInputsSpec
from packtrain.layers.rotary import Rotary
from packtrain.layers.shared_kv_attention import SharedKvAttentionSpec
from packtrain.models.families.architecture import Architecture
from packtrain.models.families.builders import BOTH_NORMS, attention_biases, mlp_spec, router_spec
from packtrain.models.vision.spec import VisionSpec
from packtrain.ops.attention.contract import AttentionParams

SUPPORTED: dict[str, tuple[object, ...]] = {
    "is_heterogeneous": (False, True),  # see `obstacle`
    "use_bidirectional_attention": (None, "vision"),  # only an image's tokens see later ones
    "rope_type": ("default", "proportional"),
    "partial_rotary_factor": (None, 0.25, 0.5, 0.75, 1),  # the share of a head whose frequencies are not zero
}
_KEY_VALUE_MODULES = ("k_proj", "v_proj", "k_norm")


def obstacle(config: Any) -> str | None:
    """What the decoder lacks in a text config, where no single setting shows it."""
    if others := set(config.per_layer_attributes or ()) - {"head_dim", "num_key_value_heads"}:
        return f"{min(others)} in per_layer_config"
    layers = list(zip(config.layer_types, config.per_layer_config, strict=False))
    if any(getattr(layer, "skip", None) for _, layer in layers):
        return "skip in per_layer_config"
    if len({(kind, layer.head_dim, layer.num_key_value_heads) for kind, layer in layers}) > len(
        set(config.layer_types)
    ):
        return "layers of one type that differ in per_layer_config"
    if _writers(config).keys() != set(config.layer_types[_first_reusing(config) :]):
        return f"num_kv_shared_layers {config.num_kv_shared_layers}"
    if _per_layer_width(config) and config.vocab_size_per_layer_input != config.vocab_size:
        return f"vocab_size_per_layer_input {config.vocab_size_per_layer_input}"
    return None


def gemma4_text(config: Any) -> Architecture:
    hidden, count, norm = config.hidden_size, config.num_hidden_layers, NormSpec(config.rms_norm_eps)
    width, mlp, reusing = _per_layer_width(config), mlp_spec(config), range(_first_reusing(config), count)
    wide_mlp = replace(mlp, intermediate=2 * mlp.intermediate) if config.use_double_wide_mlp else mlp
    layers = []
    for index, attention in enumerate(_attention_specs(config, norm)):
        feed_forward = _feed_forward(config, wide_mlp if index in reusing else mlp, norm)
        branches = [Branch("self_attn", attention, *BOTH_NORMS[:2]), feed_forward]
        if width:
            gate = PerLayerGateSpec(hidden, width, mlp.activation, index)
            branches.append(Branch(UNNAMED, gate, None, "post_per_layer_input_norm"))
        layers.append(LayerSpec(tuple(branches), hidden, norm, output_scale="layer_scalar"))
    return Architecture(
        tuple(layers),
        embedding_scale=hidden**0.5,
        logit_softcap=config.final_logit_softcapping,
        unused=tuple(f"layers.{index}.self_attn.{name}" for index in reusing for name in _KEY_VALUE_MODULES),
        entry=PerLayerInputsSpec(hidden, count, width, norm.eps) if width else None,
    )


def gemma4(config: Any) -> Architecture:
    """The text model inside the multimodal one. All else in its files belongs to the towers."""
    text = "model.language_model."
    placeholders = config.image_token_id, config.video_token_id, config.audio_token_id
    parts = ("embed_vision",) if config.model_type == "gemma4_unified" else ("vision_tower", "embed_vision")
    vision = VisionSpec(config.image_token_id, parts, is_bidirectional=_is_bidirectional(config.text_config))
    return replace(
        gemma4_text(config.text_config),
        prefix=text[:-1],
        key_prefixes=((text, text), ("language_model.", text), ("lm_head.", "lm_head."), ("", None)),
        read_as_padding=tuple(each for each in placeholders if each is not None),
        vision=None if config.vision_config is None else vision,
    )


def _feed_forward(config: Any, mlp: MlpSpec, norm: NormSpec) -> Branch:
    """The unified model has no experts, whatever its file says."""
    if not (hasattr(type(config), "enable_moe_block") and config.enable_moe_block):
        return Branch("mlp", mlp, *BOTH_NORMS[2:])
    router = router_spec(config, "num_experts", "top_k_experts", name="proj", is_linear_module=True)
    experts = ExpertsSpec(config.moe_intermediate_size, mlp.activation)
    return Branch(f"{UNNAMED}_moe", ParallelMoeSpec(mlp.hidden, router, experts, mlp, norm=norm), None, BOTH_NORMS[3])


def _attention_specs(config: Any, norm: NormSpec) -> list[SharedKvAttentionSpec]:
    of_type = {kind: _attention_of_type(config, kind, norm) for kind in set(config.layer_types)}
    specs = [of_type[kind] for kind in config.layer_types]
    for kind, index in _writers(config).items():
        specs[index] = replace(of_type[kind], shared_name=kind)
    for index in range(_first_reusing(config), len(specs)):
        kind = config.layer_types[index]
        specs[index] = replace(of_type[kind], shared_name=kind, qkv_names=("q_proj",), norm_names=("q_norm",))
    return specs


def _attention_of_type(config: Any, kind: str, norm: NormSpec) -> SharedKvAttentionSpec:
    layer, is_sliding = config.per_layer_config[kind], kind == "sliding_attention"
    keys_are_values = config.attention_k_eq_v and not is_sliding
    return SharedKvAttentionSpec(
        config.hidden_size,
        config.num_attention_heads,
        layer.num_key_value_heads,
        layer.head_dim,
        AttentionParams(1.0, config.sliding_window if is_sliding else None),
        Rotary(layer, layer.head_dim, kind),
        norm,
        qk_norm="per_head",
        qkv_names=("q_proj", "k_proj") if keys_are_values else ("q_proj", "k_proj", "v_proj"),
        # In transformers, the global layers stay causal except in the unified model.
        sees_whole_images=_is_bidirectional(config) and (is_sliding or config.model_type == "gemma4_unified_text"),
        **attention_biases(config),
    )


def _is_bidirectional(config: Any) -> bool:
    return bool(config.use_bidirectional_attention == "vision")


def _first_reusing(config: Any) -> int:
    """From this layer on, each takes the keys and values of the last earlier one of its type that has its own."""
    return max(int(config.num_hidden_layers - config.num_kv_shared_layers), 0)


def _writers(config: Any) -> dict[str, int]:
    """By layer type, the layer whose keys and values are reused."""
    first = _first_reusing(config)
    return {kind: index for index, kind in enumerate(config.layer_types[:first]) if kind in config.layer_types[first:]}


def _per_layer_width(config: Any) -> int:
    """The unified model has no per-layer embeddings, whatever its file says."""
    return config.hidden_size_per_layer_input if hasattr(type(config), "hidden_size_per_layer_input") else 0
