"""A block's linear layer through each of its matmuls, against separate ones in fp64."""

import pytest
import torch

from packtrain.layers.context import Context
from packtrain.layers.linear import Linear
from packtrain.layers.lora import Lora, Noise, Target
from packtrain.layers.tape import Tape
from packtrain.ops import backend, fp8
from packtrain.ops.accumulate import Accumulator, attach_accumulator
from packtrain.ops.gated import gated, gated_backward_
from packtrain.ops.noise import dropout
from packtrain.ops.norm import NormWeight, add_norm
from packtrain.ops.triton import matmul as fused
from tests.support.oracle import error
from tests.support.routes import ON_GPU, Route

INPUTS, OUTPUTS, TOKENS = 272, 304, 150
TARGETS = {
    "none": [],
    "whole": [Target("a", slice(0, OUTPUTS), 16, 2.0)],
    "parts": [Target("a", slice(0, 128), 8, 2.0), Target("b", slice(256, 304), 16, 2.0)],
    "odd": [Target("a", slice(0, 24), 8, 2.0), Target("b", slice(40, 56), 3, 0.3)],
}


def projection(route, targets, rate=0.0):
    layer, noise = Linear(INPUTS, [OUTPUTS], ["a"], bias=True).to(route.device, route.dtype), Noise()
    if targets:
        noise.rate, layer.weight.requires_grad = rate, False
        layer.lora = Lora(INPUTS, targets, noise, layer.weight)
    for seed, parameter in enumerate(layer.parameters()):
        parameter.data = route.normal(*parameter.shape, seed=seed, scale=0.1)
    return layer


def through(layer, inputs, grad, keys=None):
    """The outputs, and the gradients of the inputs and the trained parameters."""
    with torch.no_grad():
        outputs = layer.taped_forward(fp8.Operand(inputs), context := Context({}, {}, keys), tape := Tape())
        grad_inputs, deferred = layer.taped_backward(grad, context, tape)
        deferred(inputs)
    assert not tape.saved
    return [outputs, grad_inputs, *(tape.grad_sum(each) for each in layer.parameters() if each.requires_grad)]


def separately(layer, inputs, grad, keys=None, rate=0.0):
    wide = {each: each.detach().double().requires_grad_(each.requires_grad) for each in layer.parameters()}
    leaf = inputs.double().requires_grad_()
    outputs = leaf @ wide[layer.weight].T + wide[layer.bias]
    for span, up in zip(layer.lora._spans, layer.lora.ups, strict=True) if layer.lora else ():
        mask = dropout(torch.ones_like(inputs), keys, span.dropout_key, rate) if rate else 1
        outputs[:, span.columns] += span.scale * (leaf * mask @ wide[layer.lora.down][span.ranks].T @ wide[up].T)
    return [
        outputs,
        *torch.autograd.grad(outputs, [leaf, *(e for e in wide.values() if e.requires_grad)], grad.double()),
    ]


@pytest.fixture
def fused_calls(monkeypatch):
    """Small matmuls are fused too, and counted."""
    calls, launch = [], fused.fused_matmul
    monkeypatch.setattr(fused, "_LEAST_USE", 0)
    monkeypatch.setattr(fused, "fused_matmul", lambda *arguments: calls.append(1) or launch(*arguments))
    return calls


@pytest.mark.parametrize(("targets", "rate"), [*((name, 0) for name in TARGETS), ("parts", 0.5), ("odd", 0.5)])
def test_equals_separate_products(head_route, targets, rate, fused_calls):
    route, keys = head_route, torch.arange(TOKENS, device=head_route.device) if rate else None
    layer = projection(route, TARGETS[targets], rate)
    inputs, grad = route.normal(TOKENS, INPUTS, seed=10), route.normal(TOKENS, OUTPUTS, seed=11)
    for ours, truth in zip(
        through(layer, inputs, grad, keys), separately(layer, inputs, grad, keys, rate), strict=True
    ):
        assert error(ours, truth) < (5e-3 if route.dtype == torch.bfloat16 else 1e-5)
    is_fused = (
        route.name == "hopper"
        and backend.gpu_properties(inputs.device).generation == 9
        and targets in ("whole", "parts")
    )
    assert len(fused_calls) == is_fused * (1 if rate else 2)


