"""A causal model of transformers behind the engine's interface."""

import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from packtrain.batch import Batch
from packtrain.config.engine import EngineOptions
from packtrain.errors import UsageError
from packtrain.layers.heads import Outputs, score_entries
from packtrain.models.capabilities import Capabilities
from packtrain.models.fallback.backbone import Backbone, Rows
from packtrain.models.fallback.base import TransformersModel, load_hf_model, quiet
from packtrain.models.fallback.checks import Checks
from packtrain.models.fallback.host_checks import recurrent_layers_on
from packtrain.models.fallback.images import ImageInputs
from packtrain.models.fallback.outline import auto_class
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.hf.spec import position_limit
from packtrain.models.router_settings import router_coefficient
from packtrain.ops.head import ChunkLoss, Head
from packtrain.ops.profiling import phase
from packtrain.ops.tiles import Logits


class FallbackModel(TransformersModel):
    backbone_class, checks_class = Backbone, Checks

    def __init__(self, hf_model: Any, name: str, router_option: float | None = None) -> None:
        super().__init__(hf_model, name)
        arguments = _router_arguments(hf_model, name, router_option)
        self._backbone = self.backbone_class(hf_model, hf_model, self.noise, **arguments)
        self.route, self._is_sharded = self._backbone.route, False
        self.examine(self.checks_class(self._backbone, name))
        if router_option and not (self.route.router or self.route.has_other_loss):
            raise UsageError(f"{name} has no router loss in transformers. Leave out --router-aux-loss-coef.")

    def forward(self, batch: Batch, loss: ChunkLoss | None = None) -> Outputs:
        scored, logits = batch.scored, self._logits(batch)
        rows = self._rows(batch, hidden=logits is not None)
        auxiliary = rows.other_loss
        if self.route.router is not None:
            auxiliary = self.route.router(rows.router_logits, batch.layout)
        if auxiliary is not None:
            auxiliary = auxiliary[: len(scored.sequence_ids)].clone()  # padding comes last; FSDP2 warns of views
        values = rows.values.index_select(0, scored.rows)
        if logits is None:
            assert batch.teacher is None
            losses = functional.cross_entropy(values.float() / batch.temperature, scored.targets, reduction="none")
            return Outputs(-losses, None, auxiliary, values.argmax(1) if batch.predicts else None)
        with phase("head"):
            head = Head(logits, scratch_bytes=self.head_scratch_bytes)
            return score_entries(values.to(logits.weight.dtype), head, batch, loss)._replace(auxiliary=auxiliary)

    def unevaluated_logits(self, batch: Batch) -> tuple[Tensor, Logits]:
        logits = self._logits(batch)
        assert logits is not None
        return self._rows(batch, hidden=True).values.index_select(0, batch.scored.rows).to(logits.weight.dtype), logits

    def _logits(self, batch: Batch) -> Logits | None:
        """None if the fused head does not give the model's logits."""
        logits = self._backbone.logits()
        return logits and replace(logits, temperature=logits.temperature * batch.temperature)

    def _rows(self, batch: Batch, *, hidden: bool) -> Rows:
        backbone, images, layout = self._backbone, batch.images, batch.layout
        if backbone.can_pack(layout.longest_path):
            if images is None or self.image_inputs.only_merges(images):
                with nullcontext() if images is None else self.image_inputs.merging(images):
                    return backbone.packed(batch.tokens, batch.positions, layout, hidden=hidden)
            if self._is_sharded:  # ranks without images would run their blocks less often
                raise UsageError(f"{self._name} cannot be sharded when it reads images. Give --sharding replicated.")
        if images is None:
            return backbone.separate(batch.tokens, layout, hidden=hidden)
        return backbone.separate(
            batch.tokens, layout, hidden=hidden, around=lambda at: self.image_inputs.of_sequence(images.sequences[at])
        )

    @cached_property
    def image_inputs(self) -> ImageInputs:
        return ImageInputs(self.hf_model, self.require_vision(), self._name)

    @property
    def has_auxiliary_loss(self) -> bool:
        return self.route.router is not None or self.route.has_other_loss

    @property
    def capabilities(self) -> Capabilities:
        shares = self.route.packs and self.route.router is None
        shares_up_to = (self._backbone.packs_up_to or sys.maxsize) if shares else 0
        return Capabilities(shares_up_to, fused_head=self._backbone.logits() is not None)

    @property
    def can_pad(self) -> bool:
        """Whether padding on the left changes no result."""
        return self._backbone.can_pack(self.most_positions)

    @property
    def most_positions(self) -> int:
        return position_limit(self.config) or sys.maxsize

    def prepare_for_sharding(self) -> None:
        """Makes all ranks run the same blocks equally often, as FSDP2 needs."""
        if self._backbone.packs_up_to is not None:  # or one rank might pack where another cannot
            self.route.packs = False
        self.needs_equal_calls, self._is_sharded = not self.route.packs, True
        if self.vision is not None and not self.vision.is_frozen:
            # FSDP2 reduces a block's gradient later if its input needs none, as on a rank that has no image.
            self.hf_model.get_input_embeddings().register_forward_hook(lambda _, __, rows: rows.requires_grad_())
        super().prepare_for_sharding()


def _router_arguments(hf_model: Any, name: str, option: float | None) -> dict[str, Any]:
    text = hf_model.config.get_text_config()
    coefficient = router_coefficient(name, text, getattr(hf_model, "router_aux_loss_coef", None), option)
    if option is None:
        return {}
    hf_model.router_aux_loss_coef = coefficient
    return {"output_router_logits": coefficient > 0} if hasattr(text, "output_router_logits") else {}


def load_fallback(
    source: Pretrained,
    config: Any,
    options: EngineOptions,
    like: Tensor,
    device: torch.device,
    wrapper: type[FallbackModel],
) -> FallbackModel:
    """Loads a model on transformers' layers, in `like`'s dtype and on its device. It will train on `device`."""
    hf_model = load_hf_model(auto_class(config, runs_own_code=source.runs_own_code), source, config, options, like)
    with quiet(), nullcontext() if device.type == like.device.type else recurrent_layers_on(device, hf_model):
        return wrapper(hf_model, source.base, options.router_aux_loss_coef)
