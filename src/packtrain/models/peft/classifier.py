"""Adapters of classifiers, which PEFT calls `SEQ_CLS`. They hold the head whole.

PEFT stores neither the labels nor the pad token, and a config.json beside an adapter would make transformers look for
a whole model there. So packtrain keeps them in the header of the tensors' file.
"""

import copy
import json
from typing import Any

from pydantic import TypeAdapter, ValidationError
from transformers import PreTrainedConfig

from packtrain.models.classes import Classes, classes_of, classifier_config, usual_problem
from packtrain.models.peft.files import StoredAdapter, is_within

_CLASSES = "packtrain.classes"
CLASS_HEADS = ("score", "classifier", "pre_classifier")  # the modules that PEFT saves for SEQ_CLS
_OUTPUT_LAYERS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")
_TOKEN_HEADS = ("lm_head", "embed_out")


def classes_metadata(config: Any) -> dict[str, str]:
    if (classes := classes_of(config)) is None:
        return {}
    return {_CLASSES: json.dumps([classes, getattr(config.get_text_config(), "pad_token_id", None)])}


def config_with_head_of(adapter: StoredAdapter, config: PreTrainedConfig) -> PreTrainedConfig:
    """The base's config as that of the classifier that the adapter makes of it."""
    if not (labels := next((adapter.places[name].shape[0] for name in _OUTPUT_LAYERS if name in adapter.whole), 0)):
        raise adapter.error("it is for sequence classification, and holds no head")
    classes, padding = classes_of(config), None
    if _CLASSES in adapter.metadata:
        try:
            classes, padding = TypeAdapter(tuple[Classes, int | None]).validate_json(adapter.metadata[_CLASSES])
        except ValidationError:
            raise adapter.error("the labels in its header are damaged") from None
    if classes is None or len(classes.names) != labels:
        classes = Classes(tuple(f"LABEL_{index}" for index in range(labels)), usual_problem(labels))
    config = classifier_config(config, classes, adapter.name)
    if padding is not None:
        config.get_text_config().pad_token_id = padding
    return config


def without_head(adapter: StoredAdapter) -> StoredAdapter:
    """A copy that lacks whatever the adapter holds of a head, be it for tokens or for other classes."""
    heads = (*CLASS_HEADS, *_TOKEN_HEADS)
    adapter = copy.copy(adapter)
    adapter.forget(heads)
    saved = [name for name in adapter.config.modules_to_save or () if not is_within(f"{name}.", heads)]
    rows = {"trainable_token_indices": adapter.token_ids or None}
    adapter.config = adapter.config.model_copy(
        update=rows | {"modules_to_save": saved or None, "ensure_weight_tying": False}
    )
    return adapter
