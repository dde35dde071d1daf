"""A causal `...ForSequenceClassification` of transformers: its backbone runs packed, and its head on chosen rows."""

from typing import Any

import torch
from torch import Tensor, nn

from packtrain.batch import Batch
from packtrain.layers.heads import Outputs, class_logits
from packtrain.models.fallback.attention import Unsuitable
from packtrain.models.fallback.backbone import Backbone, Rows
from packtrain.models.fallback.checks import Checks
from packtrain.models.fallback.model import FallbackModel
from packtrain.models.fallback.outline import class_head
from packtrain.ops.head import ChunkLoss


class _HiddenStates(Backbone):
    @property
    def head(self) -> Any:
        return self.model.get_submodule(class_head(self.model)[0])

    def call(self, *, hidden: bool, **inputs: Any) -> Rows:
        return Rows(self.model.base_model(**self._arguments | inputs).last_hidden_state.flatten(0, -2), ())


class _ClassifierChecks(Checks):
    def run(self) -> None:
        with torch.enable_grad(), self._refusing("it fails on plain tokens"):
            self._check_causal()
            self._check_pooling()
            with self._falling_back("each sequence runs alone"):
                self._check_packing()

    def usage(self) -> tuple[set[nn.Module], set[Tensor]]:
        called, reached = super().usage()
        return called, reached | set(self._backbone.head.parameters())

    @torch.no_grad()
    def _check_pooling(self) -> None:
        if len(class_head(self._model)) != 1 or type(head := self._backbone.head) is not nn.Linear:
            raise Unsuitable("its head is not one linear layer")
        padding = getattr(self._model.config.get_text_config(), "pad_token_id", None)
        tokens = self._tokens if padding is None else self._tokens[self._tokens != padding]
        last = self._logits(tokens)[-1:]
        own = self._backbone.outputs(input_ids=tokens[None]).logits
        scale = class_logits(last.abs(), head.weight.abs())
        if ((own - class_logits(last, head.weight, head.bias)).abs() > self._same * scale).any():
            raise Unsuitable("its logits are not those of its head at the last token")


class FallbackClassifier(FallbackModel):
    backbone_class, checks_class = _HiddenStates, _ClassifierChecks

    def forward(self, batch: Batch, loss: ChunkLoss | None = None) -> Outputs:
        hidden, head = self._rows(batch, hidden=True).values.index_select(0, batch.scored.rows), self._backbone.head
        return Outputs(class_logits(hidden, head.weight, head.bias), None)
