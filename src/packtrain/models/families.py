"""Model families as data: what `config.json` says, in the decoder's terms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from packtrain.errors import quoted
from packtrain.kernels.gated import Activation
from packtrain.models.rotary import NO_ROTATION, ROPE_TYPES, SHARED_ROTATION, rope_parameters


@dataclass(frozen=True)
class Architecture:
    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    head_dim: int
    norm_eps: float
    padding_id: int | None
    activation: Activation
    attention_scale: float
    windows: tuple[int | None, ...]  # one for each block; None for full attention
    rotations: tuple[str, ...]  # one for each block: which of the config's rotary settings it uses
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    stored_fused: bool = False  # the files hold `qkv_proj` and `gate_up_proj`
    norm_offset: float = 0.0  # a norm's gain is its weight plus this
    norms_updates: bool = False  # a second norm follows attention and the feed-forward
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    logit_divisor: float = 1.0


def _biases(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def _llama(config: Any) -> dict[str, Any]:
    return _biases(config) | {"mlp_bias": config.mlp_bias}


def _one_window(config: Any) -> dict[str, Any]:
    return {"windows": (config.sliding_window,) * config.num_hidden_layers}


def _typed_windows(config: Any) -> dict[str, Any]:
    return {"windows": tuple(config.sliding_window if t == "sliding_attention" else None for t in config.layer_types)}


def _gemma(config: Any) -> dict[str, Any]:
    return {
        **_biases(config),
        **_typed_windows(config),
        "norm_offset": 1.0,
        "norms_updates": True,
        "embedding_scale": config.hidden_size**0.5,
        "attention_scale": config.query_pre_attn_scalar**-0.5,
        "logit_softcap": config.final_logit_softcapping,
    }


FAMILIES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "llama": _llama,
    "mistral": _one_window,
    "qwen2": lambda config: _typed_windows(config) | {"qkv_bias": True},
    "qwen3": lambda config: _typed_windows(config) | _biases(config) | {"qk_norm": True},
    "gemma2": lambda config: _gemma(config) | {"attention_softcap": config.attn_logit_softcapping},
    "gemma3_text": lambda config: _gemma(config) | {"qk_norm": True, "rotations": tuple(config.layer_types)},
    "phi3": lambda config: _one_window(config) | {"stored_fused": True},
    "smollm3": lambda config: {
        **_llama(config),
        **_typed_windows(config),
        "rotations": tuple(SHARED_ROTATION if rotates else NO_ROTATION for rotates in config.no_rope_layers),
    },
    "granite": lambda config: {
        **_llama(config),
        "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier,
        "attention_scale": config.attention_multiplier,
        "logit_divisor": config.logits_scaling,
    },
}

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def _activation_key(config: Any) -> str:
    return "hidden_activation" if hasattr(type(config), "hidden_activation") else "hidden_act"  # a file may hold both


def unimplemented_setting(config: Any) -> str | None:
    """What keeps the model from our decoder, if anything. To ignore it would be to train another model."""
    if config.model_type not in FAMILIES:
        return f"model_type {config.model_type!r}"
    allowed: dict[str, Any] = {
        _activation_key(config): tuple(_ACTIVATIONS),
        "quantization_config": (None,),
        "is_heterogeneous": (False,),
        "is_causal": (True,),
        "use_bidirectional_attention": (None, False),
    }
    if config.model_type == "gemma3_text":
        allowed["attn_logit_softcapping"] = (None,)
    settings = [(key, getattr(config, key, values[0]), values) for key, values in allowed.items()]
    for kind in getattr(config, "layer_types", None) or ():
        settings.append(("layer_types", kind, ("full_attention", "sliding_attention")))
    for rope in rope_parameters(config).values():
        settings.append(("rope_type", rope["rope_type"], ROPE_TYPES))
        settings.append(("partial_rotary_factor", rope.get("partial_rotary_factor", 1), (1,)))
    return next((f"{key} {quoted(value)}" for key, value, values in settings if value not in values), None)


def architecture_of(config: PreTrainedConfig) -> Architecture:
    settings: Any = config
    padding_id, blocks = settings.pad_token_id, settings.num_hidden_layers
    head_dim = getattr(config, "head_dim", None) or settings.hidden_size // settings.num_attention_heads
    usual = {"attention_scale": head_dim**-0.5, "windows": (None,) * blocks, "rotations": (SHARED_ROTATION,) * blocks}
    return Architecture(
        hidden=settings.hidden_size,
        intermediate=settings.intermediate_size,
        heads=settings.num_attention_heads,
        key_heads=settings.num_key_value_heads,
        head_dim=head_dim,
        norm_eps=settings.rms_norm_eps,
        padding_id=padding_id + settings.vocab_size if padding_id is not None and padding_id < 0 else padding_id,
        activation=_ACTIVATIONS[getattr(config, _activation_key(config))],
        **usual | FAMILIES[config.model_type](config),
    )
