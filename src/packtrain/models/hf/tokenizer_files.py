"""Patches a tokenizer's files, so that every reader loads the ids and the chat template that were trained with."""

import copy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers.decoders import ByteLevel
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.tokenization_utils_base import LARGE_INTEGER

from packtrain.models.hf.reading import (
    ADDED_TOKENS,
    CONFIG,
    GENERATION,
    MISTRAL_FILES,
    NAMED_TEMPLATES,
    PROCESSOR_CONFIG,
    PROCESSOR_FILES,
    PROCESSOR_TEMPLATE,
    SPECIAL_TOKENS,
    TEMPLATE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    Files,
    only,
    set_settings,
    settings_in,
    write_files,
)
from packtrain.models.hf.tokenizer import class_defaults, load_by_class

_PLAIN_CLASS = "PreTrainedTokenizerFast"  # reads tokenizer.json as it is, in transformers 4 and 5
_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
# Where pre-tokenizers and normalizers differ: spaces, digits, case, punctuation, combining marks and scripts.
_PROBES = (
    "Hello world, how are you? I'M sure they'll say camelCase isn't HTMLParser's.",
    " x =  12\n\n\tif y1 >= 1234567.89:  \r\n    return a/b_c(-3) ...\n/ $5!\n",
    "caf\u00e9 cafe\u0301 \ufb01 \uff21\u00a0\u00b2 \u0928\u092e\u0938\u094d\u0924\u0947 \u0e17\u0e35\u0e48 "
    "\u4f60\u597d\uff0cabc\u4e16\u754c \u3053\u3093 \ud55c\uad6d \u041c\u0438\u0440 \u0661\u0662 \U0001f44d\U0001f3fd",
)
_SAMPLED_TOKENS = 500
# What a user may set in a tokenizer's config, and what means the same to transformers 4 and 5.
_PREFERENCES = (
    *("model_max_length", "padding_side", "truncation_side", "model_input_names"),
    *("clean_up_tokenization_spaces", "split_special_tokens"),
)


def patch_added_tokens(files: Files, tokenizer: PreTrainedTokenizerBase) -> None:
    """Writes the tokenizer's added tokens into every file where a reader looks for them."""
    added = {
        id_: {field: getattr(token, field) for field in _TOKEN_FIELDS}
        for id_, token in sorted(tokenizer.added_tokens_decoder.items())
    }
    _leave_mistral_format(files, tokenizer)
    _require_definition(files, tokenizer)
    definition = settings_in(files, TOKENIZER)
    definition["added_tokens"] = [{"id": id_} | token for id_, token in added.items()]
    set_settings(files, TOKENIZER, definition)

    config = settings_in(files, TOKENIZER_CONFIG)
    if "added_tokens_decoder" in config:
        config["added_tokens_decoder"] = {str(id_): token for id_, token in added.items()}
        set_settings(files, TOKENIZER_CONFIG, config)
    if only(files, (ADDED_TOKENS, *VOCABULARY_FILES)):  # slow tokenizers and llama.cpp add these to the vocabulary
        plain_size = tokenizer.backend_tokenizer.get_vocab_size(with_added_tokens=False)
        beyond = {token["content"]: id_ for id_, token in added.items() if id_ >= plain_size}
        set_settings(files, ADDED_TOKENS, settings_in(files, ADDED_TOKENS) | beyond)


def _leave_mistral_format(files: Files, tokenizer: PreTrainedTokenizerBase) -> None:
    """Removes mistral-common's files, whose readers would miss added tokens and another template."""
    for name in only(files, MISTRAL_FILES):
        _require_definition(files, tokenizer)
        del files[name]


def _require_definition(files: Files, tokenizer: PreTrainedTokenizerBase) -> None:
    """Adds tokenizer.json where the base has only a format that cannot be patched."""
    if TOKENIZER not in files:
        files[TOKENIZER] = tokenizer.backend_tokenizer.to_str().encode()
        patch_special_tokens(files, tokenizer.special_tokens_map)


def patch_special_tokens(files: Files, tokens: dict[str, Any]) -> None:
    """Writes the special tokens into the config files. `tokens` maps a role, such as `eos_token`, to its text."""
    for name in (TOKENIZER_CONFIG, *only(files, [SPECIAL_TOKENS])):
        settings = settings_in(files, name)
        for role, token in tokens.items():
            stated = settings.get(role)
            if (stated.get("content") if isinstance(stated, dict) else stated) != token:
                settings[role] = token
        set_settings(files, name, settings)


