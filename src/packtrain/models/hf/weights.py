"""Fills the decoder's fused parameters from Hugging Face's tensors, or at random."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from packtrain.errors import UsageError
from packtrain.layers.linear import LinearBase
from packtrain.models.decoder import Decoder, untie_config
from packtrain.models.families import architecture_of
from packtrain.models.hf.file_layout import Conversion, FileLayout
from packtrain.models.hf.model_tensors import ModelTensors
from packtrain.storage.tensor_files import TensorFiles

logger = logging.getLogger(__name__)


def _outline(config: PreTrainedConfig) -> Decoder:
    with torch.device("meta"):
        return Decoder(config)


@torch.no_grad()
def _materialise(
    model: Decoder, fill: Callable[[str, Tensor], object], like: Tensor, four_bit: bool, defer: bool = False
) -> Decoder:
    """Allocates and fills the parameters a module at a time, so that only one is held before it is quantised."""
    slices, is_tied = model.slices_by_parameter(), model.is_tied
    for module in model.modules():
        for kind, outline in list(module.named_parameters(recurse=False)):
            if module is model.head and is_tied:
                module.weight = model.embed_tokens.weight
                continue
            device = "meta" if defer and isinstance(module, LinearBase) and kind == "weight" else like.device
            setattr(module, kind, nn.Parameter(like.new_empty(outline.shape, device=device), outline.requires_grad))
            for name, rows in slices[outline]:
                fill(name, module.get_parameter(kind)[rows])
        for kind, outline in list(module.named_buffers(recurse=False)):
            setattr(module, kind, torch.empty_like(outline, device=like.device))
        if four_bit and isinstance(module, LinearBase) and module.is_roundable:
            module.quantise()
    for name, buffer in model.stored_buffers().items():
        fill(name, buffer)
    return model


def random_decoder(config: PreTrainedConfig, like: Tensor, *, four_bit: bool = False) -> Decoder:
    """A decoder with random weights, in `like`'s dtype and on its device."""
    generator = torch.Generator(like.device).manual_seed(0)

    model = _outline(config)

    def fill(name: str, target: Tensor) -> None:
        target.normal_(float("norm" in name or name in model.constants), 0.02, generator=generator)

    return _materialise(model, fill, like, four_bit)


def load_decoder(
    folder: Path, config: PreTrainedConfig, like: Tensor, *, four_bit: bool = False, defer: bool = False
) -> Decoder:
    """Loads a decoder, refusing missing and unexpected weights. Corrects a `config` that ties the head in error.

    With `defer`, the blocks' linear layers stay in their files until the model is split.
    """
    files, architecture = TensorFiles(folder, "model"), architecture_of(config)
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
    wanted = {each.name for each in model.named_slices()} | model.stored_buffers().keys()
    for names, problem in ((wanted - stored.keys(), "lack"), (stored.keys() - wanted, "have an unexpected tensor,")):
        if names:
            raise mismatch(folder, f"the weights {problem} {some_of(names)}")

    def fill(name: str, target: Tensor) -> None:
        shape, dtype, _ = source = stored.chunked(name)
        if (shape or (1,)) != target.shape or not dtype.is_floating_point:
            raise mismatch(folder, f"{name} is {dtype} {list(shape)}, not floats {list(target.shape)}")
        if not target.is_meta:
            source.copy_into(target)

    model.deferred = stored
    conversions = {name: stored.conversion(name) for name in stored} | conversions
    model.file_layout = FileLayout(conversions.values(), files, stored.carried)
    return _materialise(model, fill, like, four_bit, defer)


def some_of(names: set[str]) -> str:
    return min(names) + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")


def mismatch(folder: Path | str, problem: str) -> UsageError:
    return UsageError(f"{folder}: {problem}. Check that config.json and the weights are of the same causal model.")
