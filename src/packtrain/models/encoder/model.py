"""An encoder's `...ForSequenceClassification` behind the engine's interface."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForSequenceClassification

from packtrain.batch import Batch, Layout
from packtrain.config.engine import EngineOptions
from packtrain.layers.context import Context
from packtrain.layers.heads import Outputs, class_logits
from packtrain.models.capabilities import Capabilities
from packtrain.models.encoder.checks import EncoderChecks
from packtrain.models.encoder.config import is_capturable
from packtrain.models.encoder.packing import Documents, PackedEncoder
from packtrain.models.encoder.stage import EncoderStage
from packtrain.models.fallback.base import TransformersModel, load_hf_model, quiet
from packtrain.models.fallback.outline import output_layer
from packtrain.models.hf.pretrained import Pretrained
from packtrain.ops.attention.bidirectional import Packing
from packtrain.ops.backend import uses_triton
from packtrain.ops.head import ChunkLoss
from packtrain.ops.layer_norm import fuse_layer_norms
from packtrain.ops.noise import mix
from packtrain.ops.tiles import Logits


class EncoderModel(TransformersModel):
    def __init__(self, hf_model: Any, name: str) -> None:
        super().__init__(hf_model, name)
        self._encoder = PackedEncoder(hf_model)
        checks = EncoderChecks(hf_model, self._encoder, name)
        self.examine(checks)
        fuse_layer_norms(hf_model)
        self._pooling = checks.pooling  # None if each text runs alone
        self._packings: WeakKeyDictionary[Layout, Packing] = WeakKeyDictionary()
        self._output_layer = output_layer(hf_model)
        hf_model.get_submodule(self._output_layer).register_forward_hook(_unrounded)

    def forward(self, batch: Batch, loss: ChunkLoss | None = None) -> Outputs:
        logits = self._separate(batch) if self._pooling is None else self._replayed(batch)
        if logits is None:
            assert self._pooling is not None
            logits = self._encoder.run(self.hf_model, self._begin(batch), self._pooling).logits
        return Outputs(logits.index_select(0, batch.scored.sequences), None)

    def _begin(self, batch: Batch) -> Documents:
        layout, positions = batch.layout, batch.positions
        if layout.padding:  # it may be longer than the model has positions
            positions = functional.pad(positions[: -layout.padding], (0, layout.padding))
        self.noise.begin(batch.tokens, positions)
        if layout not in self._packings:
            lengths = [segment.length for segment in layout.segments]
            packing = Packing.of(lengths, positions.device, rounds=self.token_multiple > 1)
            self._packings[layout] = packing.with_tree(layout, next(self.parameters()))
        return Documents(batch.tokens, positions, batch.types, self._packings[layout])

    def _replayed(self, batch: Batch) -> Tensor | None:
        if self.graphs is None or (features := self.graphs.run(*self._graph_inputs(batch))) is None:
            return None
        # A copy, since the next replay overwrites them.
        logits: Tensor = self.hf_model.get_submodule(self._output_layer)(features[: len(batch.layout.segments)].clone())
        return logits

    def _graph_inputs(self, batch: Batch) -> tuple[Tensor, Context]:
        plans: Any = {Documents: self._begin(batch)}
        return self.hf_model.get_input_embeddings()(batch.tokens), Context({}, plans, self.noise.dropout_keys)

    def anticipate(self, batch: Batch) -> None:
        if self.graphs is not None:
            self.graphs.prepare(*self._graph_inputs(batch))

    def use_graphs(self, enabled: bool) -> None:
        weight = next(self.parameters())
        enabled = enabled and self.capabilities.cuda_graphs and weight.is_cuda and uses_triton(weight)
        self.replay(self.stages if enabled else None)

    @property
    def stages(self) -> list[EncoderStage]:
        assert self._pooling is not None
        return [EncoderStage(self.hf_model, self._encoder, self._pooling, self.noise)]

    def _dropout_keys(self, holder: nn.Module, rows: int) -> Tensor | None:
        """A pooler has a row for each document. Its keys must come from a tensor, or a graph would fix them."""
        keys = self.noise.dropout_keys
        return keys if keys is None or len(keys) == rows else mix(keys[0] + torch.arange(rows, device=keys.device))

    def _separate(self, batch: Batch) -> Tensor:
        tokens, positions, types = batch.tokens, batch.positions, batch.types
        logits = []
        for path in batch.layout.paths:
            rows = slice(path[0], path[-1] + 1)
            self.noise.begin(tokens[rows], positions[rows])
            inputs = self._encoder.inputs(tokens[rows], None if types is None else types[rows])
            logits.append(self.hf_model(**inputs).logits)
        return torch.cat(logits)

    def unevaluated_logits(self, batch: Batch) -> tuple[Tensor, Logits]:
        raise TypeError("an encoder has no logits over the vocabulary")

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(cuda_graphs=self._pooling is not None and is_capturable(self.config))

    def prepare_for_sharding(self) -> None:
        super().prepare_for_sharding()
        self.needs_equal_calls = self._pooling is None


def load_encoder(source: Pretrained, config: Any, options: EngineOptions, like: Tensor) -> EncoderModel:
    source.require("the engine", "causal", "classifier")
    hf_model = load_hf_model(AutoModelForSequenceClassification, source, config, options, like)
    with quiet():
        return EncoderModel(hf_model, source.base)


def _unrounded(layer: nn.Linear, inputs: tuple[Tensor], _: Tensor) -> Tensor:
    return class_logits(inputs[0], layer.weight, layer.bias)
