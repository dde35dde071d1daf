"""Writes `--system` and `--chat-template-kwargs` into a model's chat template, once it is known to use them."""

from datetime import date

from packtrain.config.base import flag
from packtrain.config.data import EncodingOptions
from packtrain.data.templates.defaults import ChatDefaults, split_defaults
from packtrain.data.templates.profile import TemplateProfile
from packtrain.data.templates.template import QUESTION, REMEDY, SYSTEM
from packtrain.data.templates.variables import check_variables
from packtrain.errors import UsageError
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.hf.tokenizer_files import patch_template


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
    variables = options.chat_template_kwargs or {}
    if "documents" in variables:  # transformers always defines it, so it would never take a default
        raise UsageError("--chat-template-kwargs cannot set 'documents'. Give them in each row's chat_template_kwargs.")
    check_variables(variables, tokenizer, "--chat-template-kwargs")
    if options.system:
        probes = (TemplateProfile(source, tokenizer, date.today()).template for _, source in parts.values())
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
