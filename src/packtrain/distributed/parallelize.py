"""Splits a model that lies on the host, or still in its files, and puts this rank's part on its device."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from packtrain.config.engine import EngineOptions
from packtrain.distributed.fsdp import reduce_unused_too, shard
from packtrain.distributed.mesh import MeshShape, Ranks
from packtrain.distributed.reduce_scatter import ReduceScatter
from packtrain.errors import UsageError
from packtrain.models.decoder import Decoder
from packtrain.models.hf.spec import ModelSpec
from packtrain.models.hf.weights import read_weight
from packtrain.models.splitting import check_splits, keep_stage, narrow_block, plan_splits, split_vocabulary
from packtrain.models.trainable import TrainableModel

if TYPE_CHECKING:
    from packtrain.models.fallback.base import TransformersModel

_REPLICATE = "Give --sharding replicated"


def check_layout(spec: ModelSpec, options: EngineOptions, mesh: MeshShape) -> None:
    """Refuses a layout that cannot work, before the weights are loaded."""
    if spec.is_four_bit(options) and not mesh.keeps_model_whole:
        raise UsageError(f"Weights in 4 bits cannot be split. {_REPLICATE}, without tensor or pipeline parallelism.")
    if mesh.tensor * mesh.stages == 1:
        return
    if spec.classes:
        raise UsageError(
            "A classifier takes no --tensor-parallel or --pipeline-parallel. Leave them out; FSDP2 shards it."
        )
    if not spec.capabilities().model_parallel:
        raise UsageError(
            f"--tensor-parallel and --pipeline-parallel need packtrain's own decoder, and {spec.name} runs on "
            "transformers' layers. Leave them out; it is then sharded by FSDP2."
        )
    check_splits(spec.config, spec.name, mesh.tensor, mesh.stages)


@torch.no_grad()
def place(model: TrainableModel, ranks: Ranks, like: Tensor, convert: Callable[[nn.Module], None]) -> None:
    """Splits and shards the model. Besides its own part, a rank holds one block at a time.

    `like` gives the device and the dtype. `convert` is called on each of our decoder's blocks before it is sharded.
    """
    trained_rows = {
        name: model.trained_rows[each].to(like.device)
        for name, each in model.vocabulary_parameters().items()
        if each in model.trained_rows
    }
    if model.capabilities.model_parallel:
        _place_decoder(cast(Decoder, model), ranks, like, convert)
    else:
        _place_fallback(cast("TransformersModel", model), ranks)
    model.deferred, model.deferred_mxfp4 = {}, {}
    parameters = model.base_parameters()
    model.trained_rows = {parameters[name]: rows for name, rows in trained_rows.items() if name in parameters}


def _place_decoder(model: Decoder, ranks: Ranks, like: Tensor, convert: Callable[[nn.Module], None]) -> None:
    tensor = ranks.tensor
    if tensor.size > 1:
        plan_splits(model, tensor.rank, tensor.size)
        split_vocabulary(model, tensor.rank, tensor.size, tensor.group)
    if ranks.stages.size > 1:
        keep_stage(model, ranks.stages.rank, ranks.stages.size)
    slices = model.slices_by_parameter()

    def own_part(parameter: nn.Parameter) -> nn.Parameter:
        parts = []
        for name, rows in slices.pop(parameter):
            whole = model.deferred[name].rows(slice(None)) if parameter.is_meta else parameter[rows]
            split = model.splits.get(name)
            parts += [part.to(like) for part in (split.parts_of(whole) if split else [whole])]
        return nn.Parameter(torch.cat(parts), parameter.requires_grad)

    def move(modules: Iterable[nn.Module]) -> None:
        moved: dict[nn.Parameter, nn.Parameter] = {}  # a tied one stays so
        for module in modules:
            for kind, parameter in list(module.named_parameters(recurse=False)):
                if parameter.is_meta and not any(name in model.splits for name, _ in slices[parameter]):
                    read_weight(model, module, slices.pop(parameter), like)
                    continue
                if parameter not in moved:
                    moved[parameter] = own_part(parameter)
                setattr(module, kind, moved[parameter])
            for kind, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, kind, buffer.to(like.device))

    for part in (*model.tables, model.entry):
        if part is not None:
            move(part.modules())
            convert(part)
            shard(part, ranks.shards)
    for block in model.blocks:
        move(block.modules())
        if tensor.size > 1:
            narrow_block(block, tensor.rank, tensor.size, tensor.sum_)
        convert(block)
        shard(block, ranks.shards)
    move([model.embed_tokens, *model.final.modules(), model.head])
    ends = [each for each in (model.embed_tokens, model.head) if not isinstance(each, nn.Identity)]
    if len({each.weight for each in ends}) == len(ends):  # a tied weight must stay in the unit that has both
        for end in ends:
            shard(end, ranks.shards)
    shard(model, ranks.shards, also="hidden_states")
    if ranks.shards.device_mesh is not None:
        reduce_scatter = ReduceScatter(ranks.shards)
        model.settle_gradients = reduce_scatter.finish
        for block in model.blocks:
            for linear in block.handwritten_linears:
                if linear.is_trained:
                    linear.add_gradient = partial(reduce_scatter.add, linear.weight)


def _place_fallback(model: "TransformersModel", ranks: Ranks) -> None:
    """Makes an FSDP2 unit of each block. One that shares a weight with another part stays in the outermost unit."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def is_apart(block: nn.Module) -> bool:
        own = Counter(parameter for _, parameter in block.named_parameters(remove_duplicate=False))
        return all(uses[parameter] == count for parameter, count in own.items())

    units = list(filter(is_apart, model.blocks))
    if obstacle := _obstacle(model, units) if model.blocks else "it does not show its blocks":
        raise UsageError(f"This model cannot be sharded, since {obstacle}. {_REPLICATE}.")
    uses.clear()  # which would keep the whole weights alive
    model.prepare_for_sharding()
    for unit in (*reversed(units), model):  # inner ones first; FSDP2 moves each to the device
        reduce_unused_too(unit)
        shard(unit, ranks.shards)


def _obstacle(model: nn.Module, units: list[nn.Module]) -> str | None:
    unit_of = {module: unit for unit in units for module in unit.modules()}
    types: dict[nn.Module | None, torch.dtype] = {}
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            if not parameter.ndim or types.setdefault(unit_of.get(module), parameter.dtype) != parameter.dtype:
                return f"{name.removeprefix('hf_model.')} has a scalar, or another type than the weights beside it"
    return None
