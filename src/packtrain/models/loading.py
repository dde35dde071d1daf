"""From a model's files and the options to a model that trains."""

import copy
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
from torch import Tensor

from packtrain.config.engine import EngineOptions
from packtrain.errors import UsageError
from packtrain.models.added_tokens import start_rows
from packtrain.models.decoder import Decoder
from packtrain.models.encoder.config import is_encoder
from packtrain.models.families import FAMILIES, architecture_of
from packtrain.models.hf.model_tensors import ModelTensors
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.hf.weights import freeze_to_round, load_decoder
from packtrain.models.peft.adapter import Adapter
from packtrain.models.peft.files import StoredAdapter, loads_in_four_bits
from packtrain.models.peft.record import EXPERTS_IN_4_BITS, LINEARS_IN_4_BITS, BaseRecord
from packtrain.models.router_settings import router_coefficient
from packtrain.models.trainable import TrainableModel
from packtrain.models.vision.loading import add_vision

if TYPE_CHECKING:
    from packtrain.models.fallback.base import TransformersModel

logger = logging.getLogger(__name__)

Settings = TypeVar("Settings", bound=EngineOptions)
_NOISE_SETTINGS = "attention_dropout", "resid_pdrop", "router_jitter_noise"


class Loaded(NamedTuple):
    model: TrainableModel
    adapter: Adapter | None


def stored_tensors(source: Pretrained) -> Mapping[str, Tensor]:
    """The trained weights as their files hold them, under the model's names."""
    if source.adapter is not None:
        return source.adapter
    files = source.weight_files()
    if source.why_fallback is None:
        return ModelTensors(files, architecture_of(source.config))
    files.places = {name: files.places[key] for name, key in source.stored_names(files)[0].items()}
    return files


def resolve_four_bits(options: Settings, adapter: StoredAdapter | None) -> Settings:
    """The options with `load_in_4bit` decided."""
    four_bit = loads_in_four_bits(options, adapter)
    if adapter is not None and four_bit and options.load_in_4bit is None:
        trained = f"{adapter.name} was trained on a base in 4 bits"
        if options.fp8:
            raise UsageError(f"{trained}. Leave out --fp8, or add --no-load-in-4bit to use the unrounded base.")
        logger.info("%s, and runs on one. --no-load-in-4bit uses the unrounded base.", trained)
    return options.model_copy(update={"load_in_4bit": four_bit})


def load(
    source: Pretrained, options: EngineOptions, like: Tensor, *, trains: bool, on_host: bool, markers: Sequence[int]
) -> Loaded:
    """Loads the model and its adapter, in `like`'s dtype and on its device, or else `on_host`, to be split.

    Our decoder's linear layers are deferred (see `hf/weights.py`). An adapter also trains the rows of the `markers`,
    from the values that they have.
    """
    device, like = like.device, like.cpu() if on_host else like
    model = _load_base(source, options, like, device)
    add_vision(model, source, options.vision_tower if trains else "frozen", like, device)
    if not trains:
        freeze_to_round(model, fp8=options.fp8)
    base, old = str(Path(source.base).resolve()) if Path(source.base).is_dir() else source.base, model.vocabulary
    if source.vocabulary != old:
        model.resize_vocabulary(source.vocabulary)
        _initialise_rows(model, range(old, source.vocabulary))
        for name in model.per_layer_tables:  # an adapter of PEFT's may lack these rows, and merging leaves them zero
            model.vocabulary_parameters()[name].data[old:] = 0
        if model.is_tied and (bias := model.vocabulary_parameters().get(f"{model.head_name}.bias")) is not None:
            bias.data[old:] = 0  # as PEFT will load it; an untied head's starts at the mean
    four_bit = source.is_four_bit(options)
    adapter = None
    if source.adapter is not None:
        adapter = Adapter.restored(model, source.adapter, base, options, like)
    elif options.lora_r is not None:
        adapter = Adapter.new(model, base, options, like, options.vision_tower if trains else "frozen")
    _initialise_rows(model, source.added.new, biases=adapter is None)  # PEFT's format has no place for rows of a bias
    if adapter is not None:
        adapter.train_tokens(source.added.trained, markers)
        precision = "fp8" if options.fp8 else str(like.dtype).removeprefix("torch.")
        if four_bit:
            precision = EXPERTS_IN_4_BITS if any(site.experts for site in model.sites().values()) else LINEARS_IN_4_BITS
        adapter.record = BaseRecord(source.base_fingerprint, source.commit, precision)
        model.file_layout = None
    if not isinstance(model, Decoder):
        model.drop_towers()
        if adapter is None and not four_bit:
            model.follow_files(source.weight_files())
    if model.file_layout is not None and source.vocabulary != old:
        model.file_layout.grow_vocabulary(old, source.vocabulary)
    return Loaded(model, adapter)


def _initialise_rows(model: TrainableModel, rows: range, *, biases: bool = True) -> None:
    for parameter in dict.fromkeys(model.vocabulary_parameters().values()):
        if rows and (biases or parameter.ndim > 1):
            start_rows(parameter, rows)


def _load_base(
    source: Pretrained, options: EngineOptions, like: Tensor, device: torch.device
) -> "Decoder | TransformersModel":
    config = copy.deepcopy(source.config)
    if source.kind == "seq2seq":
        from packtrain.models.fallback.seq2seq import load_seq2seq

        return load_seq2seq(source, config, options, like)
    if is_encoder(config) and not source.runs_own_code:
        from packtrain.models.encoder.model import load_encoder

        return load_encoder(source, config, options, like)
    if (reason := source.why_fallback) is not None:
        # transformers' layers take seconds to import
        from packtrain.models.fallback.classifier import FallbackClassifier
        from packtrain.models.fallback.model import FallbackModel, load_fallback

        if config.model_type in FAMILIES:
            logger.warning("%s has %s, so it runs on transformers' layers, which is slower.", source.base, reason)
        return load_fallback(
            source, config, options, like, device, FallbackClassifier if source.classes else FallbackModel
        )
    text = config.get_text_config()
    stated = text.router_aux_loss_coef if architecture_of(config).has_router_loss else None
    coefficient = router_coefficient(source.base, text, stated, source.router_option(options.router_aux_loss_coef))
    if key := next((key for key in _NOISE_SETTINGS if getattr(text, key, 0)), None):
        logger.warning("%s sets %s to %s. packtrain uses no dropout.", source.base, key, getattr(text, key))
    model = load_decoder(
        source.weight_files(options.seed), config, like, four_bit=bool(options.load_in_4bit), defer=True
    )
    model.use_router_loss(coefficient)
    return model
