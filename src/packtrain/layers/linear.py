"""A sublayer's linear layer, whose weight is trained or frozen, and held as it is, in FP8 or in 4 bits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from packtrain.layers.context import Context, Decode
from packtrain.layers.four_bit import FourBitWeight
from packtrain.layers.lora import Lora
from packtrain.layers.tape import Tape, taped_call
from packtrain.ops import backend, fp8
from packtrain.ops.accumulate import WriteGrad, add_matmul
from packtrain.ops.backend import wide_dtype
from packtrain.ops.few_rows import Weight, few_rows_linear
from packtrain.ops.fp8 import Operand
from packtrain.ops.matmul import Addend, LowRank, fp8_matmul, matmul

DeferredWeightGrad = Callable[[Tensor], None]  # takes the matmul's inputs, and adds the gradients that need them


class LinearBase(nn.Module, ABC):
    """What a dense linear layer and the experts' grouped one share."""

    weight: nn.Parameter  # deleted once a frozen weight is held in FP8 or 4 bits
    is_roundable = True  # to FP8 or NF4

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, outputs
        self.lora: Any = None
        self.fp8_bytes: nn.Parameter | None = None  # poses as the model's type, and is sharded with its other weights

    @abstractmethod
    def quantise(self) -> None:
        """Freezes the weight in 4 bits."""

    @abstractmethod
    def use_fp8(self) -> None: ...

    @property
    def is_trained(self) -> bool:
        return hasattr(self, "weight") and self.weight.requires_grad

    @property
    def fits_fp8(self) -> bool:
        return self.inputs % fp8.MULTIPLE == self.outputs % fp8.MULTIPLE == 0

    def _add_weight_grad(self, write: WriteGrad, tape: Tape) -> None:
        """Only the first term replaces the last step's sum, so a weight that is used twice gets both."""
        overwrite = self in tape.stale
        tape.stale.discard(self)
        tape.add_large_grad(self.weight, write, overwrite)

    def clear_if_stale(self, tape: Tape) -> None:
        """After a backward pass: a weight that it did not reach gets a zero gradient, and not the last step's."""
        if self in tape.stale and self.is_trained:
            self._add_weight_grad(lambda sums, _: sums.zero_(), tape)


