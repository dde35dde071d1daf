"""Encodes a batch's distinct images in one call, and puts their features into the embeddings.

A frozen tower is no part of the model's parameters. It is read when the first image needs it, stays whole on each rank
that embeds tokens, and makes no collective, so ranks may have any numbers of images. Its features never change, and are
kept: for as long as a later micro-batch needs them, and beyond that while they fit into `KEPT_BYTES`, which spares the
second encoding when a reference or a teacher has just seen the same images.
"""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from packtrain.batch import BatchImages, ImageSpan, Placement, sent
from packtrain.models.vision.spec import VisionSpec
from packtrain.ops.profiling import phase

if TYPE_CHECKING:
    from packtrain.models.vision.tower import Tower

KEPT_BYTES = 256 << 20


class Features(NamedTuple):
    rows: Tensor | None = None  # [placeholders] in the batch
    values: Tensor | None = None  # [placeholders, (1 + DeepStack levels) * hidden]

    def merged(self, embedded: Tensor, levels: int = 0) -> Tensor:
        """[tokens, hidden] -> [tokens, (1 + levels) * hidden]"""
        if self.rows is None or self.values is None:
            return embedded
        wide = functional.pad(embedded, (0, levels * embedded.shape[1])) if levels else embedded
        return wide.index_copy(0, self.rows, self.values[:, : wide.shape[1]].to(wide.dtype))


class Vision:
    def __init__(self, spec: VisionSpec, load: Callable[[], "Tower"], *, is_frozen: bool) -> None:
        """A tower that is not frozen has its parameters among the model's."""
        self.spec, self._load, self.is_frozen = spec, load, is_frozen
        self._kept: dict[int, Tensor] = {}  # by digest, the least recently used first

    @cached_property
    def tower(self) -> "Tower":
        return self._load()

    def has_features(self, image: ImageSpan) -> bool:
        return image.digest in self._kept

    def forget(self) -> None:
        self._kept = {}

    @phase("images")
    def encode(self, images: BatchImages) -> Features:
        placements = images.placements(self.spec.image_token)
        if not placements:  # a prefill's chunk may lie between its sequence's images
            return Features()
        features = self._features(placements, images.needed_later)
        values = torch.cat([features[image.digest][first:][: len(rows)] for image, rows, first, _ in placements])
        rows = sent(torch.from_numpy(np.concatenate([each.rows for each in placements])), values.device)
        return Features(rows, values)

    def _features(self, placements: list[Placement], needed_later: frozenset[int]) -> dict[int, Tensor]:
        distinct = {each.image.digest: each for each in placements}
        new = {digest: each for digest, each in distinct.items() if digest not in self._kept}
        if not self.is_frozen:
            return dict(zip(new, self.tower(list(new.values())), strict=True))
        if new:
            with torch.no_grad():  # each gets memory of its own, so that it can be freed alone
                self._kept.update(zip(new, map(Tensor.clone, self.tower(list(new.values()))), strict=True))
        features = {digest: self._kept.pop(digest) for digest in distinct}
        excess = sum(each.nbytes for each in (*self._kept.values(), *features.values())) - KEPT_BYTES
        for digest in [each for each in self._kept if each not in needed_later]:
            if excess > 0:
                excess -= self._kept.pop(digest).nbytes
        self._kept |= features
        return features
