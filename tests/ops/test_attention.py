from dataclasses import replace
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from packtrain import Example
from packtrain.batch import Layout, Segment
from packtrain.data.packing import Tree, collate
from packtrain.ops import attention, backend
from packtrain.ops.attention import cudnn, reference
from packtrain.ops.attention.continued import ContinuedAttention
from packtrain.ops.attention.contract import QKV, AttentionParams, Sizes
from packtrain.ops.attention.gathered import Gathered
from packtrain.ops.attention.tree import TreeAttention, _Links
from tests.support import tiny
from tests.support.routes import ON_GPU, Route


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


def check(route, case, multiple, params, *, with_sinks=False, heads=(6, 2), head_dim=32, runs=()):
    examples = CASES[case]
    batch = collate([Tree(example, 0) for example in examples], multiple).to(torch.device(route.device))
    mask = visibility(examples, params.window).to(route.device)
    real, layout = len(mask), replace(batch.layout, bidirectional=runs)
    for run in runs:
        mask[run.start : run.stop, run.start : run.stop] |= torch.ones(len(run), len(run)).triu().to(mask)

    def dense(queries, keys, values, sinks):
        keys, values = (each[:real].repeat_interleave(heads[0] // heads[1], 1) for each in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", queries[:real], keys) * params.scale
        if params.softcap:
            scores = (scores / params.softcap).tanh() * params.softcap
        scores = scores.masked_fill(~mask, -torch.inf)
        shares = scores.softmax(-1)
        if with_sinks:
            shares = shares * (scores.logsumexp(-1) - sinks[:, None]).sigmoid()[..., None]
        return torch.einsum("hqk,khd->qhd", shares, values)

    def ours(queries, keys, values, sinks):
        return attention.packed_attention(queries, keys, values, layout, params, sinks)[:real]

    inputs = [route.normal(len(batch.tokens), heads[min(seed, 1)], head_dim, seed=seed) for seed in range(3)]
    inputs.append(route.normal(heads[0], seed=3, scale=2) if with_sinks else None)
    if case == "single tokens":  # queries and keys have no gradient to compare
        assert torch.allclose(ours(*inputs), dense(*inputs))
    else:
        route.check(ours, dense, *inputs)


FILLED = 256
KERNELS = ["reference", "triton", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("flash", "cudnn"))]


@pytest.fixture(params=KERNELS)
def kernel(request, monkeypatch):
    """Forces one kernel, whichever would be the fastest."""
    name = request.param
    if name == "cudnn":
        pytest.importorskip("cudnn")
    plans = {
        "reference": lambda layout, *_: reference.ReferenceAttention(layout.segments, layout.bidirectional),
        "triton": TreeAttention.plan,
        "flash": lambda layout, sizes, _: Gathered.plan(layout, sizes, with_cudnn=False),
        "cudnn": lambda layout, sizes, _: Gathered.plan(layout, sizes, with_cudnn=True),
    }
    monkeypatch.setattr(attention, "_planned", plans[name])
    monkeypatch.setattr(reference, "_QUERY_BLOCK", 32)
    return Route("hopper" if name == "triton" else name).select(monkeypatch)


# The quick tests take each case and each setting once, and the slow ones take the other pairs.
SETTINGS = [(1, 3), (1, None), (FILLED, 50), (FILLED, None)]
PAIRS = [
    pytest.param(case, *setting, marks=() if row == column else pytest.mark.slow)
    for (row, case), (column, setting) in product(enumerate(CASES), enumerate(SETTINGS))
]


@pytest.mark.parametrize(("case", "multiple", "window"), PAIRS)
def test_equals_a_dense_mask(kernel, case, multiple, window):
    if window and kernel.name == "cudnn":
        pytest.skip("cuDNN is not given windows")
    check(kernel, case, multiple, AttentionParams(0.21, window))


@pytest.mark.parametrize("kernel", ["reference", "triton"], indirect=True)
@pytest.mark.parametrize("window", [None, 24])
def test_bidirectional_runs_equal_a_dense_mask(kernel, window):
    """In a trunk, up to its fork, as a whole branch of one row, side by side, and longer than the window."""
    runs = range(3), range(5, 70), range(100, 101), range(101, 110), range(110, 146)
    check(kernel, "trees", 1, AttentionParams(0.21, window), heads=(2, 1), runs=runs)


@pytest.mark.parametrize("kernel", ["reference", "triton"], indirect=True)
@pytest.mark.parametrize("window", [None, 24])
def test_a_continued_prefill_has_the_same_bidirectional_runs(kernel, window):
    params, sizes = AttentionParams(0.21, window), Sizes(2, 1, 32, kernel.dtype, torch.device(kernel.device))
    plan = ContinuedAttention.plan([range(7), range(10, 80)], sizes, params, (range(2, 7), range(9, 69)))
    heads = [kernel.normal(87, count, 32, seed=seed) for seed, count in enumerate((2, 1, 1))]
    layout = Layout((Segment(-1, 0, 7), Segment(-1, 0, 80)), bidirectional=(range(2, 7), range(19, 79)))
    new, gathered = [*range(7), *range(17, 87)], [each.new_zeros(plan.keys[1].stop, 1, 32) for each in heads[1:]]
    for rows, values in zip(gathered, heads[1:], strict=True):
        rows[[*plan.keys[0], *plan.keys[1]]] = values
    actual = plan.forward(QKV(heads[0][new], *gathered), params, None)
    expected = reference.reference_attention(*(each.float() for each in heads), layout, params)[new]
    torch.testing.assert_close(actual.float(), expected, atol=3e-2 if ON_GPU else 1e-5, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("with_sinks", [False, True])
@pytest.mark.parametrize("most_elements", [1, 1 << 27], ids=["a KV head at a time", "at once"])
def test_one_long_sequence_takes_the_dense_kernels(monkeypatch, with_sinks, most_elements):
    pytest.importorskip("cudnn")
    monkeypatch.setattr(cudnn, "_MOST_DENSE_ELEMENTS", most_elements)
    monkeypatch.setattr(cudnn, "DENSE_FROM", 512)
    monkeypatch.setattr(attention, "choose", lambda *_: "cudnn")
    monkeypatch.setattr(Gathered, "plan", None)
    monkeypatch.setitem(CASES, "one", tiny.documents([700]))
    check(Route("cudnn"), "one", FILLED, AttentionParams(0.11), with_sinks=with_sinks, head_dim=128)


def dense_in_torch(tensors, scale):
    """Stands in for cuDNN. Its backward pass too takes the softmax's divisor from `stats`."""
    assert all(each.is_contiguous() for name, each in tensors.items() if name in ("q", "o", "dO", "dQ"))
    assert tensors["stats"][..., 0].T.is_contiguous()
    with torch.enable_grad():
        leaves = [tensors[name].detach().requires_grad_() for name in "qkv"]
        keys, values = (each.repeat_interleave(leaves[0].shape[1] // each.shape[1], 1) for each in leaves[1:])
        scores = torch.einsum("qhd,khd->hqk", leaves[0], keys) * scale
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        results = {
            "o": torch.einsum("hqk,khd->qhd", scores.softmax(-1), values),
            "stats": scores.logsumexp(-1).T[..., None],
        }
    if "dO" in tensors:
        assert all(torch.allclose(tensors[name], each, atol=1e-5) for name, each in results.items())
        results = dict(zip(("dQ", "dK", "dV"), torch.autograd.grad(results["o"], leaves, tensors["dO"]), strict=True))
    for name, each in results.items():
        tensors[name].copy_(each.detach())


@pytest.mark.parametrize(("most_elements", "parts"), [(1, 4), (50 * 4 * 32, 2), (50 * 8 * 32, 1)])
def test_a_very_long_sequence_is_taken_a_few_kv_heads_at_a_time(monkeypatch, most_elements, parts):
    calls = []
    monkeypatch.setattr(cudnn, "_MOST_DENSE_ELEMENTS", most_elements)
    monkeypatch.setattr(cudnn, "_run_dense", lambda *given: calls.append(dense_in_torch(*given)))
    monkeypatch.setattr(attention, "_planned", lambda *_: cudnn.Dense(50))
    monkeypatch.setitem(CASES, "one", tiny.documents([50]))
    check(Route("reference"), "one", 1, AttentionParams(0.11), heads=(8, 4))
    assert len(calls) == 2 * parts


def test_a_tree_takes_cudnn_only_on_longer_paths_than_separate_rows_do(monkeypatch):
    monkeypatch.setattr(backend, "has_fast_path", lambda *_: True)
    monkeypatch.setattr(backend, "gpu_properties", lambda _: backend.GpuProperties(9, 132))
    sizes, row = attention.Sizes(32, 8, 128, torch.bfloat16, torch.device("cpu")), Segment(-1, 0, 5000)
    layouts = map(Layout, [(row, row), (row, Segment(0, 2000, 3000)), (row, Segment(0, 2000, 30_000))])
    assert [attention.ranking(each, sizes, AttentionParams(1))[0] for each in layouts] == ["cudnn", "tree", "cudnn"]


@pytest.mark.parametrize(("generation", "kernels"), [(9, ["cudnn", "tree", "tree"]), (8, ["flash", "flash", "tree"])])
def test_offloaded_rows_take_no_kernel_that_copies_a_trunk_or_rounds_its_workspace(monkeypatch, generation, kernels):
    monkeypatch.setattr(backend, "has_fast_path", lambda *_: True)
    monkeypatch.setattr(backend, "gpu_properties", lambda _: backend.GpuProperties(generation, 132))
    sizes = attention.Sizes(32, 8, 128, torch.bfloat16, torch.device("cpu"), saves_memory=True)
    row = Segment(-1, 0, 65_536)
    layouts = map(Layout, [(row,), (row, row), (row, Segment(0, 60_000, 512))])
    assert [attention.ranking(each, sizes, AttentionParams(1))[0] for each in layouts] == kernels


def test_only_filler_may_follow_a_lone_sequence():
    def suits(lengths, multiple=FILLED):
        return cudnn.Dense.suits(collate([Tree(each, 0) for each in tiny.documents(lengths)], multiple).layout)

    assert [suits([8192]), suits([9000]), suits([9000, 5]), suits([9000], 1), suits([700])] == [1, 1, 0, 0, 0]


def test_sinks_take_their_share(kernel):
    check(kernel, "trees", 1, AttentionParams(0.21), with_sinks=True)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 128])
def test_sinks_at_gpt_oss_sizes(kernel, window):
    if window and kernel.name == "cudnn":
        pytest.skip("cuDNN is not given windows")
    check(kernel, "documents", FILLED, AttentionParams(0.125, window), with_sinks=True, heads=(64, 8), head_dim=64)


@pytest.mark.parametrize(("heads", "num_kv_heads"), [(4, 1), (4, 2), (2, 2)])
def test_heads_that_share_keys_share_a_block(kernel, heads, num_kv_heads):
    check(kernel, "trees", 1, AttentionParams(0.21), heads=(heads, num_kv_heads), head_dim=128 if ON_GPU else 24)


@pytest.mark.parametrize(
    ("case", "multiple", "window", "with_sinks"),
    [
        pytest.param("documents", 1, None, False, marks=pytest.mark.slow),
        ("documents", 1, 3, True),
        ("single tokens", 1, None, False),
        pytest.param("trees", FILLED, 50, False, marks=pytest.mark.slow),
        ("nested", 1, None, False),
    ],
)
def test_a_softcap_equals_a_dense_mask(route, case, multiple, window, with_sinks):
    check(route, case, multiple, AttentionParams(0.6, window, softcap=3.0), with_sinks=with_sinks, head_dim=24)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [128, 256])
@pytest.mark.parametrize("name", ["ampere", "hopper"])
def test_a_softcap_at_gemmas_sizes(name, head_dim, monkeypatch):
    check(Route(name).select(monkeypatch), "trees", 1, AttentionParams(1.0, 50, softcap=50.0), head_dim=head_dim)


@pytest.mark.parametrize(
    ("generation", "heads", "head_dim", "window"),
    [
        (9, (4, 1), 512, None),
        (9, (4, 1), 256, 20),  # whose query heads go in two parts
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [(8, (8, 1), 512, 20), (10, (2, 2), 512, None)]),
        pytest.param(12, (6, 2), 264, None, marks=pytest.mark.slow),
    ],
)
def test_wide_heads_take_the_tree_kernel(monkeypatch, generation, heads, head_dim, window):
    route = Route("hopper").select(monkeypatch)
    if not ON_GPU:
        monkeypatch.setattr(backend, "gpu_properties", lambda device: backend.GpuProperties(generation, 2))
        monkeypatch.setattr(backend, "has_fast_path", lambda device, dtype: True)
    monkeypatch.setattr(attention, "reference_attention", None)
    monkeypatch.setitem(CASES, "small tree", [tiny.tree(35, [1, 18]), *tiny.documents([3])])
    case = "trees" if ON_GPU else "small tree"
    check(route, case, 1, AttentionParams(0.05, window), heads=heads, head_dim=head_dim)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ampere", "hopper"])
