import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from packtrain.ops.divergence import Teacher, divergence_loss
from packtrain.ops.head import Head
from packtrain.ops.tiles import Logits
from tests.support import oracle


def plain_divergences(ours, theirs, beta):
    student, teacher = Categorical(logits=ours), Categorical(logits=theirs)
    if beta in (0, 1):
        return kl_divergence(student, teacher) if beta else kl_divergence(teacher, student)
    mixture = Categorical(beta * teacher.probs + (1 - beta) * student.probs)
    return beta * kl_divergence(teacher, mixture) + (1 - beta) * kl_divergence(student, mixture)


def transformed(raw, softcap, temperature):
    raw = raw.to(torch.promote_types(raw.dtype, torch.float32))
    return (raw if softcap is None else softcap * (raw / softcap).tanh()) / temperature


@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize(
    ("sizes", "softcaps", "temperature", "scratch_bytes"),
    [
        ((331, 331), (None, None), 1.0, None),
        ((4200, 4133), (6.0, None), 0.7, 130_000),
        ((70, 96), (None, 4.0), 2.0, 1),
        pytest.param((151_936, 151_936), (None, None), 1.0, None, marks=pytest.mark.gpu),
    ],
)
def test_the_divergence_and_its_gradients_equal_those_of_whole_logits(
    route, beta, sizes, softcaps, temperature, scratch_bytes
):
    rows, common = 5, min(sizes)
    their_hidden, their_weight = route.normal(rows, 40, seed=0), route.normal(sizes[1], 40, seed=1, scale=0.5)
    row_weights = route.normal(rows, seed=2).float()

    def ours(hidden, weight, bias):
        head = Head(Logits(weight, bias, softcaps[0], temperature), scratch_bytes=scratch_bytes)
        teacher = Teacher(their_hidden, Logits(their_weight, None, softcaps[1], temperature), beta)
        return divergence_loss(head, hidden, teacher, lambda values, span: values @ row_weights[span])[0]

    def reference(hidden, weight, bias):
        raw = hidden @ weight[:common].T + bias[:common], their_hidden.to(hidden) @ their_weight[:common].to(hidden).T
        values = plain_divergences(*(transformed(*each, temperature) for each in zip(raw, softcaps, strict=True)), beta)
        return values @ row_weights.to(values)

    inputs = (
        route.normal(rows, 24, seed=3),
        route.normal(sizes[0], 24, seed=4, scale=0.5),
        route.normal(sizes[0], seed=5),
    )
    route.check(ours, reference, *inputs)


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_logits_far_apart_or_all_very_negative_stay_accurate(route, beta):
    """The first row's models agree on all but a shift, and the second's are certain of different tokens."""
    ours, theirs = torch.tensor([[-4096.0, -4064, -4096], [256, 0, 0]]), torch.tensor([[0.0, 32, 0], [0, 256, 0]])
    identity = torch.eye(2, 16).to(route.device, route.dtype)
    student, teacher = (Logits((each.T @ torch.eye(2, 16)).to(identity)) for each in (ours, theirs))
    hidden = identity.clone().requires_grad_()
    total, values = divergence_loss(Head(student), hidden, Teacher(identity, teacher, beta), lambda each, _: each.sum())
    assert abs(values[0]) < 1e-6
    assert oracle.error(values[1], 0.693147 if beta == 0.5 else 256) < 1e-5
    assert torch.autograd.grad(total, hidden)[0].isfinite().all()
