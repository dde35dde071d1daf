"""LoRA on experts, between the forms in which PEFT has stored it and the decoder's.

E: experts, r: rank, I: inputs, O: outputs.

                       A                        B
    the decoder        [E, r, I]                [E, O, r]
    PEFT               [E * r, I]               [O, r * E], in which the expert is the minor index
    PEFT before 0.19.1 [E * r, O], which is B   [I, r * E], which is A; gpt-oss's only in 0.19.0
    transformers 4     [r, I] and [O, r] for each expert's gate, up and down layers
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedConfig

from packtrain.layers.grouped_linear import GroupedLinear
from packtrain.models.decoder import Decoder
from packtrain.models.families import architecture_of, unimplemented_setting
from packtrain.models.families.architecture import Architecture
from packtrain.models.hf.file_layout import Conversion
from packtrain.models.peft.files import DOWN, EXPERTS_VERSION, STACKS, UP, StoredAdapter, is_stack, key_of
from packtrain.models.trainable import Site


def decoder_sites(config: PreTrainedConfig, *, runs_own_code: bool) -> dict[str, Site]:
    """All sites of a native mixture of experts, and none for any other model."""
    if runs_own_code or unimplemented_setting(config) or not architecture_of(config).has_experts:
        return {}
    with torch.device("meta"):
        return Decoder(config).sites()


def conversions_for_peft(modules: Collection[str]) -> Iterator[Conversion]:
    """How to store the LoRA of the experts among the `modules`. `StoredAdapter` explains the keys."""
    for module in sorted(filter(is_stack, modules)):  # so that a resumed run writes the same bytes
        owner, _, stack = module.rpartition(".")
        is_inner = stack == STACKS[0] and f"{owner}.{STACKS[1]}" in modules
        for kind in (DOWN, UP):
            name, key = (key_of(each + kind, has_rows=False) for each in (module, owner + ".base_layer" * is_inner))
            yield Conversion([name], partial(_flattened, name, key))


def _flattened(name: str, key: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    matrices = tensors[name]
    return {key: matrices.flatten(0, 1) if name.endswith(DOWN) else matrices.permute(1, 2, 0).flatten(1)}


def read_experts(adapter: StoredAdapter, config: PreTrainedConfig, *, runs_own_code: bool) -> None:
    """Makes an adapter show its LoRA on experts and routers as the decoder holds it."""
    if not (sites := decoder_sites(config, runs_own_code=runs_own_code)):
        if stack := next(filter(is_stack, adapter.ranks), None):
            raise adapter.error(f"it has LoRA on {stack}, and only the experts of a native family can take that")
        return
    _unflatten(adapter, {name.rpartition(".")[2]: site for name, site in sites.items() if site.experts})
    _upgrade(adapter, architecture_of(config), sites)


def _unflatten(adapter: StoredAdapter, stacks: Mapping[str, Site]) -> None:
    """`stacks` go by the last part of their names, since the adapter may be for another class of the model."""
    sites = {module: stacks[module.rpartition(".")[2]] for module in adapter.ranks if is_stack(module)}
    is_swapped = _is_swapped(adapter, sites)
    for module, site in sites.items():
        rank, left_over = divmod(adapter.ranks[module], site.experts)
        widths = site.inputs, site.columns.stop
        if left_over or _widths(adapter, module) != (widths[::-1] if is_swapped else widths):
            raise adapter.error(f"its LoRA on {module} has another shape than those experts")
        stored = [adapter.places[module + kind] for kind in (DOWN, UP)]
        read = partial(_unflattened, stored, site.experts, is_swapped)
        adapter.show(module, stored, _shapes(site, rank), read)


def _widths(adapter: StoredAdapter, module: str) -> tuple[int, int]:
    return adapter.places[module + DOWN].shape[1], adapter.places[module + UP].shape[0]


def _shapes(site: Site, rank: int) -> list[tuple[int, ...]]:
    return [(site.experts, rank, site.inputs), (site.experts, site.columns.stop, rank)]


def _is_swapped(adapter: StoredAdapter, sites: Mapping[str, Site]) -> bool:
    """Whether A and B have changed places. The shapes show it, unless all the matrices are square."""
    for module, site in sites.items():
        if site.inputs != site.columns.stop:
            return _widths(adapter, module)[0] != site.inputs
    written = str(getattr(adapter.config, "peft_version", None) or "0")  # PEFT states it since 0.18
    version, mended = (tuple(map(int, re.findall(r"\d{1,4}", each)[:3])) for each in (written, EXPERTS_VERSION))
    for module, site in sites.items():
        assert isinstance(site.holder, GroupedLinear)
        if version < mended and not (site.holder.is_transposed and version < (0, 19)):
            raise adapter.error(
                f"PEFT before {EXPERTS_VERSION} may have swapped the A and B of {module}, and their shapes do not "
                "show it, so only the release that made it reads it safely"
            )
    return False


def _unflattened(stored: Sequence[Any], experts: int, is_swapped: bool) -> tuple[Tensor, Tensor]:
    down, up = _read(stored)
    down, up = down.unflatten(0, (experts, -1)), up.unflatten(1, (-1, experts)).permute(2, 0, 1)
    return (up.mT, down.mT) if is_swapped else (down, up)


def _read(places: Sequence[Any]) -> list[Tensor]:
    """Opens each file once, since a header that lists every expert is slow to parse."""
    with ExitStack() as stack:
        paths: set[Path] = {place.path for place in places}
        files = {path: stack.enter_context(safe_open(path, "pt")) for path in paths}
        return [files[place.path].get_tensor(place.name) for place in places]


class _Part(NamedTuple):
    """One expert's gate, up or down layer, which transformers 4 built as a module."""

    module: str
    expert: int
    columns: slice  # of the stack's outputs


