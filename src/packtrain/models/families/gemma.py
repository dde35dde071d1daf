"""Gemma 2 and 3: norms before and after each sublayer, whose weights are stored minus one."""

from dataclasses import replace
from typing import Any

from packtrain.layers.norm import NormSpec
from packtrain.models.families.architecture import Architecture
from packtrain.models.families.builders import BOTH_NORMS, attention_biases, attention_specs, sliding_windows, stack
from packtrain.models.vision.spec import VisionSpec


def _gemma(config: Any, **attention: Any) -> Architecture:
    norm = NormSpec(config.rms_norm_eps, offset=1.0)
    scale = config.query_pre_attn_scalar**-0.5
    mixers = attention_specs(
        config, norm, scale=scale, windows=sliding_windows(config), **attention_biases(config), **attention
    )
    layers = stack(config, mixers, norms=BOTH_NORMS, norm=norm)
    return Architecture(layers, embedding_scale=config.hidden_size**0.5, logit_softcap=config.final_logit_softcapping)


def gemma2(config: Any) -> Architecture:
    return _gemma(config, softcap=config.attn_logit_softcapping)


def gemma3_text(config: Any, **attention: Any) -> Architecture:
    return _gemma(config, qk_norm="per_head", rotations=config.layer_types, **attention)


def gemma3(config: Any) -> Architecture:
    """The text model inside the multimodal one, whose class in transformers applies no softcap to the logits."""
    text = "model.language_model."
    vision = VisionSpec(config.image_token_id, ("vision_tower", "multi_modal_projector"), is_bidirectional=True)
    towers = [(f"{outer}{name}.", None) for outer in ("", "model.") for name in vision.parts]
    renamed = (
        ("language_model.lm_head.", "lm_head."),
        ("language_model.model.", text),
        (f"{text}model.", text),
        ("language_model.", text),
    )
    return replace(
        gemma3_text(config.text_config, sees_whole_images=True),
        logit_softcap=None,
        prefix=text[:-1],
        key_prefixes=(*renamed, *towers),
        vision=vision,
    )
