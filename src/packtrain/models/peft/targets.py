"""Which layers an adapter's options name, and the names by which PEFT finds the same ones."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from torch import Tensor

from packtrain.config.engine import LoraOptions
from packtrain.errors import UsageError
from packtrain.models.fallback.outline import is_multimodal
from packtrain.models.peft.files import STACKS, ends_with, is_within, weight_of
from packtrain.models.trainable import Site, TrainableModel

ALL_LINEAR = "all-linear"
# The layers in each stack of experts, by the names that they have where each expert is a module
_PARTS = {STACKS[0]: [("gate_proj", "w1"), ("up_proj", "w3")], STACKS[1]: [("down_proj", "w2")]}


def layers_for_lora(
    sites: Mapping[str, Site], parameters: Mapping[str, Tensor], ends: tuple[str, str], options: LoraOptions
) -> list[str]:
    """The names of the layers on which a new adapter puts LoRA. `ends` are the embeddings and the head."""
    names, saved = [*parameters, *map(weight_of, sites)], options.lora_modules_to_save
    for ending in saved:
        for name, site in sites.items():
            if site.experts and _parts_named(name, [ending]) and not is_within(name, saved):
                raise UsageError(
                    f"--lora-modules-to-save: {ending} is in the experts, which PEFT saves only together. Name "
                    f"experts, or write mlp.{ending} for a dense MLP's alone."
                )
        if not any(is_within(name, [ending]) for name in names):
            known = _last_parts(name.rpartition(".")[0] for name in names)
            raise UsageError(f"--lora-modules-to-save: the model has no {ending}. Choose among {', '.join(known)}.")
    embeddings, head = ends
    is_tied = parameters[f"{embeddings}.weight"] is parameters.get(f"{head}.weight")
    if is_tied and f"{head}.bias" in parameters and any(is_within(f"{end}.", saved) for end in ends):
        raise UsageError(
            "--lora-modules-to-save: PEFT would load this model's tied head without its bias. Leave out the "
            "embeddings and the head; --add-tokens trains its rows without them."
        )
    if chosen := _chosen(sites, options.lora_target_modules, saved):
        return chosen
    raise UsageError("No layer is left for LoRA. Change --lora-target-modules or --lora-modules-to-save.")


def saved_whole(
    layers: Iterable[str], parameters: Mapping[str, Tensor], modules: Sequence[str], ends: Iterable[str]
) -> set[str]:
    """The parameters in the `modules` to save. Only the embeddings and the head (`ends`) may be tied to one."""
    floats = {name for name, parameter in parameters.items() if parameter.is_floating_point()}
    if quantised := [name for name in layers if is_within(weight_of(name), modules) and weight_of(name) not in floats]:
        raise UsageError(f"{quantised[0]} is in 4 bits, and cannot be a module to save. Put LoRA on it instead.")
    saved = {parameter for name, parameter in parameters.items() if is_within(name, modules)}
    whole = {name for name, parameter in parameters.items() if parameter in saved}
    if fused := {name for name in whole if not is_within(name, modules)} - set(ends):
        raise UsageError(f"{min(fused)} shares a matmul with a module to save. Save both, or put LoRA on them.")
    return whole


def could_have_chosen(
    sites: Mapping[str, Site], endings: Sequence[str], saved: Sequence[str], stored: Collection[str]
) -> bool:
    """Whether `endings` describe the `stored` layers. Where LoRA could not reach the experts, they left those out."""
    if not any(sites[name].experts for name in stored):
        _check_known(sites, endings)
        sites = {name: site for name, site in sites.items() if not site.experts}
        if not all(ending == ALL_LINEAR or _named(sites, [ending]) for ending in endings):
            return False
    routers = {name for name in stored if sites[name].is_router and ALL_LINEAR in endings}  # as PEFT counts them
    return {*_chosen(sites, endings, saved), *routers} == set(stored)


def asks_for_experts(sites: Mapping[str, Site], endings: Sequence[str]) -> bool:
    return any(sites[name].experts for name in (sites if ALL_LINEAR in endings else _named(sites, endings)))


def _chosen(sites: Mapping[str, Site], endings: Sequence[str], saved: Sequence[str]) -> list[str]:
    _check_known(sites, endings)
    chosen = set(_named(sites, endings))
    if not endings or ALL_LINEAR in endings:
        chosen.update(name for name, site in sites.items() if site.is_offered)
    else:
        for name in chosen:
            if sites[name].experts and 0 < _parts_named(name, endings) < len(_PARTS[name.rpartition(".")[2]]):
                raise UsageError(
                    "--lora-target-modules: an expert's gate_proj and up_proj (w1 and w3) are one matrix, so name "
                    "both. For a dense MLP's alone, write mlp.gate_proj or mlp.up_proj."
                )
    return [name for name in sites if name in chosen and not is_within(weight_of(name), saved)]


def _check_known(sites: Mapping[str, Site], endings: Sequence[str]) -> None:
    for ending in endings:
        if ending != ALL_LINEAR and not _named(sites, [ending]):
            known = _last_parts(name for name, site in sites.items() if site.is_offered or site.is_router)
            raise UsageError(
                f"--lora-target-modules: {ending} is not a layer that can take LoRA. Choose among "
                f"{', '.join(known)}. To train the embeddings or the head, use --lora-modules-to-save."
            )


def _named(sites: Mapping[str, Site], endings: Sequence[str]) -> list[str]:
    def is_named(name: str, site: Site) -> bool:
        if site.experts:
            return bool(_parts_named(name, endings)) or _has_ending(name.rpartition(".")[0], endings)
        if site.is_router:  # Gemma's is router.proj
            return _has_ending(name, endings) or _has_ending(name.removesuffix(".proj"), endings)
        return site.is_offered and _has_ending(name, endings)

    return [name for name, site in sites.items() if is_named(name, site)]


def _parts_named(stack: str, endings: Sequence[str]) -> int:
    """How many of the layers in a stack of experts the `endings` name."""
    owner, _, own = stack.rpartition(".")
    return sum(any(_has_ending(f"{owner}.{name}", endings) for name in (own, *names)) for names in _PARTS[own])


def _has_ending(name: str, endings: Iterable[str]) -> bool:
    return any(ends_with(name, ending) for ending in endings)


def _last_parts(names: Iterable[str], count: int = 1) -> list[str]:
    return sorted({".".join(name.split(".")[-count:]) for name in names})


def _modules_in(paths: Iterable[str]) -> set[str]:
    return {".".join(path.split(".")[:stop]) for path in paths for stop in range(1, path.count(".") + 2)}


def fused_experts(model: TrainableModel) -> list[str]:
    """The names of the parameters that hold a layer of each of a block's experts."""
    stacks = [name for name, site in model.sites().items() if site.experts]
    return stacks or [name for name, each in model.base_parameters().items() if each.ndim == 3 and "expert" in name]


