"""The angles of the rotary embedding. The scaled frequencies come from transformers, so they are the model's own."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from packtrain.batch import Batch

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope")
SHARED_ROTATION, NO_ROTATION = "shared", "none"  # any other rotation is named for a layer type


def rope_parameters(config: Any) -> dict[str, dict[str, Any]]:
    """By rotation."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_type = {name: each for name, each in parameters.items() if isinstance(each, dict)}
    return by_type or ({SHARED_ROTATION: parameters} if parameters else {})


def fixed_up_to(config: Any) -> int | None:
    """Above this length a sequence's frequencies depend on its length, so its prefix is its own."""
    limits: list[int] = [
        rope["original_max_position_embeddings"] if kind == "longrope" else config.max_position_embeddings
        for rope in rope_parameters(config).values()
        if (kind := rope.get("rope_type")) in ("dynamic", "longrope")
    ]
    return min(limits, default=None)


class Rotary:
    def __init__(self, config: Any, head_dim: int, rotation: str) -> None:
        self._config, self._head_dim, self._rotation = config, head_dim, rotation
        self._usual, self._gain = self._for_length(None)
        self._on_device, self._limit = self._usual, fixed_up_to(config)
        self.depends_on_length = self._limit is not None

    def frequencies_for(self, length: int) -> Tensor:
        """[head_dim / 2] on the host, for a sequence of that length."""
        return self._usual if self._limit is None or length <= self._limit else self._for_length(length)[0]

    def stable_up_to(self, length: int) -> float:
        """How long a sequence can grow from `length` before its frequencies change."""
        if self._limit is None or length <= self._limit:
            return self._limit or math.inf
        kinds = {rope.get("rope_type") for rope in rope_parameters(self._config).values()}
        return length if "dynamic" in kinds else math.inf

    def _for_length(self, length: int | None) -> tuple[Tensor, float]:
        with torch.device("cpu"):
            if self._rotation == NO_ROTATION:
                return torch.zeros(self._head_dim // 2), 1.0
            rope = rope_parameters(self._config)[self._rotation]
            if rope["rope_type"] != "default":
                layer_type = None if self._rotation == SHARED_ROTATION else self._rotation
                return ROPE_INIT_FUNCTIONS[rope["rope_type"]](self._config, seq_len=length, layer_type=layer_type)
            exponents = torch.arange(0, self._head_dim, 2, dtype=torch.float32) / self._head_dim
            return 1.0 / rope["rope_theta"] ** exponents, 1.0

    def __call__(self, batch: Batch) -> Tensor:
        frequencies = self._on_device = self._on_device.to(batch.positions.device)
        if self._limit is not None and batch.layout.longest_path > self._limit:
            runs = [self._for_length(run.keys)[0].expand(run.length, -1) for run in batch.layout.runs]
            frequencies = torch.cat(runs).to(batch.positions.device)
        return self.at(batch.positions, frequencies)

    def at(self, positions: Tensor, frequencies: Tensor) -> Tensor:
        """[tokens, head_dim] in fp32: the cosines of each token's angles, then their sines."""
        angles = positions[:, None] * frequencies
        rotation = torch.cat([angles.cos(), angles.sin()], -1)
        return rotation if self._gain == 1 else rotation * self._gain
