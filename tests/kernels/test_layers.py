import pytest
import torch
from torch.nn import functional
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from packtrain.kernels.embedding import embed
from tests.support import by_hand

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
    route.check(lambda *inputs: by_hand.norm(*inputs, EPS, offset), reference, *inputs)


@pytest.mark.parametrize("width", [33, 1536])
@pytest.mark.parametrize(("activation", "stock"), [("silu", "silu"), ("gelu_tanh", "gelu_pytorch_tanh")])
def test_the_gated_activation_equals_eager(route, width, activation, stock):
    def reference(gate_up):
        return ACT2FN[stock](gate_up[:, :width]) * gate_up[:, width:]

    gate_up = route.normal(9, 2 * width, seed=0, scale=3)
    gate_up[0, :2] = torch.tensor([-200.0, 50.0])
    route.check(lambda gate_up: by_hand.gate(gate_up, activation), reference, gate_up)


@pytest.mark.parametrize(("heads", "key_heads", "head_dim", "offset"), [(9, 3, 64, 0.0), (4, 1, 24, 1.0)])
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("apart", [False, True])
def test_rotation_equals_transformers(route, heads, key_heads, head_dim, offset, normed, apart):
    angles = route.normal(41, head_dim // 2, seed=3, scale=9).float()

    def reference(qkv, query_gain, key_gain):
        queries, keys, values = qkv.split([heads, key_heads, key_heads], 1)
        if normed:
            queries, keys = eager_norm(queries, query_gain, offset), eager_norm(keys, key_gain, offset)
        cos, sin = (each.repeat(1, 2).to(qkv.dtype) for each in (angles.cos(), angles.sin()))
        return *apply_rotary_pos_emb(queries, keys, cos, sin), values

    def ours(qkv, *gains):
        return by_hand.rotated(qkv, torch.cat([angles.cos(), angles.sin()], 1), heads, *gains, EPS, offset, apart=apart)

    gains = route.normal(2, head_dim, seed=1) if normed else (None, None)
    route.check(ours, reference, route.normal(41, heads + 2 * key_heads, head_dim, seed=0), *gains)


def test_embedding_gives_the_padding_row_no_gradient(route):
    tokens = torch.tensor([4, 2, 4, 0, 2, 6], device=route.device)
    weight = route.normal(7, 8, seed=0)
    route.check(lambda w: embed(tokens, w, 2), lambda w: functional.embedding(tokens, w, padding_idx=2), weight)
