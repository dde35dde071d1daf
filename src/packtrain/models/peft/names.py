"""Reads an adapter that was made on another class of the same model.

A multimodal model's layers are `model.language_model.layers` in its published class, `model.layers` in the class of its
text part, and `language_model.model.layers` in older releases of transformers.
"""

from collections.abc import Collection
from typing import Any

from transformers import PreTrainedConfig

from packtrain.models.fallback.outline import KeyReader, end_names, outline_of, sites_of
from packtrain.models.peft.experts import decoder_sites
from packtrain.models.peft.files import StoredAdapter, ends_with, weight_of

# For each of those classes, the prefix of the text model's modules, and the name of the head.
_HEADS = {"model.language_model.": "lm_head", "language_model.model.": "language_model.lm_head", "model.": "lm_head"}


def forget_unused(adapter: StoredAdapter, unused: Collection[str]) -> None:
    """`unused` are modules of the text model that older releases of transformers built, though nothing called them."""
    adapter.forget(prefix + module for prefix in _HEADS for module in unused)


def match_names(adapter: StoredAdapter, config: PreTrainedConfig, *, runs_own_code: bool) -> None:
    """Gives the adapter's tensors and settings the names of the class that packtrain loads."""
    if config.get_text_config() is config and not any("language_model." in name for name in adapter):
        return
    outline = outline_of(config, runs_own_code=runs_own_code)
    modules = dict(outline.named_modules(remove_duplicate=False))
    owners = {weight_of(name).rpartition(".")[0] for name in adapter.ranks}
    if owners <= modules.keys():
        return
    prefix = next((each for each in _HEADS if any(name.startswith(each) for name in adapter.ranks)), None)
    if prefix is None:
        return

    embeddings, head = end_names(outline)
    text = embeddings.rpartition(".")[0] + "."
    # Maps each text module's name in the adapter's class to its name in ours.
    known = {prefix + name.removeprefix(text): name for name in modules if name.startswith(text) and name != head}
    known[_HEADS[prefix]] = head
    old_names = {name: old for old, name in known.items()}
    stored = {*owners, *adapter.token_ids, *(name.rpartition(".")[0] for name in adapter.whole)}
    others = _in_towers(outline, stored - known.keys())
    if not owners <= known.keys() | others.keys():
        return  # it belongs to another model, and is refused under its own names

    sites = sites_of(outline) | decoder_sites(config, runs_own_code=runs_own_code)
    layers = {prefix + name.removeprefix(text): site for name, site in sites.items() if name.startswith(text)}
    owned = ((old, modules[name].named_parameters(recurse=False)) for old, name in known.items())
    parameters = [f"{old}.{kind}" for old, own in owned for kind, _ in own]
    adapter.check_against(layers, parameters, (old_names[embeddings], old_names[head]))
    known |= others
    saved = adapter.config.modules_to_save or ()
    adapter.rename(known, [name for old, name in known.items() if any(ends_with(old, ending) for ending in saved)])


def _in_towers(outline: Any, modules: set[str]) -> dict[str, str]:
    """Maps modules outside the text model to their current names, as transformers renames a checkpoint's keys."""
    reader = KeyReader(outline)
    targets = reader.read(f"{module}.weight" for module in modules).items()
    return {
        key.removesuffix(".weight"): name.removesuffix(".weight") for key, (name, _) in targets if name in reader.names
    }
