"""Options for the model, the data and their tokens."""

import codecs
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from packtrain.config.base import (
    ANY_ORDER,
    JsonObject,
    MayChange,
    Name,
    Options,
    comma_separated,
    path_as_text,
    refuse_set,
)


def _data_paths(value: object) -> object:
    refuse_set(value)
    if not isinstance(value, list | tuple) or not value or isinstance(value[0], Mapping):
        return path_as_text(value)
    return path_as_text(value[0]) if len(value) == 1 else [path_as_text(each) for each in value]


def _column_entries(value: object) -> object:
    if isinstance(value, Mapping):
        return [f"{target}={'' if path is None else path}" for target, path in value.items()]
    return [value] if isinstance(value, str) else value


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError("give an encoding that Python knows, such as cp1252 or gb18030") from None
    return codecs.lookup(name).name


def _unicode(text: str) -> str:
    if any("\ud800" <= each <= "\udfff" for each in text):  # how Python holds an argument's stray bytes
        raise ValueError("give text in UTF-8")
    return text


Data = Annotated[Any, BeforeValidator(_data_paths)]  # a location or from Python any iterable of rows, or a list of them


class ModelOptions(Options):
    """model and data"""

    model: Name
    """a Hugging Face model name or a folder"""


class TrustOptions(Options):
    """model and data"""

    trust_remote_code: MayChange[bool] = False
    """run the Python code that a model comes with; a resumed run needs it again"""


class DataOptions(Options):
    """model and data"""

    data: MayChange[Data]  # like the other options that shape the data, it is checked by the tokens that it gives
    """files, folders, globs, URLs or Hub datasets; add :NAME to choose a split, or a workbook's sheet"""
    data_weights: Annotated[list[Annotated[float, Field(gt=0)]], BeforeValidator(comma_separated)] = []
    """each source's share of the examples (default: by size)"""
    columns: MayChange[Annotated[list[str], BeforeValidator(_column_entries), ANY_ORDER]] = []
    """maps packtrain's fields to your columns, as in question=Title,answer=2 or messages=log.turns"""
    encoding: MayChange[Annotated[str, AfterValidator(_text_encoding)] | None] = None
    """the character encoding of text files that have no byte-order mark, such as cp1252 (default: UTF-8)"""
    skip_bad_rows: MayChange[bool] = False
    """skip and count malformed rows instead of stopping"""
    image_dir: MayChange[Name | None] = None
    """the folder from which the paths of images start (default: that of each data file)"""
    fetch_images: MayChange[bool] = False
    """download the images that rows give as URLs"""
    cache_dir: MayChange[Name | None] = None
    """the folder for tokenised data and downloads (default: PACKTRAIN_CACHE, or ~/.cache/packtrain)"""
    dataset_num_proc: MayChange[int | None] = Field(None, ge=1)
    """processes that tokenise (default: one for each core)"""


TEMPLATE_OPTIONS = ("chat_template", "system", "chat_template_kwargs")  # these rewrite a model's chat template


class EncodingOptions(Options):
    """tokens"""

    max_length: int | None = Field(None, ge=2)
    """the most tokens in a sequence; longer text is split and a longer chat is cut (default: the model's context)"""
    chat_template: MayChange[Name | None] = None
    """a Jinja file, or a model whose chat template to use (default: the model's own)"""
    system: Annotated[str, AfterValidator(_unicode)] | None = None
    """the system prompt of chats that have none; a trained model keeps it as its default, and '' removes that"""
    chat_template_kwargs: JsonObject | None = None
    """the template's variables where a row sets none, as in '{"enable_thinking": false}'; a trained model keeps them"""
    train_on: Literal["answers", "last", "all"] = "answers"
    """which tokens count in the loss. answers: every assistant turn. last: only a chat's last one. all: prompts too"""
    long_chats: Literal["cut", "drop"] = "cut"
    """whether to truncate or drop a chat or a pair that would lose scored tokens to --max-length"""
    max_image_tokens: int | None = Field(None, ge=1)
    """caps an image's resolution and tiling at so many tokens; a trained model keeps it (default: the processor's)"""


class VocabularyOptions(Options):
    """tokens"""

    add_tokens: Name | None = None
    """a file of tokens to add to the tokenizer and the model: one on each line, or a JSON list"""
