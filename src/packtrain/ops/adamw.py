"""Multi-tensor AdamW with stochastic rounding, so that bf16 loses no update.

Arithmetic is in fp32. A result kept in bf16 is rounded stochastically, so it is right on average however small the
change; rounding to nearest would freeze weights at small learning rates, and stop the second moment from decaying.
The noise is a hash of the seed, the step, the tensor's name and the element's index in the whole tensor. It needs no
state, and is the same after a resume and under any sharding.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.ops import backend
from packtrain.ops.noise import mix

# The reference takes this many elements at a time: few enough for a CPU's cache, or enough to be worth a GPU launch.
_CPU_PIECE, _GPU_PIECE = 1 << 18, 1 << 22


@dataclass(frozen=True)
class TensorSlice:
    """This rank's part of one named tensor."""

    name: str
    weights: Tensor  # a view of the parameter
    start: int  # the offset of its optimizer state in the flat buffers
    first_index: int  # of its first element in the whole tensor
    decays: bool
    clears: bool = True  # whether the step zeroes its gradient
    shape: tuple[int, ...] = ()  # of the whole tensor
    corner: tuple[int, int] = (0, 0)  # its first row and column there

    @property
    def key(self) -> int:
        return zlib.crc32(self.name.encode()) >> 1

    def view(self, flat: Tensor) -> Tensor:
        return flat[self.start : self.start + self.weights.numel()].view(self.weights.shape)


class State(NamedTuple):
    """The gradient and the optimizer state, as flat buffers with the same offsets."""

    gradient: Tensor  # fp32
    exp_avg: Tensor
    exp_avg_sq: Tensor
    master: Tensor | None  # fp32 weights, of which the model's are a rounded copy


class Coefficients(NamedTuple):
    gradient_scale: Tensor  # an fp32 scalar on the device; NaN skips the update, and only clears the gradient
    first_rate: float  # 1 - beta1
    second_rate: float  # 1 - beta2
    step_size: float  # the learning rate over the first moment's bias correction
    second_correction: float  # 1 / sqrt(the second moment's bias correction)
    eps: float
    decay: float  # the learning rate times the weight decay
    noise_key: int  # 31 bits, from the seed and the step


def adamw(slices: Sequence[TensorSlice], state: State) -> Callable[[Coefficients], None]:
    """Returns the function that applies one step in place and clears the gradient."""
    if backend.uses_triton(slices[0].weights):
        from packtrain.ops.triton.adamw import FusedAdamW

        return FusedAdamW(slices, state)
    return partial(reference_adamw, slices, state)


@torch.no_grad()
def reference_adamw(slices: Sequence[TensorSlice], state: State, step: Coefficients) -> None:
    if step.gradient_scale.isnan():
        state.gradient.zero_()
        return
    piece = _GPU_PIECE if state.gradient.is_cuda else _CPU_PIECE
    for tensor_slice in slices:
        for first in range(0, tensor_slice.weights.numel(), piece):
            weights = tensor_slice.weights.view(-1)[first : first + piece]
            span = slice(tensor_slice.start + first, tensor_slice.start + first + len(weights))
            kept = weights if state.master is None else state.master[span]

            gradient = state.gradient[span] * step.gradient_scale
            mean = state.exp_avg[span].float().lerp(gradient, step.first_rate)
            square = state.exp_avg_sq[span].float().lerp(gradient.square(), step.second_rate)
            change = mean * step.step_size / (square.sqrt() * step.second_correction + step.eps)
            if tensor_slice.decays and step.decay:
                change += kept.float() * step.decay
            results = [kept.float() - change, mean, square]

            if kept.dtype == torch.bfloat16:
                indices = torch.arange(len(weights), device=weights.device) + (tensor_slice.first_index + first)
                bits = mix(indices + mix(torch.tensor(tensor_slice.key ^ step.noise_key)))
                noises = bits >> 16, bits & 0xFFFF, mix(bits) >> 16
                results = [_round_stochastically(*pair) for pair in zip(results, noises, strict=True)]
            for stored, result in zip((kept, state.exp_avg[span], state.exp_avg_sq[span]), results, strict=True):
                stored.copy_(result)
            if state.master is not None:
                weights.copy_(kept)
        if tensor_slice.clears:
            tensor_slice.view(state.gradient).zero_()


def _round_stochastically(values: Tensor, noise: Tensor) -> Tensor:
    """bf16 is the upper half of fp32, so 16 random bits carry into it with just the right probability."""
    return ((values.view(torch.int32) + noise.int()) & -0x10000).view(torch.float32)
