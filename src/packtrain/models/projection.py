"""A block's linear layer, whose weight is trained or frozen, and held as it is, in FP8 or in 4 bits."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from packtrain.kernels import fp8
from packtrain.kernels.backend import wide_dtype
from packtrain.kernels.fp8 import Operand
from packtrain.kernels.product import fp8_product, product
from packtrain.kernels.tape import Tape
from packtrain.models.four_bit import FourBitWeight
from packtrain.models.lora import Lora

Learn = Callable[[Tensor], None]  # takes the product's inputs, and adds the gradients that need them
Sum = Callable[[Tensor], Tensor]  # over the ranks that share a layer, in place
AddProduct = Callable[[Tensor, Tensor, bool], None]  # to a weight's gradient sum, or with the flag in its place


class Projection(nn.Module):
    """One product for one or more of Hugging Face's linear layers. `widths` gives their names and widths, in order.

    It does not keep its inputs. The backward pass asks for them last, by when a kernel has made them again.
    """

    def __init__(self, inputs: int, widths: Mapping[str, int], bias: bool) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, sum(widths.values())
        stops = zip(widths.items(), accumulate(widths.values()), strict=True)
        self.slices = {name: slice(stop - width, stop) for (name, width), stop in stops}
        self.weight = nn.Parameter(torch.empty(self.outputs, inputs))
        self.bias = nn.Parameter(torch.empty(self.outputs)) if bias else None
        self.lora: Lora | None = None
        self.add_gradient: AddProduct | None = None  # for a sharded weight, which has no sum here
        # A frozen weight may be held in either form instead. FP8 poses as the model's type, which FSDP2 can send.
        self._four_bit: FourBitWeight | None = None
        self.fp8_bytes: nn.Parameter | None = None
        self._unit_scales: Tensor | None = None  # [inputs], if it multiplies in FP8
        self._sum_outputs: Sum | None = None
        self._sum_input_gradients: Sum | None = None

    def narrow_outputs(self, parts: int, sum_: Sum) -> None:
        """Its parameters have been cut to one of so many equal `parts` of each slice."""
        self.outputs, self._sum_input_gradients = self.outputs // parts, sum_
        self.slices = {name: slice(rows.start // parts, rows.stop // parts) for name, rows in self.slices.items()}
        if self.lora is not None:
            self.lora.narrow_outputs(parts)

    def narrow_inputs(self, number: int, parts: int, sum_: Sum) -> None:
        self.inputs, self._sum_outputs = self.inputs // parts, sum_
        if self.lora is not None:
            self.lora.first_input = number * self.inputs

    def quantise(self) -> None:
        self._four_bit = FourBitWeight([self.weight.detach()[rows] for rows in self.slices.values()])
        del self.weight

    @property
    def is_plain(self) -> bool:
        """Whether it multiplies by `weight` as it is and by nothing else, so that another kernel can do that."""
        return self.lora is None and self._four_bit is None and self._unit_scales is None

    @property
    def fits_fp8(self) -> bool:
        return self.inputs % fp8.MULTIPLE == self.outputs % fp8.MULTIPLE == 0

    def use_fp8(self) -> None:
        self._unit_scales = torch.ones(self.inputs, dtype=torch.float32, device=self.weight.device)
        self._dtype = self.weight.dtype
        if not self.weight.requires_grad:
            values, self._frozen_scales = fp8.quantised(self.weight.detach())
            self.fp8_bytes = nn.Parameter(values.view(self._dtype), requires_grad=False)
            del self.weight

    def operand(self, like: Tensor, keeps_plain: bool) -> Operand:
        """Room for the inputs of `like`'s tokens."""
        in_fp8 = self._unit_scales is not None
        return Operand.empty(
            like, self.inputs, plain=keeps_plain or not in_fp8 or self.lora is not None, rounded=in_fp8
        )

    def compute(self, inputs: Operand, row_keys: Tensor | None, tape: Tape) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]"""
        plain: Any = inputs.plain
        update = None if self.lora is None else self.lora.update(self.lora.lower(plain, row_keys, tape), self.outputs)
        if self._unit_scales is not None:
            weight = self._in_fp8()
            outputs = fp8_product(
                inputs.rounded or fp8.quantised(plain), weight.values.T, weight.scales, self._dtype, update
            )
            tape.keep(weight.scales)
        elif update is None and self.bias is not None and self._sum_outputs is None:
            return torch.addmm(self.bias, plain, self._dense().T)
        else:
            outputs = product(plain, self._dense().T, update)
        if self._sum_outputs is not None:
            self._sum_outputs(outputs)
        return outputs if self.bias is None else outputs.add_(self.bias)

    def only_record(self, inputs: Operand, row_keys: Tensor | None, tape: Tape) -> None:
        """Leaves on the tape what `compute` would."""
        if self.lora is not None and inputs.plain is not None:
            self.lora.lower(inputs.plain, row_keys, tape)
        if self._unit_scales is not None:
            tape.keep(self._in_fp8().scales)

    def gradient_scales(self, tape: Tape) -> Tensor | None:
        """In FP8, the weight's scales lie along the backward product's sum, so they go into the gradient's columns.

        Both passes then use one rounding of the weight.
        """
        return None if self._unit_scales is None else tape.kept[-1]

    def differentiate(
        self,
        grad: Tensor,
        row_keys: Tensor | None,
        tape: Tape,
        is_needed: bool = True,
        rounded: fp8.Quantised | None = None,
    ) -> tuple[Tensor | None, Learn | None]:
        """The inputs' gradient if it is needed, and what is left to do. `grad` must stay as it is until then."""
        scales = None if self._unit_scales is None else tape.take(1)[0]
        lora, is_trained = self.lora, hasattr(self, "weight") and self.weight.requires_grad
        grad_low = None if lora is None else lora.lower_gradient(grad, tape)
        if (bias_total := tape.total_if_trained(self.bias)) is not None:
            bias_total += grad.sum(0, dtype=wide_dtype(grad))

        def learn(inputs: Tensor) -> None:
            if is_trained and self.add_gradient is not None:
                self.add_gradient(grad.T, inputs, tape.overwrites)
            elif is_trained:  # never in FP8: a sum over tokens would need scales across them
                tape.add_product(self.weight, grad.T, inputs)
            if lora is not None and grad_low is not None:
                lora.learn(grad_low, inputs, row_keys, tape)

        rest = learn if is_trained or lora is not None else None
        if not is_needed:
            return None, rest
        addend = None if lora is None or grad_low is None else lora.input_gradient(grad_low, row_keys)
        if scales is None or self._unit_scales is None:
            result = product(grad, self._dense(), addend)
        else:
            stored = self.weight if self.fp8_bytes is None else self._in_fp8().values
            weight = fp8.transposed(stored, scales, grad).T
            result = fp8_product(rounded or fp8.quantised(grad, scales), weight, self._unit_scales, grad.dtype, addend)
        return result if self._sum_input_gradients is None else self._sum_input_gradients(result), rest

    def _dense(self) -> Tensor:
        return self.weight if self._four_bit is None else self._four_bit()

    def _in_fp8(self) -> fp8.Quantised:
        if self.fp8_bytes is None:
            return fp8.quantised(self.weight)
        return fp8.Quantised(self.fp8_bytes.view(fp8.FP8), self._frozen_scales)
