import pytest
import torch

from packtrain.ops import backend
from packtrain.ops.attention.contract import QKV, AttentionParams
from packtrain.ops.attention.paged import PAGE, Paged, store
from tests.support.oracle import error

POSITIONS = [0, 1, 15, 16, 64, 65, 200]


def dense(query, keys, values, params, sinks):
    keys, values = (each[-(params.window or 999) :].double() for each in (keys, values))
    keys, values = (each.repeat_interleave(len(query) // each.shape[1], 1) for each in (keys, values))
    scores = torch.einsum("hd,khd->hk", query.double(), keys) * params.scale
    if params.softcap:
        scores = (scores / params.softcap).tanh() * params.softcap
    shares = scores.softmax(1)
    if sinks is not None:
        shares = shares * (scores.logsumexp(1) - sinks).sigmoid()[:, None]
    return torch.einsum("hk,khd->hd", shares, values)


@pytest.mark.parametrize(
    ("heads", "num_kv_heads", "head_dim", "params", "multiprocessors", "sinks"),
    [
        (4, 2, 128, AttentionParams(0.1), 1, None),
        (9, 3, 64, AttentionParams(0.2), 132, None),
        (2, 2, 24, AttentionParams(0.3, 70), 14, None),
        (20, 1, 256, AttentionParams(0.2, 1, 3.0), 1, None),
        (4, 1, 96, AttentionParams(0.2, None, 3.0), 7, None),
        (8, 1, 512, AttentionParams(0.05), 7, None),
        (6, 2, 64, AttentionParams(0.2, 128), 1, [-1e4, 3.0, 1e4, 0.5, -2.0, 6.0]),
        (6, 2, 64, AttentionParams(0.2), 28, [5.0, -torch.inf, 1.0, 1e4, 3.0, -1.0]),
    ],
)
def test_equals_dense_attention_and_stores_the_token(
    route, monkeypatch, heads, num_kv_heads, head_dim, params, multiprocessors, sinks
):
    monkeypatch.setattr(backend, "gpu_properties", lambda device: backend.GpuProperties(9, multiprocessors))
    table = torch.randperm(7 * 13, generator=torch.Generator().manual_seed(0)).view(7, 13).to(route.device)
    rows = [route.normal(last + 1, heads + 2 * num_kv_heads, head_dim, seed=last) for last in POSITIONS]
    pages = route.normal(7 * 13, 2, num_kv_heads, PAGE, head_dim, seed=1, scale=100)
    expected = pages.clone()
    for numbers, qkv in zip(table, rows, strict=True):
        places = torch.arange(len(qkv), device=route.device)
        store(pages, QKV.within(qkv[:-1], heads), numbers[places[:-1] // PAGE], places[:-1])
        store(expected, QKV.within(qkv, heads), numbers[places // PAGE], places)

    anchor = pages.new_empty(8)
    shift = torch.tensor((pages.data_ptr() - anchor.data_ptr()) // pages.element_size(), device=route.device)
    plan = Paged(pages, anchor, shift, table, torch.tensor(POSITIONS, device=route.device))
    sinks = sinks and torch.tensor(sinks).to(pages)
    outputs, _ = plan.forward(QKV.within(torch.stack([qkv[-1] for qkv in rows]), heads), params, sinks)
    assert torch.equal(pages, expected)
    for output, qkv in zip(outputs, rows, strict=True):
        queries, keys, values = QKV.within(qkv, heads)
        assert error(output, dense(queries[-1], keys, values, params, sinks)) < (5e-3 if pages.itemsize == 2 else 1e-5)
