"""Gives a loaded model its vision tower: for later if that is frozen, and otherwise as parameters of its own."""

from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from packtrain.config.engine import EngineOptions
from packtrain.errors import UsageError
from packtrain.models.decoder import Decoder
from packtrain.models.fallback.outline import is_multimodal, outline_of, vision_of
from packtrain.models.families import architecture_of
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.hf.spec import ModelSpec
from packtrain.models.trainable import TrainableModel
from packtrain.models.vision.features import Vision
from packtrain.models.vision.spec import VisionSpec

if TYPE_CHECKING:
    from packtrain.models.fallback.base import TransformersModel
    from packtrain.models.vision.tower import Tower


def vision_spec(source: ModelSpec) -> VisionSpec | None:
    """None if the model cannot read images."""
    if source.why_fallback is None:
        return architecture_of(source.config).vision
    if source.runs_own_code or source.kind != "causal" or not is_multimodal(source.config):
        return None
    return vision_of(outline_of(source.config, runs_own_code=False))


def changes_tower(source: ModelSpec, mode: str) -> bool:
    """Whether --vision-tower or a stored adapter makes the tower differ from the one in the base's files."""
    spec = source.adapter and vision_spec(source)
    return mode != "frozen" or bool(spec and any(map(spec.holds, source.adapter or ())))


def check_tower_option(source: ModelSpec, options: EngineOptions) -> None:
    """Needs no weights, so runs early."""
    mode, adapter = options.vision_tower, source.adapter
    if mode == "frozen":
        return
    if source.classes or (spec := vision_spec(source)) is None:
        raise UsageError(f"{source.name} reads no images in this job. Leave out --vision-tower.")
    if adapter is None and mode == "lora" and options.lora_r is None:
        raise UsageError("--vision-tower lora is for LoRA, which is off. Add --lora-r, or give --vision-tower full.")
    if adapter is not None and not any(map(spec.holds, adapter.ranks if mode == "lora" else adapter.whole)):
        raise UsageError(
            f"{source.name} is an adapter that was not made with --vision-tower {mode}. Leave that option out to train "
            "it further, or merge it with `packtrain export` and start a new one."
        )


def add_vision(model: TrainableModel, source: Pretrained, mode: str, like: Tensor, device: torch.device) -> None:
    """Call it before an adapter is added. `like` is as the model's weights are now, and `device` where they will be."""
    if (spec := vision_spec(source)) is None:
        return
    dtype = like.dtype

    def load(device: torch.device = device) -> "Tower":
        from packtrain.models.vision.tower import load_tower  # transformers' layers take seconds to import

        return load_tower(source.config, spec, source.weight_files(), torch.empty(0, dtype=dtype, device=device))

    if not changes_tower(source, mode):
        model.vision = Vision(spec, load, is_frozen=True)
        return
    if isinstance(model, Decoder):
        tower = model.tower = load(like.device)
        assert model.file_layout is not None
        model.file_layout.stop_carrying(tower.keys)
    else:
        from packtrain.models.vision.tower import Tower

        tower = Tower(cast("TransformersModel", model).hf_model.base_model, spec)
    for _, each in tower.named_tensors():
        if isinstance(each, torch.nn.Parameter) and each.is_floating_point():
            each.requires_grad_()
    tower.recompute_blocks()
    model.vision = Vision(spec, lambda: tower, is_frozen=False)
