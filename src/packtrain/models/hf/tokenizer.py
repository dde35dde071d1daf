"""Loads a tokenizer as its tokenizer.json defines it, and gives it the template of `--chat-template`.

For most values of `tokenizer_class`, transformers 5 takes only the vocabulary from tokenizer.json, and builds the
normalizer, pre-tokenizer and decoder from the class's code. They may differ from those that the model was trained with.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
from transformers import AutoTokenizer, PreTrainedTokenizerBase, TokenizersBackend

from packtrain.errors import UsageError, first_line
from packtrain.models.hf.hub import fetch
from packtrain.models.hf.mirror import local_folder
from packtrain.models.hf.reading import TEKKEN, TOKENIZER, TOKENIZER_CONFIG
from packtrain.storage.files import read_option_file


def load_tokenizer(name: str, commit: str | None = None, trust: bool = False) -> PreTrainedTokenizerBase:
    remedy = "Save the model's tokenizer beside it with save_pretrained."
    has_definition = fetch(name, TOKENIZER, commit) is not None
    try:
        tokenizer = _as_defined(name, commit, trust) if has_definition else load_by_class(name, commit, trust)
    except Exception as error:
        if "trust_remote_code" in str(error):
            remedy = "If you trust its code, add --trust-remote-code."
        raise UsageError(f"The tokenizer of {name} cannot be loaded: {first_line(error)}. {remedy}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers builds an empty one from no files
        raise UsageError(f"{name} has no tokenizer files. {remedy}")
    if not has_definition and tokenizer.eos_token is None and fetch(name, TEKKEN, commit):
        # The format implies these, and transformers' conversion of it loses them.
        tokenizer.bos_token, tokenizer.eos_token = "<s>", "</s>"
        tokenizer.add_bos_token = True
    return tokenizer


def load_by_class(name: str, commit: str | None, trust: bool, **options: Any) -> PreTrainedTokenizerBase:
    """Loads with `AutoTokenizer`, but never as mistral-common's tokenizer, which has no template or offsets."""
    tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
        local_folder(name), revision=commit, trust_remote_code=trust, mistral_format=False, **options
    )
    return tokenizer


def _as_defined(name: str, commit: str | None, trust: bool) -> PreTrainedTokenizerBase:
    tokenizer: PreTrainedTokenizerBase = TokenizersBackend.from_pretrained(
        local_folder(name), revision=commit or "main"
    )
    if not {"bos_token", "eos_token"} <= tokenizer.init_kwargs.keys():  # GPT-2's files leave them to the class
        with suppress(Exception):  # the class may not fit the file, or be code that is not trusted
            for role, token in class_defaults(load_by_class(name, commit, trust), tokenizer).items():
                setattr(tokenizer, role, token)
    return tokenizer


def class_defaults(by_class: PreTrainedTokenizerBase, tokenizer: PreTrainedTokenizerBase) -> dict[str, str]:
    """The special tokens that only the class names, apart from those that tokenizer.json does not list as added."""
    added = tokenizer.get_added_vocab()
    return {
        role: token
        for role, token in by_class.special_tokens_map.items()
        if role not in tokenizer.special_tokens_map and token in added
    }


def replace_template(tokenizer: PreTrainedTokenizerBase, source: str) -> bool:
    """Gives the tokenizer the template of --chat-template. Returns whether that differs from its own."""
    template, response_template = _read_template(source)
    differs = bool(template != tokenizer.chat_template)
    if differs:
        tokenizer.chat_template = template
        tokenizer.response_template = response_template  # it describes the replies of one chat template
    _check_template(source, tokenizer)
    return differs


def _read_template(source: str) -> tuple[Any, Any]:
    """The chat template, and any `response_template` that comes with it."""
    if Path(source).exists() and not Path(source).is_dir():
        return read_option_file("--chat-template", source, most_bytes=2**20), None
    if source.endswith(".jinja") or fetch(source, TOKENIZER_CONFIG) is None:
        raise UsageError(f"--chat-template {source} is neither a file nor a model with a tokenizer. Check the name.")
    donor = load_tokenizer(source)
    if not donor.chat_template:
        raise UsageError(f"--chat-template {source} has no chat template either. Choose an instruction-tuned model.")
    return donor.chat_template, donor.response_template


def _check_template(source: str, tokenizer: PreTrainedTokenizerBase) -> None:
    """Refuses an empty or invalid template. It is saved with the model, even if no row of the data renders it."""
    problem = "is empty" if not str(tokenizer.chat_template).strip() else None
    with suppress(Exception):  # it may refuse this chat and still take the data's
        try:
            tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            problem = f"is not valid Jinja at line {error.lineno}: {first_line(error)}"
    if problem:
        raise UsageError(f"--chat-template {source} {problem}. Mend it, or name a model whose template to use.")