class Linear(LinearBase):
    """One matmul for one or more of the checkpoint's linear layers.

    Its outputs are sections of the given `widths`, each of which tensor parallelism splits on its own. `names` has the
    checkpoint's name for each section, which neighbours may share, or one name for them all.
    """

    lora: Lora | None

    def __init__(self, inputs: int, widths: Sequence[int], names: Sequence[str], *, bias: bool = False) -> None:
        super().__init__(inputs, sum(widths))
        self.widths = list(widths)
        stops = dict(zip(names, accumulate(widths), strict=True)) if len(names) > 1 else {names[0]: self.outputs}
        self.slices = {name: slice(*rows) for name, rows in zip(stops, pairwise([0, *stops.values()]), strict=True)}
        self.weight = nn.Parameter(torch.empty(self.outputs, inputs))
        self.bias = nn.Parameter(torch.empty(self.outputs)) if bias else None
        self.adds_bias = True  # where the ranks' outputs are summed, only the first does
        self._four_bit: FourBitWeight | None = None
        self._unit_scales: Tensor | None = None  # [inputs], if it multiplies in FP8

    def quantise(self) -> None:
        self._four_bit = FourBitWeight([self.weight.detach()[rows] for rows in self.slices.values()])
        del self.weight

    @property
    def is_in_fp8(self) -> bool:
        return self._unit_scales is not None

    def use_fp8(self) -> None:
        if self._unit_scales is not None:
            return
        self._unit_scales = torch.ones(self.inputs, dtype=torch.float32, device=self.weight.device)
        self._dtype = self.weight.dtype
        if not self.weight.requires_grad:
            values, self._frozen_scales = fp8.quantised(self.weight.detach())
            self.fp8_bytes = nn.Parameter(values.view(self._dtype), requires_grad=False)
            del self.weight

    def forward(self, inputs: Tensor, context: Context) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs], under autograd."""
        return under_autograd(self, inputs, context)

    def input_buffer(self, like: Tensor, tape: Tape) -> Operand:
        """Room for the inputs of `like`'s tokens, in the forms that it multiplies and saves."""
        plain = tape.saves_all or not self.is_in_fp8 or self.lora is not None
        return Operand.empty(like, self.inputs, plain=plain, in_fp8=self.is_in_fp8)

    def taped_forward(self, inputs: Operand, context: Context, tape: Tape) -> Tensor:
        """Does not save the inputs. The backward pass asks for them last, by when a kernel has recomputed them."""
        plain: Any = inputs.plain
        bias = self.bias if self.adds_bias else None
        if bias is not None and self.lora is None and self._four_bit is None and not self.is_in_fp8:
            return torch.addmm(bias, plain, self.weight.T)
        if isinstance(context.sampling, Decode):
            outputs = self._decoded(inputs, context)
        else:
            outputs = self._multiplied(inputs, self._update(plain, context, tape), tape)
        return outputs if bias is None else outputs.add_(bias)

    def _multiplied(self, inputs: Operand, addend: Addend, tape: Tape) -> Tensor:
        plain: Any = inputs.plain
        if not self.is_in_fp8:
            return matmul(plain, self.dense().T, addend)
        weight = self._in_fp8()
        tape.save(weight.scales)
        return fp8_matmul(inputs.in_fp8 or fp8.quantised(plain), weight.values.T, weight.scales, self._dtype, addend)

    def _update(self, inputs: Tensor, context: Context, tape: Tape) -> LowRank | None:
        if self.lora is None:
            return None
        return self.lora.update(self.lora.project_down(inputs, context.dropout_keys, tape), self.outputs)

    def _decoded(self, inputs: Operand, context: Context) -> Tensor:
        plain: Any = inputs.plain
        like = plain if self.fp8_bytes is None else self.fp8_bytes  # which poses as the compute dtype
        multiply = partial(self._multiplied, inputs, tape=Tape(records=False))
        is_rounded_anew = self.is_in_fp8 and self.fp8_bytes is None
        if is_rounded_anew or not backend.uses_triton(like):
            return multiply(self._update(plain, context, Tape(records=False)))
        weight: Weight
        if self._four_bit is not None:
            weight = self._four_bit.parts
        else:
            weight = self._in_fp8() if self.is_in_fp8 else self.weight
        lora = None if self.lora is None else self.lora.weights
        return few_rows_linear(inputs, weight, lora, partial(multiply, None), like)

    def refill_tape(self, inputs: Operand, context: Context, tape: Tape) -> None:
        """Leaves on the tape what `taped_forward` would, without the matmul."""
        if self.lora is not None and inputs.plain is not None:
            self.lora.project_down(inputs.plain, context.dropout_keys, tape)
        if self._unit_scales is not None:
            tape.save(self._in_fp8().scales)

    def gradient_scales(self, tape: Tape) -> Tensor | None:
        """In FP8, the weight's scales lie along the backward matmul's sum, so they go into the gradient's columns.

        Both passes then use one rounding of the weight.
        """
        return None if self._unit_scales is None else tape.saved[-1]

    def taped_backward(
        self,
        grad: Tensor,
        context: Context,
        tape: Tape,
        needs_input_grad: bool = True,
        quantised: fp8.Quantised | None = None,
    ) -> tuple[Tensor | None, DeferredWeightGrad | None]:
        """Returns the inputs' gradient, and the deferred weight gradient. `grad` must stay as it is until that ran."""
        scales = None if self._unit_scales is None else tape.pop(1)[0]
        addend, deferred = self.start_backward(grad, context, tape, needs_input_grad)
        if not needs_input_grad:
            return None, deferred
        if scales is None or self._unit_scales is None:
            return matmul(grad, self.dense(), addend), deferred
        stored = self.weight if self.fp8_bytes is None else self._in_fp8().values
        weight = fp8.transposed(stored, scales, grad).T
        quantised = quantised or fp8.quantised(grad, scales)
        return fp8_matmul(quantised, weight, self._unit_scales, grad.dtype, addend), deferred

    def start_backward(
        self, grad: Tensor, context: Context, tape: Tape, needs_input_grad: bool = True
    ) -> tuple[Addend, DeferredWeightGrad | None]:
        """All of the backward pass but `grad @ self.dense()`. Returns what LoRA adds to that."""
        lora, dropout_keys = self.lora, context.dropout_keys
        grad_low = None if lora is None else lora.up_backward(grad, tape)
        if (bias_grad := tape.grad_sum_if_trained(self.bias)) is not None and self.adds_bias:
            bias_grad += grad.sum(0, dtype=wide_dtype(grad))

        def add_weight_grads(inputs: Tensor) -> None:
            if self.is_trained:  # never in FP8: a sum over tokens would need scales across them
                self._add_weight_grad(partial(_write_matmul, grad.T, inputs), tape)
            if lora is not None and grad_low is not None:
                lora.add_down_grad(grad_low, inputs, dropout_keys, tape)

        deferred = add_weight_grads if self.is_trained or lora is not None else None
        if lora is None or grad_low is None or not needs_input_grad:
            return None, deferred
        return lora.input_gradient(grad_low, dropout_keys), deferred

    def dense(self) -> Tensor:
        return self.weight if self._four_bit is None else self._four_bit()

    def _in_fp8(self) -> fp8.Quantised:
        if self.fp8_bytes is None:
            return fp8.quantised(self.weight)
        return fp8.Quantised(self.fp8_bytes.view(fp8.FP8), self._frozen_scales)


class UnroundedLinear(Linear):
    """For routers and gates, which are small, and where rounding changes a choice. Its outputs are in fp32."""

    is_roundable = False

    def taped_forward(self, inputs: Operand, context: Context, tape: Tape) -> Tensor:
        plain: Any = inputs.plain
        outputs: Tensor = plain.new_empty(len(plain), self.outputs, dtype=wide_dtype(plain))
        add_matmul(outputs, plain, self.weight.T, overwrite=True)
        if (update := self._update(plain, context, tape)) is not None:
            outputs += torch.mm(*update)
        return outputs if self.bias is None else outputs.add_(self.bias)

    def taped_backward(
        self, grad: Tensor, *others: Any, **named: Any
    ) -> tuple[Tensor | None, DeferredWeightGrad | None]:
        return super().taped_backward(grad.to(self.weight.dtype), *others, **named)


def under_autograd(layer: Any, inputs: Tensor, context: Context) -> Tensor:
    """Runs the taped passes of a linear layer or an MLP as one autograd node."""

    def forward(inputs: Tensor, tape: Tape) -> Any:
        tape.save(inputs)
        return layer.taped_forward(Operand(inputs), context, tape)

    def backward(grad: Tensor, tape: Tape, needs_input_grad: bool) -> Any:
        grad_inputs, deferred = layer.taped_backward(grad, context, tape, needs_input_grad)
        if deferred is not None:
            deferred(tape.pop(1)[0])
        return grad_inputs

    return taped_call(forward, backward, inputs.contiguous(), layer.parameters())


def _write_matmul(left: Tensor, right: Tensor, sums: Tensor, overwrite: bool) -> None:
    add_matmul(sums, left, right, overwrite=overwrite)
