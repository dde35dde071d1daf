"""Tests an encoder on a few tokens, to find whether it gives its own results on packed documents."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from packtrain.models.encoder.packing import Documents, PackedEncoder, Regroup, first_states, mean_states
from packtrain.models.fallback.attention import Unsuitable
from packtrain.models.fallback.probing import LENGTH, Probes, relative_error
from packtrain.ops.attention.bidirectional import Packing

_SHORT = 5
_POOLED_ROWS = 16


class EncoderChecks(Probes):
    """For a model with a head for sequence classification, or else for a base model."""

    def __init__(self, model: Any, encoder: PackedEncoder, name: str) -> None:
        super().__init__(model, name)
        self._encoder = encoder
        self.packs = False
        self.pooling: Regroup | None = None  # what the head reads of a document

    def run(self) -> None:
        with torch.no_grad(), self._refusing("it fails on plain tokens"):
            self._logits(self._tokens)
        with torch.enable_grad(), self._falling_back("its texts are not packed"):
            self._check_packing()
            if self._model is not self._model.base_model:
                self.pooling = self._pooling()
            self.packs = True

    def _logits(self, tokens: Tensor) -> Tensor:
        outputs: Tensor = self._model(**self._encoder.inputs(tokens, None))[0]
        return outputs

    def _check_packing(self) -> None:
        """Compares the hidden states of three packed documents with those of separate calls."""
        if not getattr(self._model, "_supports_attention_backend", False):
            raise Unsuitable("it has attention of its own")
        texts = self._tokens, self._others[:_SHORT], self._others
        documents = _packed(*texts)

        def packed() -> Tensor:
            return self._states(lambda: self._encoder.run(self._model, documents, lambda hidden, _: hidden[None]))

        values, influence = self._result_and_influence(packed, slice(LENGTH, LENGTH + _SHORT))
        if influence[:LENGTH].any() or influence[-LENGTH:].any():
            raise Unsuitable("its state would cross from one document to the next")
        with torch.no_grad():
            separate = [self._states(partial(self._logits, text)) for text in texts]
        if not relative_error(values, torch.cat(separate)) < self._close:
            raise Unsuitable("packed documents do not match separate ones")

    def _states(self, compute: Callable[[], object]) -> Tensor:
        """[tokens, hidden], as they leave the layers."""
        found: list[Tensor] = []
        with self._encoder.layers.register_forward_hook(lambda _, __, outputs: found.append(outputs[0][0])):
            compute()
        return found[0]

    @torch.no_grad()
    def _pooling(self) -> Regroup:
        """Feeds random states to the head, whole and pooled. The encoder's own are too alike to tell poolings apart."""
        like = self._states(lambda: self._logits(self._tokens))
        states = torch.randn((_POOLED_ROWS, *like.shape), generator=self._generator, device="cpu").to(like)
        documents = _packed(*[self._tokens] * _POOLED_ROWS)

        def replace_states(_: object, __: object, outputs: Any) -> None:
            outputs.last_hidden_state = states

        def pool_states(pooling: Regroup, *_: object) -> Tensor:
            return pooling(states.flatten(0, 1), documents)

        with self._encoder.layers.register_forward_hook(replace_states):
            own = self._model(input_ids=documents.tokens.view(_POOLED_ROWS, -1), return_dict=True).logits.float()
        for pooling in (first_states, mean_states):
            logits = self._encoder.run(self._model, documents, partial(pool_states, pooling)).logits
            if logits.shape == own.shape and relative_error(logits - own.mean(0), own - own.mean(0)) < self._close:
                return pooling
        raise Unsuitable("its head reads neither a text's first token nor the mean of all")


def _packed(*texts: Tensor) -> Documents:
    positions = torch.cat([torch.arange(len(text), device=text.device) for text in texts])
    return Documents(torch.cat(texts), positions, None, Packing.of(list(map(len, texts)), positions.device))
