"""A frozen model beside the trained one: a reference, a teacher or a reward model."""

from typing import Any

from packtrain.config.data import TEMPLATE_OPTIONS
from packtrain.config.engine import EngineOptions, LoraOptions
from packtrain.config.parsing import narrowed
from packtrain.engine.model_choice import model_in
from packtrain.engine.policy import Policy
from packtrain.errors import UsageError, quoted
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.hf.spec import ModelSpec, position_limit
from packtrain.models.vision.loading import vision_spec

# The settings that decide the shape of an image's pixels, and its placeholders
_IMAGE_FORMAT = (
    *("image_token_id", "image_size", "patch_size", "model_patch_size", "temporal_patch_size", "spatial_merge_size"),
    *("pooling_kernel_size", "mm_tokens_per_image", "scale_factor"),
)


def frozen_options(options: EngineOptions, **own: Any) -> EngineOptions:
    """Loads a model as it is stored. Its activations are few, so CUDA graphs would cost more than they save."""
    unchanged = dict.fromkeys((*TEMPLATE_OPTIONS, "add_tokens", "max_length", "load_in_4bit"))
    off = {"fp8": False, "cuda_graphs": False, "router_aux_loss_coef": 0.0}
    return narrowed(options, EngineOptions, **dict(LoraOptions()) | unchanged | off | own)


def spec_of(name: str, options: EngineOptions) -> ModelSpec:
    """For the planner, which needs no weights."""
    return ModelSpec.named(model_in(name, read_weights=False), options.trust_remote_code)


def check_same_tokens(policy: Policy, other: Pretrained, flag: str, *, both_ways: bool = False) -> None:
    """The `other` model, which `flag` names, must have the policy's tokens. With `both_ways` it may have no more."""
    other.require(flag, "causal")
    ours, theirs = (_tokens_of(each) for each in (policy.pretrained, other))
    if differing := ours ^ theirs if both_ways else ours - theirs:
        first = min(differing)
        remedy = f"Choose another {flag}"
        if first[0] >= len(ours) and first in theirs:
            remedy += ", or give --add-tokens its further tokens, in order"
        elif policy.options.add_tokens:
            remedy += ", or leave out --add-tokens"
        raise UsageError(f"{other.name} has another tokenizer, as for {quoted(first[1])}. {remedy}.")
    if (positions := position_limit(other.config)) and positions < policy.encoder.max_length:
        raise UsageError(f"{other.name} has only {positions} positions. Give --max-length {positions}.")


def check_same_images(policy: Policy, other: Pretrained, flag: str) -> None:
    """For data with images, which the `other` model gets as the policy's processor made them."""
    if vision_spec(other) is None:
        raise UsageError(f"The data has images, which {other.name} cannot read. Choose another {flag}.")
    ours, theirs = (_image_format(each.config) for each in (policy.pretrained, other))
    if key := next((key for key in _IMAGE_FORMAT if ours[key] != theirs[key]), None):
        raise UsageError(
            f"{other.name} takes its images in another form: its {key} is {theirs[key]}, not {ours[key]}. Choose a "
            f"{flag} with the same image processor."
        )


def _image_format(config: Any) -> dict[str, object]:
    vision = getattr(config, "vision_config", None)
    return {key: getattr(vision, key, getattr(config, key, None)) for key in _IMAGE_FORMAT}


def _tokens_of(source: Pretrained) -> set[tuple[int, str]]:
    """Without the names that rows of padding get under LoRA."""
    return {(id_, token) for token, id_ in source.tokenizer.get_vocab().items() if not token.startswith("<|padding_")}
