"""Model shapes and changing batches. Weights and tokens are random: time depends only on sizes."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from transformers import AutoConfig, PreTrainedConfig

from packtrain.batch import Example
from packtrain.errors import UsageError, first_line, quoted
from packtrain.models.families import FAMILIES, unimplemented_setting
from packtrain.models.hub import config_file
from packtrain.storage import read_json


@dataclass(frozen=True)
class Workload:
    shape: dict[str, Any]
    tokens: int  # in a step
    steps: int
    median_length: int | None  # None for documents that are always of one length
    equal_length: int
    lora_r: int | None = None  # on every projection
    passes: int = 2  # over the steps, timed; slow steps vary too little to need a second
    generated: tuple[int, int] = (128, 256)  # the tokens of a prompt, and those that are added to it

    def config(self) -> PreTrainedConfig:
        return AutoConfig.for_model(**copy.deepcopy(self.shape))  # it writes into nested settings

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
        return shaped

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
        generator, vocabulary = np.random.default_rng(1), self.config().vocab_size
        return [
            [Example.of((generator.integers(vocabulary, size=length), np.ones(length))) for length in step]
            for step in self.lengths(equal=equal)
        ]


def _shape(vocabulary: int, hidden: int, layers: int, heads: int, head_dim: int) -> dict[str, Any]:
    return {
        "model_type": "qwen3",
        "tie_word_embeddings": True,
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": 3 * hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "head_dim": head_dim,
    }


_LLAMA_8B = _shape(128_256, 4096, 32, 32, 128) | {
    "model_type": "llama",
    "tie_word_embeddings": False,
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}

# Qwen3-0.6B with its vocabulary grown for speech tokens
_NOTEBOOK = _shape(184_448, 1024, 28, 16, 128)

WORKLOADS = {
    "notebook": Workload(_NOTEBOOK, tokens=8192, steps=24, median_length=400, equal_length=512),
    "lora8b": Workload(_LLAMA_8B, tokens=8192, steps=8, median_length=400, equal_length=512, lora_r=16, passes=1),
    "long": Workload(_NOTEBOOK, tokens=32_768, steps=3, median_length=None, equal_length=32_768, passes=1),
    "short": Workload(_NOTEBOOK, tokens=1024, steps=48, median_length=400, equal_length=512),
    "tiny": Workload(
        _shape(2048, 64, 2, 4, 16), tokens=512, steps=4, median_length=50, equal_length=64, generated=(8, 8)
    ),
}


def chosen_workload(name: str, model: str | None, *, on_gpu: bool) -> tuple[str, Workload]:
    """With its title."""
    if name == "auto":
        name = "notebook" if on_gpu else "tiny"
    return (f"{name} with {model}", WORKLOADS[name].shaped_like(model)) if model else (name, WORKLOADS[name])
