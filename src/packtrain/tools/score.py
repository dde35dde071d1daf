"""The `score` command: each row's log-probability under a model, or a classifier's output for it."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packtrain.config.commands import ScoreOptions
from packtrain.config.engine import EngineOptions
from packtrain.config.parsing import narrowed
from packtrain.data.preparation import prepare
from packtrain.data.sources import open_sources
from packtrain.data.tokenize.encoding import Encoded
from packtrain.data.tokenize.labelled import LabelledEncoder
from packtrain.engine.encoders import source_kind
from packtrain.engine.policy import Policy
from packtrain.methods.counting import counted_and_logged
from packtrain.models.classes import Classes

_ROWS_AT_ONCE = 256


def score(options: ScoreOptions) -> Iterator[dict[str, Any]]:
    """Yields one result for each row, in order."""
    policy = Policy(options.model, narrowed(options, EngineOptions))
    policy.pretrained.require("score", "causal", "classifier", "seq2seq")
    classes = policy.pretrained.classes
    sources, _ = open_sources(options, kind=source_kind(policy.pretrained))
    sources[0].require("score", "answers", "pairs", "texts")
    encoder = policy.encoder
    if classes is not None and sources[0].format.kind == "texts":
        if len(classes.names) == 1 and "long_chats" not in options.model_fields_set:
            options = options.model_copy(update={"long_chats": "drop"})  # a reward model must see the whole answer
        encoder = LabelledEncoder(encoder, options)
    prepared = [prepare(source, encoder, options, labels="keep") for source in sources]
    stores = [each.store for each in counted_and_logged(prepared, policy.pretrained.capabilities().shares_up_to)]
    rows = (store.row(index) for store in stores for index in range(store.num_rows))
    while some := list(islice(rows, _ROWS_AT_ONCE)):
        logprobs = iter(policy.logprobs([example for row in some for example in row.examples]))
        for row in some:
            parts = list(islice(logprobs, len(row.examples)))
            if row.dropped:
                yield {"dropped": row.dropped}
            else:
                yield _result(row, parts) if classes is None else _prediction(row, parts[0], classes)


def _prediction(row: Encoded, logits: Tensor, classes: Classes) -> dict[str, Any]:
    """`logits` is [sides, labels]."""
    if not logits.isfinite().all():
        return {"dropped": "the model's score is not finite"}
    sides = [_described(side, classes) for side in logits]
    result = {"chosen": sides[0], "rejected": sides[1]} if len(sides) == 2 else sides[0]
    return result | ({"cut": True} if row.cut else {})


def _described(logits: Tensor, classes: Classes) -> dict[str, Any]:
    names, problem = classes
    if problem == "multi_label_classification":
        probabilities = dict(zip(names, logits.sigmoid().tolist(), strict=True))
        return {"labels": [name for name in names if probabilities[name] > 0.5], "probabilities": probabilities}
    if len(names) == 1:
        return {"score": float(logits)}
    if problem == "regression":
        return {"scores": dict(zip(names, logits.tolist(), strict=True))}
    probabilities = dict(zip(names, logits.softmax(0).tolist(), strict=True))
    return {"label": names[logits.argmax()], "probabilities": probabilities}


def _result(row: Encoded, parts: list[Tensor]) -> dict[str, Any]:
    def total(logprobs: Tensor) -> dict[str, Any]:
        return {"logprob": float(logprobs.sum()), "tokens": len(logprobs)}

    logprobs = torch.cat(parts).double()
    if not math.isfinite(logprobs.sum()):
        return {"dropped": "the model's log-probability is not finite"}
    result = total(logprobs)
    if row.rejected > 0:
        chosen = sum(np.count_nonzero(weights) for _, weights in row.examples[0].sequences[: -row.rejected])
        result = {"chosen": total(logprobs[:chosen]), "rejected": total(logprobs[chosen:])}
    return result | ({"cut": True} if row.cut else {})
