"""`patch` for an encoder: its layers skip the padding of a batch. Any head then runs on the usual padded rows."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from packtrain.models.encoder.checks import EncoderChecks
from packtrain.models.encoder.packing import Documents, PackedEncoder
from packtrain.models.fallback.probing import evaluating
from packtrain.ops.attention.bidirectional import Packing

_BY_TOKEN = ("input_ids", "attention_mask", "token_type_ids")
_RECORDS = ("output_hidden_states", "output_attentions")

_one_at_a_time = threading.RLock()  # a call changes the model's config and hooks while it runs


def patch_encoder(model: Any) -> list[str]:
    """Replaces the `forward` of the model's base. If it cannot, it returns the reasons."""
    base = model.base_model
    if hasattr(base, "packtrain_patch"):
        return []
    encoder = PackedEncoder(base)
    checks = EncoderChecks(base, encoder, type(model).__name__)
    with evaluating(base):
        checks.run()
    if checks.packs:
        base.packtrain_patch = base.forward = _Patch(base, encoder, base.forward)
    return checks.reasons


class _Patch:
    def __init__(self, base: Any, encoder: PackedEncoder, forward: Callable[..., Any]) -> None:
        self._base, self._encoder, self._forward = base, encoder, forward
        self._names = list(self.__signature__.parameters)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self._base).forward.__get__(self._base))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(self._names, arguments, strict=False)) | keywords
        inputs = {name: value for name, value in given.items() if value is not None}
        with _one_at_a_time:
            if self._understands(inputs) and (found := _unpadded(inputs)):
                return self._run(*found, inputs["input_ids"].shape)
            return self._forward(*arguments, **keywords)

    def _understands(self, inputs: dict[str, Any]) -> bool:
        """Training is left alone, since packed attention has no dropout."""
        config = self._base.config
        settings = {name: getattr(config, name, False) for name in _RECORDS} | inputs
        if self._base.training or not settings.pop("return_dict", config.return_dict):
            return False
        if any(value is not False for name, value in settings.items() if name not in _BY_TOKEN):
            return False
        shapes = {getattr(inputs[name], "shape", ()) for name in _BY_TOKEN if name in inputs}
        return {*_BY_TOKEN[:2]} <= inputs.keys() and [len(shape) for shape in shapes] == [2]

    def _run(self, documents: Documents, places: Tensor, shape: torch.Size) -> Any:
        def padded(hidden: Tensor, _: Documents) -> Tensor:
            return hidden.new_zeros(shape.numel(), hidden.shape[1]).index_copy(0, places, hidden).view(*shape, -1)

        return self._encoder.run(self._forward, documents, padded)


def _unpadded(inputs: dict[str, Any]) -> tuple[Documents, Tensor] | None:
    """The real tokens and their places in the flattened batch, if there is padding and it is all on the right.

    A pooler reads the first column, so padding there would have to be computed.
    """
    tokens, mask = inputs["input_ids"], inputs["attention_mask"].cpu()
    lengths, width = (mask != 0).sum(1), tokens.shape[1]
    if mask.all() or not lengths.all() or not (mask == (torch.arange(width) < lengths[:, None])).all():
        return None
    places = mask.flatten().nonzero()[:, 0].to(tokens.device)
    types = inputs["token_type_ids"].flatten()[places] if "token_type_ids" in inputs else None
    packing = Packing.of(lengths.tolist(), tokens.device)
    return Documents(tokens.flatten()[places], places % width, types, packing), places
