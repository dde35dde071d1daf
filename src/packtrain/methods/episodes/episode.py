"""A finished episode, the sequences that it is trained as, and the metrics of a batch of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packtrain.batch import TokenSequence
from packtrain.data.formats.documents import Turn
from packtrain.data.prompts import Messages, Prompt
from packtrain.data.templates.replies import Reply

# With "unanswered", a limit kept the model from an answer to its last turn. With "error", the environment failed.
FinishReason = Literal["stop", "length", "unanswered", "error"]

_NO_REPLY = Reply("", Turn("assistant", ""), "", {})


class SampledTurn(NamedTuple):
    context: NDArray[np.int32]  # all that the model had been given
    tokens: NDArray[np.int32]
    logprobs: NDArray[np.float32]  # the sampler's

    @property
    def whole(self) -> NDArray[np.int32]:
        return np.concatenate([self.context, self.tokens])


@dataclass
class Episode:
    prompt: Messages | str  # with any text from the environment's `reset`
    turns: list[SampledTurn] = field(default_factory=list)
    messages: Messages = field(default_factory=list)  # all after the prompt
    token_ids: list[int] = field(default_factory=list)  # likewise: what was sampled, and what was written between
    reply: Reply = _NO_REPLY  # the model's last
    finish_reason: FinishReason = "stop"
    error: str = ""  # why the environment ended it
    entropy: float = 0.0  # the sum over the sampled tokens
    calls: int = 0
    failures: int = 0  # of the calls
    timeouts: int = 0  # of the failures

    @property
    def length(self) -> int:
        return sum(len(turn.tokens) for turn in self.turns)

    def shown(self) -> dict[str, Any]:
        """For completions.jsonl, beside the last reply: the whole episode, if there is more to it."""
        return {"finish_reason": self.finish_reason} | ({"turns": self.messages} if len(self.messages) > 1 else {})


def shared_length(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    overlap = min(len(first), len(second))
    differences = np.flatnonzero(first[:overlap] != second[:overlap])
    return int(differences[0]) if len(differences) else overlap


def sequences_of(turns: Iterable[SampledTurn], prompt: Prompt) -> list[TokenSequence]:
    """The fewest sequences in which each turn follows its own context.

    A turn joins the sequence before it if its context begins with all of that. With no turn, there is only the prompt.
    """
    sequences: list[tuple[Any, Any]] = []
    for turn in turns:
        is_scored = np.arange(len(turn.context) + len(turn.tokens)) >= len(turn.context)
        if sequences and shared_length(sequences[-1][0], turn.context) == len(sequences[-1][0]):
            _, earlier = sequences.pop()
            is_scored[: len(earlier)] = earlier
        sequences.append((turn.whole, is_scored))
    return [prompt.sequence(*each) for each in sequences or [(prompt.tokens, np.zeros(len(prompt.tokens)))]]


def episode_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    """The first two have TRL's names."""
    calls = sum(each.calls for each in episodes)
    turns = [len(each.turns) for each in episodes]
    reasons = [each.finish_reason for each in episodes]
    return {
        "tools/call_frequency": calls / len(episodes),
        "tools/failure_frequency": sum(each.failures for each in episodes) / max(calls, 1),
        "tools/timeout_frequency": sum(each.timeouts for each in episodes) / max(calls, 1),
        "episodes/mean_turns": sum(turns) / len(episodes),
        "episodes/max_turns": max(turns),
        "episodes/unanswered_ratio": reasons.count("unanswered") / len(episodes),
        "episodes/error_ratio": reasons.count("error") / len(episodes),
    }
