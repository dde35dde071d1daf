"""Sampling from an encoder-decoder model: the prompt goes to the encoder, and the decoder begins at its start token."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from packtrain.config.sampling import CacheOptions
from packtrain.inference.fallback import FallbackScheduler
from packtrain.inference.sequence import SequenceState

_IMPOSSIBLE = -1e9  # finite, so that an entropy stays a number


class Seq2SeqScheduler(FallbackScheduler):
    def __init__(
        self, model: Any, options: CacheOptions, is_cancelled: Callable[[SequenceState], bool], forced: int | None
    ) -> None:
        """Every completion begins with the token `forced`, if there is one."""
        super().__init__(model, options, is_cancelled)
        self._start_token: int = model.start_token
        self._forced = forced

    def _next_batch(self) -> list[SequenceState]:
        """The decoder's inputs are not padded. Completions differ in length only after running out of memory."""
        some = list(islice(self.waiting, self._most))
        return [each for each in some if len(each.tokens) == len(some[0].tokens)]

    def _inputs(self, batch: list[SequenceState]) -> tuple[dict[str, Any], int]:
        prompts = [each.request.prompt for each in batch]
        width = max(map(len, prompts))
        rows = {  # padded on the right, since BART counts its positions from the first column
            "input_ids": [prompt + [self._start_token] * (width - len(prompt)) for prompt in prompts],
            "attention_mask": [[1] * len(prompt) + [0] * (width - len(prompt)) for prompt in prompts],
            "decoder_input_ids": [[self._start_token, *each.tokens] for each in batch],
        }
        inputs = {name: torch.tensor(each, device=self._model.device) for name, each in rows.items()}
        steps = max(each.request.limit - each.length for each in batch)
        return inputs | {"decoder_start_token_id": self._start_token}, steps

    def _allowed(self, written: Tensor, logits: Tensor) -> Tensor:
        if self._forced is None or written.shape[1] > 1:
            return logits
        logits = torch.full_like(logits, _IMPOSSIBLE)
        logits[:, self._forced] = 0
        return logits
