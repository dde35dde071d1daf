"""Fills the decoder's fused parameters from Hugging Face's tensors, or at random.

The linear layers' weights can be *deferred*: they stay on the meta device while an adapter is added and the model is
split. Each is then read, and at once put into the form in which it is held, so that no copy of the model is ever whole.
"""

import logging
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from packtrain.errors import UsageError
from packtrain.layers.grouped_linear import GroupedLinear
from packtrain.layers.linear import Linear, LinearBase
from packtrain.models.decoder import Decoder, untie_config
from packtrain.models.families import architecture_of
from packtrain.models.hf.file_layout import Conversion, FileLayout
from packtrain.models.hf.model_tensors import ModelTensors
from packtrain.models.hf.weight_files import WeightFiles
from packtrain.models.quantisation import stored_format
from packtrain.models.trainable import TrainableModel, use_fp8
from packtrain.ops import mxfp4
from packtrain.ops.few_rows import stack_
from packtrain.storage.tensor_files import Chunked

logger = logging.getLogger(__name__)

Slices = Sequence[tuple[str, slice]]  # a parameter's names, each with its rows


def random_decoder(
    config: PreTrainedConfig, like: Tensor, *, four_bit: bool = False, fp8: bool = False, defer: bool = False
) -> Decoder:
    """A decoder with random weights, in `like`'s dtype and on its device.

    Its linear layers are frozen in 4 bits or FP8 if asked, and its experts in MXFP4 if the config has them so. With
    `defer`, FP8 and MXFP4 are left to the `Policy` that takes it, and cover what an adapter has frozen by then.
    """
    model, generator = _outline(config), torch.Generator(like.device)

    def random(name: str, empty: Tensor, draw: Callable[..., Tensor]) -> Chunked:
        def rows(span: slice) -> Tensor:
            generator.manual_seed(zlib.crc32(f"{name} {span.start or 0}".encode()))
            return draw(torch.empty_like(empty[span], device=like.device), generator=generator)

        return Chunked(tuple(empty.shape), empty.dtype, rows)

    sources = {}
    for name, outline in _wanted(model).items():
        mean = float("norm" in name or name in model.constants)
        sources[name] = random(name, outline.to(like.dtype), partial(Tensor.normal_, mean=mean, std=0.02))
    for name, site in model.sites().items():
        if site.experts and stored_format(config) == "mxfp4":
            values, scales = mxfp4.outlines(site.experts, site.columns.stop, site.inputs)
            exponents = random(name, scales, lambda empty, generator: empty.fill_(120))  # 2^-7 gives a spread of 0.02
            model.deferred_mxfp4[name] = random(name, values, Tensor.random_), exponents
    _materialise(model, sources, like, four_bit)
    if not defer:
        freeze_to_round(model, fp8=fp8)
        read_deferred(model, like, fp8=fp8)
    return model


def load_decoder(
    files: WeightFiles, config: PreTrainedConfig, like: Tensor, *, four_bit: bool = False, defer: bool = False
) -> Decoder:
    """Loads a decoder, refusing missing and unexpected weights. Corrects a `config` that ties the head in error."""
    folder, architecture = files.folder, architecture_of(config)
    embeddings, head = (f"{name}.weight" for name in architecture.end_names)
    stored, conversions = ModelTensors(files, architecture), {}
    if config.tie_word_embeddings and head in stored:
        keys = [stored.plain[name] for name in (embeddings, head) if name in stored]
        if files.are_equal(keys[0], keys[-1]):
            del stored.plain[head]
            stored.plain[embeddings] = keys[0]
            conversions[embeddings] = Conversion.renaming(embeddings, keys)
        else:
            logger.warning("%s: config.json ties the head, but the weights differ; it is left untied.", folder)
            untie_config(config)
    model = _outline(config)
    wanted = _wanted(model)
    for names, problem in ((wanted.keys() - stored, "lack"), (stored.keys() - wanted, "have an unexpected tensor,")):
        if names:
            raise mismatch(folder, f"the weights {problem} {some_of(set(names))}")
    sources = {name: stored.chunked(name) for name in wanted}
    for name, (shape, dtype, _) in sources.items():
        if (shape or (1,)) != wanted[name].shape or not dtype.is_floating_point:
            raise mismatch(folder, f"{name} is {dtype} {list(shape)}, not floats {list(wanted[name].shape)}")

    model.deferred_mxfp4 = {name: files.in_mxfp4[key] for name, key in stored.plain.items() if key in files.in_mxfp4}
    conversions = {name: stored.conversion(name) for name in stored} | conversions
    model.file_layout = FileLayout(conversions.values(), files, stored.carried)
    _materialise(model, sources, like, four_bit)
    if not defer:
        read_deferred(model, like)
    return model


