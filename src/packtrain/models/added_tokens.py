"""`--add-tokens`: reads the file, assigns ids, and initialises the new embedding rows."""

import json
import logging
from collections import Counter
from itertools import count, islice
from typing import NamedTuple

import torch
from tokenizers import AddedToken
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from packtrain.errors import UsageError, first_line, quoted
from packtrain.storage.files import read_option_file
from packtrain.storage.tensor_files import Chunked
from packtrain.wording import counted

logger = logging.getLogger(__name__)

VOCABULARY_MULTIPLE = 128
MOST_TOKENS, MOST_BYTES = 1 << 20, 64 << 20
# Noise, in standard deviations. At 0.1 SmolLM2 is slow to tell new tokens apart; from 0.5 they take text's probability.
_SPREAD = 0.3


class AddedTokens(NamedTuple):
    vocabulary: int
    new: range = range(0)  # the rows to initialise, padding rows included
    known: tuple[int, ...] = ()  # tokens of the file that the tokenizer already had

    @property
    def trained(self) -> list[int]:
        return [*self.known, *self.new]


def read_tokens(name: str) -> list[str]:
    """One token on each line, or a JSON list of them."""
    tokens = _listed(read_option_file("--add-tokens", name, MOST_BYTES), name)
    if not 0 < len(tokens) <= MOST_TOKENS:
        raise UsageError(f"--add-tokens {name} holds {len(tokens):,} tokens. Give from 1 to {MOST_TOKENS:,}.")
    token, times = Counter(tokens).most_common(1)[0]
    if times > 1:
        raise UsageError(f"--add-tokens {name} has {quoted(token)} {times} times. Keep one, as the order gives ids.")
    return tokens


def _listed(text: str, name: str) -> list[str]:
    if not (name.lower().endswith(".json") or "".join(text[:200].split()).startswith('["')):
        return [token for line in text.split("\n") if (token := line.strip(" \t"))]
    remedy = 'Write a list such as ["<a>", "<b>"], or a text file with a token on each line.'
    try:
        tokens = json.loads(text)
        json.dumps(tokens, ensure_ascii=False).encode()  # finds half of a surrogate pair
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--add-tokens {name} is not valid JSON: {first_line(error)}. {remedy}") from error
    if not isinstance(tokens, list) or not all(isinstance(token, str) and token for token in tokens):
        raise UsageError(f"--add-tokens {name} is not a list of tokens. {remedy}")
    return tokens


def grow(tokenizer: PreTrainedTokenizerBase, tokens: list[str], vocabulary: int, *, fill: bool) -> AddedTokens:
    """Adds the tokens to the tokenizer. They get the next ids, in order, using the model's spare rows first.

    With `fill`, rows of padding get tokens too: PEFT sizes a grown model by its tokenizer.
    """
    ids = tokenizer.get_vocab()
    first = max(ids.values()) + 1
    if set(range(vocabulary, first)) - tokenizer.added_tokens_decoder.keys():  # Gemma 3 1B has no row for one
        raise UsageError(f"The tokenizer has {first} tokens, and the model only {vocabulary}. Use the model's own.")
    fresh = [token for token in tokens if token not in ids]
    first_row, stop = min(first, vocabulary), first + len(fresh)
    if stop > vocabulary:
        stop = vocabulary = -(-stop // VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE
        taken = ids.keys() | tokens
        padding = (name for number in count() if (name := f"<|padding_{number}|>") not in taken)
        fresh += islice(padding, stop - first - len(fresh) if fill else 0)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in fresh])
    if tokenizer.convert_tokens_to_ids(fresh) != list(range(first, first + len(fresh))):
        raise UsageError("The tokenizer's ids have gaps, so new tokens would share ids with old ones. Mend it first.")
    known = tuple(ids[token] for token in tokens if token in ids)
    added = counted(len(tokens) - len(known), "token")
    logger.info("Added %s from id %d; the vocabulary is %d.", added, first, vocabulary)
    if known:
        logger.warning("The tokenizer already has %d of the tokens. They keep their ids, and are trained.", len(known))
    return AddedTokens(vocabulary, range(first_row, stop), known)


@torch.no_grad()
def start_rows(values: Tensor, new: range) -> None:
    """Initialises the `new` rows near the old rows' mean, so they take almost no probability, with noise to differ."""
    old = Chunked.of(values[: new.start])
    mean = sum(old.rows(span).double().sum(0) for span in old.spans()) / new.start
    variance = sum((old.rows(span) - mean).square().sum(0) for span in old.spans()) / new.start
    spread = torch.as_tensor(variance).sqrt() * _SPREAD * (values.ndim > 1)  # a bias starts at the mean
    fresh, generator = values[new.start : new.stop], torch.Generator().manual_seed(new.start)
    for span in Chunked.of(fresh).spans():
        fresh[span] = mean + spread * torch.randn(fresh[span].shape, generator=generator).to(values.device)
