"""`patch`: packed attention and the fused loss for one transformers model, in the user's own training loop."""

import inspect
import logging
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from packtrain.batch import Layout, Segment
from packtrain.errors import UsageError
from packtrain.models.encoder.config import is_encoder
from packtrain.models.encoder.patching import patch_encoder
from packtrain.models.fallback.backbone import Backbone, Rows
from packtrain.models.fallback.checks import Checks
from packtrain.models.fallback.probing import dropout_rates, evaluating
from packtrain.ops.cross_entropy import summed_cross_entropy

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)

_IGNORED_LABEL = -100
_UNDERSTOOD = {
    *("input_ids", "attention_mask", "position_ids", "labels", "shift_labels", "num_items_in_batch"),
    *("use_cache", "return_dict"),
}
_IMPLIED_BY_POSITIONS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}


def patch(model: Model) -> Model:
    """Gives this instance packed attention and the fused loss, and returns it. It may be wrapped by PEFT.

    Padding is not computed, and where `position_ids` start again a document starts. A call with `labels` while
    gradients are on returns the loss and no logits. Other calls on plain rows, generation among them, are unchanged.
    An encoder such as BERT skips the padding of its batches in `eval()` mode.
    """
    hf_model: Any = next(
        (each for each in getattr(model, "modules", list)() if isinstance(each, PreTrainedModel)), None
    )
    if hf_model is not None and is_encoder(hf_model.config):
        for reason in patch_encoder(hf_model):
            logger.warning("%s gains nothing from the patch: %s.", type(hf_model).__name__, reason)
        return model
    if hf_model is None or hf_model.config.is_encoder_decoder or hf_model.get_output_embeddings() is None:
        raise UsageError(
            f"patch takes a causal language model or an encoder of transformers, not a {type(model).__name__}."
        )
    if hasattr(hf_model, "packtrain_patch"):
        return model
    name, backbone = type(hf_model).__name__, Backbone(hf_model, hf_model.forward)
    with evaluating(hf_model):
        checks = Checks(backbone, name)
        checks.run()
        counts_padding = backbone.route.packs and checks.counts_padding()
    if backbone.route.has_other_loss or not backbone.route.shifts_labels:
        raise UsageError(f"{name} computes its loss in a way of its own. Train it unpatched, or with packtrain.sft.")
    for reason in backbone.route.reasons:
        logger.warning("%s gains less from the patch: %s.", name, reason)
    hf_model.packtrain_patch = hf_model.forward = _Patch(backbone, counts_padding)
    return model


