from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from packtrain.ops.adamw import Coefficients, State, TensorSlice
from packtrain.ops.triton.noise import mix

_BLOCK = 2048
_FIELDS = tl.constexpr(8)


@triton.jit
def _round_stochastically(values: tl.tensor, noise: tl.tensor) -> tl.tensor:
    return ((values.to(tl.uint32, bitcast=True) + noise) >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["noise_key"])
def _adamw(
    table: tl.tensor,
    block_slices: tl.tensor,
    some_weights: tl.tensor,
    gradients: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    masters: "tl.tensor | None",
    gradient_scale: tl.tensor,
    first_rate: tl.tensor,
    second_rate: tl.tensor,
    step_size: tl.tensor,
    second_correction: tl.tensor,
    eps: tl.tensor,
    decay: tl.tensor,
    noise_key: tl.tensor,
    ALIGNMENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One launch for all tensors. A program looks up its slice, whose weights it addresses from `some_weights`."""
    row = table + tl.load(block_slices + tl.program_id(0)) * _FIELDS
    indices = (tl.program_id(0) - tl.load(row)) * BLOCK + tl.arange(0, BLOCK)
    weights = some_weights + tl.load(row + 1) * ALIGNMENT + indices
    offsets = tl.load(row + 2) * ALIGNMENT + indices
    inside = indices < tl.load(row + 3) * ALIGNMENT
    kept = weights if masters is None else masters + offsets

    scale = tl.load(gradient_scale)
    if scale != scale:
        tl.store(gradients + offsets, 0.0, inside)
        return
    gradient = tl.load(gradients + offsets, inside, 0.0) * scale
    mean = tl.load(means + offsets, inside, 0.0).to(tl.float32)
    square = tl.load(squares + offsets, inside, 0.0).to(tl.float32)
    value = tl.load(kept, inside, 0.0).to(tl.float32)
    mean += (gradient - mean) * first_rate
    square += (gradient * gradient - square) * second_rate
    change = mean * step_size / (tl.sqrt(square) * second_correction + eps)
    value -= change + value * tl.where(tl.load(row + 6) != 0, decay, 0.0)

    if kept.dtype.element_ty == tl.bfloat16:
        bits = mix((tl.load(row + 4) + indices).to(tl.uint32) + mix((tl.load(row + 5) ^ noise_key).to(tl.uint32)))
        value = _round_stochastically(value, bits >> 16)
        mean = _round_stochastically(mean, bits & 0xFFFF)
        square = _round_stochastically(square, mix(bits) >> 16)
    tl.store(kept, value, inside)
    if masters is not None:
        tl.store(weights, value, inside)
    tl.store(means + offsets, mean, inside)
    tl.store(squares + offsets, square, inside)
    if tl.load(row + 7) != 0:
        tl.debug_barrier()  # the thread that clears an element need not be the one that read it
        tl.store(gradients + offsets, 0.0, inside)


class FusedAdamW:
    def __init__(self, slices: Sequence[TensorSlice], state: State) -> None:
        self._state = state
        self._slices = [each for each in slices if each.weights.numel()]  # keeps the addresses alive
        self._base = self._slices[0].weights
        origin, element = self._base.data_ptr(), self._base.element_size()
        places = [((s.weights.data_ptr() - origin) // element, s.start, s.weights.numel()) for s in self._slices]
        # The table holds places in units of the alignment, which lets the compiler use 16-byte accesses.
        self._alignment = 8 if all(number % 8 == 0 for place in places for number in place) else 1
        blocks = torch.tensor([-(-tensor_slice.weights.numel() // _BLOCK) for tensor_slice in self._slices])
        first_blocks = (blocks.cumsum(0) - blocks).tolist()
        table = [
            [first, *(number // self._alignment for number in place), s.first_index, s.key, s.decays, s.clears]
            for first, place, s in zip(first_blocks, places, self._slices, strict=True)
        ]
        self._table = torch.tensor(table, dtype=torch.int64, device=self._base.device)
        self._block_slices = torch.repeat_interleave(blocks).to(self._base.device, torch.int32)

    def __call__(self, step: Coefficients) -> None:
        _adamw[(len(self._block_slices),)](
            self._table, self._block_slices, self._base, *self._state, *step, self._alignment, _BLOCK, num_warps=8
        )
