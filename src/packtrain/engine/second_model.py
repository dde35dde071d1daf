"""Checks that a reference or a teacher can read what a policy reads."""

from packtrain.engine.policy import Policy
from packtrain.errors import UsageError, quoted
from packtrain.models.hf.pretrained import Pretrained, position_limit


def check_same_tokens(policy: Policy, other: Pretrained, flag: str, *, both_ways: bool = False) -> None:
    """The `other` model, which `flag` names, must have the policy's tokens. With `both_ways` it may have no more."""
    other.require(flag, "causal")
    ours, theirs = (_tokens_of(each) for each in (policy.pretrained, other))
    if differing := ours ^ theirs if both_ways else ours - theirs:
        raise UsageError(
            f"{other.name} has another tokenizer, as for {quoted(min(differing)[1])}. Choose another {flag}."
        )
    if (positions := position_limit(other.config)) and positions < policy.encoder.max_length:
        raise UsageError(f"{other.name} has only {positions} positions. Give --max-length {positions}.")


def _tokens_of(source: Pretrained) -> set[tuple[int, str]]:
    """Without the names that rows of padding get under LoRA."""
    return {(id_, token) for token, id_ in source.tokenizer.get_vocab().items() if not token.startswith("<|padding_")}
