"""The self-test of the experts' kernels. The routing is given, since rounding could change a router's choice."""

import torch
from torch import Tensor
from torch.nn import functional

from packtrain.layers.experts import Experts, ExpertsSpec
from packtrain.layers.grouped_linear import ExpertLora
from packtrain.layers.lora import Target
from packtrain.layers.tape import Tape

_TOKENS, _HIDDEN, _WIDTH, _EXPERTS, _TOP_K, _RANK = 300, 192, 144, 6, 2, 16

Results = dict[str, Tensor]  # the outputs, and each gradient


class ExpertsCase:
    """Experts that train both their weights and LoRA, and of which the last gets no token. It is exact in bf16."""

    def __init__(self) -> None:
        generator = torch.Generator().manual_seed(0)
        shapes = {name: each.shape for name, each in _layer().named_parameters()}
        self._values = {
            name: torch.randn(shape, generator=generator) / shape[2] ** 0.5 for name, shape in shapes.items()
        }
        self._values["inputs"], grad = torch.randn(2, _TOKENS, _HIDDEN, generator=generator)
        self._values["routing"], self._chosen = torch.rand(_TOKENS, _EXPERTS - 1, generator=generator).topk(_TOP_K)
        self._values = {name: each.bfloat16() for name, each in self._values.items()}
        self._grad = grad.bfloat16()

    @torch.no_grad()
    def with_kernels(self, like: Tensor) -> Results:
        layer, tape = _layer().to(like), Tape()
        for name, parameter in layer.named_parameters():
            parameter.copy_(self._values[name])
        routing = self._chosen.to(like.device), self._values["routing"].to(like.device, torch.float32)
        results = {"outputs": layer.taped_forward(self._values["inputs"].to(like), *routing, tape)}
        results["inputs"], results["routing"] = layer.taped_backward(self._grad.to(like), tape)
        results |= {name: tape.grad_sum(each) for name, each in layer.named_parameters()}
        return {f"experts' {name}": each.cpu() for name, each in results.items()}

    def in_plain_torch(self, dtype: torch.dtype) -> Results:
        """Every expert computes every token, on the CPU."""
        leaves = {name: each.to(dtype, copy=True).requires_grad_() for name, each in self._values.items()}

        def linear(name: str, inputs: Tensor) -> Tensor:
            low = inputs @ leaves[f"{name}.lora.down"].mT
            return torch.add(inputs @ leaves[f"{name}.weight"].mT, low @ leaves[f"{name}.lora.up"].mT)

        gate, up = linear("gate_up_proj", leaves["inputs"]).chunk(2, 2)
        shares = torch.zeros(_TOKENS, _EXPERTS, dtype=dtype).scatter(1, self._chosen, leaves["routing"])
        outputs = (linear("down_proj", functional.silu(gate) * up) * shares.T[:, :, None]).sum(0)
        grads = torch.autograd.grad(outputs, list(leaves.values()), self._grad.to(dtype))
        results = {"outputs": outputs.detach(), **dict(zip(leaves, grads, strict=True))}
        return {f"experts' {name}": each for name, each in results.items()}


def _layer() -> Experts:
    layer = Experts(_EXPERTS, _HIDDEN, ExpertsSpec(_WIDTH))
    for linear in (layer.gate_up_proj, layer.down_proj):
        linear.lora = ExpertLora(_EXPERTS, linear.inputs, Target("", slice(0, linear.outputs), _RANK, 1), linear.weight)
    return layer
