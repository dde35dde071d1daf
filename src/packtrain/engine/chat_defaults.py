"""Writes `--system` and `--chat-template-kwargs` into a model's chat template, once it is known to use them."""

import difflib
from collections.abc import Iterable
from datetime import date

import jinja2.meta
from transformers.utils.chat_template_utils import _compile_jinja_template

from packtrain.config.base import flag
from packtrain.config.data import EncodingOptions
from packtrain.data.templates.defaults import ChatDefaults, split_defaults
from packtrain.data.templates.profile import TemplateProfile
from packtrain.data.templates.template import QUESTION, REMEDY, SYSTEM
from packtrain.errors import UsageError, first_line
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.hf.tokenizer_files import patch_template

_ALWAYS_SET = {"messages", "tools", "documents", "add_generation_prompt"}  # by whoever renders a template


def set_chat_defaults(model: Pretrained, options: EncodingOptions) -> None:
    """Changes the model's tokenizer and files. An option that is not given keeps the default that the model has."""
    given = [flag(key) for key in ("system", "chat_template_kwargs") if getattr(options, key)]
    tokenizer, template = model.tokenizer, model.tokenizer.chat_template
    if given and model.kind == "seq2seq":
        raise UsageError(f"An encoder-decoder model has no use for a chat template. Leave out {given[0]}.")
    if given and not template:
        raise UsageError(f"{given[0]} needs a chat template, and {model.name} has none. Give one with --chat-template.")
    if not template:
        return
    named = template if isinstance(template, dict) else {"default": template}
    parts = {name: split_defaults(source) for name, source in named.items()}
    sources = [source for _, source in parts.values()]
    if options.chat_template_kwargs:
        _check_variables(options.chat_template_kwargs, sources, model)
    if options.system:
        probes = (TemplateProfile(source, tokenizer, date.today()).template for source in sources)
        if not any(SYSTEM.content in each.probe(SYSTEM, QUESTION, prompt=True) for each in probes):
            raise UsageError(f"The chat template of {model.name} takes no system prompt. Leave out --system. {REMEDY}")
    changed = {name: _with_options(stored, options).header + source for name, (stored, source) in parts.items()}
    if changed != named:
        tokenizer.chat_template = changed if isinstance(template, dict) else changed["default"]
        patch_template(model.files, tokenizer)


def _with_options(stored: ChatDefaults, options: EncodingOptions) -> ChatDefaults:
    system, variables = options.system, options.chat_template_kwargs
    return ChatDefaults(
        stored.system if system is None else system, stored.variables if variables is None else variables
    )


def _check_variables(names: Iterable[str], sources: list[str], model: Pretrained) -> None:
    environment = _compile_jinja_template("").environment
    try:
        read = {name for source in sources for name in jinja2.meta.find_undeclared_variables(environment.parse(source))}
    except jinja2.TemplateError as error:
        raise UsageError(f"The chat template of {model.name} is not valid: {first_line(error)}. {REMEDY}") from None
    fixed = _ALWAYS_SET | model.tokenizer.special_tokens_map.keys()
    for name in names:
        if name in fixed:
            raise UsageError(f"--chat-template-kwargs cannot set {name!r}, which the chat or the tokenizer gives.")
        if name not in read:
            nearest = difflib.get_close_matches(name, read - fixed, n=1)
            raise UsageError(
                f"--chat-template-kwargs sets {name!r}, which the chat template of {model.name} never reads. "
                + (f"Did you mean {nearest[0]!r}?" if nearest else "Leave it out.")
            )
