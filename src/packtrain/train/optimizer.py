"""AdamW's state and step count. The arithmetic is in `kernels/adamw.py`."""

import hashlib
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.config.engine import OptimizerOptions
from packtrain.errors import HalfUpdated, UsageError
from packtrain.kernels.adamw import Coefficients, Segment, State, adamw
from packtrain.memory.observer import is_out_of_memory
from packtrain.tensor_files import Piece
from packtrain.train.gradients import Gradients


class _Group(NamedTuple):
    """The segments of one type."""

    segments: list[Segment]
    state: State
    apply: Callable[[Coefficients], None]


class AdamW:
    """Allocates all its state at once, so that a step's commit cannot run out of memory."""

    def __init__(self, gradients: Gradients, options: OptimizerOptions) -> None:
        self.updates = 0
        self._options = options
        self._groups: list[_Group] = []
        # A stock model may keep a few tensors in fp32. Their sums come first, so their state can stop there.
        for dtype in dict.fromkeys(segment.weights.dtype for segment in gradients.segments):
            segments = [segment for segment in gradients.segments if segment.weights.dtype == dtype]
            sums = gradients.flat[: max(segment.start + segment.weights.numel() for segment in segments)]
            master = None
            if options.master_weights and dtype != torch.float32:
                dtype, master = torch.float32, torch.zeros_like(sums)
                for segment in segments:
                    segment.view(master).copy_(segment.weights)
            state = State(sums, torch.zeros_like(sums, dtype=dtype), torch.zeros_like(sums, dtype=dtype), master)
            self._groups.append(_Group(segments, state, adamw(segments, state)))

    def start_masters_from(self, stored: Mapping[str, Tensor]) -> None:
        """The model's files may hold digits that its bf16 copy has lost."""
        for segments, state, _ in self._groups:
            for segment in segments:
                if state.master is not None and segment.name in stored:
                    piece = _piece(segment, segment.name, state.master)
                    digits = piece.within(stored[segment.name]).to(piece.values.device)
                    held = piece.values[: len(digits)]  # an added token's row is not there, or was started anew
                    held.copy_(torch.where(digits.to(segment.weights.dtype) == held, digits, held))

    def step(self, learning_rate: float, gradient_scale: Tensor) -> None:
        """Updates the weights with the gradient times `gradient_scale` unless that is NaN, and clears the gradient.

        The caller keeps `updates`, since only the card knows at first whether there was one.
        """
        options, number = self._options, self.updates + 1
        noise = hashlib.sha256(f"{options.seed} {number}".encode()).digest()
        coefficients = Coefficients(
            gradient_scale=gradient_scale,
            first_rate=1 - options.adam_beta1,
            second_rate=1 - options.adam_beta2,
            step_size=learning_rate / (1 - options.adam_beta1**number),
            second_correction=1 / math.sqrt(1 - options.adam_beta2**number),
            eps=options.adam_epsilon,
            decay=learning_rate * options.weight_decay,
            noise_key=int.from_bytes(noise[:4], "little") >> 1,
        )
        try:
            for group in self._groups:
                group.apply(coefficients)
        except RuntimeError as error:
            if is_out_of_memory(error):  # only the twin allocates, a few MiB at a time
                raise HalfUpdated("Memory ran out in the middle of an update.") from error
            raise

    def pieces(self) -> list[Piece]:
        """Views of this rank's state, under Hugging Face's names with a suffix."""
        return [
            _piece(segment, f"{segment.name}.{kind}", flat)
            for segments, state, _ in self._groups
            for segment in segments
            for kind, flat in state._asdict().items()
            if kind != "gradient" and flat is not None
        ]

    def load(self, stored: Mapping[str, Tensor], updates: int, place: str) -> None:
        for piece in self.pieces():
            tensor = stored.get(piece.name)
            if tensor is None or torch.atleast_1d(tensor).shape != (piece.shape or (1,)):
                raise UsageError(f"{place} has no fitting {piece.name}. Restore it from a copy.")
            piece.values.copy_(piece.within(tensor))
        self.updates = updates


def _piece(segment: Segment, name: str, flat: Tensor) -> Piece:
    return Piece(name, segment.shape, segment.corner, segment.view(flat))
