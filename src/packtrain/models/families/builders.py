"""The parts that most families share, each read from a config under its usual keys."""

from collections.abc import Sequence
from typing import Any

from packtrain.errors import UsageError
from packtrain.layers.attention import AttentionSpec
from packtrain.layers.block import Branch, LayerSpec
from packtrain.layers.mlp import MlpSpec
from packtrain.layers.norm import NormSpec
from packtrain.layers.rotary import SHARED_ROTATION, Rotary
from packtrain.layers.router import RouterSpec
from packtrain.layers.sublayer import SublayerSpec
from packtrain.ops.attention.contract import AttentionParams
from packtrain.ops.gated import Activation

# The names of the norms before and after the mixer, and before and after the feed-forward.
Norms = tuple[str | None, str | None, str | None, str | None]
PRE_NORMS: Norms = ("input_layernorm", None, "post_attention_layernorm", None)
POST_NORMS: Norms = (None, "post_attention_layernorm", None, "post_feedforward_layernorm")
BOTH_NORMS: Norms = (
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
)

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def attention_specs(
    config: Any,
    norm: NormSpec | None = None,
    *,
    kind: type[AttentionSpec] = AttentionSpec,
    scale: float | None = None,
    softcap: float | None = None,
    windows: Sequence[int | None] | None = None,
    rotations: Sequence[str] | None = None,
    rotated_share: float = 1.0,
    **settings: Any,
) -> list[AttentionSpec]:
    """One for each layer. `windows` and `rotations` have an entry for each, and `settings` go to `kind`."""
    if config.num_key_value_heads < 1 or config.num_attention_heads % config.num_key_value_heads:
        raise impossible(config, "Each KV head must serve as many heads", "num_attention_heads", "num_key_value_heads")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    sizes = config.hidden_size, config.num_attention_heads, config.num_key_value_heads, head_dim
    rotations = rotations or [SHARED_ROTATION] * config.num_hidden_layers
    rotaries = {name: Rotary(config, int(head_dim * rotated_share), name) for name in set(rotations)}
    params = AttentionParams(head_dim**-0.5 if scale is None else scale, None, softcap)
    return [
        kind(*sizes, params._replace(window=window), rotaries[name], norm or NormSpec(config.rms_norm_eps), **settings)
        for window, name in zip(windows or [None] * len(rotations), rotations, strict=True)
    ]


def mlp_spec(config: Any, **settings: Any) -> MlpSpec:
    return MlpSpec(config.hidden_size, config.intermediate_size, activation_of(config), **settings)


def router_spec(config: Any, experts_key: str, top_k_key: str = "num_experts_per_tok", **settings: Any) -> RouterSpec:
    experts, top_k = getattr(config, experts_key), getattr(config, top_k_key)
    if not 0 < (top_k or 0) <= (experts or 0):
        raise impossible(config, "A token must choose from one to all of the experts", top_k_key, experts_key)
    return RouterSpec(experts, top_k, **settings)


def impossible(config: Any, rule: str, *keys: str) -> UsageError:
    """For settings that describe no model, so that the fallback is no remedy."""
    stated = ", ".join(f"{key} {getattr(config, key)}" for key in keys)
    return UsageError(f"The model's config.json has {stated}. {rule}. Correct it, or restore it from a copy.")


def stack(
    config: Any,
    mixers: Sequence[SublayerSpec],
    feed_forwards: SublayerSpec | Sequence[SublayerSpec] | None = None,
    norms: Norms = PRE_NORMS,
    norm: NormSpec | None = None,
) -> tuple[LayerSpec, ...]:
    """A layer for each mixer, under Llama's names. The feed-forward is Llama's, or one for all, or one for each."""
    if not isinstance(feed_forwards, Sequence):
        feed_forwards = [feed_forwards or mlp_spec(config)] * len(mixers)
    norm = norm or NormSpec(config.rms_norm_eps)
    return tuple(
        LayerSpec((Branch("self_attn", mixer, *norms[:2]), Branch("mlp", second, *norms[2:])), config.hidden_size, norm)
        for mixer, second in zip(mixers, feed_forwards, strict=True)
    )


def attention_biases(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def sliding_windows(config: Any) -> list[int | None]:
    return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]


def activation_of(config: Any) -> Activation:
    return ACTIVATIONS[getattr(config, activation_key(config))]


def activation_key(config: Any) -> str:
    return "hidden_activation" if hasattr(type(config), "hidden_activation") else "hidden_act"  # a file may hold both
