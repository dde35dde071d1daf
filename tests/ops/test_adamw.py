import pytest
import torch

from packtrain.ops.adamw import Coefficients, State, TensorSlice, adamw, reference_adamw
from tests.support.oracle import error
from tests.support.routes import ON_GPU


def memory_config(route, sizes, dtype, *, master=False, value=None):
    starts = [sum(sizes[:index]) for index in range(len(sizes))]
    weights = [route.normal(size, seed=size).to(dtype) for size in sizes]
    if value is not None:
        weights = [each.fill_(value) for each in weights]
    slices = [
        TensorSlice(f"w{i}", w, start, 0, i == 0) for i, (w, start) in enumerate(zip(weights, starts, strict=True))
    ]
    flat = torch.zeros(sum(sizes), device=route.device)
    moments = [torch.zeros_like(flat, dtype=torch.float32 if master else dtype) for _ in range(2)]
    return slices, State(flat, *moments, torch.cat(weights).float() if master else None)


def coefficients(step, rate, decay=0.0, scale=1.0):
    corrections = rate / (1 - 0.9**step), (1 - 0.999**step) ** -0.5
    return Coefficients(
        torch.tensor(scale, device="cuda" if ON_GPU else "cpu"),
        0.1,
        0.001,
        *corrections,
        1e-8,
        rate * decay,
        step * 7919,
    )


@pytest.mark.parametrize("sizes", [(4104, 16), (2051, 3, 1)])
@pytest.mark.parametrize("master", [False, True])
def test_fp32_state_equals_torch_adamw(route, sizes, master):
    slices, state = memory_config(route, sizes, torch.bfloat16 if master else torch.float32, master=master)
    before = torch.cat([tensor_slice.weights for tensor_slice in slices]).double()
    theirs = [tensor_slice.weights.double().requires_grad_() for tensor_slice in slices]
    optimizer = torch.optim.AdamW(
        [{"params": theirs[:1], "weight_decay": 0.1}, {"params": theirs[1:], "weight_decay": 0}], 0.01
    )
    update = adamw(slices, state)
    for step in range(1, 5):
        state.gradient.copy_(route.normal(sum(sizes), seed=step))
        for tensor_slice, parameter in zip(slices, theirs, strict=True):
            parameter.grad = tensor_slice.view(state.gradient).double() * 0.25
        optimizer.step()
        update(coefficients(step, 0.01, decay=0.1, scale=0.25))
        assert not state.gradient.any()
    weights = torch.cat([tensor_slice.weights for tensor_slice in slices])
    assert error((state.master if master else weights) - before, torch.cat(theirs) - before) < 1e-4
    assert error(weights, torch.cat(theirs)) < 5e-3


def test_bf16_weights_move_as_fp32_ones_would_at_a_tiny_learning_rate(route):
    slices, state = memory_config(route, (16384,), torch.bfloat16, value=0.02)
    start, update = float(slices[0].weights[0]), adamw(slices, state)
    for step in range(1, 41):
        state.gradient.fill_(0.3)
        update(coefficients(step, 5e-7))  # 1/244 of the gap between two bf16 numbers here
    assert start - slices[0].weights.double().mean().item() == pytest.approx(40 * 5e-7, rel=0.06)


def test_the_second_moment_decays_in_bf16(route):
    slices, state = memory_config(route, (4096,), torch.bfloat16)
    state.exp_avg_sq.fill_(1.5)
    update = adamw(slices, state)
    for step in range(1, 41):
        update(coefficients(step, 0.0))
    assert 1.5 - state.exp_avg_sq.double().mean().item() == pytest.approx(1.5 * (1 - 0.999**40), rel=0.03)


def test_rounding_noise_follows_the_name_and_index_however_the_tensor_is_cut(route):
    (whole,), whole_state = memory_config(route, (6000,), torch.bfloat16)
    _, state = memory_config(route, (6000,), torch.bfloat16)
    weights = whole.weights.clone()
    parts = [TensorSlice("w0", weights[a:b], a, a, True) for a, b in ((0, 2500), (2500, 2500), (2500, 6000))]
    for each in (whole_state, state):
        each.gradient.copy_(route.normal(6000, seed=1))
    reference_adamw([whole], whole_state, coefficients(1, 1e-3, decay=0.1))
    adamw(parts, state)(coefficients(1, 1e-3, decay=0.1))
    for ours, theirs in zip((weights, *state[1:3]), (whole.weights, *whole_state[1:3]), strict=True):
        assert (ours != theirs).sum() <= (0 if route.name == "reference" else 3)  # fp32 can differ in its last bit


def test_a_scale_of_nan_only_clears_the_gradient(route):
    slices, state = memory_config(route, (4104, 16), route.dtype)
    before = [each.clone() for each in (slices[0].weights, state.exp_avg, state.exp_avg_sq)]
    state.gradient.fill_(torch.inf)
    adamw(slices, state)(coefficients(1, 0.01, decay=0.1, scale=torch.nan))
    assert all(map(torch.equal, before, (slices[0].weights, state.exp_avg, state.exp_avg_sq)))
    assert not state.gradient.any()
