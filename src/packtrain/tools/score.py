"""The `score` command: each row's log-probability under a model."""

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
from packtrain.engine.policy import Policy
from packtrain.methods.counting import counted_and_logged

_ROWS_AT_ONCE = 256


def score(options: ScoreOptions) -> Iterator[dict[str, Any]]:
    """Yields one result for each row, in order."""
    sources, _ = open_sources(options)
    sources[0].require("score", "answers", "pairs")
    policy = Policy(options.model, narrowed(options, EngineOptions))
    policy.pretrained.require("score", "causal")
    prepared = [prepare(source, policy.encoder, options, labels="keep") for source in sources]
    stores = [each.store for each in counted_and_logged(prepared, policy.pretrained.capabilities().shares_up_to)]
    rows = (store.row(index) for store in stores for index in range(store.num_rows))
    while some := list(islice(rows, _ROWS_AT_ONCE)):
        logprobs = iter(policy.logprobs([example for row in some for example in row.examples]))
        for row in some:
            yield {"dropped": row.dropped} if row.dropped else _result(row, list(islice(logprobs, len(row.examples))))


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
