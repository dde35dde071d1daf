"""Model families. Each is a function from `config.json` to an `Architecture`: a list of layer specs, and the ends."""

from collections.abc import Callable
from typing import Any

from packtrain.errors import quoted
from packtrain.layers.rotary import ROPE_TYPES, rope_parameters
from packtrain.models.families import gemma, gemma4, lfm2, llama, mixtures, qwen3_5, qwen3_vl
from packtrain.models.families.architecture import Architecture
from packtrain.models.families.builders import ACTIVATIONS, activation_key
from packtrain.models.quantisation import stored_format

FAMILIES: dict[str, Callable[[Any], Architecture]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "qwen3_vl": qwen3_vl.qwen3_vl,
    "qwen3_5_text": qwen3_5.qwen3_5_text,
    "qwen3_5": qwen3_5.qwen3_5,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3_text,
    "gemma3": gemma.gemma3,
    "gemma4_text": gemma4.gemma4_text,
    "gemma4": gemma4.gemma4,
    "gemma4_unified_text": gemma4.gemma4_text,
    "gemma4_unified": gemma4.gemma4,
    "phi3": llama.phi3,
    "smollm3": llama.smollm3,
    "granite": llama.granite,
    "lfm2": lfm2.lfm2,
    "olmo2": llama.olmo2,
    "olmo3": llama.olmo3,
    "qwen3_moe": mixtures.qwen3_moe,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_text,
    "qwen3_5_moe": qwen3_5.qwen3_5,
    "mixtral": mixtures.mixtral,
    "glm4_moe": mixtures.glm4_moe,
    "gpt_oss": mixtures.gpt_oss,
}


# The values that the decoder implements for each setting. A family's own entries replace the usual ones.
_USUALLY_SUPPORTED: dict[str, tuple[object, ...]] = {
    "is_heterogeneous": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (None, False),
    "layer_types": (None, "full_attention", "sliding_attention"),
    "rope_type": ROPE_TYPES,
    "partial_rotary_factor": (None, 1),
}
_SUPPORTED: dict[str, dict[str, tuple[object, ...]]] = {
    "gemma3_text": {"attn_logit_softcapping": (None,)},
    "gemma4_text": gemma4.SUPPORTED,
    "gemma4_unified_text": gemma4.SUPPORTED,
    "glm4_moe": {"partial_rotary_factor": (0.25, 0.5, 0.75, 1)},
    "lfm2": {"layer_types": ("full_attention", "conv")},
    "phi3": {"partial_rotary_factor": (0.25, 0.5, 0.75, 1)},
    "qwen3_5_text": qwen3_5.SUPPORTED,
    "qwen3_5_moe_text": qwen3_5.SUPPORTED,
}
# By the type of the text model, what a list of values cannot say
_OBSTACLES: dict[str, Callable[[Any], str | None]] = {
    "gemma4_text": gemma4.obstacle,
    "gemma4_unified_text": gemma4.obstacle,
    "qwen3_5_text": qwen3_5.obstacle,
    "qwen3_5_moe_text": qwen3_5.obstacle,
}
# With 0 for one of these, transformers builds matrices without elements, which the kernels do not take.
_EXPERT_WIDTHS = "moe_intermediate_size", "n_shared_experts", "shared_expert_intermediate_size"


def architecture_of(config: Any) -> Architecture:
    return FAMILIES[config.model_type](config)


def unimplemented_setting(config: Any) -> str | None:
    """What keeps the model from our decoder, if anything. To ignore it would be to train another model."""
    if config.model_type not in FAMILIES:
        return f"model_type {config.model_type!r}"
    if stored_format(config) in ("bitsandbytes", "unknown"):
        return "a quantization_config"
    text = config.get_text_config()
    if text.model_type in _OBSTACLES and (obstacle := _OBSTACLES[text.model_type](text)):
        return obstacle
    if empty := next((key for key in _EXPERT_WIDTHS if hasattr(type(text), key) and getattr(text, key) == 0), None):
        return f"{empty} 0"
    supported: Any = (
        {activation_key(text): tuple(ACTIVATIONS)} | _USUALLY_SUPPORTED | _SUPPORTED.get(text.model_type, {})
    )
    stated = [(key, getattr(part, key)) for key in supported for part in (text, config) if hasattr(part, key)]
    stated += (item for rope in rope_parameters(text).values() for item in rope.items() if item[0] in supported)
    for key, value in stated:
        for each in value if isinstance(value, list) else [value]:
            if each not in supported[key]:
                return f"{key} {quoted(each)}"
    return None
