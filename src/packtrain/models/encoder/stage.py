"""An encoder from its word embeddings to its output layer, as the one stage of a pair of CUDA graphs.

transformers launches each small kernel from Python, which takes several times as long as the kernels of BERT-base do.
The two ends stay outside: added tokens train only some rows of the embeddings, and the logits are in fp32.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from packtrain.layers.block import Stage
from packtrain.layers.context import Context
from packtrain.layers.lora import Noise
from packtrain.layers.tape import Tape
from packtrain.models.encoder.packing import Documents, PackedEncoder, Regroup
from packtrain.models.fallback.outline import output_layer


class EncoderStage(Stage):
    """Its plan is the `Documents`. Its result has a row for each token, of which the first are the documents'."""

    def __init__(self, hf_model: Any, encoder: PackedEncoder, pooling: Regroup, noise: Noise) -> None:
        last = hf_model.get_submodule(output_layer(hf_model))
        super().__init__(last.in_features)
        self._hf_model, self._encoder, self._pooling, self._noise = hf_model, encoder, pooling, noise
        self._first, self._last = hf_model.get_input_embeddings(), last
        # If not, autograd leaves out the frozen layers below the first trained one.
        self._trains_embeddings = any(each.requires_grad for each in self._first.parameters())

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        outside = {*self._first.parameters(), *self._last.parameters()}
        return (each for each in self._hf_model.parameters() if each not in outside)

    def taped_forward(
        self, residual: Tensor, pending: Tensor | None, context: Context, tape: Tape
    ) -> tuple[Tensor, None]:
        def features(embedded: Tensor = residual) -> list[Tensor]:
            found: list[Tensor] = []
            with self._last.register_forward_pre_hook(lambda _, inputs: found.extend(inputs)):
                self._encoder.run(self._hf_model, context.plans[Documents], self._pooling, embedded)
            return [functional.pad(found[0], (0, 0, 0, len(embedded) - len(found[0])))]

        self._noise.dropout_keys = context.dropout_keys  # the graph's own copy
        return tape.record(features, [residual] * self._trains_embeddings, self.parameters())[0], None

    def taped_backward(self, grad: Tensor, context: Context, tape: Tape, needs_input_grad: bool) -> Tensor:
        grad_inputs = tape.replay_backward([grad])
        return grad_inputs[0] if needs_input_grad else grad
