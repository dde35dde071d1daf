"""A classifier's pad token. transformers reads a causal classifier at the last token that is not that one."""

import re
from typing import Any

from packtrain.errors import UsageError

_LOOKS_UNUSED = re.compile(r"pad|reserved|unused|unk", re.IGNORECASE)


def choose_padding(config: Any, tokenizer: Any, name: str) -> int:
    """The config's own pad token, or else a special token that ends no text, or else the end token.

    With one that ends no text, the model reads the same position whether or not its user's config names that token.
    """
    text = config.get_text_config()
    added = tokenizer.added_tokens_decoder.items()
    special = {id_: token.content for id_, token in sorted(added) if token.special and id_ < text.vocab_size}
    usable = {*special, tokenizer.pad_token_id, tokenizer.eos_token_id} & set(range(text.vocab_size))
    ends = getattr(text, "eos_token_id", None)
    ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
    spare = [tokenizer.pad_token_id, *(id_ for id_, token in special.items() if _LOOKS_UNUSED.search(token))]
    choices = (
        getattr(text, "pad_token_id", None),
        *(id_ for id_ in spare if id_ not in ends),
        tokenizer.pad_token_id,
        tokenizer.eos_token_id,
    )
    if (chosen := next((id_ for id_ in choices if id_ in usable), None)) is None:
        raise UsageError(f"{name} has no token to pad a batch with. Set pad_token in its tokenizer_config.json.")
    return int(chosen)