def patch_template(files: Files, tokenizer: PreTrainedTokenizerBase) -> None:
    """Replaces the template in all its places, since readers differ in which they prefer."""
    template = tokenizer.chat_template
    _leave_mistral_format(files, tokenizer)
    for name in _template_files(files):
        del files[name]
    config = settings_in(files, TOKENIZER_CONFIG)
    if isinstance(template, dict):  # kept in the config, so that no name of a template becomes a path
        config["chat_template"] = [{"name": name, "template": text} for name, text in template.items()]
        template = template.get("default", next(iter(template.values())))
    else:
        files[TEMPLATE] = template.encode()
        if "chat_template" in config:
            config["chat_template"] = template
    config.pop("response_schema", None)
    config.pop("response_template", None)
    if tokenizer.response_template is not None:
        config["response_template"] = tokenizer.response_template
    set_settings(files, TOKENIZER_CONFIG, config)

    for name in (PROCESSOR_TEMPLATE, PROCESSOR_CONFIG):
        settings = settings_in(files, name)
        if "chat_template" in settings:
            set_settings(files, name, settings | {"chat_template": template})


def _template_in(files: Files) -> Any:
    """The tokenizer's template, or its templates by name. As in transformers, template files go before the config."""
    named = {Path(name).stem: files[name].decode(errors="replace") for name in _template_files(files)}
    if Path(TEMPLATE).stem in named:
        named["default"] = named.pop(Path(TEMPLATE).stem)
    if named:
        named = {name: text.replace("\r\n", "\n") for name, text in named.items()}
        return named["default"] if named.keys() == {"default"} else named
    stated = settings_in(files, TOKENIZER_CONFIG).get("chat_template")
    return {each["name"]: each["template"] for each in stated} if isinstance(stated, list) else stated


def _template_files(files: Files) -> list[str]:
    return [name for name in files if name == TEMPLATE or name.startswith(f"{NAMED_TEMPLATES}/")]