@pytest.mark.parametrize("head_dim", [256, 512])
def test_wide_heads_on_a_long_row(name, head_dim, monkeypatch):
    check_long_row(Route(name).select(monkeypatch), 16_384, head_dim)


def check_long_row(route, tokens, head_dim):
    layout, params = Layout((Segment(-1, 0, tokens),)), AttentionParams(0.05)
    visible = torch.ones(tokens, tokens, dtype=torch.bool, device=route.device).tril()

    def dense(queries, keys, values):
        scores = torch.einsum("qhd,kd->hqk", queries, keys[:, 0]) * params.scale
        return torch.einsum("hqk,kd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), values[:, 0])

    inputs = [route.normal(tokens, heads, head_dim, seed=seed) for seed, heads in enumerate((2, 1, 1))]
    route.check(lambda *heads: attention.packed_attention(*heads, layout, params), dense, *inputs)


def tree_of(sequences):
    return Example.of(*((tokens, [1] * len(tokens)) for tokens in sequences))


SEQUENCES = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9), min_size=1, max_size=7)


@given(st.lists(SEQUENCES.map(tree_of), min_size=1, max_size=3), st.integers(1, 4))
def test_the_links_of_any_forest_show_each_visible_key_once_from_both_sides(examples, size):
    links, expected = _Links(collate([Tree(each, 0) for each in examples]).layout.segments), visibility(examples, None)
    for of_queries, (blocks, table) in ((True, links.of_queries(size)), (False, links.of_keys(size))):
        seen = torch.zeros_like(expected, dtype=torch.int64)
        for first, stop, first_link, stop_link in blocks:
            for start, other_stop, lag, key_stop in table[first_link:stop_link]:
                sides = range(first, stop), range(start, other_stop)
                for query, key in product(*(sides if of_queries else reversed(sides))):
                    seen[query, key] += bool(key <= query - lag and key < key_stop)
        assert torch.equal(seen, expected.long())
