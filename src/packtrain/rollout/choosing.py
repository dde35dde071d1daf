"""The sampling settings of a batch's rows, on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from packtrain.kernels.attention.contract import rounded_up
from packtrain.kernels.sampling import Draws
from packtrain.rollout.writing import Writing

_LEAST_K = 8


class Choices:
    """Its tensors stay in place, for CUDA graphs. Spare rows are greedy."""

    def __init__(self, most_rows: int, vocabulary: int, device: torch.device) -> None:
        self._vocabulary = vocabulary
        self._numbers = torch.zeros(3, most_rows, dtype=torch.int64, device=device)
        self._settings = torch.zeros(most_rows, 4, dtype=torch.float32, device=device)

    def load(self, writings: Sequence[Writing], rows: int) -> tuple[Tensor, Draws]:
        """Also returns each row's last token."""
        spare = rows - len(writings)
        numbers = [((each.tokens or each.request.prompt)[-1], each.seed, each.length - 1) for each in writings]
        settings = [self._settings_of(each) for each in writings]
        self._numbers[:, :rows] = torch.tensor(numbers + [(0, 0, 0)] * spare).T
        self._settings[:rows] = torch.tensor(settings + [(0, 0, 1, 0)] * spare, dtype=torch.float32)
        most_k = max(k for _, k, _, _ in settings)
        most_k = most_k and min(rounded_up(most_k, _LEAST_K), self._vocabulary)
        has_mass_limits = any(top_p < 1 or min_p > 0 for _, _, top_p, min_p in settings)
        tokens, seeds, positions = self._numbers[:, :rows]
        return tokens, Draws(self._settings[:rows], seeds, positions, most_k, has_mass_limits)

    def _settings_of(self, writing: Writing) -> tuple[float, int, float, float]:
        options = writing.request.options
        if not options.temperature:
            return 0, 0, 1, 0
        return options.temperature, options.top_k * (options.top_k < self._vocabulary), options.top_p, options.min_p
