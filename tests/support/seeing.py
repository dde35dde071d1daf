"""Tiny models that see, as the config, tokenizer and processor files of published ones, and pictures to show them."""

import base64
import inspect
import io
import json
import re

import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from packtrain.config.engine import EngineOptions
from packtrain.engine.encoders import encoder_for
from packtrain.engine.model_choice import open_model
from tests.support import tiny, vision
from tests.support.data import trl_template
from tests.support.templates import MARKER
from tests.support.vision import picture as picture

_QWEN = {
    "processor": "Qwen3VLProcessor",
    "images": {
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "size": {"shortest_edge": 16, "longest_edge": 4096},
        "patch_size": 2,
        "merge_size": 2,
    },
    "roles": {"image_token": "<|image_pad|>", "vision_start_token": "<|vision_start|>"},
}
FAMILIES = {
    "qwen3_5": _QWEN | {"template": "qwen3_5_think"},
    "qwen3_vl": _QWEN | {"template": "qwen3_vl"},
    "gemma3": {
        "template": "gemma3",
        "processor": "Gemma3Processor",
        "own": {"image_seq_length": 4},
        "model": {"tower": {"image_size": 8}, "mm_tokens_per_image": 4},
        "images": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 8, "width": 8}},
        "roles": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
    },
    "gemma4": {
        "template": "gemma4",
        "processor": "Gemma4Processor",
        "own": {"image_seq_length": 140},
        "is_nested": True,
        "images": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2, "max_soft_tokens": 140},
        "roles": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
    },
    "idefics3": {
        "template": "smolvlm",
        "processor": "Idefics3Processor",
        "own": {"image_seq_len": 4},
        "images": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 24},
            "max_image_size": {"longest_edge": 8},
        },
        "roles": {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"},
        "tokens": ["<global-img>", *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3))],
    },
}


def write_files(family, folder):
    """All of a model but its weights."""
    spec = FAMILIES[family]
    tokenizer = tiny.tokenizer(source := trl_template(spec["template"]).read_text("utf-8"))
    markers = {*re.findall(MARKER, source), *spec["roles"].values(), *spec.get("tokens", ())}
    tokenizer.add_tokens(sorted(markers), special_tokens=True)
    tokenizer.save_pretrained(folder)
    stated = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(stated | {"extra_special_tokens": spec["roles"]}))

    config = transformers.AutoConfig.for_model(family)
    config.architectures = [type(config).__name__.replace("Config", "ForConditionalGeneration")]
    config.vision_config = config.vision_config or transformers.AutoConfig.for_model(f"{family}_vision")
    config.image_token_id = tokenizer.convert_tokens_to_ids(spec["roles"]["image_token"])
    config.save_pretrained(folder)

    own = {"processor_class": spec["processor"], **spec.get("own", {})}
    if spec.get("is_nested"):
        own["image_processor"] = spec["images"]
    else:
        (folder / "preprocessor_config.json").write_text(json.dumps(spec["images"]))
    (folder / "processor_config.json").write_text(json.dumps(own))
    return folder


def save_model(folder, name="qwen3_vl", **text):
    """One of `vision.CASES` with those files, so that it takes rows."""
    family = vision.CASES[name].model_type
    token = transformers.AutoConfig.from_pretrained(write_files(family, folder)).image_token_id
    sizes = {"vocab_size": 400} | ({"vocab_size_per_layer_input": 400} if family == "gemma4" else {})
    vision.random_model(name, token, sizes | text, **FAMILIES[family].get("model", {})).save_pretrained(folder)
    return folder


def encoder_of(folder, **options):
    settings = EngineOptions(**options)
    return encoder_for(open_model(str(folder), settings), settings)


def processor_of(folder):
    """transformers' own. Its part for videos needs torchvision, so the classes that have one go without."""
    stated = json.loads((folder / "processor_config.json").read_text())
    kind = getattr(transformers, stated["processor_class"])
    if "video_processor" not in inspect.signature(kind).parameters:
        return transformers.AutoProcessor.from_pretrained(folder, backend="pil")

    class WithoutVideos(kind):
        def check_argument_for_proper_class(self, *_):
            pass

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    images = AutoImageProcessor.from_pretrained(folder, backend="pil")
    parts = dict.fromkeys(kind.get_attributes()) | {"tokenizer": tokenizer, "image_processor": images}
    return WithoutVideos(**parts, chat_template=tokenizer.chat_template)


def bytes_of(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(bytes_of(image)).decode()}"
