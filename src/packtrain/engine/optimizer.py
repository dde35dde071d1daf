"""AdamW's state and step count. The arithmetic is in `ops/adamw.py`."""

import hashlib
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.config.engine import OptimizerOptions
from packtrain.engine.gradients import Gradients
from packtrain.errors import HalfUpdated, UsageError
from packtrain.ops.adamw import Coefficients, State, TensorSlice, adamw
from packtrain.planner.oom_report import is_out_of_memory
from packtrain.storage.tensor_files import Piece


class _Group(NamedTuple):
    """The parameter slices of one dtype."""

    slices: list[TensorSlice]
    state: State
    apply: Callable[[Coefficients], None]


class AdamW:
    """Allocates all its state at once, so that a step's commit cannot run out of memory."""

    def __init__(self, gradients: Gradients, options: OptimizerOptions) -> None:
        self.updates = 0
        self._options = options
        self._groups: list[_Group] = []
        self._exact_masters: set[str] = set()  # the names of those that the model's files hold in fp32
        # A fallback model may keep a few tensors in fp32. Their sums come first, so their state can stop there.
        for dtype in dict.fromkeys(tensor_slice.weights.dtype for tensor_slice in gradients.slices):
            slices = [tensor_slice for tensor_slice in gradients.slices if tensor_slice.weights.dtype == dtype]
            sums = gradients.flat[: max(tensor_slice.start + tensor_slice.weights.numel() for tensor_slice in slices)]
            master = None
            if options.master_weights and dtype != torch.float32:
                dtype = torch.float32
                master = torch.zeros_like(sums)
                for tensor_slice in slices:
                    tensor_slice.view(master).copy_(tensor_slice.weights)
            state = State(sums, torch.zeros_like(sums, dtype=dtype), torch.zeros_like(sums, dtype=dtype), master)
            self._groups.append(_Group(slices, state, adamw(slices, state)))

    def start_masters_from(self, stored: Mapping[str, Tensor]) -> None:
        """Starts the fp32 master weights from the model's files, which may hold digits that bf16 has lost."""
        for slices, state, _ in self._groups:
            for tensor_slice in slices:
                if state.master is not None and tensor_slice.name in stored:
                    piece = _piece(tensor_slice, tensor_slice.name, state.master)
                    digits = piece.within(stored[tensor_slice.name]).to(piece.values.device)
                    if digits.dtype == torch.float32:
                        self._exact_masters.add(f"{tensor_slice.name}.master")
                    held = piece.values[: len(digits)]  # an added token's row is not there, or was started anew
                    held.copy_(torch.where(digits.to(tensor_slice.weights.dtype) == held, digits, held))

    def step(self, learning_rate: float, gradient_scale: Tensor) -> None:
        """Updates the weights with the gradient times `gradient_scale` unless that is NaN, and clears the gradient.

        The caller keeps `updates`, since only the GPU knows at first whether there was one.
        """
        options = self._options
        number = self.updates + 1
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
            if is_out_of_memory(error):  # only the reference implementation allocates, a few MiB at a time
                raise HalfUpdated("Memory ran out in the middle of an update.") from error
            raise

    def pieces(self) -> list[Piece]:
        """Views of this rank's state, under Hugging Face's names with a suffix."""
        return [
            _piece(tensor_slice, f"{tensor_slice.name}.{kind}", flat)
            for slices, state, _ in self._groups
            for tensor_slice in slices
            for kind, flat in state._asdict().items()
            if kind != "gradient" and flat is not None
        ]

    def load(self, stored: Mapping[str, Tensor], updates: int, place: str) -> None:
        for piece in self.pieces():
            tensor = stored.get(piece.name)
            if tensor is None and piece.name in self._exact_masters:
                continue  # the fallback trained this weight in fp32, as it does GLM's routers, so it had no master
            if tensor is None or torch.atleast_1d(tensor).shape != (piece.shape or (1,)):
                raise UsageError(f"{place} has no fitting {piece.name}. Restore it from a copy.")
            piece.values.copy_(piece.within(tensor))
        self.updates = updates


def _piece(tensor_slice: TensorSlice, name: str, flat: Tensor) -> Piece:
    return Piece(name, tensor_slice.shape, tensor_slice.corner, tensor_slice.view(flat))