def saved_names(model: TrainableModel, endings: Sequence[str]) -> list[str]:
    """Chooses `modules_to_save`: full names where PEFT would also match a vision tower's modules, or a nested one."""
    modules = _modules_in(name.rpartition(".")[0] for name in model.base_parameters())
    matched = {name for name in modules if _has_ending(name, endings)}
    outermost = sorted(name for name in matched if not is_within(name, endings))
    if len(outermost) == len(matched) and not is_multimodal(model.config):
        return list(endings)
    ends = model.embedding_name, model.head_name  # PEFT ties these only under their short names
    return [name.rpartition(".")[2] if name in ends else name for name in outermost]


def target_settings(model: TrainableModel, chosen: Collection[str]) -> dict[str, list[str] | None]:
    """PEFT's `target_modules` and `target_parameters` for the `chosen` layers."""
    sites = model.sites()
    modules = [name for name, site in sites.items() if name in chosen and not site.is_bare]
    parameters = [weight_of(name) for name, site in sites.items() if name in chosen and site.is_bare]
    if is_multimodal(model.config):  # short names would match its towers, or a class of its text part alone
        return {"target_modules": modules, "target_parameters": parameters or None}
    names = _modules_in([*model.base_parameters(), *map(weight_of, sites)])
    # On loading, PEFT takes a short name that an expert's layer or a router once had to mean those too.
    ambiguous = {"gate", *(name for parts in _PARTS.values() for names in parts for name in names)}
    is_ambiguous = bool(fused_experts(model)) and not ambiguous.isdisjoint(_last_parts(modules))
    return {
        "target_modules": modules if is_ambiguous else _shortest(modules, names, 1),
        "target_parameters": _shortest(parameters, names, 3) or None,
    }


def _shortest(chosen: list[str], names: Iterable[str], parts: int) -> list[str]:
    """PEFT matches by suffix, so the last `parts` of the names serve only if they match no other."""
    short = _last_parts(chosen, parts)
    return short if {name for name in names if _has_ending(name, short)} == set(chosen) else chosen
