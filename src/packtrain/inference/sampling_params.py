"""The sampling parameters of a batch's rows, on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from packtrain.inference.sequence import SequenceState
from packtrain.ops.attention.contract import rounded_up
from packtrain.ops.sampling import SamplingTensors

_LEAST_K = 8


class SamplingParams:
    """The tensors keep their addresses, for CUDA graphs. Padding rows are greedy."""

    def __init__(self, most_rows: int, vocabulary: int, device: torch.device) -> None:
        self._vocabulary = vocabulary
        self._numbers = torch.zeros(3, most_rows, dtype=torch.int64, device=device)
        self._settings = torch.zeros(most_rows, 4, dtype=torch.float32, device=device)
        self._requests: list[int] = []  # whose settings the rows hold

    def load(self, states: Sequence[SequenceState], rows: int) -> tuple[Tensor, SamplingTensors]:
        """Fills the first `rows` rows. Returns each row's last token, and the parameters."""
        numbers = np.zeros((3, rows), np.int64)
        numbers[0, : len(states)] = [(each.tokens or each.request.prompt)[-1] for each in states]
        numbers[1, : len(states)] = [each.seed for each in states]
        numbers[2, : len(states)] = [each.length - 1 for each in states]
        self._numbers[:, :rows] = torch.from_numpy(numbers)
        if (requests := [each.request.number for each in states]) != self._requests:  # seldom, from burst to burst
            self._load_settings(states, rows)
            self._requests = requests
        tokens, seeds, positions = self._numbers[:, :rows]
        return tokens, SamplingTensors(self._settings[:rows], seeds, positions, self._max_k, self._has_top_p_or_min_p)

    def _load_settings(self, states: Sequence[SequenceState], rows: int) -> None:
        self._requests, settings = [], [self._settings_of(each) for each in states]
        self._settings[:rows] = torch.tensor(settings + [(0, 0, 1, 0)] * (rows - len(states)), dtype=torch.float32)
        max_k = max(k for _, k, _, _ in settings)
        self._max_k = max_k and min(rounded_up(max_k, _LEAST_K), self._vocabulary)
        self._has_top_p_or_min_p = any(top_p < 1 or min_p > 0 for _, _, top_p, min_p in settings)

    def _settings_of(self, state: SequenceState) -> tuple[float, int, float, float]:
        options = state.request.options
        if not options.temperature:
            return 0, 0, 1, 0
        return options.temperature, options.top_k * (options.top_k < self._vocabulary), options.top_p, options.min_p
