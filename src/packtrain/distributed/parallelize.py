"""Splits a model that lies on the host, or still in its files, and puts this rank's part on its device."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from packtrain.config.engine import EngineOptions
from packtrain.distributed.fsdp import reduce_unused_too, shard
from packtrain.distributed.mesh import MeshShape, Ranks
from packtrain.distributed.sharding import shard_decoder
from packtrain.errors import UsageError
from packtrain.layers.block import Block, Stage
from packtrain.models.decoder import Decoder
from packtrain.models.hf.spec import ModelSpec
from packtrain.models.hf.weights import read_weight
from packtrain.models.splitting import check_splits, keep_stage, narrow_block, plan_splits, split_vocabulary
from packtrain.models.trainable import TrainableModel

if TYPE_CHECKING:
    from packtrain.models.fallback.base import TransformersModel

_REPLICATE = "Give --sharding replicated or zero2"


def check_layout(spec: ModelSpec, options: EngineOptions, mesh: MeshShape) -> None:
    """Refuses a layout that cannot work, before the weights are loaded."""
    if spec.is_four_bit(options) and not mesh.keeps_model_whole:
        raise UsageError(f"Weights in 4 bits cannot be split. {_REPLICATE}, without tensor or pipeline parallelism.")
    if mesh.tensor * mesh.stages == 1:
        return
    if mesh.zero2 > 1:
        raise UsageError("--sharding zero2 takes no tensor or pipeline parallelism. Give --sharding full instead.")
    if spec.classes:
        raise UsageError(
            "A classifier takes no --tensor-parallel or --pipeline-parallel. Leave them out; it can be sharded."
        )
    if not spec.capabilities().model_parallel:
        raise UsageError(
            f"--tensor-parallel and --pipeline-parallel need packtrain's own decoder, and {spec.name} runs on "
            "transformers' layers. Leave them out; it can be sharded."
        )
    check_splits(spec.config, spec.name, mesh.tensor, mesh.stages)


@torch.no_grad()
def place(model: TrainableModel, ranks: Ranks, like: Tensor, convert: Callable[[nn.Module], None]) -> None:
    """Splits and shards the model. Besides its own part, a rank holds one bucket of blocks at a time.

    `like` gives the device and the dtype. `convert` is called on each of our decoder's blocks before it is sharded.
    """
    trained_rows = {
        name: model.trained_rows[each].to(like.device)
        for name, each in model.vocabulary_parameters().items()
        if each in model.trained_rows
    }

    def find_trained_rows() -> None:
        parameters = model.base_parameters()
        model.trained_rows = {parameters[name]: rows for name, rows in trained_rows.items() if name in parameters}

    def stages() -> Iterator[Stage]:
        yield from _moved_stages(cast(Decoder, model), ranks, like, convert)
        find_trained_rows()

    if not model.capabilities.model_parallel:
        _place_fallback(cast("TransformersModel", model), ranks)
        find_trained_rows()
    elif ranks.shards.device_mesh is None:
        list(stages())
    else:
        shard_decoder(cast(Decoder, model), stages(), ranks)
    model.deferred, model.deferred_mxfp4 = {}, {}


def _moved_stages(model: Decoder, ranks: Ranks, like: Tensor, convert: Callable[[nn.Module], None]) -> Iterator[Stage]:
    """Yields each stage once this rank's part of it is on the device. The embeddings and the head follow the last."""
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

    for stage in model.stages:
        move(stage.modules())
        if tensor.size > 1 and isinstance(stage, Block):
            narrow_block(stage, tensor.rank, tensor.size, tensor.sum_)
        convert(stage)
        yield stage
    move([model.embed_tokens, *model.tables, model.head, *(model.tower.modules() if model.tower else ())])


def _place_fallback(model: "TransformersModel", ranks: Ranks) -> None:
    """Makes an FSDP2 unit of each block. One that shares a weight with another part stays in the outermost unit."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))

    def is_apart(block: nn.Module) -> bool:
        own = Counter(parameter for _, parameter in block.named_parameters(remove_duplicate=False))
        return all(uses[parameter] == count for parameter, count in own.items())

    units = list(filter(is_apart, model.blocks))
    if obstacle := _obstacle(model, units) if model.blocks else "it does not show its blocks":
        raise UsageError(f"This model's weights cannot be sharded, since {obstacle}. {_REPLICATE}.")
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