def freeze_to_round(model: TrainableModel, *, fp8: bool) -> None:
    """For a model that is not trained: freezes the deferred weights that can then be held in FP8 or MXFP4."""
    for name, site in model.sites().items():
        if (fp8 or name in model.deferred_mxfp4) and _is_deferred(site.holder):
            site.holder.get_parameter("weight").requires_grad_(False)


@torch.no_grad()
def read_deferred(model: TrainableModel, like: Tensor, *, fp8: bool = False) -> None:
    """Reads the deferred weights of a model that stays whole. With `fp8`, all its linear layers multiply in FP8."""
    slices = model.slices_by_parameter() if model.deferred else {}
    for module in list(model.modules()):
        if isinstance(module, LinearBase):
            if _is_deferred(module):
                read_weight(model, module, slices.pop(module.weight), like)
                # Only here: a weight that is already there may be another process's, and must not move.
                if isinstance(module, Linear) and module.lora and not (fp8 or module.is_trained):
                    stack_(module.weight, module.lora.down)
            if fp8:
                use_fp8(module)
    model.deferred, model.deferred_mxfp4 = {}, {}


def read_weight(model: TrainableModel, linear: nn.Module, slices: Slices, like: Tensor) -> None:
    """Reads one deferred weight. Frozen experts in MXFP4 stay as they are."""
    outline, packed = linear.get_parameter("weight"), model.deferred_mxfp4.get(slices[0][0])
    if packed is not None and isinstance(linear, GroupedLinear) and not outline.requires_grad:
        values, scales = (each.whole(like.device) for each in packed)
        linear.hold_mxfp4(values, scales)
    else:
        linear.weight = _filled(outline, slices, model.deferred, like)


def _outline(config: PreTrainedConfig) -> Decoder:
    with torch.device("meta"):
        return Decoder(config)


def _wanted(model: Decoder) -> dict[str, Tensor]:
    """By name, the outline of each tensor that the model's files must hold."""
    return {name: parameter.detach()[rows] for name, parameter, rows in model.named_slices()} | model.stored_buffers()


def _is_deferred(module: nn.Module) -> bool:
    return isinstance(module, LinearBase) and hasattr(module, "weight") and module.weight.is_meta


def _filled(outline: nn.Parameter, slices: Slices, sources: Mapping[str, Chunked], like: Tensor) -> nn.Parameter:
    values = like.new_empty(outline.shape)
    for name, rows in slices:
        sources[name].copy_into(values[rows])
    return nn.Parameter(values, outline.requires_grad)


@torch.no_grad()
def _materialise(model: Decoder, sources: dict[str, Chunked], like: Tensor, four_bit: bool) -> None:
    """Fills all but the linear layers' weights, which it defers, or with `four_bit` quantises one at a time."""
    slices, is_tied = model.slices_by_parameter(), model.is_tied
    model.deferred = sources
    for module in model.modules():
        for kind, outline in list(module.named_parameters(recurse=False)):
            if module is model.head and is_tied:
                module.weight = model.embed_tokens.weight
            elif not (isinstance(module, LinearBase) and kind == "weight"):
                setattr(module, kind, _filled(outline, slices[outline], sources, like))
            elif four_bit and module.is_roundable:
                outline.requires_grad_(False)
                read_weight(model, module, slices[outline], like)
                if module.is_roundable:  # experts in MXFP4 no longer are
                    module.quantise()
            else:
                module.weight = nn.Parameter(outline.to(like.dtype), outline.requires_grad)
        for kind, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, kind, torch.empty_like(buffer, device=like.device))
    for name, buffer in model.stored_buffers().items():
        sources[name].copy_into(buffer)


def some_of(names: set[str]) -> str:
    return min(names) + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")


def mismatch(folder: Path | str, problem: str) -> UsageError:
    return UsageError(f"{folder}: {problem}. Check that config.json and the weights are of the same model.")
