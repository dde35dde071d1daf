"""A transformers model's structure, which needs no weights."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from packtrain.errors import UsageError, first_line
from packtrain.models.classes import classes_of
from packtrain.models.encoder.config import is_encoder
from packtrain.models.seq2seq import is_seq2seq
from packtrain.models.trainable import Site
from packtrain.models.vision.spec import VisionSpec

_PER_LAYER_TABLE = ".embed_tokens_per_layer.weight"
_LINEAR_CLASSES = ("Linear", "Conv1D", "Linear4bit", "FalconLinear")  # some other subclasses are whole routers


def is_multimodal(config: PreTrainedConfig) -> bool:
    """Whether the model is published as a class that reads images too.

    For some types transformers also has a class of the text part alone, whose modules have other names.
    """
    whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    text_only = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    is_whole = text_only is None or whole in (config.architectures or ()) or classes_of(config) is not None
    return whole is not None and is_whole


def auto_class(config: PreTrainedConfig, *, runs_own_code: bool) -> Any:
    """The auto class that loads the published class, under whose module names an adapter must be stored."""
    if classes_of(config) is not None or is_encoder(config):
        return AutoModelForSequenceClassification
    if is_seq2seq(config):
        return AutoModelForSeq2SeqLM
    return AutoModelForImageTextToText if is_multimodal(config) and not runs_own_code else AutoModelForCausalLM


def outline_of(config: PreTrainedConfig, *, runs_own_code: bool) -> Any:
    config = copy.deepcopy(config)
    config._attn_implementation, config._experts_implementation = "eager", None  # it may name kernels to download
    try:
        with torch.device("meta"):
            return auto_class(config, runs_own_code=runs_own_code).from_config(config, trust_remote_code=runs_own_code)
    except Exception as error:
        raise UsageError(f"{config.name_or_path}: {first_line(error)}. Check its config.json.") from error


def sites_of(model: Any) -> dict[str, Site]:
    """By name, the model's linear layers other than its head. A classifier's pooler is not offered: it trains whole."""
    head, for_classes = model.get_output_embeddings(), class_head(model)
    return {
        name: site._replace(is_offered=not is_inside(name, for_classes))
        for name, site in sites_in(model.named_modules()).items()
        if site.holder is not head and name.partition(".")[0] not in for_classes[-1:]
    }


def sites_in(modules: Iterable[tuple[str, Any]]) -> dict[str, Site]:
    sites = {}
    for name, module in modules:
        if (kind := type(module).__name__) in _LINEAR_CLASSES:
            inputs, outputs = (module.nx, module.nf) if kind == "Conv1D" else (module.in_features, module.out_features)
            sites[name] = Site(module, inputs, slice(0, outputs))
    return sites


def class_head(model: Any) -> tuple[str, ...]:
    """The names of a classifier's modules with weights after its layers, of which the last gives the logits."""
    if classes_of(model.config) is None:
        return ()
    base = model.base_model
    pooler = [f"{model.base_model_prefix}.pooler"] if getattr(base, "pooler", None) is not None else []
    return *pooler, *(name for name, each in model.named_children() if each is not base and [*each.parameters()])


def output_layer(model: Any) -> str:
    """The name of the linear layer that gives a classifier's logits."""
    last = class_head(model)[-1]
    modules = model.get_submodule(last).named_modules(prefix=last)
    return str([name for name, each in modules if hasattr(each, "weight")][-1])


def is_inside(name: str, modules: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def end_names(model: Any) -> tuple[str, str]:
    """The module names of the embeddings and of the head, which is empty if the model does not show one."""
    names = {module: name for name, module in reversed(list(model.named_modules()))}
    return names[model.get_input_embeddings()], names.get(model.get_output_embeddings(), "")


def per_layer_tables(model: Any) -> tuple[str, ...]:
    """The names of the embeddings that each layer adds to its input, if they have a row for every token."""
    rows = len(model.get_input_embeddings().weight)
    parameters = model.named_parameters()
    return tuple(name for name, each in parameters if name.endswith(_PER_LAYER_TABLE) and len(each) == rows)


def towers(model: Any) -> dict[str, Any]:
    """By name, the vision and audio towers of a multimodal model."""
    text, embeddings = model.config.get_text_config(), model.get_input_embeddings()
    if text is model.config:
        return {}
    from transformers import PreTrainedModel  # slow to import

    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, PreTrainedModel)
        and module.config.model_type != text.model_type
        and embeddings not in module.modules()
    }


def vision_of(model: Any) -> VisionSpec | None:
    """For a model whose images take the place of tokens. Its parts are all that lies beside its text model."""
    base, token = model.base_model, getattr(model.config, "image_token_id", None)
    if base is model or token is None or not hasattr(base, "get_image_features"):
        return None
    embeddings = model.get_input_embeddings()
    parts = [name for name, each in base.named_children() if embeddings not in each.modules() and "audio" not in name]
    parts += [name for name, _ in base.named_parameters(recurse=False)]
    return VisionSpec(token, tuple(parts), prefix=model.base_model_prefix)


class KeyReader:
    """Reads the keys of a model's files as transformers does on loading."""

    def __init__(self, outline: Any) -> None:
        # Slow to import, and our own decoder needs neither.
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming

        transforms = get_model_conversion_mapping(outline)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._prefix = outline.base_model_prefix
        self.names = dict.fromkeys(outline.state_dict(), True)

    def read(self, keys: Iterable[str]) -> dict[str, tuple[str, str | None]]:
        """For each key, the tensor that it goes into, and the pattern of the converter that fuses or splits it.

        They are in transformers' order, in which it stacks experts.
        """
        from transformers.core_model_loading import dot_natural_key, rename_source_key

        targets = {}
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, self._renamings, self._converters, self._prefix, self.names)
            targets[key] = (key, None) if name not in self.names and key in self.names else (name, pattern)
        return targets


def keys_in_files(outline: Any, files: Iterable[str]) -> dict[str, str]:
    """By the model's name for it, each tensor that transformers loads as it is, neither fused nor split."""
    reader = KeyReader(outline)
    targets = reader.read(files).items()
    return {name: key for key, (name, pattern) in targets if pattern is None and name in reader.names}
