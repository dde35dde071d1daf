"""A model's shape with its batches. Weights and tokens are random: time depends only on sizes."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from packtrain.batch import Example
from packtrain.errors import UsageError, first_line, quoted
from packtrain.layers.moe import MoeSpec
from packtrain.models.families import FAMILIES, architecture_of, unimplemented_setting
from packtrain.models.hf.hub import config_file
from packtrain.storage.files import read_json
from packtrain.tools.bench import shapes

_EMBEDDING_GAIN = 256


@dataclass(frozen=True)
class Benchmark:
    shape: dict[str, Any]
    tokens: int  # in a step
    steps: int
    median_length: int | None  # None for documents that are always of one length
    equal_length: int
    lora_r: int | None = None
    lora_targets: tuple[str, ...] = ()  # none for every linear layer
    passes: int = 2  # over the steps, timed; slow steps vary too little to need a second
    generated: tuple[int, int] = (128, 256)  # the tokens of a prompt, and those that are added to it

    def config(self) -> PreTrainedConfig:
        return AutoConfig.for_model(**copy.deepcopy(self.shape))  # it writes into nested settings

    def spread_tokens(self, embeddings: Tensor) -> None:
        """Enlarges a mixture's random embeddings, so that its routers spread the tokens about evenly.

        Otherwise attention's mean over a document outweighs them, and all of its tokens choose the same experts.
        """
        layers = architecture_of(self.config()).layers
        if any(isinstance(branch.sublayer, MoeSpec) for layer in layers for branch in layer.branches):
            embeddings.detach().mul_(_EMBEDDING_GAIN)

    def shaped_like(self, model: str) -> Self:
        """The same steps, for the model of that name or folder."""
        path = config_file(model)
        shaped = replace(self, shape=read_json(path))
        obstacle: str | None = f"model_type {quoted(shaped.shape.get('model_type'))}"
        if shaped.shape.get("model_type") in list(FAMILIES):
            try:
                obstacle = unimplemented_setting(shaped.config())
            except Exception as error:  # transformers has no one type for a bad setting
                raise UsageError(f"{path} is not valid: {first_line(error)}. Restore it from a copy.") from error
        if obstacle:
            raise UsageError(
                f"{model} has {obstacle}, which packtrain's own decoder lacks. Choose a plain {', '.join(FAMILIES)}."
            )
        is_same_family = shaped.config().get_text_config().model_type == self.shape["model_type"]
        return shaped if is_same_family else replace(shaped, lora_targets=())

    def lengths(self, *, equal: bool) -> list[list[int]]:
        """The documents of each step: log-normal lengths that fill two rows of half a step, or all the same."""
        if equal or self.median_length is None:
            return [[self.equal_length] * (self.tokens // self.equal_length)] * self.steps
        generator, rows = np.random.default_rng(0), []
        for _ in range(2 * self.steps):
            row: list[int] = []
            while room := self.tokens // 2 - sum(row):
                row.append(min(max(int(generator.lognormal(math.log(self.median_length), 0.8)), 16), room))
            rows.append(row)
        return [first + second for first, second in zip(rows[::2], rows[1::2], strict=True)]

    def batches(self, *, equal: bool) -> list[list[Example]]:
        generator, vocabulary = np.random.default_rng(1), self.config().get_text_config().vocab_size
        return [
            [Example.of((generator.integers(vocabulary, size=length), np.ones(length))) for length in step]
            for step in self.lengths(equal=equal)
        ]


# The layers that peers are commonly given. packtrain's default would add the small gates and per-layer projections.
_SEVEN_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_WITH_DELTA_NET = (*_SEVEN_PROJECTIONS, "in_proj_qkv", "in_proj_z", "out_proj")

_HYBRID = Benchmark(shapes.QWEN3_5_SMALL, tokens=8192, steps=16, median_length=400, equal_length=512)
_MOE = replace(_HYBRID, shape=shapes.QWEN3_30B_A3B | {"num_hidden_layers": 12}, steps=8, lora_r=16)

WORKLOADS = {
    "notebook": Benchmark(shapes.NOTEBOOK, tokens=8192, steps=24, median_length=400, equal_length=512),
    "lora8b": Benchmark(
        shapes.LLAMA_8B, tokens=8192, steps=8, median_length=400, equal_length=512, lora_r=16, passes=1
    ),
    "lora4b": replace(_HYBRID, shape=shapes.QWEN3_4B, steps=8, lora_r=16, generated=(128, 128)),
    "lfm2": Benchmark(shapes.LFM2, tokens=8192, steps=16, median_length=400, equal_length=512, lora_r=16),
    "hybrid": _HYBRID,
    "hybrid4b": replace(_HYBRID, shape=shapes.QWEN3_5_4B, steps=8, lora_r=16, lora_targets=_WITH_DELTA_NET),
    "gemma4": replace(_HYBRID, shape=shapes.GEMMA4_E2B, steps=8, lora_r=16, lora_targets=_SEVEN_PROJECTIONS),
    "moe": _MOE,
    "moe-full": replace(_MOE, shape=_MOE.shape | {"num_hidden_layers": 6}, lora_r=None),
    "gpt-oss": replace(_MOE, shape=shapes.GPT_OSS_20B | {"num_hidden_layers": 12}),
    "long": Benchmark(shapes.NOTEBOOK, tokens=32_768, steps=3, median_length=None, equal_length=32_768, passes=1),
    "short": Benchmark(shapes.NOTEBOOK, tokens=1024, steps=48, median_length=400, equal_length=512),
    "tiny": Benchmark(shapes.TINY, tokens=512, steps=4, median_length=50, equal_length=64, generated=(8, 8)),
}


def chosen_workload(name: str, model: str | None, *, on_gpu: bool) -> tuple[str, Benchmark]:
    """The workload's title and the workload, for `--workload` and `--model`."""
    if name == "auto":
        name = "notebook" if on_gpu else "tiny"
    return (f"{name} with {model}", WORKLOADS[name].shaped_like(model)) if model else (name, WORKLOADS[name])
