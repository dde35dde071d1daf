"""Turns a loaded model into one that trains a LoRA adapter, either new or stored."""

import logging
import math
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from packtrain.config.base import flag
from packtrain.config.engine import DEFAULT_LORA_ALPHA, LoraOptions
from packtrain.errors import UsageError, quoted
from packtrain.layers.grouped_linear import ExpertLora
from packtrain.layers.lora import Lora, Target
from packtrain.models.peft.classifier import CLASS_HEADS, classes_metadata
from packtrain.models.peft.files import DOWN, ROWS, UP, AdapterConfig, StoredAdapter, is_stack, is_within, key_of
from packtrain.models.peft.record import BaseRecord
from packtrain.models.peft.targets import (
    asks_for_experts,
    could_have_chosen,
    fused_experts,
    layers_for_lora,
    saved_names,
    saved_whole,
    target_settings,
)
from packtrain.models.trainable import TrainableModel

logger = logging.getLogger(__name__)


class Adapter:
    """Freezes the model except for LoRA, the modules to save and the rows of trained tokens."""

    def __init__(self, model: TrainableModel, config: AdapterConfig, ranks: Mapping[str, int], like: Tensor) -> None:
        if model.class_head:
            # PEFT's all-linear puts LoRA on an encoder's pooler, which then is not saved whole.
            whole = [name for name in model.class_head if not any(is_within(layer, [name]) for layer in ranks)]
            saved = [*(config.modules_to_save or ()), *(name for name in whole if not config.saves(f"{name}."))]
            config = config.model_copy(update={"task_type": "SEQ_CLS", "modules_to_save": saved})
        self._model, self.config = model, config
        self.token_ids: dict[str, list[int]] = {}  # by weight; PEFT ties a head's rows by itself
        self.record = BaseRecord()
        self.ranks = dict(ranks)
        if model.is_tied and config.unties(*model.end_weights):
            model.untie()
        model.requires_grad_(False)
        sites, parameters = model.sites(), model.base_parameters()
        self._whole = saved_whole(sites, parameters, config.modules_to_save or (), model.end_weights)
        for name in self._whole:
            parameters[name].requires_grad_(name not in model.constants)
        self._whole.update(filter(config.saves, model.stored_buffers()))  # PEFT loads a saved module's with it

        targets: dict[nn.Module, list[Target]] = {}
        for name, site in sites.items():
            if rank := ranks.get(name):
                targets.setdefault(site.holder, []).append(Target(name, site.columns, rank, config.scale(name, rank)))
        for holder, some in targets.items():
            site = sites[some[0].name]
            if site.experts:
                holder.lora = ExpertLora(site.experts, site.inputs, some[0], like)
            else:
                model.attach(holder, Lora(site.inputs, some, model.noise, like))
        model.noise.rate = config.lora_dropout

    @classmethod
    @torch.no_grad()
    def new(
        cls, model: TrainableModel, base: str, options: LoraOptions, like: Tensor, vision_tower: str = "frozen"
    ) -> "Adapter":
        assert options.lora_r is not None
        saved = saved_names(model, options.lora_modules_to_save)
        if vision_tower == "full":
            saved += model.require_vision().spec.modules
        config = AdapterConfig(
            task_type=model.task_type,
            base_model_name_or_path=base,
            r=options.lora_r,
            lora_alpha=_plain(options.lora_alpha or DEFAULT_LORA_ALPHA),
            lora_dropout=options.lora_dropout or 0.0,
            use_rslora=options.use_rslora,
            modules_to_save=saved or None,
        )
        sites = model.sites()
        if (frozen := [name for name in fused_experts(model) if name not in sites]) and not config.saves(frozen[0]):
            logger.warning(
                "The experts get no LoRA and stay frozen, since this model runs on transformers' layers. To train "
                "them in full, add --lora-modules-to-save %s.",
                frozen[0].split(".")[-2],
            )
        chosen = layers_for_lora(sites, model.base_parameters(), (model.embedding_name, model.head_name), options)
        if vision_tower == "lora":
            chosen += [name for name in sites if model.in_vision_tower(name) and not config.saves(f"{name}.")]
        config.ensure_weight_tying = model.is_tied and any(map(config.saves, model.end_weights))
        extra = {"fan_in_fan_out": isinstance(sites[chosen[0]].holder, Conv1D)}
        config = config.model_copy(update=target_settings(model, chosen) | extra)
        adapter = cls(model, config, dict.fromkeys(chosen, options.lora_r), like)
        for name, parameter, rows in model.named_slices():
            if name.endswith(DOWN):  # A as PEFT initialises it; B is zero
                generator = torch.Generator().manual_seed(zlib.crc32(f"{options.seed} {name}".encode()))
                bound = 1 / math.sqrt(parameter.shape[-1])
                parameter[rows] = torch.empty(parameter[rows].shape).uniform_(-bound, bound, generator=generator)
        return adapter

    @classmethod
    @torch.no_grad()
    def restored(
        cls, model: TrainableModel, stored: StoredAdapter, base: str, options: LoraOptions, like: Tensor
    ) -> "Adapter":
        sites = model.sites()
        if unknown := stored.ranks.keys() - sites.keys():
            if all(map(is_stack, unknown)):
                raise UsageError(
                    f"{stored.name} has LoRA on experts, and runs on transformers' layers, which cannot take that. "
                    "Merge it with `packtrain export`, and give the merged model."
                )
            raise stored.error(f"it has LoRA on {min(unknown)}, where packtrain cannot put it")
        stored.check_against(
            sites, model.base_parameters().keys() - model.constants, (model.embedding_name, model.head_name)
        )
        head = {name for name in model.base_parameters() if name.partition(".")[0] in model.class_head}
        if head & stored.keys() and (lacking := head - stored.keys()):
            raise stored.error(f"it holds only part of its head, and lacks {min(lacking)}")
        endings, saved = options.lora_target_modules, stored.config.modules_to_save or ()
        in_text = [name for name in stored.ranks if not model.in_vision_tower(name)]
        if endings and not could_have_chosen(sites, endings, saved, in_text):
            targets = [stored.config.target_modules, stored.config.target_parameters]
            raise _fixed("lora_target_modules", stored, targets if targets[1] else targets[0])
        dropout = stored.config.lora_dropout if options.lora_dropout is None else options.lora_dropout
        changes: dict[str, Any] = {"base_model_name_or_path": base, "lora_dropout": dropout}
        if (experts := fused_experts(model)) and not stored.config.target_parameters:
            changes |= target_settings(model, stored.ranks)  # or PEFT might extend them to the experts
            if asks_for_experts(sites, endings) and not stored.config.saves(experts[0]):
                logger.warning("%s keeps its targets, so the experts get no LoRA.", stored.name)
        adapter = cls(model, stored.config_for(*model.end_weights).model_copy(update=changes), stored.ranks, like)
        adapter._whole.update(stored.whole)
        tensors, by_token = adapter._tensors(), model.vocabulary_parameters()
        for name in (*stored.whole, *(module + kind for module in stored.ranks for kind in (DOWN, UP))):
            shape, target = stored.places[name].shape, tensors.get(name)
            if target is not None and name in by_token:
                target = target[: shape[0]]  # tokens are being added after those
            if target is None or target.shape != shape:
                raise stored.error(f"its {name} of shape {list(shape)} has no place in the model")
            if target.is_meta:
                model.deferred[name] = stored.chunked(name)
            else:
                stored.copy_into(target, name)
        for module, ids in stored.token_ids.items():
            weight, rows = by_token.get(f"{module}.weight"), stored[module + ROWS]
            if weight is None or rows.shape[1:] != weight.shape[1:]:
                raise stored.error(f"its trained tokens in {module} have no place in the model")
            if model.is_tied and module == model.head_name and ids != stored.token_ids.get(model.embedding_name):
                raise stored.error("it trains other tokens in the head than in the embeddings that are tied to it")
            weight[ids] = rows.to(weight)
            adapter._train_rows(weight, ids)
        return adapter

    def train_tokens(self, added: Sequence[int], markers: Sequence[int] = ()) -> None:
        """Trains the `added` tokens in every table. The `markers` need only the embeddings and the head."""
        for name, parameter in self._model.vocabulary_parameters().items():
            ids = added if name in self._model.per_layer_tables else [*added, *markers]
            if ids and parameter.ndim > 1:
                self._train_rows(parameter, ids)

    def _train_rows(self, weight: nn.Parameter, ids: Sequence[int]) -> None:
        before = self._model.trained_rows.get(weight)
        if before is not None or not weight.requires_grad:  # or else all its rows are trained
            rows = {*ids, *([] if before is None else before.tolist())}
            self._model.trained_rows[weight] = torch.tensor(sorted(rows), device=weight.device)
            name = next(name for name, each in self._model.vocabulary_parameters().items() if each is weight)
            self.token_ids[name] = sorted(rows)
            weight.requires_grad_()

    def _tensors(self) -> dict[str, Tensor]:
        slices = (*self._model.base_slices(), *self._model.named_slices())
        parameters = {name: torch.atleast_1d(parameter.detach())[rows] for name, parameter, rows in slices}
        return parameters | self._model.stored_buffers()

    def holds(self, name: str) -> bool:
        """Whether the adapter's file stores the whole tensor of that name."""
        return name in self._whole or ".lora_" in name

    @property
    def metadata(self) -> dict[str, str]:
        """For the header of its tensors' file."""
        return self.record.as_metadata() | self.config.metadata | classes_metadata(self._model.config)

    @property
    def is_plain_lora(self) -> bool:
        """Whether the adapter has only LoRA matrices, which is all that vLLM and SGLang load."""
        return not (self.token_ids or self._whole)

    def key_of(self, name: str) -> str:
        return key_of(name, has_rows=f"{name.rpartition('.')[0]}.weight" in self.token_ids)

    def rows_key_of(self, name: str) -> str:
        """The key under which the adapter's file stores the trained rows of that weight."""
        return self.key_of(name.removesuffix(".weight") + ROWS)

    def write_config(self, folder: Path) -> None:
        token_ids = {name.removesuffix(".weight"): ids for name, ids in self.token_ids.items()}
        self.config.model_copy(update={"trainable_token_indices": token_ids or None}).write(folder)


