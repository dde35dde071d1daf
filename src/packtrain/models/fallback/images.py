"""Images in a model on transformers' layers.

Most such models only put the tower's features in the placeholders' rows. The features then go in through a hook on the
embedding, and the model packs as it does on text. The first image shows whether that holds: the model's own `forward`
runs on it up to the text model, whose arguments are compared. A model that passes more, such as positions on a grid or
a mask of its own, runs each sequence alone with its pixels.
"""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from packtrain.batch import BatchImages, TokenSequence, sent
from packtrain.models.fallback.probing import relative_error
from packtrain.models.vision.features import Vision
from packtrain.models.vision.tower import arguments_for

logger = logging.getLogger(__name__)

_TOKEN_TYPES = "mm_token_type_ids", "token_type_ids"  # processors mark the placeholders in one of these


class _Reached(Exception):
    """Ends a call at the text model."""


class ImageInputs:
    def __init__(self, hf_model: Any, vision: Vision, name: str) -> None:
        self._hf_model, self._vision, self._name = hf_model, vision, name
        self._embeddings = hf_model.get_input_embeddings()
        self._only_merges: bool | None = None

    def only_merges(self, images: BatchImages) -> bool:
        """Whether `merging` gives the model's own results. The check runs no block, so makes no collective."""
        if self._only_merges is None:
            sequence = next(each for each in images.sequences if each.images)
            end = sequence.images[1].start if len(sequence.images) > 1 else len(sequence.tokens)
            self._only_merges = self._check(
                TokenSequence(sequence.tokens[:end], sequence.weights[:end], images=sequence.images[:1])
            )
            if not self._only_merges:
                logger.warning(
                    "%s trains more slowly: each sequence with images runs alone, since they change more than its "
                    "embeddings.",
                    self._name,
                )
        return self._only_merges

    @contextmanager
    def merging(self, images: BatchImages) -> Iterator[None]:
        """Inside, a call on the batch's tokens gets the features. Calls on other numbers of tokens are unchanged."""
        rows, features = sum(map(len, images.positions)), self._vision.encode(images)

        def merge(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
            if embedded.shape[:-1].numel() != rows:
                return embedded
            return features.merged(embedded.flatten(0, -2)).view_as(embedded)

        with self._embeddings.register_forward_hook(merge):
            yield

    @contextmanager
    def of_sequence(self, sequence: TokenSequence) -> Iterator[dict[str, Tensor]]:
        """Around a call on one whole sequence. Yields the arguments that it needs besides `input_ids`."""
        images = _whole(sequence)
        if not sequence.images:
            yield {}
        elif self.only_merges(images):
            with self.merging(images):
                yield {}
        else:
            with self._with_pixels(sequence) as arguments:
                yield arguments

    @contextmanager
    def _with_pixels(self, sequence: TokenSequence) -> Iterator[dict[str, Tensor]]:
        """Lends the model its tower, since it has freed a frozen one."""
        base, spec, device = self._hf_model.base_model, self._vision.spec, self._embeddings.weight.device
        arguments = arguments_for(base.forward, [each.inputs() for each in sequence.images], device)
        is_placeholder = torch.zeros(1, len(sequence.tokens), dtype=torch.bool)
        for each in _whole(sequence).placements(spec.image_token):
            is_placeholder[0, each.rows] = True
        if name := next((each for each in _TOKEN_TYPES if each in inspect.signature(base.forward).parameters), None):
            arguments[name] = sent(is_placeholder.long(), device)
        lent, own = (
            {part: getattr(each, part) for part in spec.parts} for each in (self._vision.tower.base_model, base)
        )
        try:
            for part, module in lent.items():
                setattr(base, part, module)
            is_text = torch.from_numpy(sequence.tokens == spec.image_token) & ~is_placeholder
            with self._as_text(sent(is_text, device)) if is_text.any() else nullcontext():
                yield arguments
        finally:
            for part, module in own.items():
                setattr(base, part, module)

    @contextmanager
    def _as_text(self, is_text: Tensor) -> Iterator[None]:
        """A model may sample its image token, and would then look for features. Only its embedding is shown those."""

        def swapped(ids: Tensor, token: int) -> Tensor:
            return ids.masked_fill(is_text, token) if ids.shape == is_text.shape else ids

        def hide(_: nn.Module, arguments: Any, keywords: Any) -> Any:
            return arguments, keywords | {"input_ids": swapped(keywords["input_ids"], 0)}

        def show(_: nn.Module, arguments: Any) -> Tensor:
            return swapped(arguments[0], self._vision.spec.image_token)

        with (
            self._hf_model.base_model.register_forward_pre_hook(hide, with_kwargs=True),
            self._embeddings.register_forward_pre_hook(show),
        ):
            yield

    @torch.no_grad()
    def _check(self, sequence: TokenSequence) -> bool:
        tokens = sent(torch.from_numpy(sequence.tokens).long()[None], self._embeddings.weight.device)
        with self.merging(_whole(sequence)):
            ours = self._text_arguments(input_ids=tokens)
        with self._with_pixels(sequence) as arguments:
            theirs = self._text_arguments(input_ids=tokens, **arguments)
        tolerance = 4 * max(torch.finfo(self._embeddings.weight.dtype).eps, 1e-6)
        return (
            bool(ours)
            and ours.keys() == theirs.keys()
            and all(
                each.shape == theirs[path].shape
                and (
                    torch.equal(each, theirs[path])
                    or ("embeds" in path and relative_error(each, theirs[path]) < tolerance)
                )
                for path, each in ours.items()
            )
        )

    def _text_arguments(self, **inputs: Any) -> dict[str, Tensor]:
        """The tensors with which the model calls its text model."""
        found: dict[str, Tensor] = {}

        def stop(_: nn.Module, arguments: Any, keywords: Any) -> None:
            leaves = pytree.tree_leaves_with_path((arguments, keywords))
            found.update((pytree.keystr(path), each) for path, each in leaves if isinstance(each, Tensor))
            raise _Reached

        text = next(each for each in self._hf_model.base_model.children() if self._embeddings in each.modules())
        with text.register_forward_pre_hook(stop, with_kwargs=True), suppress(_Reached):
            self._hf_model(**inputs, use_cache=False)
        return found


def _whole(sequence: TokenSequence) -> BatchImages:
    return BatchImages((sequence,), (range(len(sequence.tokens)),))
