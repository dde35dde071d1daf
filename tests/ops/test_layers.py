import pytest
import torch
from torch.nn import functional
from transformers.activations import ACT2FN
from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb

from packtrain.ops.embedding import embed
from packtrain.ops.gate import apply_gate
from packtrain.ops.rotary import HeadNorm, norm_and_rotate
from tests.support import by_hand
from tests.support.routes import ON_GPU

EPS = 1e-2  # large enough to matter
TOKENS = 16_384 if ON_GPU else 37  # of the strided heads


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
@pytest.mark.parametrize(("activation", "hf_name"), [("silu", "silu"), ("gelu_tanh", "gelu_pytorch_tanh")])
def test_the_gated_activation_equals_eager(route, width, activation, hf_name):
    def reference(gate_up):
        return ACT2FN[hf_name](gate_up[:, :width]) * gate_up[:, width:]

    gate_up = route.normal(9, 2 * width, seed=0, scale=3)
    gate_up[0, :2] = torch.tensor([-200.0, 50.0])
    route.check(lambda gate_up: by_hand.gate(gate_up, activation), reference, gate_up)


@pytest.mark.parametrize(
    ("heads", "num_kv_heads", "head_dim", "turned", "offset"),
    [(9, 3, 64, 64, 0.0), (4, 1, 24, 24, 1.0), (3, 1, 128, 96, 0.0), (2, 2, 24, 6, 1.0)],
)
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("apart", [False, True])
def test_rotation_equals_transformers(route, heads, num_kv_heads, head_dim, turned, offset, normed, apart):
    angles = route.normal(41, turned // 2, seed=3, scale=9).float()

    def reference(qkv, query_gain, key_gain):
        queries, keys, values = qkv.split([heads, num_kv_heads, num_kv_heads], 1)
        if normed:
            queries, keys = eager_norm(queries, query_gain, offset), eager_norm(keys, key_gain, offset)
        cos, sin = (each.repeat(1, 2).to(qkv.dtype) for each in (angles.cos(), angles.sin()))
        return *apply_rotary_pos_emb(queries, keys, cos, sin), values

    def ours(qkv, *gains):
        return by_hand.rotated(qkv, torch.cat([angles.cos(), angles.sin()], 1), heads, *gains, EPS, offset, apart=apart)

    gains = route.normal(2, head_dim, seed=1) if normed else (None, None)
    route.check(ours, reference, route.normal(41, heads + 2 * num_kv_heads, head_dim, seed=0), *gains)


def test_embedding_gives_the_padding_row_no_gradient(route):
    tokens = torch.tensor([4, 2, 4, 0, 2, 6], device=route.device)
    weight = route.normal(7, 8, seed=0)
    route.check(lambda w: embed(tokens, w, 2), lambda w: functional.embedding(tokens, w, padding_idx=2), weight)


@pytest.mark.parametrize(("heads", "head_dim", "turned"), [(3, 256, 64), (5, 24, 24), (1, 512, 512), (2, 20, 0)])
@pytest.mark.parametrize("norm", ["weighted", "weightless", None])
def test_the_norm_and_rotation_of_strided_heads_equal_transformers(route, heads, head_dim, turned, norm):
    angles = route.normal(TOKENS, turned // 2, seed=3, scale=9).float()

    def reference(interleaved, weight):
        values = interleaved[:, :heads, 0]
        if norm is not None:
            values = functional.rms_norm(values, [head_dim], eps=EPS) * (1 if weight is None else weight + 1)
        cos, sin = (each.repeat(1, 2).to(values.dtype) for each in (angles.cos(), angles.sin()))
        return apply_rotary_pos_emb(values, values, cos, sin)[0]

    def ours(interleaved, weight):
        rotation = torch.cat([angles.cos(), angles.sin()], 1) if turned else None
        settings = norm and HeadNorm(weight, EPS, 0.0 if weight is None else 1.0)
        return norm_and_rotate(interleaved[:, :heads, 0], settings, rotation)

    weight = route.normal(head_dim, seed=1) if norm == "weighted" else None
    route.check(ours, reference, route.normal(TOKENS, heads + 1, 2, head_dim, seed=0), weight)


@pytest.mark.parametrize(("heads", "width"), [(3, 256), (1, 21)])
@pytest.mark.parametrize(
    ("activation", "hf_name"), [("sigmoid",) * 2, ("silu",) * 2, ("gelu_tanh", "gelu_pytorch_tanh")]
)
def test_a_strided_gate_equals_eager(route, heads, width, activation, hf_name):
    values = route.normal(TOKENS, heads + 1, width, seed=0)
    interleaved = route.normal(TOKENS, heads, 2, width, seed=1, scale=3)
    interleaved[0, 0, 1, :2] = torch.tensor([-200.0, 50.0])
    route.check(
        lambda values, interleaved: apply_gate(values[:, 1:], interleaved[:, :, 1], activation),
        lambda values, interleaved: values[:, 1:] * ACT2FN[hf_name](interleaved[:, :, 1]),
        values,
        interleaved,
    )
