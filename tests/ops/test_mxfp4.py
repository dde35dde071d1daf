import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from packtrain.ops import mxfp4
from packtrain.ops.grouped import Groups


@pytest.mark.parametrize(("outputs", "blocks"), [(5, 3), (120, 9)])
def test_the_experts_with_rows_equal_transformers_bit_for_bit(route, outputs, blocks):
    generator = torch.Generator().manual_seed(0)
    values = torch.randint(256, (4, outputs, blocks, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(253, (4, outputs, blocks), dtype=torch.uint8, generator=generator)
    scales[1, 0, :3] = torch.tensor([0, 1, 252])
    out = torch.full((4, outputs, 32 * blocks), 7, dtype=route.dtype, device=route.device)
    groups = Groups.of(torch.tensor([[3, 1]], device=route.device), 4)
    mxfp4.dequantise(values.flatten(1).to(route.device), scales.flatten(1).to(route.device), out, groups)
    expected = convert_moe_packed_tensors(values, scales, dtype=torch.float32).mT
    assert torch.equal(out[1::2].cpu(), expected[1::2].to(route.dtype))
    assert (out[::2] == 7).all()


@pytest.mark.gpu
def test_a_stack_may_have_more_than_2_to_the_31_weights():
    values = torch.randint(256, (260, 4096, 128, 16), dtype=torch.uint8, device="cuda")
    scales = torch.randint(110, 130, values.shape[:-1], dtype=torch.uint8, device="cuda")
    out = torch.empty(260, 4096, 4096, dtype=torch.bfloat16, device="cuda")
    mxfp4.dequantise(values.flatten(1), scales.flatten(1), out, Groups.of(torch.tensor([[259]], device="cuda"), 260))
    assert torch.equal(out[-1:], convert_moe_packed_tensors(values[-1:], scales[-1:]).mT)