def patch_class(files: Files, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
    """Changes how `AutoTokenizer` builds the tokenizer, if it would give other ids than `tokenizer` does.

    Otherwise the base's class stays, since llama.cpp's converter goes by its name.
    """
    settings = settings_in(files, TOKENIZER_CONFIG)
    if TOKENIZER not in files or "auto_map" in settings:
        return
    by_class = _reloaded(files, config)
    if by_class is not None and _tokenises_alike(by_class, tokenizer) and not _is_mislabelled(settings, tokenizer):
        return
    # For some model types, such as qwen2, AutoTokenizer ignores the name. The second key has its choice of class read
    # tokenizer.json as it is. It permits no code: only the caller's own argument does, and there is none to run.
    for change in ({"tokenizer_class": _PLAIN_CLASS}, {"trust_remote_code": True}):
        patched = dict(files)
        set_settings(patched, TOKENIZER_CONFIG, settings | change)
        defaults = {} if by_class is None else class_defaults(by_class, tokenizer)
        patch_special_tokens(patched, defaults | tokenizer.special_tokens_map)
        reloaded = _reloaded(patched, config)
        if reloaded is not None and _tokenises_alike(reloaded, tokenizer):
            files.update(patched)
            return


def patch_class_settings(files: Files, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
    """Writes into an encoder's files what they may leave to the tokenizer's class, which an adapter's folder lacks.

    That includes whether there are `token_type_ids`, which `tokenizer` then gives too.
    """
    _require_definition(files, tokenizer)
    patch_special_tokens(files, tokenizer.special_tokens_map)
    by_class = _reloaded(files, config) if getattr(config, "type_vocab_size", 0) > 1 else None
    if by_class is not None and "token_type_ids" in by_class.model_input_names:
        tokenizer.model_input_names = names = list(by_class.model_input_names)
        set_settings(files, TOKENIZER_CONFIG, settings_in(files, TOKENIZER_CONFIG) | {"model_input_names": names})


def _is_mislabelled(settings: dict[str, Any], tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether a byte-level tokenizer names Llama's class. transformers 5.17 then drops all spaces; later ones notice.

    The class is still needed where it alone adds the BOS in transformers 4: llama.cpp's converter recognises a
    pre-tokenizer by the ids of a probe, with that BOS.
    """
    is_llama = str(settings.get("tokenizer_class")).startswith("LlamaTokenizer")
    only_class_adds_bos = settings.get("add_bos_token") and not tokenizer.encode("")
    return is_llama and isinstance(tokenizer.backend_tokenizer.decoder, ByteLevel) and not only_class_adds_bos


def _reloaded(files: Files, config: PreTrainedConfig) -> PreTrainedTokenizerBase | None:
    """What `AutoTokenizer` makes of the files, or None if it fails."""
    config = copy.deepcopy(config)
    config.name_or_path = ""  # transformers mends some tokenizers by their Hub name, which a result does not have
    with TemporaryDirectory() as folder:
        write_files(Path(folder), only(files, TOKENIZER_FILES))
        try:
            return load_by_class(folder, None, False, config=config)
        except Exception:  # transformers has no one type for a file that does not fit a class
            return None


def _tokenises_alike(one: PreTrainedTokenizerBase, other: PreTrainedTokenizerBase) -> bool:
    """Whether two tokenizers agree on probe texts. Their definitions can differ and still mean the same."""
    if not one.is_fast:
        return False
    core = other.backend_tokenizer
    size = core.get_vocab_size(with_added_tokens=False)
    words = [core.decode([id_]) for id_ in range(0, size, max(1, size // _SAMPLED_TOKENS))]
    markers = [token.content for token in other.added_tokens_decoder.values()][:_SAMPLED_TOKENS]
    probes = [*_PROBES, " ".join(words), "".join(f"{marker}a {marker} b\n" for marker in markers)]
    return all(_reading(one, probe) == _reading(other, probe) for probe in probes)


def _reading(tokenizer: PreTrainedTokenizerBase, text: str) -> tuple[list[str], list[int], str]:
    """The text's pieces before the vocabulary is applied, its ids, and their decoding."""
    core = tokenizer.backend_tokenizer
    pieces = [core.normalizer.normalize_str(text) if core.normalizer else text]
    if core.pre_tokenizer:
        pieces = [piece for piece, _ in core.pre_tokenizer.pre_tokenize_str(pieces[0])]
    ids = tokenizer.encode(text, verbose=False)
    return pieces, ids, core.decode(ids, skip_special_tokens=False)


def is_rewritten(files: Files) -> bool:
    """Whether transformers 5 wrote the tokenizer's config, which transformers 4 may then fail to load."""
    return "backend" in settings_in(files, TOKENIZER_CONFIG)


def inherit(own: Files, base: Files, tokenizer: PreTrainedTokenizerBase) -> Files:
    """Completes the `own` files, which `save_pretrained` wrote for `tokenizer`, from the files of its base."""
    code = [name for name in base if name.endswith(".py")]
    files = only(base, (CONFIG, GENERATION, *PROCESSOR_FILES, *code)) | own
    has_same_vocabulary, has_same_added_tokens = _compare(own, base)
    if has_same_vocabulary:
        files = only(base, (*VOCABULARY_FILES, *MISTRAL_FILES)) | files
        if is_rewritten(own) and not is_rewritten(base):
            files |= only(base, (TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS))
            patch_special_tokens(files, tokenizer.special_tokens_map)
            _keep_edits(files, settings_in(own, TOKENIZER_CONFIG))
        if not has_same_added_tokens:
            patch_added_tokens(files, tokenizer)
    response_template = settings_in(files, TOKENIZER_CONFIG).get("response_template")
    is_stale = tokenizer.chat_template != _template_in(base) or tokenizer.response_template != response_template
    if tokenizer.chat_template and is_stale:
        patch_template(files, tokenizer)
    return files


def _keep_edits(files: Files, own: dict[str, Any]) -> None:
    """Carries the settings of the rewritten config `own` over into the base's."""
    settings = settings_in(files, TOKENIZER_CONFIG)
    edits = {key: own[key] for key in _PREFERENCES if key in own}
    if isinstance(length := edits.get("model_max_length"), int | float) and length > LARGE_INTEGER:
        del edits["model_max_length"]  # what transformers writes where none was set
    extra = own.get("extra_special_tokens")
    if extra and isinstance(extra, dict):
        edits["extra_special_tokens"] = extra
    elif extra and extra != settings.get("additional_special_tokens"):
        edits["additional_special_tokens"] = extra  # transformers 4 fails on a list under the newer name
        if not settings.get("extra_special_tokens"):
            settings.pop("extra_special_tokens", None)
        if "additional_special_tokens" in (listed := settings_in(files, SPECIAL_TOKENS)):
            set_settings(files, SPECIAL_TOKENS, listed | {"additional_special_tokens": extra})
    set_settings(files, TOKENIZER_CONFIG, settings | edits)


def _compare(own: Files, base: Files) -> tuple[bool, bool]:
    """Whether the two tokenizer.json have the same vocabulary, and whether the same added tokens."""
    if own.get(TOKENIZER) == base.get(TOKENIZER):
        return True, True
    ours, theirs = settings_in(own, TOKENIZER), settings_in(base, TOKENIZER)
    has_same_vocabulary = ours.get("model", {}).get("vocab") == theirs.get("model", {}).get("vocab")
    return has_same_vocabulary, _added_in(ours) == _added_in(theirs)


def _added_in(definition: dict[str, Any]) -> dict[int, str]:
    return {token["id"]: token["content"] for token in definition.get("added_tokens", [])}
