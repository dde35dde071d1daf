"""transformers' own vision tower and projector, without the text model that they belong to."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer, PreTrainedConfig

from packtrain.batch import Placement, sent
from packtrain.errors import UsageError
from packtrain.models.fallback.outline import keys_in_files, outline_of
from packtrain.models.hf.weight_files import WeightFiles
from packtrain.models.hf.weights import mismatch, some_of
from packtrain.models.vision.qwen import qwen_features
from packtrain.models.vision.spec import VisionSpec
from packtrain.ops.layer_norm import fuse_layer_norms


class Tower(nn.Module):
    def __init__(self, base_model: Any, spec: VisionSpec) -> None:
        """Of `base_model`, it uses only the spec's parts and `get_image_features`."""
        super().__init__()
        self.base_model, self.spec = base_model, spec
        self.keys: dict[str, str] = {}  # by name, where `load_tower` found each tensor

    def named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The parameters and the stored buffers under their names in transformers, without LoRA's."""
        state = self.base_model.state_dict(prefix=f"{self.spec.prefix}.", keep_vars=True)
        return ((name, each) for name, each in state.items() if self.spec.holds(name) and ".lora." not in name)

    def named_parts(self) -> Iterator[tuple[str, nn.Module]]:
        """All its modules, likewise."""
        return (each for each in self.base_model.named_modules(prefix=self.spec.prefix) if self.spec.holds(each[0]))

    def recompute_blocks(self) -> None:
        """For a tower that trains. It has several patches for each token, whose activations would exceed the text's."""
        for _, module in self.named_parts():
            if isinstance(module, GradientCheckpointingLayer):
                module.forward = partial(_recomputed, module.forward)

    def forward(self, images: Sequence[Placement]) -> list[Tensor]:
        """Each image's features, [its placeholders, (1 + deepstack levels) * hidden]."""
        inputs = [each.image.inputs() for each in images]
        if self.spec.grid is not None:
            grids = [each.image.grid for each in images]
            features = qwen_features(self.base_model.visual, [each["pixel_values"] for each in inputs], grids)
            return _split(features, images)
        alike = defaultdict(list)  # images whose tensors can be joined, which for most models is all
        for index, own in enumerate(inputs):
            alike[tuple(each.shape[1:] for each in own.values())].append(index)
        found: dict[int, Tensor] = {}
        for indices in alike.values():
            features = self._own_features([inputs[index] for index in indices])
            found.update(zip(indices, _split(features, [images[index] for index in indices]), strict=True))
        return [found[index] for index in range(len(images))]

    def _own_features(self, inputs: Sequence[Mapping[str, Tensor]]) -> Tensor:
        encode = self.base_model.get_image_features
        device = next(self.base_model.parameters()).device
        features = encode(**arguments_for(encode, inputs, device), return_dict=True).pooler_output
        return torch.cat([each.flatten(0, -2) for each in ([features] if isinstance(features, Tensor) else features)])


def arguments_for(
    function: Callable[..., Any], inputs: Sequence[Mapping[str, Tensor]], device: torch.device
) -> dict[str, Tensor]:
    """Joins the images' tensors on the device. An image processor also gives some that no model takes."""
    names = inputs[0].keys() & inspect.signature(function).parameters.keys()
    return {name: torch.cat([sent(each[name], device) for each in inputs]) for name in names}


def _split(features: Tensor, images: Sequence[Placement]) -> list[Tensor]:
    counts = [each.total for each in images]
    if len(features) != sum(counts):
        raise UsageError(
            f"The vision tower gives {len(features)} features for images that have {sum(counts)} placeholders. The "
            "images must come from this model's own processor, and a teacher or a reference must have the same one."
        )
    return list(features.split_with_sizes(counts))


def _recomputed(forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False, preserve_rng_state=False)


def tower_outline(config: PreTrainedConfig, spec: VisionSpec) -> tuple[Tower, Any]:
    """The tower on the meta device, and the whole model that it is still part of."""
    outline = outline_of(config, runs_own_code=False)
    return Tower(outline.get_submodule(spec.prefix), spec), outline


@torch.no_grad()
def load_tower(config: PreTrainedConfig, spec: VisionSpec, files: WeightFiles, like: Tensor) -> Tower:
    """Reads it, frozen, in `like`'s dtype and onto its device."""
    tower, outline = tower_outline(config, spec)
    keys, base_model = keys_in_files(outline, files), tower.base_model
    if lacking := {name for name, _ in tower.named_tensors()} - keys.keys():
        raise mismatch(files.folder, f"the weights lack {some_of(lacking)}, which images need")
    if any(
        not files.places[keys[name]].dtype.is_floating_point
        for name, each in tower.named_tensors()
        if each.is_floating_point()
    ):
        raise UsageError(
            f"{config.name_or_path} has its vision tower in 4 bits, which cannot read images here. Give the "
            "unquantised model; --load-in-4bit makes it small."
        )
    for name, _ in list(base_model.named_children()):
        if name not in spec.parts:
            setattr(base_model, name, None)
    for module in base_model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(like.new_empty(parameter.shape), requires_grad=False))
            getattr(module, name)._is_hf_initialized = True
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty_like(buffer, device=like.device))
    with torch.random.fork_rng(devices=[like.device] if like.is_cuda else []):
        base_model.initialize_weights()  # for the buffers that no file holds, such as rotary frequencies
    for name, tensor in tower.named_tensors():
        tower.keys[name] = keys[name]
        if (stored := files.chunked(keys[name])).shape != tensor.shape:
            raise mismatch(files.folder, f"{name} has another shape than the config says")
        stored.copy_into(tensor)
    for _, module in tower.named_parts():
        if getattr(module, "_supports_sdpa", False):
            module.config._attn_implementation = "sdpa"  # type: ignore[union-attr]
    fuse_layer_norms(tower)
    return tower.eval()
