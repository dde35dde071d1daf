"""Runs an encoder's layers on documents laid end to end, and hands the result to the model's own pooler and head.

Those expect a row for each document. So where the hidden states leave the layers, they are regrouped:

    tokens ─> embeddings ─> layers ─> [1, tokens, hidden] ─> regroup ─> [documents, some, hidden] ─> pooler ─> head

A classifier needs only one state for each document, which is its first or its mean. Nothing is ever padded.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from packtrain.models.encoder.config import first_position
from packtrain.models.fallback.attention import configs_in, packed_attention_in
from packtrain.ops.attention.bidirectional import Packing


class Documents(NamedTuple):
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens] from 0 in each document
    types: Tensor | None  # [tokens]
    packing: Packing


Regroup = Callable[[Tensor, Documents], Tensor]  # takes [tokens, hidden]


def first_states(hidden: Tensor, documents: Documents) -> Tensor:
    firsts = documents.packing.offsets[:-1].clamp(max=len(hidden) - 1)  # empty documents may follow the last
    return hidden.index_select(0, firsts)[:, None]


def mean_states(hidden: Tensor, documents: Documents) -> Tensor:
    offsets = documents.packing.offsets
    lengths = offsets.diff().clamp(min=1)
    owners = torch.searchsorted(offsets[1:], torch.arange(len(hidden), device=hidden.device), right=True)
    sums = hidden.new_zeros(len(lengths), hidden.shape[1], dtype=torch.float32).index_add(0, owners, hidden.float())
    return (sums / lengths[:, None]).to(hidden.dtype)[:, None]


class PackedEncoder:
    def __init__(self, model: Any) -> None:
        base = model.base_model
        has_pooler = getattr(base, "pooler", None) is not None
        self.layers: nn.Module = getattr(base, "encoder", base) if has_pooler else base  # all before any pooling
        self._configs = configs_in(model)
        self._first_position = first_position(model.config)
        self._takes_types = "token_type_ids" in inspect.signature(type(base).forward).parameters

    def inputs(self, tokens: Tensor, types: Tensor | None) -> dict[str, Any]:
        """The model's arguments for one row."""
        given = {"token_type_ids": types[None]} if types is not None and self._takes_types else {}
        return {"input_ids": tokens[None], "return_dict": True, **given}

    def run(
        self, forward: Callable[..., Any], documents: Documents, regroup: Regroup, embedded: Tensor | None = None
    ) -> Any:
        """Returns the outputs of `forward`, which calls the model or its base. The words may come `embedded`."""
        is_regrouped = False

        def regrouped(_: object, __: object, outputs: Any) -> Any:
            nonlocal is_regrouped
            outputs.last_hidden_state = regroup(outputs.last_hidden_state[0], documents)
            is_regrouped = True
            return outputs

        inputs = self.inputs(documents.tokens, documents.types)
        if embedded is not None:
            inputs |= {"input_ids": None, "inputs_embeds": embedded[None]}
        # Without a mask, transformers would look for documents itself. Only a mean over the tokens reads this one.
        inputs["attention_mask"] = documents.tokens.new_ones(1, 1)
        inputs["position_ids"] = self._position_ids(documents)[None]
        with packed_attention_in(self._configs, documents.packing), self.layers.register_forward_hook(regrouped):
            outputs = forward(**inputs)
        return outputs if is_regrouped else regrouped(None, None, outputs)  # a module's `forward` runs no hooks

    def _position_ids(self, documents: Documents) -> Tensor:
        tokens, positions, _, _ = documents
        if not self._first_position:
            return positions
        padding = self._first_position - 1
        is_counted = (tokens != padding).long()  # a text may spell the padding token
        counts = is_counted.cumsum(0)
        starts = torch.arange(len(tokens), device=tokens.device) - positions
        return (counts - (counts - is_counted)[starts]) * is_counted + padding
