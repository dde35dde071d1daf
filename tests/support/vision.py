"""Tiny image-text models, examples with images from their own image processors, and plain transformers on those."""

import inspect
import zlib
from functools import cache
from importlib import import_module
from typing import NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image

from packtrain import Engine, Example
from packtrain.batch import ImageSpan
from packtrain.distributed.mesh import Ranks
from tests.support import tiny, workers

IMAGE_TOKEN = 7
_SIGLIP = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN = {"depth": 3, "hidden_size": 32, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 48, "patch_size": 2}
_GRID = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
_GEMMA_4 = _SIGLIP | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 64, "patch_size": 2}
_QWEN_PROCESSOR = "qwen2_vl", "Qwen2VL", {"patch_size": 2, "size": {"shortest_edge": 16, "longest_edge": 400}}
_GEMMA_4_PROCESSOR = {"patch_size": 2, "max_soft_tokens": 70}


class Case(NamedTuple):
    model_type: str
    text_type: str
    text: dict
    vision: dict
    processor: tuple  # its folder in transformers, its class's first word, and its settings
    settings: dict = {}  # noqa: RUF012


CASES = {
    "qwen3_5": Case(
        "qwen3_5",
        "qwen3_5_text",
        {"rope_parameters": _GRID | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}, **tiny.CALM_DELTA_NET},
        _QWEN | {"num_position_embeddings": 16},
        _QWEN_PROCESSOR,
    ),
    "qwen3_vl": Case(
        "qwen3_vl",
        "qwen3_vl_text",
        {"rope_parameters": _GRID, "num_hidden_layers": 3},
        _QWEN | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
        _QWEN_PROCESSOR,
    ),
    # Both Gemmas' images are longer than their window.
    "gemma3": Case(
        "gemma3",
        "gemma3_text",
        {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
        | {"num_hidden_layers": 3},
        _SIGLIP | {"image_size": 16, "patch_size": 2, "vision_use_head": False},
        ("gemma3", "Gemma3", {"size": {"height": 16, "width": 16}}),
        {"mm_tokens_per_image": 16},
    ),
    "gemma4": Case(
        "gemma4",
        "gemma4_text",
        {"use_bidirectional_attention": "vision"},
        _GEMMA_4 | {"use_clipped_linears": True},
        ("gemma4", "Gemma4", _GEMMA_4_PROCESSOR),
    ),
    "gemma4_causal": Case("gemma4", "gemma4_text", {}, _GEMMA_4, ("gemma4", "Gemma4", _GEMMA_4_PROCESSOR)),
    "gemma4_unified": Case(
        "gemma4_unified",
        "gemma4_unified_text",
        {"use_bidirectional_attention": "vision", "sliding_window": 70},
        {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 64, "patch_size": 2},
        (
            "gemma4",
            "Gemma4",
            {"patch_size": 6, "max_soft_tokens": 70, "pooling_kernel_size": 1},
        ),  # it has no Pillow form
    ),
    "smolvlm": Case(
        "idefics3",
        "llama",
        {},
        _SIGLIP | {"image_size": 8, "patch_size": 2},
        ("idefics3", "Idefics3", {"do_image_splitting": False, "max_image_size": {"longest_edge": 8}}),
        {"scale_factor": 2},
    ),
}
# On transformers' layers, where their images change more than the embeddings
for _name, _activation in (("qwen3_vl", "hidden_act"), ("gemma3", "hidden_activation")):
    CASES[f"{_name}_fallback"] = CASES[_name]._replace(text=CASES[_name].text | {_activation: "gelu"})


def random_model(name, image_token, text, tower=None, **settings):
    case = CASES[name]
    token = {"image_token_index" if case.model_type == "gemma3" else "image_token_id": image_token}
    config = transformers.AutoConfig.for_model(
        case.model_type,
        text_config=tiny.config(case.text_type, **case.text | text).to_dict(),
        vision_config=case.vision | (tower or {}),
        **token | case.settings | settings,
    )
    torch.manual_seed(0)
    return tiny.randomised(transformers.AutoModelForImageTextToText.from_config(config))


def save_model(folder, name, tower=None, **text):
    random_model(name, IMAGE_TOKEN, text, tower).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def load(folder, dtype=torch.float32):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, attn_implementation="eager")


