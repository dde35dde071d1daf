"""Which part of a decoder a rank keeps under tensor and pipeline parallelism. It all follows from the layers' specs.

Under tensor parallelism a block gives a split sublayer the same inputs on every rank, and all-reduces its outputs and
its inputs' gradient. Whatever lies between sees only this rank's part of the work.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from packtrain.errors import UsageError
from packtrain.layers.block import Block
from packtrain.layers.embedding import Embedding
from packtrain.layers.heads import LanguageModelHead
from packtrain.layers.linear import Linear
from packtrain.layers.splits import Split
from packtrain.layers.sublayer import AllReduce, Sublayer
from packtrain.models.decoder import Decoder
from packtrain.models.families import architecture_of
from packtrain.ops.logsumexp import VocabularyShard
from packtrain.wording import counted


def check_splits(config: PreTrainedConfig, name: str, tensor_ranks: int, stages: int) -> None:
    architecture = architecture_of(config)
    layers = architecture.layers
    for layer in layers:
        layer.split(tensor_ranks)  # for its refusals
    if len(layers) < stages:
        raise UsageError(f"{name} has {counted(len(layers), 'block')}. Give --pipeline-parallel no more than that.")
    if architecture.vision and (most := len(layers) - architecture.vision.deepstack + 1) < stages:
        raise UsageError(f"The first blocks of {name} must stay together. Give --pipeline-parallel {most} or less.")
    if stages > 1 and any(branch.sublayer.reads for layer in layers for branch in layer.branches):
        raise UsageError(
            f"Some layers of {name} take more than the residual from before them. Leave out --pipeline-parallel."
        )


def blocks_of(count: int, head: float, stage: int, stages: int, least_in_first: int = 1) -> range:
    """The blocks of a pipeline stage. The last stage gets fewer, since the head costs as much as `head` blocks."""

    def start(stage: int) -> int:
        least = stage and stage - 1 + max(least_in_first, 1)
        return max(min(round((count + head) * stage / stages), count - stages + stage), least)

    return range(start(stage), count if stage + 1 == stages else start(stage + 1))


def keep_stage(model: Decoder, stage: int, stages: int) -> None:
    """Drops the other stages' modules. Tied embeddings stay at both ends, under the one name."""
    is_first, is_last = stage == 0, stage + 1 == stages
    head = model.head.weight.numel() * len(model.layers) / sum(each.numel() for each in model.layers.parameters())
    # DeepStack's features do not travel between stages.
    least_in_first = model.architecture.vision.deepstack if model.architecture.vision else 0
    own = blocks_of(len(model.layers), head, stage, stages, least_in_first)
    dropped = [f"layers.{index}" for index in range(len(model.layers)) if index not in own]
    if not is_last:
        dropped += "final", "head"
    if model.is_tied and (is_first or is_last):
        model.tied_across_stages = f"{model.embedding_name}.weight"
    elif not is_first:
        dropped.append("embed_tokens")
    if not is_first:
        model.tower = None
    for name in dropped:
        model.set_submodule(name, nn.Identity())


def plan_splits(model: Decoder, rank: int, parts: int) -> None:
    """Fills `model.splits` and `model.partial_grads`, while the parameters are whole."""
    slices = model.slices_by_parameter()
    for whole in model.sublayers:
        if (narrow := _narrow(whole, parts)) is None:
            continue
        for parameter, dim, widths in _split_dims(whole, narrow):
            for name, rows in slices[parameter]:
                if dim is None:
                    model.partial_grads.add(name)
                else:
                    sections = [parameter.shape[dim]] if dim else _sections_in(widths, rows)
                    model.splits[name] = Split.of(dim, sections, rank, parts)
    for name, parameter in model.vocabulary_parameters().items():
        model.splits[name] = Split.of(0, [len(parameter)], rank, parts)


def _narrow(whole: Sublayer, parts: int) -> Sublayer | None:
    spec = whole.spec.on_tensor_rank(parts)
    if spec == whole.spec:
        return None
    with torch.device("meta"):
        return spec.build()


def _split_dims(whole: Sublayer, narrow: Sublayer) -> Iterator[tuple[nn.Parameter, int | None, list[int]]]:
    """Each parameter, the dimension in which it is split if any, and the sections of its rows."""
    for path, outline in narrow.named_parameters():
        parameter = whole.get_parameter(path)
        dim = next((dim for dim, size in enumerate(outline.shape) if size != parameter.shape[dim]), None)
        owner = whole.get_submodule(path.rpartition(".")[0])
        widths = getattr(owner, "widths", [len(parameter)])
        yield parameter, dim, widths
        if isinstance(owner, Linear) and owner.lora is not None and parameter is owner.weight:
            yield owner.lora.down, 1 if dim == 1 else None, []
            for up, columns in zip(owner.lora.ups, owner.lora.columns, strict=True):
                yield up, 0 if dim == 0 else None, _sections_in(widths, columns)


def _sections_in(widths: list[int], rows: slice) -> list[int]:
    return [width for width, stop in zip(widths, accumulate(widths), strict=True) if rows.start < stop <= rows.stop]


def narrow_block(block: Block, rank: int, parts: int, all_reduce: AllReduce) -> None:
    """Puts the block's parameters, which have been split, into narrower sublayers."""
    for branch, whole in zip(block.spec.branches, block.sublayers, strict=True):
        if (narrow := _narrow(whole, parts)) is None:
            continue
        narrow.all_reduce, narrow.tensor_ranks = all_reduce, parts
        for path, module in list(narrow.named_modules()):
            original = whole.get_submodule(path)
            for kind, parameter in original.named_parameters(recurse=False):
                setattr(module, kind, parameter)
            if isinstance(module, Linear) and isinstance(original, Linear):
                splits_inputs = module.inputs != original.inputs
                module.adds_bias = rank == 0 or not splits_inputs
                module.lora = original.lora
                if module.lora is not None:
                    module.lora.narrow(
                        original.outputs // module.outputs, first_input=rank * module.inputs * splits_inputs
                    )
        block.set_submodule(branch.name, narrow)


def split_vocabulary(model: Decoder, rank: int, parts: int, group: Any) -> None:
    shard = VocabularyShard(model.vocabulary * rank // parts, group, -(-model.vocabulary // parts))
    for end in (model.embed_tokens, *model.tables, model.head):
        if isinstance(end, Embedding | LanguageModelHead):
            end.shard = shard
