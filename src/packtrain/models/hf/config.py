"""Patches config.json. It is never rewritten from a loaded config, whose newer keys older readers would ignore."""

from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from packtrain.models.classes import classes_of
from packtrain.models.fallback.outline import is_multimodal
from packtrain.models.families import FAMILIES
from packtrain.models.hf.reading import CONFIG, Files, set_settings, settings_in
from packtrain.models.quantisation import QUANTISATION

_TIED = "tie_word_embeddings"
_CHANGED_BY_TRAINING = ("vocab_size", "vocab_size_per_layer_input", _TIED)


class SavedWeights(NamedTuple):
    """What config.json must say of a result's tensors."""

    config: PreTrainedConfig  # of the trained model or its text part, for the vocabulary's size and the tying
    dtype: torch.dtype


def patch_config(files: Files, base: PreTrainedConfig, weights: SavedWeights) -> None:
    """Updates config.json in `files` to describe the saved `weights`. `base` is that file as transformers loads it."""
    written = settings_in(files, CONFIG)
    before, after = base.get_text_config(), weights.config.get_text_config()
    text_key = next((key for key in base.sub_configs if getattr(base, key, None) is before), "")
    text = written[text_key] if isinstance(written.get(text_key), dict) else written
    for key in _CHANGED_BY_TRAINING:
        value = getattr(after, key, None)
        if value is not None and value != getattr(before, key, None):
            text[before.attribute_map.get(key, key)] = value
            if text is not written and (key in written or key == _TIED):  # a composite model ties by its own setting
                written[key] = value
    if type(weights.config) is type(base) and getattr(weights.config, _TIED, None) != getattr(base, _TIED, None):
        written[_TIED] = getattr(weights.config, _TIED)
    for part in (written, *(written.get(key) for key in base.sub_configs)):
        _set_dtype(part, weights.dtype)
        if isinstance(part, dict):
            part.pop(QUANTISATION, None)  # a result's weights are plain
    # A backbone that was saved alone names a class without a head, or none.
    causal_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(written.get("model_type", ""))
    if (classes := classes_of(base)) is not None:
        written |= classes.settings | {"architectures": base.architectures}
        written.pop("num_labels", None)  # which would override id2label
        for part in (text, written):
            if part is text or "pad_token_id" in part:
                part["pad_token_id"] = getattr(before, "pad_token_id", None)
    elif causal_class and written["model_type"] in FAMILIES and "auto_map" not in written and not is_multimodal(base):
        written["architectures"] = [causal_class]
    set_settings(files, CONFIG, written)


def is_same_model(one: PreTrainedConfig, other: PreTrainedConfig) -> bool:
    """Whether two configs differ only in what training and saving change."""
    return _lasting(one.to_dict()) == _lasting(other.to_dict())


def _lasting(settings: dict[str, Any]) -> dict[str, Any]:
    passing = (*_CHANGED_BY_TRAINING, QUANTISATION, "dtype", "architectures", "transformers_version", "_name_or_path")
    kept = {key: value for key, value in settings.items() if key not in passing}
    return {key: _lasting(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _set_dtype(part: Any, dtype: torch.dtype) -> None:
    for key in ("dtype", "torch_dtype"):
        if isinstance(part, dict) and isinstance(part.get(key), str):
            part[key] = str(dtype).removeprefix("torch.")
