"""Sampling for the transformers fallback: its `generate` runs a batch to the end, and our kernel picks the tokens."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from packtrain.batch import BatchImages
from packtrain.config.sampling import CacheOptions, RequestOptions
from packtrain.inference.sampling_params import SamplingParams
from packtrain.inference.sequence import Request, SequenceState
from packtrain.ops import backend
from packtrain.ops.sampling import sample

if TYPE_CHECKING:
    from packtrain.models.fallback.model import FallbackModel

logger = logging.getLogger(__name__)

_PROBES = [5, 11, 7], [13, 6, 9]
_MOST_SEQUENCES = 64  # transformers' KV cache is not paged, so every row is as long as the longest


class FallbackScheduler:
    """Has the methods of `Scheduler` that the sampler calls."""

    def __init__(
        self, model: "FallbackModel", options: CacheOptions, is_cancelled: Callable[[SequenceState], bool]
    ) -> None:
        self._model = model
        self._is_cancelled = is_cancelled
        self._most = min(options.max_sequences, _MOST_SEQUENCES)
        self._sampling_params = SamplingParams(self._most, model.vocabulary, model.device)
        self._tolerance = 1e-3 if next(model.parameters()).element_size() > 2 else 0.3
        self.keeps_prefixes = False  # it has none to keep
        self.waiting: deque[SequenceState] = deque()

    def __iter__(self) -> Iterator[SequenceState]:
        return iter(self.waiting)

    def check(self, request: Request) -> None:
        """Accepts any request."""

    def remove(self, state: SequenceState) -> None:
        self.waiting.remove(state)

    def release(self) -> None:
        """Nothing is held between batches."""

    def advance(self) -> list[SequenceState]:
        """Returns the sequences that took part. A batch that runs out of memory goes on in halves."""
        batch = self._next_batch()
        if len(batch) > 1 and not (self._model.can_pad or self._batches_correctly):
            batch = batch[:1]
        try:
            self._generate(batch)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
            self._most = len(batch) // 2
        return batch

    @cached_property
    def _batches_correctly(self) -> bool:
        """Whether two short sequences decode alike together and alone. Some recurrent models mix up their rows."""
        options = RequestOptions(temperature=0)
        seen = self.waiting[0].request
        requests = [
            replace(seen, number=-1, prompt=each, options=options, limit=7, stop_tokens=frozenset(), images=())
            for each in _PROBES
        ]
        together, alone = ([SequenceState(each, 0) for each in requests] for _ in range(2))
        for batch in (together, alone[:1], alone[1:]):
            self._generate(batch)
        for first, second in zip(together, alone, strict=True):
            # Rounding may tip a near tie, and nothing after that can be compared.
            shared = next((at for at, token in enumerate(first.tokens) if token != second.tokens[at]), 3) + 1
            if not np.allclose(first.logprobs[:shared], second.logprobs[:shared], rtol=0, atol=self._tolerance):
                logger.warning("Batching changes this model's output, so it generates one sequence at a time.")
                return False
        return True

    def _next_batch(self) -> list[SequenceState]:
        """The next waiting sequences. Only plain attention takes padding, so other models get equal lengths."""
        some = list(islice(self.waiting, self._most))
        seeing = [each for each in some if each.request.images]
        if seeing and not self._model.image_inputs.only_merges(_images_of(seeing[:1])):
            some = some[:1] if some[0].request.images else [each for each in some if not each.request.images]
        if self._model.can_pad:
            return some
        return [each for each in some if each.length == some[0].length]

    def _inputs(self, batch: list[SequenceState]) -> tuple[dict[str, Any], int]:
        """The arguments of `generate`, and how many tokens it may add."""
        model = self._model
        width = max(each.length for each in batch)
        rows = [([0] * (width - each.length), each.sequence) for each in batch]
        tokens = torch.tensor([padding + own for padding, own in rows], device=model.device)
        mask = torch.tensor([padding + [1] * len(own) for padding, own in rows], device=model.device)
        steps = min(max(each.request.limit - each.length for each in batch), model.most_positions - width)
        return {"inputs": tokens, "attention_mask": mask}, steps

    @contextmanager
    def _showing_images(self, batch: list[SequenceState]) -> Iterator[dict[str, Any]]:
        """Yields further arguments of `generate`."""
        if not any(each.request.images for each in batch):
            yield {}
        elif len(batch) == 1:
            with self._model.image_inputs.of_sequence(batch[0].with_images()) as arguments:
                yield arguments
        else:
            with self._model.image_inputs.merging(_images_of(batch)):
                yield {}

    def _allowed(self, written: Tensor, logits: Tensor) -> Tensor:
        """The logits to sample from, after the tokens that the decoder has been given."""
        return logits

    @torch.no_grad()
    def _generate(self, batch: list[SequenceState]) -> None:
        model = self._model
        inputs, steps = self._inputs(batch)
        _, sampling = self._sampling_params.load(batch, len(batch))
        fused = backend.uses_triton(next(model.parameters()))

        def is_open(state: SequenceState) -> bool:
            return not (state.finish_reason or self._is_cancelled(state))

        def choose(written: Tensor, logits: Tensor) -> Tensor:
            results = sample(self._allowed(written, logits).float().contiguous(), sampling, fused=fused)
            sampling.positions.add_(1)
            for state, (token, logprob, entropy) in zip(batch, results.tolist(), strict=True):
                if is_open(state):
                    state.extend([int(token)], [logprob], [entropy])
            return torch.zeros_like(logits).scatter_(1, results[:, :1].long(), 1)

        def is_done(*_: Any, **__: Any) -> Tensor:
            return torch.full((len(batch),), not any(map(is_open, batch)), device=model.device)

        settings = GenerationConfig(max_new_tokens=steps, do_sample=False, pad_token_id=0, eos_token_id=[])
        if any(each.request.images for each in batch):
            settings.use_cache = True  # whatever the model's files say, since only the first pass gets the images
        with self._showing_images(batch) as images, model.generating() as transformers_model:
            transformers_model.generate(
                generation_config=settings, logits_processor=[choose], stopping_criteria=[is_done], **inputs | images
            )


def _images_of(batch: list[SequenceState]) -> BatchImages:
    """For rows that are padded on the left."""
    width = max(each.length for each in batch)
    return BatchImages(tuple(each.with_images(width - each.length) for each in batch), (range(width),) * len(batch))
