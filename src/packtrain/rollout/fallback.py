"""For models on transformers' layers: its `generate` runs a batch to the end, and our draw picks the tokens."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from packtrain.config.sampling import CacheOptions, RequestOptions
from packtrain.kernels import backend
from packtrain.kernels.sampling import draw
from packtrain.rollout.choosing import Choices
from packtrain.rollout.writing import Request, Writing

if TYPE_CHECKING:
    from packtrain.models.stock.model import StockModel

logger = logging.getLogger(__name__)

_PROBES = [5, 11, 7], [13, 6, 9]
_MOST_SEQUENCES = 64  # its cache is not paged, and so is as long as the longest for all


class Generating:
    def __init__(self, model: "StockModel", options: CacheOptions, is_cancelled: Callable[[Writing], bool]) -> None:
        self._model, self._is_cancelled = model, is_cancelled
        self._most = min(options.max_sequences, _MOST_SEQUENCES)
        self._choices = Choices(self._most, model.vocabulary, model.device)
        self._tolerance = 1e-3 if next(model.parameters()).element_size() > 2 else 0.3
        self.waiting: deque[Writing] = deque()

    def __iter__(self) -> Iterator[Writing]:
        return iter(self.waiting)

    def check(self, request: Request) -> None:
        """Any can be tried."""

    def remove(self, writing: Writing) -> None:
        self.waiting.remove(writing)

    def release(self) -> None:
        """Nothing is held between batches."""

    def advance(self) -> list[Writing]:
        """Returns the sequences that took part. A batch that runs out of memory goes on in halves."""
        batch = self._next_batch()
        if len(batch) > 1 and not (self._model.can_pad or self._batches_rightly):
            batch = batch[:1]
        try:
            self._generate(batch)
        except torch.OutOfMemoryError:
            if len(batch) == 1:
                raise
            self._most = len(batch) // 2
        return batch

    @cached_property
    def _batches_rightly(self) -> bool:
        """Some recurrent models mix up the rows of their state. Two short sequences show that, together and alone."""
        options, seen = RequestOptions(temperature=0), self.waiting[0].request
        requests = [
            replace(seen, number=-1, prompt=each, options=options, limit=7, stop_tokens=frozenset()) for each in _PROBES
        ]
        together, alone = ([Writing(each, 0) for each in requests] for _ in range(2))
        for batch in (together, alone[:1], alone[1:]):
            self._generate(batch)
        for first, second in zip(together, alone, strict=True):
            # Rounding may tip a near tie, and nothing after that can be compared.
            shared = next((at for at, token in enumerate(first.tokens) if token != second.tokens[at]), 3) + 1
            if not np.allclose(first.logprobs[:shared], second.logprobs[:shared], rtol=0, atol=self._tolerance):
                logger.warning("This model generates otherwise in a batch, so it takes one sequence at a time.")
                return False
        return True

    def _next_batch(self) -> list[Writing]:
        """Padding is safe only with plain attention, and must not push a row past the model's positions."""
        first, some = self.waiting[0], list(islice(self.waiting, self._most))
        if self._model.can_pad:
            return some
        return [each for each in some if each.length == first.length]

    @torch.no_grad()
    def _generate(self, batch: list[Writing]) -> None:
        model, width = self._model, max(each.length for each in batch)
        rows = [([0] * (width - each.length), each.sequence) for each in batch]
        tokens = torch.tensor([padding + own for padding, own in rows], device=model.device)
        mask = torch.tensor([padding + [1] * len(own) for padding, own in rows], device=model.device)
        _, draws = self._choices.load(batch, len(batch))
        tuned = backend.uses_triton(next(model.parameters()))

        def is_open(writing: Writing) -> bool:
            return not (writing.finish_reason or self._is_cancelled(writing))

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            results = draw(logits.float().contiguous(), draws, tuned=tuned)
            draws.positions.add_(1)
            for writing, (token, logprob, entropy) in zip(batch, results.tolist(), strict=True):
                if is_open(writing):
                    writing.extend([int(token)], [logprob], [entropy])
            return torch.zeros_like(logits).scatter_(1, results[:, :1].long(), 1)

        def is_done(*_: Any, **__: Any) -> Tensor:
            return torch.full((len(batch),), not any(map(is_open, batch)), device=model.device)

        steps = min(max(each.request.limit - each.length for each in batch), model.most_positions - width)
        settings = GenerationConfig(max_new_tokens=steps, do_sample=False, pad_token_id=0, eos_token_id=[])
        with model.generating() as stock:
            stock.generate(tokens, settings, [choose], [is_done], attention_mask=mask)