def test_sums_over_many_micro_batches_do_not_drift(route):
    layer = Linear(16, [16], ["a"], bias=False).to(route.device, torch.bfloat16)
    attach_accumulator(layer.weight, Accumulator(total := torch.zeros(16, 16, device=route.device)))
    inputs = route.normal(600, 8, 16, seed=1).abs().bfloat16()  # all of one sign, so bf16 would stall
    for some in inputs:
        through(layer, some, some)
    rows = inputs.flatten(0, 1).double()
    assert error(total, rows.T @ rows) < 1e-5


@pytest.fixture(params=["reference", pytest.param("hopper", marks=pytest.mark.gpu)])
def fp8_route(request, monkeypatch):
    """Triton's interpreter does not round to FP8 as the GPU does."""
    if request.param != "reference" and ON_GPU and not backend.has_fp8(torch.device("cuda")):
        pytest.skip("needs FP8")
    return Route(request.param).select(monkeypatch)


@pytest.mark.parametrize("targets", TARGETS)
def test_fp8_errs_by_its_rounding_in_every_row_whatever_the_outliers_in_others(fp8_route, targets, fused_calls):
    """Three bits after the point leave 2.7% in each factor."""
    route, layer = fp8_route, projection(fp8_route, TARGETS[targets])
    inputs, grad = route.normal(TOKENS, INPUTS, seed=10), route.normal(TOKENS, OUTPUTS, seed=11, scale=1e-7)
    inputs[0], inputs[1], grad[2], grad[3] = inputs[0] * 1e6, 0, grad[2] * 1e9, 0
    inputs[4, 7] = 3000
    expected = separately(layer, inputs, grad)
    layer.use_fp8()
    actual = through(layer, inputs, grad)
    assert hasattr(layer, "weight") == (targets == "none")
    for ours, truth in zip(actual[:2], expected[:2], strict=True):
        misses = (ours - truth).norm(dim=1) / truth.norm(dim=1).clamp(min=1e-30)
        assert 0.01 < misses.median() < 0.04
        assert misses.max() < 0.06
    assert max(map(error, actual[2:], expected[2:])) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(77, 48), (304, 4112), (16, 28672)])
def test_the_fp8_kernels_equal_their_references(shape, monkeypatch):
    if not backend.has_fp8(torch.device("cuda")):
        pytest.skip("needs FP8")
    route = Route("hopper")
    rows, columns = route.normal(*shape, seed=0), route.normal(shape[1], seed=1).float().abs()

    def results():
        plain, scaled = fp8.quantised(rows), fp8.quantised(rows, columns)
        turned = (fp8.transposed(each, plain.scales, rows) for each in (rows, plain.values))
        assert all(torch.equal(each.float(), plain.values.float().T) for each in turned)
        normed, matmul = (fp8.Operand.empty(rows, shape[1] // n, plain=False, in_fp8=True) for n in (1, 2))
        add_norm(rows, None, NormWeight(rows[0], 1e-6), normed)
        gated(rows, "silu", matmul)
        grad = gated_backward_(
            rows.clone(), rows.chunk(2, 1)[0].contiguous(), "silu", recompute=False, fp8_scales=columns
        )
        in_fp8 = plain, scaled, normed.in_fp8, matmul.in_fp8, grad
        return [each.values.float() * each.scales[:, None] for each in in_fp8]

    ours = results()
    monkeypatch.setattr(backend, "uses_triton", lambda tensor: False)
    *misses, of_gradient = map(error, ours, results())
    assert max(misses) < 5e-3  # a tie may round the other way
    assert (
        of_gradient < 2.5e-2
    )  # the reference implementation rounds to bf16 first, which moves one value in 16 by a whole step
