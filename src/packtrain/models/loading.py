"""From a model's files and the options to a model that trains."""

import copy
import logging
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from packtrain.config import EngineOptions
from packtrain.errors import UsageError
from packtrain.models.adapters.adapter import Adapter
from packtrain.models.added_tokens import start_rows
from packtrain.models.causal import CausalModel
from packtrain.models.families import FAMILIES, unimplemented_setting
from packtrain.models.four_bit import require_bitsandbytes
from packtrain.models.pretrained import Pretrained
from packtrain.models.stock.model import load_stock
from packtrain.models.weights import load_decoder

logger = logging.getLogger(__name__)


class Loaded(NamedTuple):
    model: CausalModel
    adapter: Adapter | None


def is_four_bit(source: Pretrained, options: EngineOptions) -> bool:
    """Refuses other quantised formats, which have no gradient that can be trusted."""
    settings = getattr(source.config, "quantization_config", None)
    if settings is not None and not (isinstance(settings, dict) and settings.get("load_in_4bit")):
        raise UsageError(
            f"{source.base} has a quantization_config other than bitsandbytes' 4 bits, and cannot be trained or "
            "scored. Give the unquantised model; --load-in-4bit makes it small."
        )
    if four_bit := options.load_in_4bit or settings is not None:
        require_bitsandbytes()
    return four_bit


def load(source: Pretrained, options: EngineOptions, like: Tensor) -> Loaded:
    """`like` gives the device and the type."""
    model = _load_base(source, options, like)
    base, old = str(Path(source.base).resolve()) if Path(source.base).is_dir() else source.base, model.vocabulary
    if source.vocabulary != old:
        model.resize_vocabulary(source.vocabulary)
        _start(model, range(old, source.vocabulary))
        if model.is_tied and (bias := model.vocabulary_parameters().get(f"{model.head_name}.bias")) is not None:
            bias.data[old:] = 0  # as PEFT will load it; an untied head's starts at the mean
    adapter = None
    if source.adapter is not None:
        adapter = Adapter.restored(model, source.adapter, base, options, like)
    elif options.lora_r is not None:
        adapter = Adapter.new(model, base, options, like)
    _start(model, source.added.new, biases=adapter is None)  # PEFT's format has no place for rows of a bias
    if adapter is not None:
        adapter.train_tokens(source.added.trained)
    return Loaded(model, adapter)


def _start(model: CausalModel, rows: range, *, biases: bool = True) -> None:
    for parameter in dict.fromkeys(model.vocabulary_parameters().values()):
        if rows and (biases or parameter.ndim > 1):
            start_rows(parameter, rows)


def _load_base(source: Pretrained, options: EngineOptions, like: Tensor) -> CausalModel:
    config, folder = copy.deepcopy(source.config), source.fetch_weights()
    reason = "code of its own" if source.runs_own_code else unimplemented_setting(config)
    if reason is not None:
        if config.model_type in FAMILIES:
            logger.warning("%s has %s, so it runs on transformers' layers, which is slower.", source.base, reason)
        return load_stock(source, config, options, like)
    if options.router_aux_loss_coef:
        raise UsageError(f"{source.base} has no router. Leave out --router-aux-loss-coef.")
    if key := next((key for key in ("attention_dropout", "resid_pdrop") if getattr(config, key, 0)), None):
        logger.warning("%s sets %s to %s. packtrain uses no dropout.", source.base, key, getattr(config, key))
    return load_decoder(folder, config, like, four_bit=options.load_in_4bit)
