"""Gated DeltaNet's kernels, together as a layer, against transformers' layer on each sequence."""

import copy

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from packtrain.batch import Layout, Segment
from packtrain.layers import delta
from packtrain.layers.context import Context, Decode, LayerCache, Prefill
from packtrain.layers.tape import Tape
from packtrain.models.families import architecture_of
from packtrain.ops.delta.reference import ReferenceDelta
from packtrain.ops.delta.tree import TreeDelta
from packtrain.ops.fp8 import Operand
from packtrain.ops.movable import Movable
from tests.support import tiny
from tests.support.oracle import error
from tests.support.routes import Route

# A fork one token into the convolution's window, one inside a chunk, and another document
TREES = Layout((Segment(-1, 0, 70), Segment(0, 1, 3), Segment(0, 67, 4), Segment(-1, 0, 2)))
SMALL = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}


def published(value_heads):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16}
    return sizes | {"linear_num_value_heads": value_heads, "hidden_size": 1024, "num_attention_heads": 8}


@torch.no_grad()
def layers_for(route, **settings):
    """Ours and transformers', with the same weights. The heads forget within 3 to 1,000 tokens."""
    config = tiny.config("qwen3_5_text", **settings)
    torch.manual_seed(0)
    theirs = Qwen3_5GatedDeltaNet(config, 0)
    theirs.A_log.copy_(torch.linspace(-7, -1, len(theirs.A_log)))
    theirs.norm.weight.normal_(1, 0.3)
    ours = architecture_of(config).layers[0].branches[0].sublayer.build()
    for name, values in as_ours(ours, dict(theirs.named_parameters())).items():
        ours.get_parameter(name).copy_(values)
    return ours.to(route.device, route.dtype), theirs.to(route.device, route.dtype)


def as_ours(ours, tensors):
    fused = torch.cat([tensors[f"{name}.weight"] for name in ours.projection.slices])
    renamed = tensors | {"projection.weight": fused, "output.weight": tensors["out_proj.weight"]}
    return {name: renamed[name] for name, _ in ours.named_parameters()}


def results_of_theirs(ours, theirs, layout, inputs, grad):
    inputs = inputs.to(theirs.A_log.dtype).detach().requires_grad_()
    pairs = zip(layout.segments, layout.paths, strict=True)
    outputs = torch.cat([theirs(inputs[path][None])[0, segment.start :] for segment, path in pairs])
    names, parameters = zip(*theirs.named_parameters(), strict=True)
    grad_inputs, *grads = torch.autograd.grad(outputs, [inputs, *parameters], grad.to(outputs.dtype))
    return {"outputs": outputs, "inputs": grad_inputs} | as_ours(ours, dict(zip(names, grads, strict=True)))


@torch.no_grad()
def results_of_ours(ours, layout, inputs, grad):
    context, tape = Context({}, {ours.spec: ours.plan(layout, inputs)}), Tape()
    outputs = ours.taped_forward(Operand(inputs), context, tape)
    grad_inputs, deferred = ours.taped_backward(grad, context, tape, True)
    deferred(inputs)
    grads = {name: tape.own_grads[parameter] for name, parameter in ours.named_parameters()}
    return {"outputs": outputs, "inputs": grad_inputs} | grads


def errors_of_a_step(route, layout, **settings):
    """By result: our error against fp32, and that of transformers in the route's dtype."""
    ours, theirs = layers_for(route, **settings)
    tokens = sum(segment.length for segment in layout.segments)
    inputs, grad = (route.normal(tokens, ours.spec.hidden, seed=seed) for seed in range(2))
    exact, eager = (
        results_of_theirs(ours, each, layout, inputs, grad) for each in (copy.deepcopy(theirs).float(), theirs)
    )
    found = results_of_ours(ours, layout, inputs, grad)
    return {name: (error(found[name], exact[name]), error(eager[name], exact[name])) for name in exact}


@pytest.mark.parametrize("route", ["triton"], indirect=True)
@pytest.mark.parametrize("settings", [{}, {"linear_key_head_dim": 10, "linear_conv_kernel_dim": 2}], ids=str)
def test_the_kernels_equal_transformers_on_trees(route, settings):
    tolerance = 1e-4 if route.dtype == torch.float32 else 0.05  # a sum over so few tokens is noisy in bf16
    found = errors_of_a_step(route, TREES, **SMALL | settings)
    assert {name: ours for name, (ours, _) in found.items() if not ours < tolerance} == {}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["hopper", "ampere"])
@pytest.mark.parametrize("value_heads", [16, 32, 48])
def test_a_long_row_errs_at_most_twice_as_much_as_eager_bf16(monkeypatch, name, value_heads):
    route, row = Route(name).select(monkeypatch), Layout((Segment(-1, 0, 16_384),))
    found = errors_of_a_step(route, row, **published(value_heads))
    assert {name: pair for name, pair in found.items() if not pair[0] <= 2 * pair[1]} == {}


@pytest.mark.parametrize("settings", [SMALL, pytest.param(published(32), marks=pytest.mark.gpu)], ids=["odd", "4B"])
@torch.no_grad()
def test_a_prefill_and_decoding_steps_equal_transformers_on_the_whole_sequence(route, settings):
    ours, theirs = layers_for(route, **settings)
    prompts, steps = [67, 1], 3
    sequences = [route.normal(length + steps, ours.spec.hidden, seed=length) for length in prompts]
    slots, last_rows = torch.tensor([[2, 1], [66, 67]], device=route.device)
    states = torch.full((3, *ours.state_shape), torch.nan, device=route.device)  # a reused slot is not cleared
    caches = {ours: LayerCache(None, None, Movable.of(states))}

    inputs = torch.cat([each[:length] for each, length in zip(sequences, prompts, strict=True)])
    context = Context({}, {ours.spec: ours.plan(Layout(tuple(Segment(-1, 0, each) for each in prompts)), inputs)})
    context.sampling = Prefill(caches, None, slots, last_rows)
    ours.taped_forward(Operand(inputs), context, Tape(records=False))
    context.sampling = Decode(caches, None, slots)
    tails = torch.stack([each[-steps - 1 :] for each in sequences], 1)
    found = torch.stack([ours.taped_forward(Operand(each), context, Tape(records=False)) for each in tails])
    expected = torch.stack([theirs.float()(each[None].float())[0, -steps - 1 :] for each in sequences], 1)
    assert error(found, expected) < (1e-5 if route.dtype == torch.float32 else 0.02)


@pytest.mark.parametrize("route", ["triton"], indirect=True)
def test_a_layer_whose_kernels_fail_their_check_takes_the_reference_and_no_graph(route, monkeypatch):
    ours, _ = layers_for(route, **SMALL)
    like = route.normal(1, seed=0)
    assert ours.is_capturable
    assert isinstance(ours.plan(TREES, like).rule, TreeDelta)
    monkeypatch.setattr(delta, "kernels_are_right", lambda *_: False)
    ours.check_kernels(like)
    assert not ours.is_capturable
    assert isinstance(ours.plan(TREES, like).rule, ReferenceDelta)
