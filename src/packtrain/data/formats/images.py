"""The images of a row, in their common spellings, and where in its turns each stands. Nothing is opened here."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from packtrain.data.formats import names
from packtrain.data.formats.documents import IMAGE_MARK, Chat, Document, Image, Text, Turn
from packtrain.data.formats.fields import Fields, columns_flag, decoded, keys_of
from packtrain.data.formats.parts import Part
from packtrain.data.rows import IMAGE_NAME, column_key
from packtrain.errors import UsageError, quoted
from packtrain.wording import counted

WRITTEN_MARK = "<image>"  # LLaVA's, LLaMA-Factory's and ms-swift's

_PART_TYPES = ("image", "image_url", "input_image", "image_path")
# The keys of a part that has no type: Qwen's and Bedrock's, OpenAI's, and Gemini's.
_PART_KEYS = ("image", "image_url", "inlinedata", "inline_data", "filedata", "file_data")
# In order of precedence: `datasets` stores a file's name beside its bytes.
_HOLDERS = (
    *("bytes", "base64", "data", *_PART_KEYS, "source", "url", "path", "image_path", "value"),
    *("s3location", "uri", "fileuri", "file_uri"),
)
_MEDIA_TYPES = ("mimetype", "mime_type", "media_type")
_MOST_HOLDERS = 4  # one within the other
_LIKE_IMAGES = re.compile(
    r"(\w+_)?(image|img|picture|photo)s?(_?(paths?|urls?|files?|names?|bytes|\d+))?|file(_?(name|path))?|path|jpg|png"
)


def read_image_part(part: Fields) -> list[Part] | None:
    """An image among a turn's parts. One that holds nothing stands for an image of the row's column."""
    kind = part.text("type")
    if kind not in _PART_TYPES and (kind or not part.all_set(_PART_KEYS)):
        return None
    part.skip("detail")  # OpenAI's resolution, which the model's processor decides here
    name = part.path.rstrip(".")
    if part.all_set(_HOLDERS):
        return [Part("text", IMAGE_MARK, image=_image(part, "", part))]
    index = part.get("index")
    return [Part("text", IMAGE_MARK, image=Image(index if isinstance(index, int) else None, name))]


def read_images(fields: Fields, *spellings: str) -> list[Image]:
    """The images in a field that holds one or a list."""
    filled = fields.all_set(spellings)
    if not filled:
        return []
    column = filled[0]
    values, *others = (_listed(fields.get(name)) for name in filled)
    if any(other != values for other in others):
        remedy = f"Keep one of them, or add {fields.ignoring(filled[1])} to ignore this one"
        raise fields.error(fields.spelling(filled[1]), f"differs from {fields.spelling(column)}", remedy)
    name = fields.spelling(column)
    return [_image(fields, f"{name}[{at}]" if len(values) > 1 else name, each) for at, each in enumerate(values)]


def _listed(value: Any) -> list[Any]:
    value = decoded(value)
    if getattr(value, "dtype", None) == "object":  # a list in pandas
        value = value.tolist()
    values = value if isinstance(value, list | tuple) else [value]
    return [each for each in values if each is not None and not (isinstance(each, str) and not each.strip())]


def _image(fields: Fields, name: str, value: Any) -> Image:
    for _ in range(_MOST_HOLDERS):
        if isinstance(value, Mapping | Fields):
            value = _held_by(fields.child(name, value))
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, bytearray | memoryview):
        value = bytes(value)
    pillow = sys.modules.get("PIL.Image")
    if not isinstance(value, str | bytes) and not (pillow and isinstance(value, pillow.Image)):
        problem = f"must be an image's path, URL or bytes, or a PIL image, not {quoted(value)}"
        raise fields.error(name, problem) if name else fields.refusal(problem)
    whole_name = f"{fields.path}{name}".rstrip(".")
    return Image(value.strip() if isinstance(value, str) else value, whole_name, fields.scope.images)


def _held_by(holder: Fields) -> Any:
    if not (media_type := holder.first_text(*_MEDIA_TYPES) or "image/").startswith("image/"):
        raise holder.refusal(f"is of the type {quoted(media_type)}, and packtrain trains only on text and images")
    key = next(iter(holder.all_set(_HOLDERS)), None)
    if key is None:
        raise holder.refusal("holds no image", "Give its path, URL or bytes")
    value = holder.get(key)
    is_base64 = key in ("bytes", "base64", "data") and isinstance(value, str) and not value.startswith("data:")
    return f"data:;base64,{value}" if is_base64 else value


def with_images(row: Fields, sides: Sequence[tuple[Turn, ...]], *, expects_images: bool) -> list[tuple[Turn, ...]]:
    """Puts the images of the row's column into each side's turns. ms-swift may give a rejected side its own.

    In a row without any, `<image>` is just text, unless the file `expects_images`.
    """
    images = read_images(row, *names.IMAGES)
    rejected = read_images(row, names.REJECTED_IMAGES) if len(sides) == 2 else []
    has_marks = bool(images or rejected) or expects_images
    return [
        _placed(row, _emptied(turns), rejected, has_marks=True)
        if index and rejected
        else _placed(row, turns, images, has_marks=has_marks)
        for index, turns in enumerate(sides)
    ]


def _emptied(turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
    """Leaves only the places of the images that the turns hold."""
    return tuple(
        turn._replace(images=tuple(each if each.is_empty else Image(None, each.name) for each in turn.images))
        for turn in turns
    )


def _placed(row: Fields, turns: tuple[Turn, ...], images: Sequence[Image], *, has_marks: bool) -> tuple[Turn, ...]:
    own = [image for turn in turns for image in turn.images]
    if has_marks and not own:
        turns = _marked(row, turns, len(images))
        own = [image for turn in turns for image in turn.images]
    empty = [image for image in own if image.is_empty]
    if not empty and len(images) in (0, len(own)):  # a column may repeat the images that the turns hold
        return turns
    if len(empty) != len(images):
        raise row.refusal(
            f"has {counted(len(images), 'image')} in its column, and its turns have {counted(len(empty), 'place')} "
            f"for them ({WRITTEN_MARK} or an empty image part)",
            "Give each image one place",
        )
    indices = [image.value for image in empty]
    is_indexed = None not in indices and sorted(indices) == list(range(len(images)))
    rest = iter([images[index] for index in indices] if is_indexed else images)
    return tuple(
        turn._replace(images=tuple(next(rest) if image.is_empty else image for image in turn.images)) for turn in turns
    )


def _marked(row: Fields, turns: tuple[Turn, ...], count: int) -> tuple[Turn, ...]:
    """Makes a place of each written mark. With none, the images go before the user's first words, as in TRL."""
    place = Image(None, "")
    marked = [turn.role != "assistant" and WRITTEN_MARK in turn.content for turn in turns]
    if any(marked) or not count:
        return tuple(
            turn._replace(
                content=turn.content.replace(WRITTEN_MARK, IMAGE_MARK),
                images=(place,) * turn.content.count(WRITTEN_MARK),
            )
            if is_marked
            else turn
            for turn, is_marked in zip(turns, marked, strict=True)
        )
    first = next((index for index, turn in enumerate(turns) if turn.role == "user"), None)
    if first is None:
        raise row.refusal("has an image, and no turn of the user's to put it in")
    opening = turns[first]._replace(content=IMAGE_MARK * count + turns[first].content, images=(place,) * count)
    return *turns[:first], opening, *turns[first + 1 :]


