"""A linear layer in a decoding step, against fp64 on the weight as it is stored."""

import pytest
import torch

from packtrain import Engine
from packtrain.layers.context import Context, Decode
from packtrain.layers.linear import Linear
from packtrain.layers.lora import Lora, Noise, Target
from packtrain.layers.tape import Tape
from packtrain.ops import backend, fp8
from packtrain.ops.few_rows import _stacked, stack_
from packtrain.ops.fp8 import Operand
from tests.support import tiny
from tests.support.oracle import error
from tests.support.routes import ON_GPU

NAMES = "q", "k", "v"
ADAPTERS = {"none": {}, "two of three": {"q": (3, 0.5), "v": (21, 2.0)}, "usual": dict.fromkeys(NAMES, (16, 2.0))}


def linear_for(route, depth, widths, kind, adapter):
    linear = Linear(depth, widths, NAMES, bias=kind == "nf4").requires_grad_(False)
    if targets := [Target(name, linear.slices[name], *each) for name, each in ADAPTERS[adapter].items()]:
        linear.lora = Lora(depth, targets, Noise(), linear.weight)
    for seed, parameter in enumerate(linear.parameters()):
        parameter.data = route.normal(*parameter.shape, seed=seed, scale=parameter.shape[-1] ** -0.5)
    if kind == "stacked" and linear.lora:
        stack_(linear.weight, linear.lora.down)
    {"plain": lambda: None, "stacked": lambda: None, "fp8": linear.use_fp8, "nf4": linear.quantise}[kind]()
    return linear


@torch.no_grad()
def check(route, rows, depth, widths, kind, adapter):
    if kind == "fp8" and ON_GPU and not backend.has_fp8(torch.device("cuda")):
        pytest.skip("needs FP8")
    linear, inputs = linear_for(route, depth, widths, kind, adapter), route.normal(rows, depth, seed=9)
    if kind == "fp8":
        factors = (each.values.double() * each.scales[:, None] for each in (fp8.quantised(inputs), linear._in_fp8()))
    else:
        factors = iter((inputs.double(), linear.dense().double()))
    expected = next(factors) @ next(factors).T + (0 if linear.bias is None else linear.bias)
    matrices = {name: each[part].double() for name, each, part in linear.lora.named_slices()} if linear.lora else {}
    for name, (_, scale) in ADAPTERS[adapter].items():
        down, up = (matrices[f"{name}.lora_{side}.weight"] for side in "AB")
        expected[:, linear.slices[name]] += scale * inputs.double() @ down.T @ up.T
    context = Context({}, {})
    context.sampling = Decode({}, None, None)
    found = linear.taped_forward(Operand(inputs), context, Tape(records=False))
    assert error(found, expected) < (5e-3 if route.dtype == torch.bfloat16 else 1e-5)


@pytest.mark.parametrize("route", ["triton"], indirect=True)
@pytest.mark.parametrize("kind", ["plain", "stacked", "fp8", "nf4"])
@pytest.mark.parametrize(
    ("rows", "depth", "adapter"),
    [(1, 192, "none"), (1, 192, "two of three"), (5, 576, "none"), (18, 320, "two of three"), (70, 80, "two of three")],
)
def test_it_equals_fp64(route, kind, rows, depth, adapter):
    check(route, rows, depth, [22, 16, 10], kind, adapter)


@pytest.mark.parametrize("route", ["hopper"], indirect=True)
@pytest.mark.parametrize(("rows", "adapter"), [(1, "none"), (1, "two of three"), (18, "two of three")])
def test_hoppers_kernel_for_an_unrounded_weight_equals_fp64(route, rows, adapter):
    check(route, rows, 1088, [22, 16, 10], "stacked", adapter)


def test_loading_puts_lora_behind_the_weights_where_training_updates_it(model_folder):
    engine = Engine(model_folder, lora_r=8, learning_rate=0.1)
    for _ in range(2):  # A has no gradient while B is zero
        linears = [each for each in engine.model.modules() if isinstance(each, Linear)]
        before = [_stacked(each.weight, each.lora.down).clone() for each in linears]
        engine.forward_backward(tiny.documents([9]))
        engine.step()
    for linear, old in zip(linears, before, strict=True):
        new = _stacked(linear.weight, linear.lora.down)
        assert torch.equal(new, torch.cat([old[: linear.outputs], linear.lora.down]))
        assert not torch.equal(new, old)


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["triton"], indirect=True)
@pytest.mark.parametrize("kind", ["plain", "stacked", "fp8", "nf4"])
@pytest.mark.parametrize("adapter", ["none", "usual"])
def test_it_equals_fp64_at_published_sizes(route, kind, adapter):
    for rows in (1, 8, 64, 256):
        check(route, rows, 2560, [4096, 1024, 1024], kind, adapter)