def check_options(options: LoraOptions, stored: StoredAdapter | None) -> None:
    """Refuses LoRA options that conflict with a stored adapter or lack --lora-r. It needs no weights, so runs early."""
    settings = {"lora_r": "r", "lora_modules_to_save": "modules_to_save"} | {k: k for k in ("lora_alpha", "use_rslora")}
    if stored is not None:
        for option, key in settings.items():
            given, value = getattr(options, option), getattr(stored.config, key)
            if isinstance(value, list):  # a classifier's head is saved without being named
                value = [name for name in value if name not in CLASS_HEADS or is_within(f"{name}.", given)]
            if given and given != value and not (isinstance(value, list) and _abbreviates(given, value)):
                raise _fixed(option, stored, value)
    elif options.lora_r is None:
        for option in (*settings, "lora_dropout", "lora_target_modules"):
            if getattr(options, option):
                raise UsageError(f"{flag(option)} is for LoRA, which is off. Add --lora-r, such as --lora-r 16.")


def _abbreviates(endings: Sequence[str], modules: Sequence[str]) -> bool:
    """Whether `saved_names` could have made the `modules` from the `endings`."""
    matches = [[is_within(f"{module}.", [ending]) for ending in endings] for module in modules]
    return all(map(any, matches)) and all(map(any, zip(*matches, strict=True)))


def _fixed(option: str, stored: StoredAdapter, value: object) -> UsageError:
    return UsageError(
        f"{stored.name} is an adapter with {flag(option)} {quoted(value, 200)}. Leave that option out to train it "
        "further, or merge it with `packtrain export` and start a new one."
    )


def _plain(number: float) -> float:
    return int(number) if number == int(number) else number
