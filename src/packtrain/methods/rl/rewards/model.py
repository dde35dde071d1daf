"""A reward model as one of the rewards. It reads each prompt and completion with its own tokenizer and template."""

import logging
import sys
from collections.abc import Callable, Collection, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, cast

import torch

from packtrain.batch import Example, TokenSequence
from packtrain.data.formats.documents import Chat, Document, Text
from packtrain.data.formats.fields import Fields
from packtrain.data.formats.turns import read_turns
from packtrain.data.tokenize.whole_texts import WholeTextEncoder
from packtrain.distributed.mesh import Ranks
from packtrain.engine.encoders import encoder_for
from packtrain.engine.policy import Policy
from packtrain.engine.second_model import frozen_options
from packtrain.errors import UsageError
from packtrain.methods.rl.rewards.reward import Completion, Reward, Row
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.hf.spec import ModelSpec

logger = logging.getLogger(__name__)


def check_reward_model(model: ModelSpec) -> None:
    model.require("--reward", "classifier")
    if model.classes and len(model.classes.names) > 1:
        raise UsageError(
            f"{model.name} has {len(model.classes.names)} labels, and --reward needs a model with one score. Train one "
            "with `packtrain reward`, or call this one from a reward function."
        )


class RewardModel(Reward):
    """Each rank holds it whole, and scores its own completions. A text that is too long for it loses its start."""

    may_fail_on_a_row = False

    def __init__(self, name: str) -> None:
        super().__init__(self._scores)
        self.name = Path(name).resolve().name
        self._warned: set[str] = set()

    def load(self, source: Pretrained, trained: Policy) -> None:
        self._trained = trained
        self._policy = Policy(source, frozen_options(trained.options), Ranks(device=trained.device))
        self._encoder = cast(WholeTextEncoder, encoder_for(source, self._policy.options))
        self._limit, self._encoder.max_length = self._encoder.max_length, sys.maxsize  # cut here, and never dropped
        _ = self._policy.model

    def check(self, rows: Sequence[Row], columns: Collection[str]) -> None:
        if not (chats := [row for row in rows if not isinstance(row.given, str)]):
            return
        if not self._encoder.chats.has_template:
            raise UsageError(
                f"The prompts are chats, and the reward model {self.name} has no chat template. Give plain text as "
                "prompts, or put the chat_template.jinja that it was trained with in its folder."
            )
        hardest = next((row for row in chats if row.images), chats[0])  # it refuses images
        self._tokens(hardest, [{"role": "assistant", "content": "Yes."}])

    def arguments(self, batch: Sequence[Completion], columns: Collection[str], **others: Any) -> dict[str, Any]:
        return {"batch": batch, "log_metric": others["log_metric"]}

    def _scores(self, batch: Sequence[Completion], log_metric: Callable[[str, float], None]) -> list[float | None]:
        sequences = [self._sequence(each, log_metric) for each in batch]
        readable = [(each.row, sequence) for each, sequence in zip(batch, sequences, strict=True) if sequence]
        groups = groupby(readable, lambda pair: pair[0].place)  # a prompt is computed once for all its completions
        examples = [Example.of(*(sequence for _, sequence in group)) for _, group in groups]
        self._policy.use(self._trained.memory_config._replace(cuda_graphs=False))
        scores = iter(torch.cat([torch.zeros(0, 1), *self._policy.logprobs(examples)])[:, 0].tolist())
        return [None if each is None else next(scores) for each in sequences]

    def _sequence(self, completion: Completion, log_metric: Callable[[str, float], None]) -> TokenSequence | None:
        try:
            sequence = self._tokens(completion.row, completion.given)
        except UsageError as error:  # a model in training may write anything
            self._warn("unreadable", f"cannot read a completion, and gives such ones None. {error}")
            return None
        is_cut = len(sequence.tokens) > self._limit
        log_metric(f"rewards/{self.name}/cut_ratio", is_cut)
        if not is_cut:
            return sequence
        self._warn(
            "long", f"reads {self._limit} tokens, so longer texts lose their start, as on {completion.row.place}."
        )
        return self._encoder.end_of(sequence, self._limit)

    def _tokens(self, row: Row, completion: Any) -> TokenSequence:
        whole = row.given + completion
        side = Text(whole) if isinstance(whole, str) else Chat(read_turns(Fields({"chat": whole}, row.place), "chat"))
        encoded = self._encoder.encode_document(Document((side,), row.place, {}))
        if encoded.dropped:
            raise UsageError(f"{row.place}: {encoded.dropped}.")
        return encoded.examples[0].sequences[0]

    def _warn(self, kind: str, problem: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            logger.warning("The reward model %s %s", self.name, problem)
