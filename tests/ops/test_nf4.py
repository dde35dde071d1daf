import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

from packtrain.ops.nf4 import dequantise


@pytest.mark.parametrize("shape", [(3, 10), (72, 48), (130, 320)])
def test_it_equals_bitsandbytes_bit_for_bit(route, shape):
    weight = route.normal(*shape, seed=0) * route.normal(shape[0], 1, seed=1)
    packed, state = quantize_4bit(weight, compress_statistics=True, quant_type="nf4")
    out = weight.new_full((shape[0] + 1, shape[1]), 7)
    dequantise(packed, state, out[:-1])
    assert (out[:-1] - weight).norm() < 0.15 * weight.norm()
    state.shape = 1, weight.numel()  # with AVX-512, bitsandbytes gets only one row right
    assert torch.equal(out[:-1], dequantize_4bit(packed, state).view(shape))
    assert (out[-1] == 7).all()
