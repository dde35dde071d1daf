"""A model's processor, which turns images into tokens and pixels, and the cap of `--max-image-tokens` in its files."""

import copy
import inspect
import json
import math
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers

from packtrain.errors import UsageError, first_line
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.hf.reading import (
    PROCESSOR_CONFIG,
    PROCESSOR_TEMPLATE,
    Files,
    only,
    set_settings,
    settings_in,
    write_files,
)
from packtrain.models.hf.tokenizer_files import patch_template

IMAGE_CONFIG = "preprocessor_config.json"

_ABOUT_IMAGES = re.compile(r"(?i)(?<![a-z])(image|img|vision|video)|^<row_\d+_col_\d+>$")
_GEMMA_4_BUDGETS = (70, 140, 280, 560, 1120)
_LARGE = (2048, 2048)  # pixels; the cap is checked on such an image


def image_token_of(model: Pretrained) -> int | None:
    """The token that takes an image's features, or None if the model cannot see."""
    token = getattr(model.config, "image_token_id", None)
    has_tower = getattr(model.config, "vision_config", None) is not None
    return token if has_tower and model.kind == "causal" and isinstance(token, int) else None


def image_markers(model: Pretrained) -> set[str]:
    """The tokens that stand for or around an image. Ordinary ones, as of --add-tokens or for HTML, are never such."""
    placeholder = image_token_of(model)
    return {
        token.content
        for id_, token in model.tokenizer.added_tokens_decoder.items()
        if id_ == placeholder or (token.special and _ABOUT_IMAGES.search(token.content))
    }


def take_processors_template(model: Pretrained) -> None:
    """Some models keep the chat template that writes images with the processor, and none such in the tokenizer."""
    stated = (settings_in(model.files, name).get("chat_template") for name in (PROCESSOR_TEMPLATE, PROCESSOR_CONFIG))
    template = next(filter(None, stated), None)
    if isinstance(template, str) and "image" in template and "image" not in str(model.tokenizer.chat_template):
        model.tokenizer.chat_template = template
        patch_template(model.files, model.tokenizer)


def processor_settings(files: Files) -> str:
    """All that decides what the processor makes of an image, in one spelling."""
    own = {key: value for key, value in settings_in(files, PROCESSOR_CONFIG).items() if key != "chat_template"}
    return json.dumps([own, settings_in(files, IMAGE_CONFIG)], sort_keys=True)


def load_processor(model: Pretrained) -> Any:
    """Builds it from the files in memory, on Pillow on every machine, and without its parts for video and sound."""
    if not _image_settings(model.files):
        raise UsageError(f"{model.name} has no {IMAGE_CONFIG}. Save its processor beside it with save_pretrained.")
    # By its module, since the name in transformers 5.17 itself asks for torchvision.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    try:
        with TemporaryDirectory() as folder:
            write_files(Path(folder), only(model.files, (PROCESSOR_CONFIG, IMAGE_CONFIG)))
            model.config.to_json_file(Path(folder, "config.json"))
            images = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
        kind = _processor_class(model)
        parts = dict.fromkeys(kind.get_attributes())
        parts |= {"image_processor": images, "tokenizer": copy.deepcopy(model.tokenizer)}  # some add tokens to it
        accepted = inspect.signature(kind.__init__).parameters
        settings = {key: value for key, value in settings_in(model.files, PROCESSOR_CONFIG).items() if key in accepted}
        without_checks = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
        processor = without_checks(**settings | parts)
        str(processor.image_token)
    except Exception as error:  # transformers has no one type for files that do not fit a class
        raise UsageError(
            f"The processor of {model.name} cannot be loaded: {first_line(error)}. Images need a processor that is "
            "part of transformers, with its files beside the model. `pip install -U transformers` may bring it."
        ) from error
    return processor


def _processor_class(model: Pretrained) -> Any:
    stated = (settings_in(model.files, name).get("processor_class") for name in (PROCESSOR_CONFIG, IMAGE_CONFIG))
    kind = getattr(transformers, str(next(filter(None, stated), None)), None)
    is_processor = isinstance(kind, type) and issubclass(kind, transformers.ProcessorMixin)
    return kind if is_processor else transformers.PROCESSOR_MAPPING[type(model.config)]


def _image_settings(files: Files) -> dict[str, Any]:
    """As in transformers, those within the processor's config come first."""
    return dict(settings_in(files, PROCESSOR_CONFIG).get("image_processor") or settings_in(files, IMAGE_CONFIG))


def cap_image_tokens(model: Pretrained, most: int) -> None:
    """Lowers the resolution and tiling in the model's files, so that a result's users get what it was trained on."""
    placeholder = image_token_of(model)
    if placeholder is None:
        raise UsageError(f"{model.name} takes no images. Leave out --max-image-tokens.")
    changes = _capped(load_processor(model), most)
    files = model.files
    own = settings_in(files, PROCESSOR_CONFIG)
    if IMAGE_CONFIG in files:
        set_settings(files, IMAGE_CONFIG, _changed(settings_in(files, IMAGE_CONFIG), changes))
    if "image_processor" in own:
        own["image_processor"] = _changed(own["image_processor"], changes)
    if "max_soft_tokens" in changes and "image_seq_length" in own:
        own["image_seq_length"] = changes["max_soft_tokens"]
    set_settings(files, PROCESSOR_CONFIG, own)

    from PIL import Image

    processor = load_processor(model)
    ids = processor(text=[processor.image_token], images=[[Image.new("RGB", _LARGE)]])["input_ids"][0]
    if (count := list(ids).count(placeholder)) > most:
        raise UsageError(
            f"--max-image-tokens {most} is too low for {model.name}, whose processor cannot be set below {count} "
            "tokens for a large image. Raise it."
        )


def _changed(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Qwen's older names for the sizes override the newer ones, so they follow."""
    if "size" in changes:
        older = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
        changes = changes | {name: changes["size"][edge] for name, edge in older.items() if name in settings}
    return settings | changes


def _capped(processor: Any, most: int) -> dict[str, Any]:
    """The image processor's settings that must change. Each family has its own way to state a limit."""
    own = json.loads(processor.image_processor.to_json_string())
    size = {edge: pixels for edge, pixels in (own.get("size") or {}).items() if pixels}
    if "merge_size" in own and size.keys() == {"shortest_edge", "longest_edge"}:  # Qwen's, whose edges are areas
        area = most * (own["patch_size"] * own["merge_size"]) ** 2
        capped = {edge: min(pixels, area) for edge, pixels in size.items()}
        return {"size": capped} if capped != size else {}
    if own.get("max_soft_tokens", 0) > most:
        return {"max_soft_tokens": max((each for each in _GEMMA_4_BUDGETS if each <= most), default=70)}
    if own.get("do_image_splitting") and "max_image_size" in own:  # SmolVLM's: a square of tiles, and the whole image
        tile = own["max_image_size"]["longest_edge"]
        across = math.isqrt(max(most // processor.image_seq_len - 1, 0))
        if across < 2:
            return {"do_image_splitting": False, "size": {"longest_edge": tile}}
        return {"size": {"longest_edge": across * tile}} if across * tile < size["longest_edge"] else {}
    return {"do_pan_and_scan": False} if own.get("do_pan_and_scan") else {}
