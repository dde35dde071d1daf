"""Tiny models in MXFP4 and block-scaled FP8, each beside a plain fp32 twin with the same values."""

import json
import shutil
from itertools import product

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support import tiny

MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
MXFP4_SIZES = {"hidden_size": 64, "intermediate_size": 96}


def rewrite(folder, change):
    """`change` alters the dict of the folder's tensors."""
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file({key: each.contiguous() for key, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


def _with_twin(twin, settings, quantise):
    """`quantise` takes a key and a tensor. It returns the tensors to store and their value, or None."""
    folder, stored = shutil.copytree(twin, twin.with_name("published")), {}

    def change(tensors):
        for key, tensor in tensors.items():
            parts, tensors[key] = quantise(key, tensor) or ({key: tensor.bfloat16()}, tensor.bfloat16().float())
            stored.update(parts)

    rewrite(twin, change)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings, "dtype": "bfloat16"}))
    return folder, twin


def in_mxfp4(parent, **overrides):
    generator = torch.Generator().manual_seed(0)

    def quantise(key, tensor):
        if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        shape = len(tensor), tensor.shape[2], tensor.shape[1] // 32
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(120, 124, shape, dtype=torch.uint8, generator=generator)
        value = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{key}_blocks": blocks, f"{key}_scales": scales}, value

    return _with_twin(tiny.save_model(parent / "twin", "gpt_oss", **MXFP4_SIZES | overrides), MXFP4, quantise)


def in_fp8(twin, block=(16, 32), scale_dtype=torch.float32):
    """Quantises the projections of a saved model, apart from `o_proj`. That model becomes the twin."""

    def quantise(key, tensor):
        if tensor.ndim < 2 or "_proj" not in key or "o_proj" in key or "bias" in key:
            return None
        tops, lefts = (range(0, size, step) for size, step in zip(tensor.shape[-2:], block, strict=True))
        values, plain = torch.empty_like(tensor, dtype=torch.float8_e4m3fn), torch.empty_like(tensor)
        scales = torch.empty(*tensor.shape[:-2], len(tops), len(lefts), dtype=scale_dtype)
        for (row, top), (column, left) in product(enumerate(tops), enumerate(lefts)):
            place = ..., slice(top, top + block[0]), slice(left, left + block[1])
            scale = (tensor[place].abs().amax((-2, -1), keepdim=True) / 200).to(scale_dtype)
            values[place] = (tensor[place] / scale.float()).to(values.dtype)
            scales[..., row, column], plain[place] = scale[..., 0, 0], values[place].float() * scale.float()
        return {key: values, f"{key}_scale_inv": scales}, plain

    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    return _with_twin(twin, settings | {"modules_to_not_convert": ["o_proj", "lm_head"]}, quantise)
