"""The kinds of model, and the message for one that a job cannot take."""

from collections.abc import Sequence
from typing import Literal

from packtrain.errors import UsageError

Kind = Literal["causal", "classifier", "encoder", "seq2seq"]

# What each is called, and the commands that take it.
_KINDS: dict[Kind, tuple[str, str]] = {
    "causal": ("a causal language model", "sft, dpo, grpo, distill, reward, classify, score and generate"),
    "classifier": ("a classifier or reward model", "reward, classify, score and grpo --reward"),
    "encoder": ("an encoder with no classes", "classify and reward"),
    "seq2seq": ("an encoder-decoder model", "sft, score and generate"),
}


def wrong_kind(name: str, kind: Kind, job: str, wanted: Sequence[Kind]) -> UsageError:
    called, commands = _KINDS[kind]
    needed = " or ".join(_KINDS[each][0] for each in wanted)
    return UsageError(f"{name} is {called}, and {job} needs {needed}. Choose another model; this one suits {commands}.")
