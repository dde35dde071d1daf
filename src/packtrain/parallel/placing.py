"""Cuts a model that lies on the host, or still in its files, and puts this rank's part on its device."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from packtrain.config.engine import EngineOptions
from packtrain.errors import UsageError
from packtrain.models.block import Block
from packtrain.models.causal import CausalModel
from packtrain.models.decoder import Decoder
from packtrain.models.families import Architecture, architecture_of
from packtrain.models.loading import is_four_bit, why_stock
from packtrain.models.pretrained import Pretrained
from packtrain.models.projection import Projection
from packtrain.parallel.pipeline import keep_stage
from packtrain.parallel.ranks import Grid, Ranks
from packtrain.parallel.scattering import Scattering
from packtrain.parallel.sharding import reduce_unused_too, shard
from packtrain.parallel.tensor import check_split, cuts_for, narrow_block, narrow_ends

if TYPE_CHECKING:
    from packtrain.models.stock.model import StockModel

_REPLICATE = "Give --sharding replicated"


def check_layout(source: Pretrained, options: EngineOptions, grid: Grid) -> None:
    """What can be known without the weights."""
    if not grid.keeps_model_whole:
        shape = None if why_stock(source) else architecture_of(source.config)
        check_grid(source.name, shape, is_four_bit(source, options), grid)


def check_grid(name: str, shape: Architecture | None, four_bit: bool, grid: Grid) -> None:
    if four_bit and not grid.keeps_model_whole:
        raise UsageError(f"Weights in 4 bits cannot be split. {_REPLICATE}, without tensor or pipeline parallelism.")
    if grid.tensor * grid.stages == 1:
        return
    if shape is None:
        raise UsageError(
            f"--tensor-parallel and --pipeline-parallel need packtrain's own decoder, and {name} runs on "
            "transformers' layers. Leave them out; it is then sharded by FSDP2."
        )
    check_split(shape, grid.tensor, name)
    if (blocks := len(shape.windows)) < grid.stages:
        raise UsageError(f"{name} has {blocks} blocks. Give --pipeline-parallel no more than that.")


@torch.no_grad()
def place(model: CausalModel, ranks: Ranks, like: Tensor, convert: Callable[[nn.Module], None]) -> None:
    """`like` gives the device and the type. Besides its own part, a rank holds one block at a time.

    `convert` is given each of our decoder's blocks on the device, before it is sharded.
    """
    trained_rows = {
        name: model.trained_rows[each].to(like.device)
        for name, each in model.vocabulary_parameters().items()
        if each in model.trained_rows
    }
    if isinstance(model, Decoder):
        _place_decoder(model, ranks, like, convert)
    else:
        _place_stock(cast("StockModel", model), ranks)
    model.deferred = {}
    parameters = model.base_parameters()
    model.trained_rows = {parameters[name]: rows for name, rows in trained_rows.items() if name in parameters}


def _place_decoder(model: Decoder, ranks: Ranks, like: Tensor, convert: Callable[[nn.Module], None]) -> None:
    model.cuts = cuts_for(model, ranks.tensor)
    if ranks.tensor.size > 1:
        narrow_ends(model, ranks.tensor)
    if ranks.stages.size > 1:
        keep_stage(model, ranks.stages)
    slices = model.slices_by_parameter()

    def own_part(parameter: nn.Parameter) -> nn.Parameter:
        parts = []
        for name, rows in slices.pop(parameter):
            whole, cut = model.deferred[name] if parameter.is_meta else parameter[rows], model.cuts.get(name)
            parts += [part.to(like) for part in (cut.parts_of(whole) if cut else [whole])]
        return nn.Parameter(torch.cat(parts), parameter.requires_grad)

    def move(modules: Iterable[nn.Module]) -> None:
        moved: dict[nn.Parameter, nn.Parameter] = {}  # a tied one stays so
        for module in modules:
            for kind, parameter in list(module.named_parameters(recurse=False)):
                if parameter not in moved:
                    moved[parameter] = own_part(parameter)
                setattr(module, kind, moved[parameter])

    for block in model.layers:
        if isinstance(block, Block):
            move(block.modules())
            if ranks.tensor.size > 1:
                narrow_block(block, ranks.tensor)
            convert(block)
            shard(block, ranks.shards)
    move([model.embed_tokens, model.norm, model.lm_head])
    ends = [each for each in (model.embed_tokens, model.lm_head) if not isinstance(each, nn.Identity)]
    if len({each.weight for each in ends}) == len(ends):  # a tied weight must stay in the unit that has both
        for end in ends:
            shard(end, ranks.shards)
    shard(model, ranks.shards, also="advance")
    if ranks.shards.mesh is not None:
        scattering = Scattering(ranks.shards)
        model.settle_gradients = scattering.finish
        for each in model.modules():
            if isinstance(each, Projection) and each.fp8_bytes is None:
                each.add_gradient = partial(scattering.add_product, each.weight)


def _place_stock(model: "StockModel", ranks: Ranks) -> None:
    """A block that shares a weight with another part of the model stays in the outermost unit."""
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
                return f"{name.removeprefix('stock.')} has a scalar, or another type than the weights beside it"
    return None
