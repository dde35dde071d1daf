import pytest
import torch

from packtrain.ops.sinks import add_sinks_grad, apply_sinks_
from tests.support.oracle import error

# Far beyond the range of exp in fp32, on both sides
SINKS = [-torch.inf, -1e4, -20.0, -1.5, 0.0, 2.0, 6.0, 20.0, 1e4]


@pytest.mark.parametrize(("tokens", "head_dim"), [(1, 64), (150, 64), (131, 24), (9, 512)])
@pytest.mark.parametrize("by_head", [False, True], ids=["as ragged cuDNN stores it", "as the other kernels do"])
def test_equals_a_softmax_with_one_more_key(route, tokens, head_dim, by_head):
    scores = route.normal(tokens, len(SINKS), 5, seed=0, scale=3).double()
    values = route.normal(5, len(SINKS), head_dim, seed=1).double()
    grad = route.normal(tokens, len(SINKS), head_dim, seed=2)
    sinks = torch.tensor(SINKS).to(grad)
    leaf = sinks.double().requires_grad_()
    joined = torch.cat([scores, leaf[:, None].expand(tokens, -1, 1)], 2)
    expected = torch.einsum("qhk,khd->qhd", joined.softmax(2)[..., :-1], values)
    (expected_grad,) = torch.autograd.grad(expected, leaf, grad.double())

    outputs = torch.einsum("qhk,khd->qhd", scores.softmax(2), values).to(grad).contiguous()
    logsumexp = scores.logsumexp(2).float()
    logsumexp = apply_sinks_(outputs, logsumexp.T.contiguous().T if by_head else logsumexp, sinks)
    grad_sum = torch.zeros(len(SINKS), device=route.device)
    for _ in range(2):
        add_sinks_grad(grad_sum, outputs, logsumexp, sinks, grad)

    tolerance = 1e-5 if grad.dtype == torch.float32 else 5e-3
    for head in range(len(SINKS)):  # one at a time, since their sizes differ by orders of magnitude
        assert error(outputs[:, head], expected[:, head]) < tolerance
        assert error(logsumexp[:, head], joined[:, head].logsumexp(1)) < 1e-6
    assert error(grad_sum, 2 * expected_grad) < 2 * tolerance
    assert torch.equal(grad_sum == 0, expected_grad == 0)


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    outputs = torch.ones(2**19 + 64, 64, 64, dtype=torch.bfloat16, device="cuda")
    sinks, grad_sum = outputs.new_zeros(64), torch.zeros(64, device="cuda")
    logsumexp = apply_sinks_(outputs, grad_sum.new_zeros(64, len(outputs)).T, sinks)
    add_sinks_grad(grad_sum, outputs, logsumexp, sinks, outputs)
    assert outputs.min() == outputs.max() == 0.5
    assert error(grad_sum, [-0.5 * 64 * 0.25 * len(outputs)] * 64) < 1e-5
