import pytest
import torch

from packtrain.batch import Layout, Segment
from packtrain.ops import backend
from packtrain.ops.attention import bidirectional, tree
from packtrain.ops.attention.contract import QKV

LENGTHS = [1, 150, 7, 64, 6]


@pytest.mark.parametrize("route", ["reference", "ampere", "hopper"], indirect=True)
@pytest.mark.parametrize(("reach", "tall_from"), [(None, 1024), (None, 0), (5, 1024), (64, 1024)])
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_a_query_sees_its_own_document_on_both_sides(route, monkeypatch, reach, tall_from, kv_heads):
    monkeypatch.setattr(tree, "_TALL_FROM_KEYS", tall_from)
    monkeypatch.setattr(bidirectional, "_QUERY_BLOCK", 32)
    documents = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS))
    rows = torch.arange(len(documents))
    visible = (documents[:, None] == documents) & ((rows[:, None] - rows).abs() <= (reach or 999))

    def dense(queries, keys, values):
        keys, values = (each.repeat_interleave(4 // kv_heads, 1) for each in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * 0.3
        shares = scores.masked_fill(~visible.to(route.device), -torch.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", shares, values)

    def ours(*heads):
        packing = bidirectional.Packing.of(LENGTHS, heads[0].device, rounds=kv_heads == 2)
        packing = packing.with_tree(Layout(tuple(Segment(-1, 0, each) for each in LENGTHS)), heads[0])
        return bidirectional.bidirectional_attention(QKV(*heads), packing, 0.3, reach)

    route.check(ours, dense, *(route.normal(len(rows), n, 32, seed=i) for i, n in enumerate((4, kv_heads, kv_heads))))


def test_the_flash_kernel_takes_our_arguments_and_has_a_backward_pass(monkeypatch):
    """The meta device has no values, so it also shows that the host reads none."""
    monkeypatch.setattr(backend, "has_fast_path", lambda *_: True)
    heads = [torch.empty(sum(LENGTHS), 4, 32, dtype=torch.bfloat16, device="meta", requires_grad=True) for _ in "qkv"]
    outputs = bidirectional.bidirectional_attention(
        QKV(*heads), bidirectional.Packing.of(LENGTHS, torch.device("meta")), 0.3, 5
    )
    assert outputs.shape == heads[0].shape
    assert "FlashAttention" in outputs.grad_fn.name()
