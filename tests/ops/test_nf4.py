import pytest
import torch

from packtrain.ops import nf4
from packtrain.ops.grouped import Groups
from tests.support.adapters import in_4_bits


@pytest.mark.parametrize("shape", [(3, 10), (72, 48), (130, 320)])
def test_it_equals_bitsandbytes_bit_for_bit(route, shape):
    weight = route.normal(*shape, seed=0) * route.normal(shape[0], 1, seed=1)
    out = weight.new_full((shape[0] + 1, shape[1]), 7)
    nf4.dequantise(nf4.quantised(weight[None]), out[None, :-1])
    assert (out[:-1] - weight).norm() < 0.15 * weight.norm()
    assert torch.equal(out[:-1], in_4_bits(weight))
    assert (out[-1] == 7).all()


@pytest.mark.parametrize("shape", [(10, 3), (130, 258)])
def test_of_a_stack_only_the_experts_with_rows_are_filled(route, shape):
    stack = (route.normal(4, *shape, seed=0) * route.normal(4, 1, 1, seed=1)).mT
    out = stack.new_full(stack.shape, 7)
    nf4.dequantise(nf4.quantised(stack), out, Groups.of(torch.tensor([[3, 1]], device=route.device), 4))
    assert all(torch.equal(out[expert], in_4_bits(stack[expert])) for expert in (1, 3))
    assert (out[::2] == 7).all()


def test_a_weight_takes_4_13_bits():
    stack = torch.randn(4, 256, 512)
    assert 8 * sum(each.nbytes for each in nf4.quantised(stack)) / stack.numel() < 4.15


@pytest.mark.gpu
def test_a_stack_may_have_more_than_2_to_the_31_weights():
    stack = torch.randn(1, 4096, 4096, dtype=torch.bfloat16, device="cuda").expand(260, -1, -1)
    out = stack.new_empty(stack.shape)
    nf4.dequantise(nf4.quantised(stack), out, Groups.of(torch.tensor([[259]], device="cuda"), 260))
    assert torch.equal(out[-1], in_4_bits(stack[0]))
