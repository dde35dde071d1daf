"""The experts against a plain loop that merges LoRA into each expert's weights, as transformers and PEFT do."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from packtrain.layers import grouped_linear
from packtrain.layers.experts import Experts, ExpertsSpec
from packtrain.layers.grouped_linear import ExpertLora
from packtrain.layers.lora import Target
from packtrain.layers.tape import Tape
from packtrain.ops import fp8, mxfp4
from packtrain.ops.accumulate import Accumulator, attach_accumulator
from packtrain.ops.expert_gate import ClampedGate
from packtrain.ops.grouped import Fp8Scales, Groups, grouped_matmul
from tests.support import oracle

CLAMPED = ClampedGate(1.702, 1.0)
LORA_SCALE = 1.5


def choices(tokens, experts, top_k, device="cpu"):
    """The first expert gets every token, the second none, and the others unequal shares."""
    scores = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(0)) * torch.linspace(1, 2, experts)
    scores[:, 0], scores[:, 1] = 9, -9
    return scores.topk(top_k, sorted=False).indices.to(device)


def built(route, count, hidden, spec, rank=0):
    experts = Experts(count, hidden, spec).requires_grad_(not rank)
    for linear in (experts.gate_up_proj, experts.down_proj) if rank else ():
        target = Target("", slice(0, linear.outputs), rank, LORA_SCALE)
        linear.lora = ExpertLora(count, linear.inputs, target, linear.weight)
    for seed, parameter in enumerate(experts.parameters()):
        parameter.data = route.normal(*parameter.shape, seed=seed, scale=max(parameter.shape[1:]) ** -0.5)
    return experts


def plain_loop(experts, chosen, inputs, weights, named):
    def linear(name, values, expert):
        weight = named[f"{name}.weight"][expert]
        values_out = values @ (weight if experts.spec.is_transposed else weight.T)
        if f"{name}.lora.up" in named:
            update = named[f"{name}.lora.up"][expert] @ named[f"{name}.lora.down"][expert]
            values_out = values_out + LORA_SCALE * values @ update.T
        return values_out

    outputs = torch.zeros_like(inputs)
    for expert in range(experts.count):
        tokens, places = torch.where(chosen == expert)
        gate_up = linear("gate_up_proj", inputs[tokens], expert)
        if experts.spec.bias:
            gate_up = gate_up + named["gate_up_proj_bias"][expert]
        if isinstance(activation := experts.spec.activation, ClampedGate):
            gate, up = gate_up[:, ::2].clamp(max=activation.limit), gate_up[:, 1::2]
            between = (up.clamp(-activation.limit, activation.limit) + 1) * gate * (activation.slope * gate).sigmoid()
        else:
            gate, up = gate_up.chunk(2, 1)
            between = up * (
                functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
            )
        outputs = outputs.index_add(0, tokens, linear("down_proj", between, expert) * weights[tokens, places, None])
    return outputs


class ByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx, experts, chosen, inputs, weights, *trained):
        ctx.experts, ctx.tape = experts, Tape()
        return experts.taped_forward(inputs, chosen, weights.float(), ctx.tape)

    @staticmethod
    def backward(ctx, grad):
        grads = ctx.experts.taped_backward(grad.contiguous(), ctx.tape)
        assert not ctx.tape.saved
        return None, None, *grads, *(ctx.tape.own_grads[each] for each in trained_in(ctx.experts).values())


def trained_in(experts):
    return {name: each for name, each in experts.named_parameters() if each.requires_grad and name != "down_proj_bias"}


def check(route, tokens, count, top_k, hidden, spec, rank):
    experts, chosen = built(route, count, hidden, spec, rank), choices(tokens, count, top_k, route.device)
    trained = trained_in(experts)

    def reference(inputs, weights, *values):
        frozen = {name: each.detach().to(inputs) for name, each in experts.named_parameters()}
        return plain_loop(experts, chosen, inputs, weights, frozen | dict(zip(trained, values, strict=True)))

    inputs = route.normal(tokens, hidden, seed=50), route.normal(tokens, top_k, seed=51)
    route.check(lambda *each: ByHand.apply(experts, chosen, *each), reference, *inputs, *trained.values())


@pytest.mark.parametrize(
    ("tokens", "top_k", "hidden", "spec", "rank"),
    [
        (7, 3, 40, ExpertsSpec(24), 0),
        (150, 2, 136, ExpertsSpec(72, "gelu_tanh"), 0),
        (150, 2, 72, ExpertsSpec(136, CLAMPED, bias=True, is_transposed=True), 0),
        (150, 3, 72, ExpertsSpec(66, CLAMPED, bias=True, is_transposed=True), 5),
        (1, 4, 24, ExpertsSpec(1030), 40),
        (260, 1, 1024, ExpertsSpec(136), 16),
    ],
)
def test_the_experts_equal_a_plain_loop(route, tokens, top_k, hidden, spec, rank):
    check(route, tokens, 5, top_k, hidden, spec, rank)


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["ampere", "hopper"], indirect=True)
@pytest.mark.parametrize("rank", [0, 8, 16])
@pytest.mark.parametrize(
    ("count", "top_k", "hidden", "spec"),
    [
        (128, 8, 2048, ExpertsSpec(768)),
        (128, 8, 2816, ExpertsSpec(704, "gelu_tanh")),
        (32, 4, 2880, ExpertsSpec(2880, ClampedGate(1.702, 7.0), bias=True, is_transposed=True)),
    ],
    ids=["qwen3", "gemma4", "gpt-oss"],
)
def test_published_sizes_err_at_most_twice_as_much_as_eager_bf16(route, count, top_k, hidden, spec, rank):
    check(route, 2048, count // 4, top_k, hidden, spec, rank)  # fewer experts, with as many rows each as in a step


@pytest.mark.parametrize("is_stale", [True, False])
def test_an_expert_with_no_token_gets_no_gradient(route, is_stale):
    experts, tape = built(route, 4, 24, ExpertsSpec(16)), Tape()
    linears = experts.gate_up_proj, experts.down_proj
    sums = [torch.full_like(each.weight, 7, dtype=torch.float32) for each in linears]
    for linear, grad_sum in zip(linears, sums, strict=True):
        attach_accumulator(linear.weight, Accumulator(grad_sum))
    inputs, weights = route.normal(9, 24, seed=0), route.normal(9, 2, seed=1).float()
    with torch.no_grad():
        outputs = experts.taped_forward(inputs, choices(9, 4, 2, route.device), weights, tape)
        tape.stale = set(linears) if is_stale else set()
        experts.taped_backward(outputs, tape)
    for grad_sum in sums:
        assert (grad_sum[1] == (0 if is_stale else 7)).all()
        assert (grad_sum[0] != grad_sum[1]).all()
        assert abs(grad_sum[0].mean() - grad_sum[1].mean()) < 1


@pytest.mark.parametrize("tokens", [3, 140])
def test_only_the_chosen_experts_are_read(route, tokens):
    chosen, right = choices(tokens, 6, 2, route.device), route.normal(6, 24, 40, seed=0)
    right[[each for each in range(6) if each not in chosen]] = torch.nan
    result = grouped_matmul(route.normal(tokens, 24, seed=1), right, Groups.of(chosen, 6), from_tokens=True)
    assert result.isfinite().all()


@pytest.mark.parametrize("tokens", [3, 140])
def test_in_fp8_a_matmul_is_exact_on_the_rounded_values(route, tokens):
    chosen = choices(tokens, 5, 2, route.device)
    weights = route.normal(5, 80, 48, seed=0) * torch.logspace(-3, 3, 5).to(route.device, route.dtype)[:, None, None]
    (right, expert_scales), left = fp8.quantised_experts(weights), fp8.quantised(route.normal(tokens, 48, seed=1))
    rounded = right.double() * expert_scales[:, None, None]
    assert max(map(oracle.error, rounded, weights)) < 0.03
    groups, scales = Groups.of(chosen, 5), Fp8Scales(left.scales, expert_scales, route.dtype)
    result = grouped_matmul(left.values, right.mT, groups, from_tokens=True, to_tokens=True, fp8_scales=scales)
    expected = torch.einsum("td,tkcd->tc", left.values.double() * left.scales[:, None], rounded[chosen])
    assert oracle.error(result, expected) < max(torch.finfo(route.dtype).eps, 1e-5)


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_fp8_experts_stay_close_in_both_passes(route, rank, is_transposed):
    def results(in_fp8):
        experts, tape = built(route, 4, 48, ExpertsSpec(32, is_transposed=is_transposed), rank), Tape()
        for linear in (experts.gate_up_proj, experts.down_proj) if in_fp8 else ():
            linear.use_fp8()
        inputs, weights = route.normal(20, 48, seed=50), route.normal(20, 2, seed=51).float()
        with torch.no_grad():
            outputs = experts.taped_forward(inputs, choices(20, 4, 2, route.device), weights, tape)
            return outputs, *experts.taped_backward(inputs, tape), *tape.own_grads.values()

    errors = [oracle.error(*pair) for pair in zip(results(True), results(False), strict=True)]
    assert 0.005 < min(errors) <= max(errors) < 0.12  # FP8 keeps three bits


@pytest.mark.parametrize("form", ["nf4", "mxfp4"])
def test_dequantising_a_few_experts_at_a_time_changes_nothing(route, form, monkeypatch):
    def results():
        experts, tape = built(route, 6, 64, ExpertsSpec(32, CLAMPED, bias=True, is_transposed=True), 3), Tape()
        generator = torch.Generator().manual_seed(0)
        for linear in (experts.gate_up_proj, experts.down_proj):
            values, scales = (each.shape for each in mxfp4.outlines(6, linear.outputs, linear.inputs))
            packed = (
                torch.randint(256, values, generator=generator),
                torch.randint(120, 124, scales, generator=generator),
            )
            if form == "nf4":
                linear.quantise()
            else:
                linear.hold_mxfp4(*(each.to(route.device, torch.uint8) for each in packed))
        inputs, weights = route.normal(9, 64, seed=50), route.normal(9, 3, seed=51).float()
        with torch.no_grad():
            outputs = experts.taped_forward(inputs, choices(9, 6, 3, route.device), weights, tape)
            return outputs, *experts.taped_backward(inputs, tape), *tape.own_grads.values()

    whole = results()
    monkeypatch.setattr(grouped_linear, "_DEQUANTISED_AT_ONCE", 2 * 64 * 64)
    assert all(map(torch.equal, results(), whole))


@settings(max_examples=25)
@given(st.integers(1, 40), st.integers(1, 300), st.integers(1, 8), st.randoms(use_true_random=False))
def test_groups_hold_each_choice_once_under_its_expert_in_token_order(tokens, experts, top_k, random):
    chosen = torch.tensor([random.sample(range(experts), min(top_k, experts)) for _ in range(tokens)])
    groups = Groups.of(chosen, experts)
    found = {expert: groups.gathered(torch.arange(tokens))[rows].tolist() for expert, rows in groups.spans()}
    assert found == {each: torch.where(chosen == each)[0].tolist() for each in chosen.unique().tolist()}
