"""Heads: from the hidden states of a batch's scored rows to the numbers for each that an objective reads."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from packtrain.batch import Batch
from packtrain.ops.accumulate import accumulator_of
from packtrain.ops.backend import widen
from packtrain.ops.divergence import divergence_loss
from packtrain.ops.head import ChunkLoss, Head
from packtrain.ops.logsumexp import VocabularyShard
from packtrain.ops.tiles import Logits
from packtrain.ops.top_token import top_tokens


class Outputs(NamedTuple):
    logprobs: Tensor  # [entries], detached if there is a `fused_loss`; or a classifier's logits [entries, labels]
    fused_loss: Tensor | None  # the sum of the per-token loss that the head was given, if it computed that
    auxiliary: Tensor | None = None  # [sequences] what the model itself adds to a sequence's mean loss
    top_tokens: Tensor | None = None  # [entries] the likeliest, if the batch `predicts`


class OutputHead(nn.Module, ABC):
    stored_as: str  # its name in the checkpoint
    weight: nn.Parameter
    has_vocabulary = False  # a row for each token: it may be tied, is split over tensor ranks and overwrites gradients

    @abstractmethod
    def forward(
        self, hidden: Tensor, batch: Batch, loss: ChunkLoss | None, scratch_bytes: int | None, overwrites: bool
    ) -> Outputs:
        """`hidden` is [entries, hidden]. A head may ignore the last three, which only save time and memory."""


class LanguageModelHead(OutputHead):
    """The log-probability of each target token. `ops/head.py` explains how it avoids the full logits."""

    stored_as, has_vocabulary = "lm_head", True

    def __init__(self, weight: nn.Parameter, softcap: float | None, temperature: float) -> None:
        super().__init__()
        self.weight, self.softcap, self.temperature = weight, softcap, temperature
        self.shard = VocabularyShard()

    def logits(self, temperature: float = 1.0) -> Logits:
        return Logits(self.weight, None, self.softcap, self.temperature * temperature)

    def forward(
        self, hidden: Tensor, batch: Batch, loss: ChunkLoss | None, scratch_bytes: int | None, overwrites: bool
    ) -> Outputs:
        head = Head(self.logits(batch.temperature), self.shard, scratch_bytes)
        return score_entries(hidden, head, batch, loss, overwrites=overwrites)


class ClassHead(OutputHead):
    """A classifier's raw logits, in the place of log-probabilities. The objective has the labels."""

    stored_as = "score"

    def __init__(self, hidden: int, num_labels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(num_labels, hidden))

    def forward(self, hidden: Tensor, batch: Batch, *_: object) -> Outputs:
        return Outputs(class_logits(hidden, self.weight), None)


def class_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[entries, labels] in fp32, since bf16 would round close scores to a tie."""
    return functional.linear(widen(hidden), widen(weight), None if bias is None else widen(bias))


def score_entries(
    hidden: Tensor, head: Head, batch: Batch, loss: ChunkLoss | None, *, overwrites: bool = False
) -> Outputs:
    """Runs the fused head on [entries, hidden]."""
    accumulator = accumulator_of(head.logits.weight)
    if accumulator is not None:
        head = replace(head, accumulator=accumulator._replace(is_stale=overwrites and accumulator.rows is None))
    if batch.teacher is not None:
        total, divergences = divergence_loss(head, hidden, batch.teacher, loss)
        return Outputs(divergences, total)
    if loss is None:
        logprobs, _ = head.logprobs(hidden, batch.scored.targets)
        return Outputs(logprobs, None, top_tokens=top_tokens(head, hidden) if batch.predicts else None)
    total, logprobs = head.token_loss(hidden, batch.scored.targets, loss)
    return Outputs(logprobs, total)
