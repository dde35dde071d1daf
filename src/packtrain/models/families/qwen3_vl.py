"""Qwen3-VL: Qwen3's blocks, with positions on three axes and DeepStack."""

from typing import Any

from packtrain.models.families.architecture import Architecture
from packtrain.models.families.builders import attention_biases, attention_specs, stack
from packtrain.models.vision.spec import GridPositions, VisionSpec


def qwen_vision(config: Any, usual_sections: tuple[int, ...], deepstack: int = 0) -> VisionSpec:
    sections = tuple(config.text_config.rope_parameters.get("mrope_section", usual_sections))
    grid = GridPositions(config.vision_config.spatial_merge_size, sections)
    return VisionSpec(config.image_token_id, ("visual",), grid=grid, deepstack=deepstack)


def qwen3_vl(config: Any) -> Architecture:
    text, tower, prefix = config.text_config, config.vision_config, "model.language_model."
    levels = sum(index in tower.deepstack_visual_indexes for index in range(tower.depth))
    return Architecture(
        stack(text, attention_specs(text, qk_norm="per_head", **attention_biases(text))),
        prefix=prefix[:-1],
        key_prefixes=((prefix, prefix), ("language_model.", prefix), ("lm_head.", "lm_head."), ("", None)),
        vision=qwen_vision(config, (24, 20, 20), min(levels, text.num_hidden_layers)),
    )
