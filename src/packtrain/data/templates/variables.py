"""Refuses variables that a chat template would ignore, as it does a misspelt one."""

import difflib
from collections.abc import Iterable
from functools import cache

import jinja2.meta
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import _compile_jinja_template

from packtrain.data.templates.defaults import split_defaults
from packtrain.data.templates.template import REMEDY
from packtrain.errors import UsageError, first_line, quoted

_ALWAYS_SET = {"messages", "tools", "add_generation_prompt"}  # by whoever renders a template


def check_variables(names: Iterable[str], tokenizer: PreTrainedTokenizerBase, given_as: str) -> None:
    template = tokenizer.chat_template or {}
    sources = template.values() if isinstance(template, dict) else [template]
    fixed = _ALWAYS_SET | tokenizer.special_tokens_map.keys()
    for name in names:
        if name in fixed:
            raise UsageError(f"{given_as} cannot set {name!r}, which the chat or the tokenizer gives. Leave it out.")
        if name not in (read := {each for source in sources for each in _read_by(source)}):
            nearest = difflib.get_close_matches(name[:100], read - fixed, n=1)
            remedy = f"Did you mean {nearest[0]!r}?" if nearest else "Leave it out."
            raise UsageError(f"{given_as} sets {quoted(name)}, which the chat template never reads. {remedy}")


@cache
def _read_by(source: str) -> set[str]:
    try:
        tree = _compile_jinja_template("").environment.parse(split_defaults(source)[1])
        return jinja2.meta.find_undeclared_variables(tree)
    except jinja2.TemplateError as error:
        raise UsageError(f"The chat template is not valid Jinja: {first_line(error)}. {REMEDY}") from None
