"""All of a trainer's model but its values. It names no file to read: a resumed run deletes the one it started from."""

import copy
from base64 import b64decode, b64encode
from dataclasses import replace
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

import torch
from pydantic import Field

from packtrain.engine.device import dtype_name
from packtrain.engine.policy import Policy
from packtrain.engine.shared_weights.memory import Memory
from packtrain.engine.shared_weights.messages import Message
from packtrain.layers.grouped_linear import GroupedLinear
from packtrain.models.decoder import Decoder
from packtrain.models.hf.pretrained import Pretrained, config_json
from packtrain.models.hf.reading import CONFIG, write_files
from packtrain.models.hf.spec import load_config
from packtrain.models.loading import Loaded
from packtrain.models.peft.adapter import Adapter
from packtrain.models.peft.files import AdapterConfig
from packtrain.models.trainable import use_fp8
from packtrain.ops import mxfp4

INHERITED = {"max_length", "train_on", "long_chats", "seed", "full_determinism"}  # a reader's defaults
_FileName = Annotated[str, Field(pattern=r"^(\w[\w-]*/)*\w[^/\x00]*$")]  # stays inside its folder


class Source(Message):
    name: str
    base: str  # a folder is absolute, since a reader loads a frozen vision tower from it
    commit: str | None = None


class Description(Message):
    trainer: str
    memory: Memory
    dtype: Literal["bfloat16", "float32"]
    fp8: bool
    files: dict[_FileName, str]  # the decoder's config and the model's other files, in Base64
    source: Source | None  # None for a model that was built without files
    adapter: AdapterConfig | None
    lora_ranks: dict[str, int]
    options: dict[str, Any]  # the reader's defaults
    stops: list[int | str]
    today: date | None  # in the chat template


def describe(policy: Policy, trainer: str, memory: Memory) -> Description:
    model, adapter = policy.loaded
    source: Pretrained | None = getattr(policy, "pretrained", None)
    files = source.result_files(None) if source else {}
    config = copy.deepcopy(model.config)
    vars(config).pop("auto_map", None)  # our decoder runs it, whatever the reader trusts
    files[CONFIG] = config_json(config, policy.dtype)
    return Description(
        trainer=trainer,
        memory=memory,
        dtype=dtype_name(next(model.parameters()).dtype),
        fp8=policy.options.fp8,
        files={name: b64encode(content).decode() for name, content in files.items()},
        source=_source_of(source) if source else None,
        adapter=adapter.config if adapter else None,
        lora_ranks=adapter.ranks if adapter else {},
        options=policy.options.model_dump(include=INHERITED),
        stops=list(policy.stops),
        today=policy.encoder.today if "encoder" in vars(policy) else None,
    )


def _source_of(model: Pretrained) -> Source:
    base = str(Path(model.base).resolve()) if Path(model.base).is_dir() else model.base
    return Source(name=model.name, base=base, commit=model.commit)


def rebuild(description: Description, *, trust_remote_code: bool) -> tuple[Loaded, Pretrained | None]:
    """The trainer's model on the meta device, with the same tensors, and its tokenizer and other files."""
    source = None
    with TemporaryDirectory() as folder:
        write_files(Path(folder), {name: b64decode(content) for name, content in description.files.items()})
        if (names := description.source) is None:
            config = load_config(folder, trust=False)[0]
        else:
            source = Pretrained.open(folder, trust_remote_code=trust_remote_code)
            source = replace(source, name=names.name, base=names.base, commit=names.commit)
            config = source.config
            source.tokenizer.name_or_path = config.name_or_path = names.name
    like = torch.empty(0, dtype=getattr(torch, description.dtype), device="meta")
    with like.device:
        model = Decoder(config)
    for parameter in model.parameters():  # buffers keep their types
        parameter.data = parameter.data.to(like.dtype)
    adapter = Adapter(model, description.adapter, description.lora_ranks, like) if description.adapter else None
    for path, module in model.named_modules():
        if isinstance(module, GroupedLinear) and f"{path}.value_bytes" in description.memory.places:
            module.hold_mxfp4(*mxfp4.outlines(module.experts, module.outputs, module.inputs))
    if description.fp8:
        use_fp8(model)
    return Loaded(model, adapter), source
