"""Makes a model's files read as a classifier's: without the head that they hold, and with a new one."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from packtrain.layers.heads import ClassHead
from packtrain.models.fallback.outline import KeyReader, class_head, is_inside, outline_of, output_layer
from packtrain.models.families import architecture_of
from packtrain.models.hf.weight_files import WeightFiles

_USUAL_SPREAD = 0.02


def replace_head(files: WeightFiles, config: Any, seed: int, *, is_native: bool, runs_own_code: bool) -> None:
    names, shapes = _on_decoder(files, config) if is_native else _on_fallback(files, config, runs_own_code)
    # A backbone that was saved alone lacks its prefix, without which transformers 4 would not look for a head.
    files.places = {name if name.endswith(f".{key}") else key: files.places[key] for key, name in names.items()}
    spread = getattr(config.get_text_config(), "initializer_range", None) or _USUAL_SPREAD
    for name, shape in shapes.items():
        files.add(name, _initial(name, shape, spread, seed))


def _on_decoder(files: WeightFiles, config: Any) -> tuple[dict[str, str], Mapping[str, tuple[int, ...]]]:
    """The name of each key that stays, and the shapes of the new head."""
    architecture = architecture_of(config)
    head = f"{ClassHead.stored_as}.weight"
    names = {key: architecture.name_of(key) or key for key in files}
    old = head, f"{architecture.end_names[1]}.weight"
    shapes = {head: (config.num_labels, architecture.layers[0].hidden)}
    return {key: name for key, name in names.items() if name not in old}, shapes


def _on_fallback(
    files: WeightFiles, config: Any, runs_own_code: bool
) -> tuple[dict[str, str], Mapping[str, tuple[int, ...]]]:
    """The output layer is always new. The rest of the head, such as a pooler, is new if the files lack it."""
    outline = outline_of(config, runs_own_code=runs_own_code)
    reader, head, last = KeyReader(outline), class_head(outline), [output_layer(outline)]
    targets = reader.read(files).items()
    names = {key: name for key, (name, _) in targets if name in reader.names and not is_inside(name, last)}
    parameters = ((name, each) for name, each in outline.named_parameters() if is_inside(name, head))
    return names, {name: tuple(each.shape) for name, each in parameters if name not in names.values()}


def _initial(name: str, shape: tuple[int, ...], spread: float, seed: int) -> Tensor:
    """As transformers starts a matrix, a bias and a norm's weight. All ranks draw the same values."""
    if len(shape) == 1:
        return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    return torch.empty(shape).normal_(0, spread, generator=generator)
