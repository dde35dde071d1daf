"""A stock model's structure, which needs no weights."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from packtrain.errors import UsageError, first_line

_LINEAR_CLASSES = ("Linear", "Conv1D", "Linear4bit", "FalconLinear")  # some other subclasses are whole routers


def outline_of(config: PreTrainedConfig, *, runs_own_code: bool) -> Any:
    config = copy.deepcopy(config)
    config._attn_implementation, config._experts_implementation = "eager", None  # it may name kernels to download
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, trust_remote_code=runs_own_code)
    except Exception as error:
        raise UsageError(f"{config.name_or_path}: {first_line(error)}. Check its config.json.") from error


def linear_sizes(module: Any) -> tuple[int, int] | None:
    """Its inputs and outputs, if it is a linear layer."""
    if (kind := type(module).__name__) not in _LINEAR_CLASSES:
        return None
    return (module.nx, module.nf) if kind == "Conv1D" else (module.in_features, module.out_features)


def end_names(model: Any) -> tuple[str, str]:
    """The module names of the embeddings and of the head, which is empty if the model does not show one."""
    names = {module: name for name, module in reversed(list(model.named_modules()))}
    return names[model.get_input_embeddings()], names.get(model.get_output_embeddings(), "")


def keys_in_files(outline: Any, files: Iterable[str]) -> dict[str, str]:
    """By the model's name for it, each tensor that transformers loads as it is, neither fused nor split."""
    # Slow to import, and our own decoder needs neither.
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    transforms, state = get_model_conversion_mapping(outline), outline.state_dict()
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    keys = {}
    for key in files:
        name, converter = rename_source_key(key, renamings, converters, outline.base_model_prefix, state)
        if name not in state and key in state:
            keys[key] = key
        elif converter is None and name in state:
            keys[name] = key
    return keys


def published_names(model: Any) -> dict[str, str]:
    """Those that `save_pretrained` would give. None at all if it would also split or join some tensors."""
    from transformers.core_model_loading import revert_weight_conversion

    outlines = {
        name: torch.empty_like(each, device="meta") for name, each in model.state_dict().items() if ".lora." not in name
    }
    own = {each: name for name, each in outlines.items()}
    names = {own.get(each, ""): name for name, each in revert_weight_conversion(model, outlines).items()}
    return names if names.keys() == outlines.keys() else {}
