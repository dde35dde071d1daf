"""The public functions' arguments."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from packtrain import UsageError, linear_cross_entropy, token_logprobs
from tests.support.oracle import error


def problem(shape=(2, 7), dtype=torch.float64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    hidden, weight, bias = (torch.randn(size, generator=generator).to(dtype) for size in ((*shape, 8), (23, 8), (23,)))
    return hidden.requires_grad_(), weight.requires_grad_(), torch.randint(23, shape, generator=generator), bias


@given(
    leading=st.lists(st.integers(1, 3), max_size=2),
    shift=st.sampled_from([False, True, 2]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    ignore_index=st.sampled_from([-100, 5]),
    softcap=st.sampled_from([None, 3]),
    seed=st.integers(0, 99),
)
def test_equals_torch_cross_entropy(leading, shift, reduction, ignore_index, softcap, seed):
    hidden, weight, targets, bias = problem((*leading, 7), seed=seed)
    targets[..., seed % 6], targets[..., 6] = ignore_index, 9
    inputs = hidden, weight, bias.requires_grad_()
    logits = hidden[..., : 7 - shift, :] @ weight.T + bias
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    shifted = targets[..., int(shift) :]
    expected = functional.cross_entropy(
        logits.flatten(0, -2), shifted.flatten(), ignore_index=ignore_index, reduction=reduction
    )
    expected = expected.view(shifted.shape) if reduction == "none" else expected
    actual = linear_cross_entropy(hidden, weight, targets, bias, ignore_index, softcap, reduction, shift)
    assert error(actual, expected) < 1e-12
    gradients = [torch.autograd.grad(each.square().sum(), inputs) for each in (actual, expected)]
    assert max(map(error, *gradients)) < 1e-12


def test_tuning_arguments_change_nothing():
    hidden, weight, targets, _ = problem()
    fused = linear_cross_entropy(
        e=hidden,
        c=weight,
        targets=targets,
        impl="cce_kahan_full_c",
        filter_eps=0.5,
        accum_e_fp32=True,
        return_lse=False,
    )
    assert fused == linear_cross_entropy(hidden, weight, targets)


@pytest.mark.parametrize("argument", [{"return_lse": True}, {"reducton": "sum"}])
def test_other_arguments_are_refused(argument):
    with pytest.raises(TypeError, match=next(iter(argument))):
        linear_cross_entropy(*problem()[:3], **argument)


def test_ignored_positions_are_zero_and_entropy_is_differentiable():
    hidden, weight, targets, bias = problem((2, 3))
    targets[0, 1] = -100
    logprobs, entropy = token_logprobs(hidden, weight, targets, bias, temperature=0.7)
    distribution = torch.distributions.Categorical(logits=(hidden @ weight.T + bias) / 0.7)
    assert error(logprobs, distribution.log_prob(targets.clamp(min=0)) * (targets >= 0)) < 1e-12
    assert error(entropy, distribution.entropy() * (targets >= 0)) < 1e-12
    assert torch.autograd.gradcheck(
        lambda *inputs: tuple(token_logprobs(*inputs, targets, temperature=0.7)), (hidden, weight), fast_mode=True
    )


@pytest.mark.parametrize("function", [linear_cross_entropy, token_logprobs])
@pytest.mark.parametrize("target", [23, -1, 2**32 + 1])
def test_a_target_outside_the_vocabulary_is_an_error(function, target):
    hidden, weight, targets, _ = problem()
    targets[1, 2] = target
    with pytest.raises(UsageError, match=f"Target {target} is outside the vocabulary of 23"):
        function(hidden, weight, targets)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": torch.zeros(2, 6, dtype=torch.int64)}, "Expected hidden states"),
        ({"targets": torch.zeros(2, 7)}, "integer"),
        ({"bias": -100}, "bias must be a tensor"),
        ({"reduction": "avg"}, "reduction"),
        ({"shift": 8}, "shift"),
        ({"softcap": 0}, "softcap"),
        ({"scratch_bytes": 400}, "scratch_bytes"),
        ({"scratch_bytes": 4e8}, "scratch_bytes"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(UsageError, match=message):
        linear_cross_entropy(**dict(zip(("e", "c", "targets"), problem(), strict=False)) | change)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_types_get_an_fp32_loss_and_gradients_of_their_own_type(dtype):
    hidden, weight, targets, _ = problem((40,), dtype)
    loss = linear_cross_entropy(hidden * 4, weight, targets)
    expected = functional.cross_entropy((hidden * 4).double() @ weight.double().T, targets)
    assert loss.dtype == torch.float32
    assert error(loss, expected) < 1e-6
    assert max(map(error, *(torch.autograd.grad(each, (hidden, weight)) for each in (loss, expected)))) < 1e-2


def test_autocast_rounds_the_inputs_and_nothing_else():
    hidden, weight, targets, _ = problem((40,), torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        loss = linear_cross_entropy(hidden, weight, targets)
        loss.backward()
    assert loss == linear_cross_entropy(hidden.bfloat16(), weight.bfloat16(), targets)
    assert weight.grad.dtype == torch.float32


def test_a_second_backward_pass_gives_the_same_gradient():
    hidden, weight, targets, _ = problem()
    loss = 3 * linear_cross_entropy(hidden, weight, targets)
    first, second = (torch.autograd.grad(loss, weight, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