class _Documents(NamedTuple):
    """The tokens that are not padding, laid end to end."""

    places: Tensor  # [tokens] in the flattened batch
    positions: Tensor  # [tokens]
    layout: Layout
    share_rows: bool  # whether a row holds several documents
    has_gaps: bool  # whether padding lies inside a document
    start_late: bool  # whether a document is left-padded and has no position_ids

    @classmethod
    def find(cls, tokens: Tensor, mask: Tensor | None, positions: Tensor | None) -> "_Documents":
        width = tokens.shape[1]
        places = (torch.ones_like(tokens) if mask is None else mask).flatten().nonzero()[:, 0]
        steps = places % width if positions is None else positions.expand_as(tokens).flatten()[places]
        same_row = (places // width).diff() == 0
        restarts = same_row & (steps.diff() != 1 if mask is None else steps.diff() <= 0)  # any jump, as transformers
        starts = [0, *((~same_row | restarts).nonzero()[:, 0] + 1).tolist(), len(places)]
        segments = [Segment(-1, 0, stop - start) for start, stop in pairwise(starts)]
        has_gaps = bool((same_row & ~restarts & (places.diff() != 1)).any())
        start_late = positions is None and len(places) > 0 and bool(steps[starts[:-1]].any())
        return cls(places, steps, Layout(tuple(segments)), bool(restarts.any()), has_gaps, start_late)


class _Patch:
    """The model's new `forward`. As a method it would not survive pickling."""

    def __init__(self, backbone: Backbone, counts_padding: bool) -> None:
        self._backbone, self._counts_padding = backbone, counts_padding
        self._checked = _loss_settings(backbone.model)
        self._names = list(self.__signature__.parameters)
        paths = (path for path, _, _ in dropout_rates(backbone.model) if "lora_" not in path)
        self._drops_attention = any("attn" in path or "attention" in path for path in paths)
        self._warned: set[str] = set()

    @property
    def __signature__(self) -> inspect.Signature:
        """The original signature, from which transformers' Trainer chooses the columns to pass."""
        model = self._backbone.model
        return inspect.signature(type(model).forward.__get__(model))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if arguments and arguments[0] is self._backbone.model:  # accelerate may bind it as a method
            arguments = arguments[1:]
        given = dict(zip(self._names, arguments, strict=False)) | keywords
        inputs = {name: value for name, value in given.items() if value is not None}
        labels, positions = inputs.get("shift_labels", inputs.get("labels")), inputs.get("position_ids")
        trains = labels is not None and torch.is_grad_enabled()
        if (trains or positions is not None) and self._understands(inputs, trains=trains):
            documents = _Documents.find(inputs["input_ids"], inputs.get("attention_mask"), positions)
            if len(documents.places) and (trains or documents.share_rows):
                if labels is not None and "shift_labels" not in inputs:
                    labels = functional.pad(labels[:, 1:], (0, 1), value=_IGNORED_LABEL)
                return self._run(inputs, documents, labels, fuse=trains)
        return self._backbone.forward(*arguments, **keywords)

    def _understands(self, inputs: dict[str, Any], *, trains: bool) -> bool:
        known = _UNDERSTOOD | _IMPLIED_BY_POSITIONS if "position_ids" in inputs else _UNDERSTOOD
        others = {name for name, value in inputs.items() if name not in known and not _is_off(value)}
        others |= {name for name in ("input_ids", "attention_mask", "position_ids") if not _is_matrix(inputs, name)}
        others |= {"return_dict"} if inputs.get("return_dict") is False else set()
        if others:
            message = f"A call with this {' and '.join(sorted(others))} runs unpatched"
            packed = "attention_mask" not in inputs and _is_matrix(inputs, "position_ids") and "position_ids" in inputs
            if packed := packed and bool((inputs["position_ids"].diff() <= 0).any()):
                message += ", so the documents in a row may see each other"
            if (trains or packed) and message not in self._warned:
                logger.warning("%s.", message)
                self._warned.add(message)
        return not others

    def _run(self, inputs: dict[str, Any], documents: _Documents, labels: Tensor | None, *, fuse: bool) -> Any:
        backbone, tokens = self._backbone, inputs["input_ids"]
        if changed := [key for key, value in _loss_settings(backbone.model).items() if value != self._checked[key]]:
            raise UsageError(f"The model's {changed[0]} changed after it was patched. Set it before.")
        logits = backbone.logits() if fuse else None
        targets = None if labels is None else labels.to(tokens.device).flatten()
        rows, places = self._rows(inputs, documents, targets, hidden=logits is not None)
        loss = balance = None
        if (router := backbone.route.router) is not None:  # over the whole batch, as transformers takes it
            balance = router._replace(coefficient=1)(rows.router_logits)[0]
        if targets is not None:
            if logits is None:
                loss = functional.cross_entropy(rows.values.float(), targets[places], reduction="sum")
            else:
                loss = summed_cross_entropy(rows.values, logits, targets[places])
            count = inputs.get("num_items_in_batch", (targets != _IGNORED_LABEL).sum().clamp(min=1))
            loss = loss / torch.as_tensor(count, device=loss.device)
            if router is not None and balance is not None:
                loss = loss + router.coefficient * balance
        spread = None
        if logits is None:
            spread = rows.values.new_zeros(tokens.numel(), rows.values.shape[1]).index_copy(0, places, rows.values)
            spread = spread.view(*tokens.shape, -1)
        results: dict[str, Any] = {"loss": loss, "aux_loss": balance, "logits": spread}
        return MoeCausalLMOutputWithPast(**results)

    def _rows(
        self, inputs: dict[str, Any], documents: _Documents, targets: Tensor | None, *, hidden: bool
    ) -> tuple[Rows, Tensor]:
        """The rows that were computed, and their places in the flattened batch."""
        backbone, places, layout = self._backbone, documents.places, documents.layout
        tokens = inputs["input_ids"].flatten()
        scored = torch.zeros_like(tokens) if targets is None else targets != _IGNORED_LABEL
        needs_padding = documents.has_gaps or bool(scored.sum() != scored[places].sum())
        can_pack = backbone.can_pack(layout.longest_path if documents.share_rows else inputs["input_ids"].shape[1])
        can_pack &= self._counts_padding or not documents.start_late
        if can_pack and not needs_padding and not (self._drops_attention and backbone.model.training):
            return backbone.packed(tokens[places], documents.positions, layout, hidden=hidden), places
        if not documents.share_rows:
            as_given = {
                name: inputs[name] for name in ("input_ids", "attention_mask", "position_ids") if name in inputs
            }
            rows = backbone.call(hidden=hidden, **as_given)
            real = tuple(each[places] for each in rows.router_logits)
            return rows._replace(router_logits=real), torch.arange(len(tokens), device=tokens.device)
        if needs_padding:
            raise UsageError("A packed row has padding inside a document, or a label after padding. Set it to -100.")
        return backbone.separate(tokens[places], layout, hidden=hidden), places


def _loss_settings(model: Any) -> dict[str, Any]:
    """The settings that must not change once the checks have examined the loss."""
    return {
        "loss_function": vars(model).get("_loss_function"),
        "output_router_logits": getattr(model.config.get_text_config(), "output_router_logits", None),
        "router_aux_loss_coef": getattr(model, "router_aux_loss_coef", None),
    }


def _is_off(value: object) -> bool:
    return isinstance(value, int) and not value


def _is_matrix(inputs: dict[str, Any], name: str) -> bool:
    if name not in inputs:
        return name != "input_ids"
    return isinstance(inputs[name], Tensor) and inputs[name].ndim == 2
