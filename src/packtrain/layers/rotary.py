"""The angles of the rotary embedding. The scaled frequencies come from transformers, so they are the model's own."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from packtrain.batch import Layout

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope")
SHARED_ROTATION, NO_ROTATION = "shared", "none"  # any other rotation is named for a layer type


def rope_parameters(config: Any) -> dict[str, dict[str, Any]]:
    """The config's rotary settings by name. Some families have one for each layer type."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_type = {name: each for name, each in parameters.items() if isinstance(each, dict)}
    return by_type or ({SHARED_ROTATION: parameters} if parameters else {})


def fixed_up_to(config: Any) -> int | None:
    """The length above which a sequence's frequencies depend on its length, so that it cannot share a prefix."""
    limits: list[int] = [
        rope["original_max_position_embeddings"] if kind == "longrope" else config.max_position_embeddings
        for rope in rope_parameters(config).values()
        if (kind := rope.get("rope_type")) in ("dynamic", "longrope")
    ]
    return min(limits, default=None)


class Rotary:
    """One of a config's rotary settings, on the first `width` elements of each head."""

    def __init__(self, config: Any, width: int, rotation: str) -> None:
        self._config, self._width, self._rotation = config, width, rotation
        self._usual, self._scale = self._for_length(None)
        self._on_device = cache(self._usual.to)
        self._limit = fixed_up_to(config)
        self.depends_on_length = self._limit is not None

    def frequencies_for(self, length: int) -> Tensor:
        """[width / 2] on the host, for a sequence of that length."""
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
                return torch.zeros(self._width // 2), 1.0
            rope = rope_parameters(self._config)[self._rotation]
            if rope["rope_type"] != "default":
                layer_type = None if self._rotation == SHARED_ROTATION else self._rotation
                return ROPE_INIT_FUNCTIONS[rope["rope_type"]](self._config, seq_len=length, layer_type=layer_type)
            exponents = torch.arange(0, self._width, 2, dtype=torch.float32) / self._width
            return 1.0 / rope["rope_theta"] ** exponents, 1.0

    def __call__(self, layout: Layout, positions: Tensor) -> Tensor:
        if self._limit is None or layout.longest_path <= self._limit:
            return self.at(positions, self._on_device(positions.device))
        segments = [self._for_length(segment.keys)[0].expand(segment.length, -1) for segment in layout.segments]
        return self.at(positions, torch.cat(segments).to(positions.device))

    def interleaved(self, positions: Tensor, sections: Sequence[int]) -> Tensor:
        """[tokens, axes] -> [tokens, width / 2]: the axes take the frequencies in turn, each as many as its section.

        The first axis takes all that are left. This is Qwen's interleaved M-RoPE.
        """
        spread, axes = positions[:, :1].repeat(1, self._width // 2), len(sections)
        for axis in range(1, axes):
            spread[:, axis : sections[axis] * axes : axes] = positions[:, axis, None]
        return spread

    def at(self, positions: Tensor, frequencies: Tensor) -> Tensor:
        """[tokens, width] in fp32: the cosines of each token's angles, then their sines.

        `positions` is [tokens], or from `interleaved`.
        """
        angles = (positions[:, None] if positions.ndim == 1 else positions) * frequencies
        rotation = torch.cat([angles.cos(), angles.sin()], -1)
        return rotation if self._scale == 1 else rotation * self._scale


def rotaries_of(specs: Iterable[object]) -> list[Rotary]:
    """The distinct `Rotary` fields of some sublayers' specs. A context has the rotation of each."""
    return list(dict.fromkeys(each for spec in specs for each in vars(spec).values() if isinstance(each, Rotary)))
