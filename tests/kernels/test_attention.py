import pytest
import torch

from packtrain import Example
from packtrain.data.packing import Capacity, Tree, collate
from packtrain.kernels import attention
from packtrain.kernels.attention import Scoring
from tests.support import tiny
from tests.support.routes import Route


def visibility(examples, window):
    """From the tokens alone: a row sees another if that one's prefix begins its own."""
    prefixes = {}
    for index, example in enumerate(examples):
        for tokens, _ in example.sequences:
            prefixes |= dict.fromkeys((index, *tokens[: length + 1].tolist()) for length in range(len(tokens)))
    return torch.tensor([[q[: len(k)] == k and len(q) - len(k) < (window or 999) for k in prefixes] for q in prefixes])


CASES = {
    "documents": tiny.documents([1, 150, 7, 64]),
    "single tokens": tiny.documents([1, 1, 1]),
    "trees": [tiny.tree(70, [30, 1, 45]), *tiny.documents([9]), tiny.tree(1, [3, 3])],
    "nested": [Example.of(*((t, [1] * len(t)) for t in ([1, 2, 3, 4], [1, 2, 5, 6], [1, 2, 5, 7], [1, 2], [9, 9])))],
}


def check(route, case, capacity, scoring, *, with_sinks=False, head_dim=32):
    examples = CASES[case]
    batch = collate([Tree(example, 0) for example in examples], capacity).to(torch.device(route.device))
    mask = visibility(examples, scoring.window).to(route.device)
    real = len(mask)

    def dense(queries, keys, values, sinks):
        keys, values = (each[:real].repeat_interleave(3, 1) for each in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", queries[:real], keys) * scoring.scale
        if scoring.softcap:
            scores = (scores / scoring.softcap).tanh() * scoring.softcap
        scores = scores.masked_fill(~mask, -torch.inf)
        shares = scores.softmax(-1)
        if with_sinks:
            shares = shares * (scores.logsumexp(-1) - sinks[:, None]).sigmoid()[..., None]
        return torch.einsum("hqk,khd->qhd", shares, values)

    def ours(queries, keys, values, sinks):
        return attention.packed_attention(queries, keys, values, batch.layout, scoring, sinks)[:real]

    inputs = [route.normal(len(batch.tokens), heads, head_dim, seed=seed) for seed, heads in enumerate((6, 2, 2))]
    inputs.append(route.normal(6, seed=3, scale=2) if with_sinks else None)
    if case == "single tokens":  # queries and keys have no gradient to compare
        assert torch.allclose(ours(*inputs), dense(*inputs))
    else:
        route.check(ours, dense, *inputs)


FILLED = Capacity(256, 12, 600, 512)
TORCH_ROUTES = ["twin", pytest.param("flash", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(attention, "_TWIN_QUERY_BLOCK", 32)


@pytest.mark.parametrize("window", [None, 3, 50])
@pytest.mark.parametrize("capacity", [None, FILLED])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", TORCH_ROUTES)
def test_equals_a_dense_mask(name, case, capacity, window):
    check(Route(name), case, capacity, Scoring(0.21, window))


@pytest.mark.parametrize("name", TORCH_ROUTES)
def test_sinks_take_their_share(name):
    check(Route(name), "trees", None, Scoring(0.21, 50), with_sinks=True)


@pytest.mark.parametrize(
    ("case", "capacity", "window", "with_sinks"),
    [
        ("documents", None, None, False),
        ("documents", None, 3, True),
        ("single tokens", None, None, False),
        ("trees", FILLED, 50, False),
        ("nested", None, None, False),
    ],
)
def test_a_softcap_equals_a_dense_mask(route, case, capacity, window, with_sinks):
    check(route, case, capacity, Scoring(0.6, window, softcap=3.0), with_sinks=with_sinks, head_dim=24)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [128, 256])
@pytest.mark.parametrize("name", ["ampere", "hopper"])
def test_a_softcap_at_gemmas_sizes(name, head_dim, monkeypatch):
    check(Route(name).select(monkeypatch), "trees", None, Scoring(1.0, 50, softcap=50.0), head_dim=head_dim)