def _parts_of(module: str, site: Site, architecture: Architecture) -> list[_Part]:
    owner, _, stack = module.rpartition(".")
    names = architecture.expert_names[:2] if stack == STACKS[0] else architecture.expert_names[2:]
    width = site.columns.stop // len(names)
    return [
        _Part(f"{owner}.{expert}.{name}", expert, slice(index * width, (index + 1) * width))
        for expert in range(site.experts)
        for index, name in enumerate(names)
    ]


def _upgrade(adapter: StoredAdapter, architecture: Architecture, sites: Mapping[str, Site]) -> None:
    """Reads an adapter that was made with transformers 4, where each expert's layers and the router were modules."""
    parts = {name: _parts_of(name, site, architecture) for name, site in sites.items() if site.experts}
    layers = {name: site for name, site in sites.items() if not site.experts}
    layers |= {part.module: sites[name]._replace(experts=0) for name, some in parts.items() for part in some}
    for old, new in architecture.key_infixes:
        if any(old in name for name in adapter):
            adapter.check_against({name.replace(new, old): site for name, site in layers.items()}, (), ())
            saved = [f".{each}.".replace(old, new).strip(".") for each in adapter.config.modules_to_save or ()]
            modules = {*adapter.ranks, *adapter.token_ids, *(name.rpartition(".")[0] for name in adapter.whole)}
            adapter.rename({module: module.replace(old, new) for module in modules}, saved)
    found = {name: [part for part in some if part.module in adapter.ranks] for name, some in parts.items()}
    routers = {name for name in adapter.ranks if name in sites and sites[name].is_bare}
    if not any(found.values()) and all(map(adapter.config.targets_weight_of, routers)):
        return
    adapter.check_against(layers, (), ())
    alphas = {name: adapter.config.alpha(name) for name in adapter.ranks}
    for name, some in found.items():
        if some:
            alphas[name] = _stack(adapter, name, sites[name], some)
    adapter.restate(alphas, [name for name in adapter.ranks if name in sites and sites[name].is_bare])


def _stack(adapter: StoredAdapter, module: str, site: Site, parts: Sequence[_Part]) -> float:
    """Joins the `parts` into one LoRA, and returns its alpha.

    An expert's gate and up layers get ranks of their own, so its B is block-diagonal. What has no LoRA stays zero.
    """
    config, filled, spans = adapter.config, [0] * site.experts, []
    for name, expert, columns in parts:
        if _widths(adapter, name) != (site.inputs, columns.stop - columns.start):
            raise adapter.error(f"its LoRA on {name} has another shape than that layer")
        spans.append(slice(filled[expert], filled[expert] + adapter.ranks[name]))
        filled[expert] = spans[-1].stop
    scales = [config.scale(part.module, adapter.ranks.pop(part.module)) for part in parts]
    scale = max(scales, key=abs) or 1.0
    stored = [adapter.places.pop(part.module + kind) for part in parts for kind in (DOWN, UP)]
    shapes = _shapes(site, max(filled))

    def read() -> tuple[Tensor, Tensor]:
        down, up = map(torch.zeros, shapes)
        matrices = iter(_read(stored))
        for (_, expert, columns), ranks, own_scale in zip(parts, spans, scales, strict=True):
            down[expert, ranks] = next(matrices)
            up[expert, columns, ranks] = next(matrices).float() * (own_scale / scale)
        return down, up

    adapter.show(module, [each._replace(dtype=torch.float32) for each in stored[:2]], shapes, read)
    return scale * config.divisor(max(filled))
