"""One linear layer of each of a block's experts, with its LoRA. `ops/grouped.py` explains rows and groups."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from packtrain.layers.linear import DeferredWeightGrad, LinearBase
from packtrain.layers.lora import Target
from packtrain.layers.tape import Tape
from packtrain.ops import fp8, mxfp4, nf4
from packtrain.ops.grouped import Fp8Scales, Groups, add_weight_grads, grouped_matmul
from packtrain.ops.matmul import LowRank

_ROUNDED_AT_ONCE = 4  # experts, when a frozen weight goes into FP8; it then needs no second copy of the stack
_DEQUANTISED_AT_ONCE = 1 << 27  # weights. A whole stack of gpt-oss-20b's would take 1 GiB of a 16 GB GPU.


def dequantised_at_once(experts: int, expert_size: int) -> int:
    """How many experts. All parts have this size, so that they share their kernels."""
    most = max(_DEQUANTISED_AT_ONCE // expert_size, 1)
    return max(count for count in range(1, min(most, experts) + 1) if experts % count == 0)


class ExpertLora(nn.Module):
    """An A matrix (`down`) and a B matrix (`up`) for each expert. As in PEFT, there is no dropout."""

    def __init__(self, experts: int, inputs: int, target: Target, like: Tensor) -> None:
        super().__init__()
        self._name, self.scale = target.name, target.scale
        self.down = nn.Parameter(like.new_zeros(experts, target.rank, inputs))
        self.up = nn.Parameter(like.new_zeros(experts, target.columns.stop, target.rank))

    def named_slices(self) -> Iterator[tuple[str, nn.Parameter, slice]]:
        yield f"{self._name}.lora_A.weight", self.down, slice(0, len(self.down))
        yield f"{self._name}.lora_B.weight", self.up, slice(0, len(self.up))


class GroupedLinear(LinearBase):
    """The experts' first matmul leads from tokens to rows (`reads_tokens`), and their second back to tokens.

    The weight is [experts, outputs, inputs] as in transformers, or [experts, inputs, outputs] if `is_transposed`.
    """

    lora: ExpertLora | None

    def __init__(self, experts: int, inputs: int, outputs: int, *, reads_tokens: bool, is_transposed: bool) -> None:
        super().__init__(inputs, outputs)
        self.experts, self.reads_tokens, self.is_transposed = experts, reads_tokens, is_transposed
        self.weight = nn.Parameter(torch.empty(experts, *((inputs, outputs) if is_transposed else (outputs, inputs))))
        self._nf4: nf4.Nf4 | None = None
        self.value_bytes: nn.Parameter | None = None  # of a frozen weight in MXFP4
        self._uses_fp8 = False

    def quantise(self) -> None:
        self._nf4 = nf4.quantised(self._outputs_first(self.weight.detach()))
        del self.weight

    def hold_mxfp4(self, values: Tensor, scales: Tensor) -> None:
        """Takes these bytes as its frozen weight. They pose as fp32 parameters, to be sharded with the others."""
        self.value_bytes = nn.Parameter(values.flatten(1).view(torch.float32), requires_grad=False)
        self.scale_bytes = nn.Parameter(scales.flatten(1).view(torch.float32), requires_grad=False)
        self.is_roundable = False
        del self.weight

    def use_fp8(self) -> None:
        if self._uses_fp8:
            return
        self._uses_fp8, self._dtype = True, self.weight.dtype
        if not self.weight.requires_grad:
            weight = self._outputs_first(self.weight.detach())
            values = torch.empty(weight.shape, dtype=fp8.FP8, device=weight.device)
            self._frozen_scales = weight.new_empty(self.experts, dtype=torch.float32)
            for first in range(0, self.experts, _ROUNDED_AT_ONCE):
                some = slice(first, first + _ROUNDED_AT_ONCE)
                values[some], self._frozen_scales[some] = fp8.quantised_experts(weight[some])
            self.fp8_bytes = nn.Parameter(values.view(self._dtype), requires_grad=False)
            del self.weight

    def taped_forward(self, inputs: Tensor, groups: Groups, tape: Tape, bias: Tensor | None = None) -> Tensor:
        """Does not save the inputs."""
        low = self.refill_tape(inputs, groups, tape)
        low_rank = None if self.lora is None or low is None else LowRank(low, self.lora.up.mT)
        return self._multiply(inputs, groups, low_rank, bias, backward=False)

    def refill_tape(self, inputs: Tensor, groups: Groups, tape: Tape) -> Tensor | None:
        """Saves and returns the scaled result of LoRA's A matrices."""
        if self.lora is None:
            return None
        low = grouped_matmul(inputs, self.lora.down.mT, groups, from_tokens=self.reads_tokens, scale=self.lora.scale)
        tape.save(low)
        return low

    def taped_backward(self, grad: Tensor, groups: Groups, tape: Tape) -> tuple[Tensor, DeferredWeightGrad | None]:
        """Returns the inputs' gradient, and the deferred weight gradient. `grad` must stay as it is until that ran."""
        lora, low_rank, by_token = self.lora, None, not self.reads_tokens
        if lora is not None:
            add_weight_grads(tape.grad_sum(lora.up).mT, tape.pop(1)[0], grad, groups, other_by_token=by_token)
            low_rank = LowRank(grouped_matmul(grad, lora.up, groups, from_tokens=by_token, scale=lora.scale), lora.down)

        def add_grads(inputs: Tensor) -> None:
            if self.is_trained:
                self._add_weight_grad(partial(self._write_weight_grad, grad, inputs, groups), tape)
            if lora is not None and low_rank is not None:
                sums = tape.grad_sum(lora.down)
                add_weight_grads(sums, low_rank.left, inputs, groups, other_by_token=self.reads_tokens)

        grad_inputs = self._multiply(grad, groups, low_rank, None, backward=True)
        return grad_inputs, add_grads if self.is_trained or lora is not None else None

    def _write_weight_grad(self, grad: Tensor, inputs: Tensor, groups: Groups, sums: Tensor, overwrite: bool) -> None:
        sums = self._outputs_first(sums)
        factors = (sums, grad, inputs) if self.reads_tokens else (sums.mT, inputs, grad)
        add_weight_grads(*factors, groups, other_by_token=True, overwrite=overwrite)

    def _multiply(
        self, left: Tensor, groups: Groups, low_rank: LowRank | None, bias: Tensor | None, *, backward: bool
    ) -> Tensor:
        scales = None
        parts: Iterable[Tensor]  # each [some experts, outputs, inputs]
        if self._uses_fp8:
            weight, expert_scales = self._in_fp8()
            if backward:  # the tensor cores take FP8 only if it is contiguous along the sum
                flipped = fp8.transposed(weight.flatten(0, 1), expert_scales, left)
                weight = flipped.unflatten(1, weight.shape[:2]).permute(1, 2, 0)
            left, row_scales = fp8.quantised(left)
            parts, scales = [weight], Fp8Scales(row_scales, expert_scales, self._dtype)
        elif hasattr(self, "weight"):
            parts = [self._outputs_first(self.weight)]
        else:
            parts = self._dequantised(groups, left)
        from_tokens = self.reads_tokens != backward
        return grouped_matmul(
            left,
            (each if backward else each.mT for each in parts),
            groups,
            from_tokens=from_tokens,
            to_tokens=not from_tokens,
            low_rank=low_rank,
            bias=bias,
            fp8_scales=scales,
        )

    def _dequantised(self, groups: Groups, like: Tensor) -> Iterator[Tensor]:
        """A few experts at a time, from 4 bits into one buffer. Only those that have rows are filled."""
        count = dequantised_at_once(self.experts, self.outputs * self.inputs)
        buffer = like.new_empty(count, self.outputs, self.inputs)
        for first in range(0, self.experts, count):
            some = slice(first, first + count)
            if self.value_bytes is not None:
                values, scales = (each[some].view(torch.uint8) for each in (self.value_bytes, self.scale_bytes))
                mxfp4.dequantise(values, scales, buffer, groups.of_experts(some))
            else:
                assert self._nf4 is not None
                nf4.dequantise(self._nf4.of_matrices(some), buffer, groups.of_experts(some))
            yield buffer

    def _outputs_first(self, weight: Tensor) -> Tensor:
        return weight.mT if self.is_transposed else weight

    def _in_fp8(self) -> tuple[Tensor, Tensor]:
        if self.fp8_bytes is None:
            return fp8.quantised_experts(self._outputs_first(self.weight.detach()))
        return self.fp8_bytes.view(fp8.FP8), self._frozen_scales