def refuse_unread_images(document: Document) -> None:
    """Refuses a row whose image a model that sees would not be shown. It is a fault of the whole file."""
    turns = [turn for side in document.sides if isinstance(side, Chat) for turn in side.turns]
    is_marked = any(turn.role == "user" and WRITTEN_MARK in turn.content for turn in turns)
    # A plain text's other columns are often links, and a prompt's are for its rewards.
    checks_any_name = is_marked or (bool(turns) and not document.is_prompt)
    is_caption = any(isinstance(side, Text) and side.answer_start is None for side in document.sides)
    for name, value in keys_of(document.columns).items():
        if (checks_any_name or _LIKE_IMAGES.fullmatch(name)) and holds_images(value):
            mapping = caption_mapping(name, "text") if is_caption or name in names.IMAGES else f"image={name}"
            raise UsageError(
                f"{document.place}: {name} seems to hold an image, which would be left out. Add "
                f"{columns_flag(mapping)} to show it to the model, or {columns_flag(f'{name}=')} to ignore it."
            )


def caption_mapping(image: str, caption: str) -> str:
    """The value of `--columns` that reads these two columns as an image and its caption."""
    return f"answer={caption}" if column_key(image) in names.IMAGES else f"image={image},answer={caption}"


def holds_images(value: object) -> bool:
    """Whether a cell seems to hold one image or several, or their paths."""
    return any(map(_is_like_an_image, _listed(value)))


def _is_like_an_image(value: object, depth: int = _MOST_HOLDERS) -> bool:
    if isinstance(value, str):
        return value[:11].lower() == "data:image/" or IMAGE_NAME.search(value) is not None
    if isinstance(value, bytes) or hasattr(value, "getexif"):
        return True
    held = {key: each for key, each in keys_of(value).items() if key in _HOLDERS} if depth else {}
    is_base64 = any(isinstance(held.get(key), str) for key in ("bytes", "base64"))
    return is_base64 or any(_is_like_an_image(each, depth - 1) for each in held.values())
