import pytest
import torch
from torch.nn import functional
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from packtrain.kernels.accumulate import Accumulator, attach_accumulator
from packtrain.kernels.gated import gated
from packtrain.kernels.linear import Rebuild, embed, linear
from packtrain.kernels.norm import add_rms_norm
from packtrain.kernels.rotary import split_and_rotate
from tests.support.oracle import error

EPS = 1e-2  # large enough to matter


def eager_norm(values, weight, offset):
    return functional.rms_norm(values, weight.shape, eps=EPS) * (weight + offset)


@pytest.mark.parametrize(("width", "offset"), [(50, 1.0), (576, 0.0)])
@pytest.mark.parametrize("with_update", [False, True])
def test_norm_equals_eager(route, width, offset, with_update):
    def reference(stream, update, weight):
        stream = stream + update if with_update else stream * 1
        return stream, eager_norm(stream, weight, offset)

    stream, update = route.normal(2, 77, width, seed=0)
    inputs = stream, update if with_update else None, route.normal(width, seed=1)
    route.check(lambda *inputs: add_rms_norm(*inputs, EPS, offset), reference, *inputs)


@pytest.mark.parametrize("width", [33, 1536])
@pytest.mark.parametrize(("activation", "stock"), [("silu", "silu"), ("gelu_tanh", "gelu_pytorch_tanh")])
def test_the_gated_activation_equals_eager(route, width, activation, stock):
    def reference(gate_up):
        return ACT2FN[stock](gate_up[:, :width]) * gate_up[:, width:]

    gate_up = route.normal(9, 2 * width, seed=0, scale=3)
    gate_up[0, :2] = torch.tensor([-200.0, 50.0])
    route.check(lambda gate_up: gated(gate_up, activation), reference, gate_up)


@pytest.mark.parametrize(("heads", "key_heads", "head_dim", "offset"), [(9, 3, 64, 0.0), (4, 1, 24, 1.0)])
@pytest.mark.parametrize("normed", [False, True])
def test_rotation_equals_transformers(route, heads, key_heads, head_dim, offset, normed):
    angles = route.normal(41, head_dim // 2, seed=3, scale=9).float()

    def reference(qkv, query_gain, key_gain):
        queries, keys, values = qkv.split([heads, key_heads, key_heads], 1)
        if normed:
            queries, keys = eager_norm(queries, query_gain, offset), eager_norm(keys, key_gain, offset)
        cos, sin = (each.repeat(1, 2).to(qkv.dtype) for each in (angles.cos(), angles.sin()))
        return *apply_rotary_pos_emb(queries, keys, cos, sin), values

    def ours(qkv, *gains):
        return split_and_rotate(qkv, torch.cat([angles.cos(), angles.sin()], 1), heads, *gains, EPS, offset)

    gains = route.normal(2, head_dim, seed=1) if normed else (None, None)
    route.check(ours, reference, route.normal(41, heads + 2 * key_heads, head_dim, seed=0), *gains)


def test_a_rebuilt_input_gives_the_same_gradients_and_is_not_kept(route):
    kept = []

    def ours(gate_up, weight, bias):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
            return linear(gated(gate_up.detach()), weight, bias, Rebuild(gated, (gate_up,))) + 0 * gate_up.sum()

    def reference(gate_up, weight, bias):
        gate, up = gate_up.detach().chunk(2, 1)
        return functional.linear(functional.silu(gate) * up, weight, bias) + 0 * gate_up.sum()

    route.check(ours, reference, route.normal(19, 66, seed=0), route.normal(24, 33, seed=1), route.normal(24, seed=2))
    assert (19, 66) in kept
    assert (19, 33) not in kept


def test_embedding_gives_the_padding_row_no_gradient(route):
    tokens = torch.tensor([4, 2, 4, 0, 2, 6], device=route.device)
    weight = route.normal(7, 8, seed=0)
    route.check(lambda w: embed(tokens, w, 2), lambda w: functional.embedding(tokens, w, padding_idx=2), weight)


def test_sums_over_many_micro_batches_do_not_drift(route):
    weight = route.normal(16, 16, seed=0).bfloat16().requires_grad_()
    total = torch.zeros(16, 16, device=route.device)
    attach_accumulator(weight, Accumulator(total))
    inputs = route.normal(600, 8, 16, seed=1).abs().bfloat16()  # all of one sign, so bf16 would stall
    for some in inputs:
        linear(some, weight).backward(some)
    rows = inputs.flatten(0, 1).double()
    assert weight.grad is None
    assert error(total, rows.T @ rows) < 1e-5
