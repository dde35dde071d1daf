import pytest
import torch

from packtrain.kernels import backend
from packtrain.kernels.attention.contract import Heads, Scoring
from packtrain.kernels.attention.paged import PAGE, Paged, store
from tests.support.oracle import error

POSITIONS = [0, 1, 15, 16, 64, 65, 200]


def dense(query, keys, values, scoring):
    keys, values = (each[-(scoring.window or 999) :].double() for each in (keys, values))
    keys, values = (each.repeat_interleave(len(query) // each.shape[1], 1) for each in (keys, values))
    scores = torch.einsum("hd,khd->hk", query.double(), keys) * scoring.scale
    if scoring.softcap:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    return torch.einsum("hk,khd->hd", scores.softmax(1), values)


@pytest.mark.parametrize(
    ("heads", "key_heads", "head_dim", "scoring", "multiprocessors"),
    [
        (4, 2, 128, Scoring(0.1), 1),
        (9, 3, 64, Scoring(0.2), 132),
        (2, 2, 24, Scoring(0.3, 70), 14),
        (20, 1, 256, Scoring(0.2, 1, 3.0), 1),
        (4, 1, 96, Scoring(0.2, None, 3.0), 7),
    ],
)
def test_equals_dense_attention_and_stores_the_token(
    route, monkeypatch, heads, key_heads, head_dim, scoring, multiprocessors
):
    monkeypatch.setattr(backend, "card", lambda device: backend.Card(9, multiprocessors))
    table = torch.randperm(7 * 13, generator=torch.Generator().manual_seed(0)).view(7, 13).to(route.device)
    rows = [route.normal(last + 1, heads + 2 * key_heads, head_dim, seed=last) for last in POSITIONS]
    pages = route.normal(7 * 13, 2, key_heads, PAGE, head_dim, seed=1, scale=100)
    expected = pages.clone()
    for numbers, qkv in zip(table, rows, strict=True):
        places = torch.arange(len(qkv), device=route.device)
        store(pages, Heads.within(qkv[:-1], heads), numbers[places[:-1] // PAGE], places[:-1])
        store(expected, Heads.within(qkv, heads), numbers[places // PAGE], places)

    anchor = pages.new_empty(8)
    shift = torch.tensor((pages.data_ptr() - anchor.data_ptr()) // pages.element_size(), device=route.device)
    plan = Paged(pages, anchor, shift, table, torch.tensor(POSITIONS, device=route.device))
    outputs, _ = plan.forward(Heads.within(torch.stack([qkv[-1] for qkv in rows]), heads), scoring)
    assert torch.equal(pages, expected)
    for output, qkv in zip(outputs, rows, strict=True):
        queries, keys, values = Heads.within(qkv, heads)
        assert error(output, dense(queries[-1], keys, values, scoring)) < (5e-3 if pages.itemsize == 2 else 1e-5)
