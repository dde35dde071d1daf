"""Model shapes and changing batches. Weights and tokens are random: time depends only on sizes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import AutoConfig, PreTrainedConfig

from packtrain.batch import Example


@dataclass(frozen=True)
class Workload:
    shape: dict[str, Any]
    tokens: int  # in a step
    steps: int
    median_length: int
    equal_length: int
    lora_r: int | None = None  # on every projection

    def config(self) -> PreTrainedConfig:
        return AutoConfig.for_model(**self.shape)

    def lengths(self, *, equal: bool) -> list[list[int]]:
        """The documents of each step: log-normal lengths that fill two rows of half a step, or all the same."""
        if equal:
            return [[self.equal_length] * (self.tokens // self.equal_length)] * self.steps
        generator, rows = np.random.default_rng(0), []
        for _ in range(2 * self.steps):
            row: list[int] = []
            while room := self.tokens // 2 - sum(row):
                row.append(min(max(int(generator.lognormal(math.log(self.median_length), 0.8)), 16), room))
            rows.append(row)
        return [first + second for first, second in zip(rows[::2], rows[1::2], strict=True)]

    def batches(self, *, equal: bool) -> list[list[Example]]:
        generator, vocabulary = np.random.default_rng(1), self.shape["vocab_size"]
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

WORKLOADS = {
    # Qwen3-0.6B with its vocabulary grown for speech tokens
    "notebook": Workload(
        _shape(184_448, 1024, 28, 16, 128), tokens=8192, steps=24, median_length=400, equal_length=512
    ),
    "lora8b": Workload(_LLAMA_8B, tokens=8192, steps=12, median_length=400, equal_length=512, lora_r=16),
    "tiny": Workload(_shape(2048, 64, 2, 4, 16), tokens=512, steps=4, median_length=50, equal_length=64),
}