def picture(seed=0, size=(20, 12)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


@cache
def processed(name, seed):
    """The image processor's outputs for a picture, its grid, and its number of placeholders."""
    folder, word, settings = CASES[name].processor
    module = import_module(f"transformers.models.{folder}.image_processing_pil_{folder}")
    image = picture(seed, [(16, 8), (12, 20), (12, 12)][seed % 3])
    outputs = getattr(module, f"{word}ImageProcessorPil")(**settings)([image], return_tensors="pt")
    inputs = {key: each for key, each in outputs.items() if isinstance(each, torch.Tensor)}
    if "image_grid_thw" in inputs:
        grid = tuple(inputs["image_grid_thw"][0].tolist())
        return inputs, grid, int(np.prod(grid)) // 4
    return inputs, (), int(outputs.get("num_soft_tokens_per_image", [16 if folder == "gemma3" else 4])[0])


def sequence(name, *parts, reads=None):
    """`parts` are ("text", seed, length) and ("image", seed). Each read of an image's pixels is noted in `reads`."""
    tokens, spans = [], []
    for kind, seed, *length in parts:
        if kind == "text":
            tokens += np.random.default_rng(seed).integers(IMAGE_TOKEN + 1, tiny.VOCABULARY, size=length).tolist()
            continue
        inputs, grid, count = processed(name, seed)

        def read(inputs=inputs, seed=seed):
            if reads is not None:
                reads.append(seed)
            return inputs

        spans.append(ImageSpan(len(tokens), len(tokens) + count, zlib.crc32(f"{name} {seed}".encode()), grid, read))
        tokens += [IMAGE_TOKEN] * count
    weights = np.random.default_rng(len(tokens)).uniform(0.5, 2, len(tokens))
    return Example.of((tokens, weights)).sequences[0].with_images(spans)


def examples(name):
    """Rows of no, one and several images, and a tree that forks before an image, at one, and after one."""
    start = ("text", 5, 3), ("image", 3)
    return [
        Example.of(sequence(name, ("text", 0, 9))),
        Example.of(sequence(name, ("text", 1, 4), ("image", 0), ("text", 2, 9))),
        Example.of(
            sequence(name, ("image", 1), ("text", 3, 1), ("image", 2), ("text", 4, 2), ("image", 0), ("text", 5, 8))
        ),
        Example.of(
            sequence(name, *start, ("text", 6, 8)),
            sequence(name, *start, ("text", 7, 2), ("image", 4), ("text", 8, 5)),
            sequence(name, start[0], ("image", 6), ("text", 6, 8)),
            sequence(name, start[0], ("text", 9, 4)),
        ),
    ]


def model_inputs(model, sequence):
    """What the model's processor would give for the sequence."""
    ids, inputs = torch.tensor(sequence.tokens)[None].long(), [each.inputs() for each in sequence.images]
    found = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if inputs:
        base = next(
            each for each in model.modules() if hasattr(each, "get_placeholder_mask") or hasattr(each, "inputs_merger")
        )
        takes = inspect.signature(base.forward).parameters
        for key in inputs[0].keys() & takes:
            found[key] = torch.cat([each[key] for each in inputs], int(inputs[0]["pixel_values"].ndim == 5))
        is_image = (ids == model.config.image_token_id).long()
        found |= {key: is_image for key in ("token_type_ids", "mm_token_type_ids") if key in takes}
    return {
        key: each.to(model.device, model.dtype if each.is_floating_point() else None) for key, each in found.items()
    }


def token_logprobs(model, sequence):
    """Of every token but the first."""
    inputs = model_inputs(model, sequence)
    logits = model(**inputs, use_cache=False).logits[0, :-1]
    return logits.double().log_softmax(-1).gather(1, inputs["input_ids"][0, 1:, None])[:, 0]


@torch.no_grad()
def logprobs(model, examples):
    sequences = (each for example in examples for each in example.sequences)
    return torch.cat([token_logprobs(model, each)[each.weights[1:] != 0] for each in sequences]).float().cpu()


def loss_and_gradients(model, examples):
    """As `oracle.loss_and_gradients`."""
    model.zero_grad()
    count, total = sum(each.num_scored for each in examples), 0.0
    for each in (each for example in examples for each in example.sequences):
        loss = -(token_logprobs(model, each) * torch.tensor(each.weights[1:], device=model.device)).sum() / count
        loss.backward()
        total += loss.item()
    return total, {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def freeze_tower(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(any(part in name for part in ("language_model", "text_model", "lm_head")))
    return model


def train_and_save(name, base, options, folder, ranks=None):
    """On several ranks, the second step leaves one without an example, and the third has no image at all."""
    settings = {"dtype": "float32", "micro_batch_tokens": 32, "learning_rate": 3e-3, "adam_epsilon": 1e-3}
    engine, every, metrics = Engine(base, ranks=ranks, **settings | options), examples(name), []
    for step in (every, every[1:2], every[:1], every[:2]):
        engine.forward_backward(step)
        metrics.append(engine.step())
    engine.save(folder)
    return metrics, torch.cat(engine.logprobs(every))


def train_in_layouts(rank, jobs):
    ranks_of = cache(lambda mesh: Ranks(mesh, torch.device("cpu")))
    with workers.small_buckets():
        return [train_and_save(*job, ranks_of(mesh)) for mesh, *job in jobs]
