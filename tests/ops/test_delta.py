import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from packtrain.batch import Example, Layout, Segment
from packtrain.ops import backend, delta
from packtrain.ops.delta.contract import CHUNK, DeltaInputs, DeltaSizes, FinalStates
from packtrain.ops.delta.reference import ReferenceDelta
from packtrain.ops.delta.spans import spans_of
from packtrain.ops.delta.tree import TreeDelta
from tests.support.oracle import error

# Forks inside a chunk, at a chunk's end, one token into a branch and at a segment's end; an empty segment; two trees
SEGMENTS = [
    (-1, 0, 150),
    (0, 70, 66),
    (1, 71, 3),
    (0, 134, 5),
    (0, 150, 2),
    (0, 4, 0),
    (-1, 0, 1),
    (-1, 0, 9),
    (7, 2, 64),
]
TREES = Layout(tuple(map(Segment._make, SEGMENTS)))
ODD = DeltaSizes(2, 4, 24, 10)


def token_by_token(layout, sizes, qkv, log_decay, beta):
    """The recurrence itself, on each whole sequence. Returns the outputs, and each sequence's final state."""
    outputs, finals = [], []
    queries, keys, values = sizes.heads(backend.widen(qkv))
    for segment, path in zip(layout.segments, layout.paths, strict=True):
        state = values.new_zeros(sizes.state_shape)
        for position, row in enumerate(path):
            state = state * log_decay[row].exp()[:, None, None]
            update = beta[row][:, None] * (values[row] - torch.einsum("hk,hkv->hv", keys[row], state))
            state = state + keys[row][:, :, None] * update[:, None]
            if position >= segment.start:
                outputs.append(torch.einsum("hk,hkv->hv", queries[row], state))
        finals.append(state)
    return torch.stack(outputs), finals


def inputs_for(route, tokens, sizes, decay=0.1, likeness=0.0):
    heads = route.normal(tokens, 2 * sizes.num_key_heads, sizes.key_dim, seed=0) + likeness
    qkv = torch.cat([functional.normalize(heads, dim=2).flatten(1), route.normal(tokens, sizes.widths[2], seed=1)], 1)
    first, second = (route.normal(tokens, sizes.num_value_heads, seed=seed).float() for seed in (2, 3))
    return DeltaInputs(qkv, -decay * first.abs(), (2 * second + likeness).sigmoid())


def kernel_on(route, layout, sizes):
    if route.name == "reference":
        return ReferenceDelta(tuple(spans_of(layout)), sizes)
    return TreeDelta.plan(spans_of(layout), sizes, torch.device(route.device))


@pytest.mark.parametrize(
    ("sizes", "decay", "likeness"),
    [
        (ODD, 0.05, 0),
        (DeltaSizes(1, 1, 80, 72), 0.02, 0),
        (DeltaSizes(1, 1, 16, 16), 0.0, 5),
        (DeltaSizes(1, 1, 16, 16), 6, 0),
    ],
    ids=["grouped", "two bands", "nearly equal keys", "quick decay"],
)
def test_a_tree_equals_the_recurrence_on_each_sequence(route, sizes, decay, likeness):
    inputs, kernel = inputs_for(route, 300, sizes, decay, likeness), kernel_on(route, TREES, sizes)
    grad = route.normal(300, sizes.num_value_heads, sizes.value_dim, seed=4)
    leaves = [each.double().requires_grad_() for each in inputs]
    expected, _ = token_by_token(TREES, sizes, *leaves)
    grad_qkv, *grad_gates = torch.autograd.grad(expected, leaves, grad.double())
    outputs, chunks = kernel.forward(inputs)
    grads = kernel.backward(inputs, chunks, grad)
    found = outputs, *grads.qkv.split(sizes.widths, 1), grads.log_decay, grads.beta
    wanted = expected, *grad_qkv.split(sizes.widths, 1), *grad_gates
    tolerance = 1e-4 if route.dtype == torch.float32 else 0.03  # the layer's own test holds bf16 to eager's error
    if likeness and route.dtype == torch.bfloat16:  # a chunk's updates cancel in their sum, and their roundings do not
        tolerance = CHUNK**0.5 * torch.finfo(route.dtype).eps
    assert max(map(error, found, wanted)) < tolerance


def test_final_states_go_to_their_slots_alone(route):
    layout = Layout((Segment(-1, 0, 70), Segment(-1, 0, 1), Segment(-1, 0, 5)))
    inputs = inputs_for(route, 76, ODD)
    memory = torch.ones(4, 1000, device=route.device)
    states = memory[:, :960].unflatten(1, ODD.state_shape)
    slots, last_rows = torch.tensor([[3, 1], [69, 70]], device=route.device)
    kernel_on(route, layout, ODD).forward(inputs, FinalStates(states, slots, last_rows))
    _, finals = token_by_token(layout, ODD, *(each.double() for each in inputs))
    assert error(states[slots], torch.stack(finals[:2])) < 4 * max(torch.finfo(route.dtype).eps, 1e-6)
    assert (memory != 1).sum() == 2 * 960


@given(
    st.lists(
        st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=7), min_size=1, max_size=6), min_size=1, max_size=4
    )
)
def test_the_walks_lead_through_every_sequence_with_parents_first(trees):
    examples = [Example.of(*((each, np.ones(len(each))) for each in tree)) for tree in trees]
    layout = Layout(Example.joined(examples).segments)
    plan = TreeDelta.plan(spans_of(layout), ODD, torch.device("cpu"))
    table, paths = plan.spans.tolist(), {-1: []}
    for launch in plan.walks.tolist():
        earlier = dict(paths)
        for first_span, stop_span in launch:
            seen = dict(earlier)  # a program can rely only on itself and on the launch before
            for span in range(first_span, stop_span):
                first, stop, _, parent, child, _ = table[span]
                paths[span] = seen[span] = [*seen[parent], *range(first, stop)]
                assert span < plan.forked or parent == child == -1
    rows = [row for first, stop in plan.chunks.tolist() for row in range(first, stop)]
    assert sorted(rows) == list(range(sum(each.length for each in layout.segments)))
    wanted = [path.tolist() for path, segment in zip(layout.paths, layout.segments, strict=True) if segment.length]
    assert all(path in paths.values() for path in wanted)


@pytest.mark.parametrize("route", ["triton"], indirect=True)
def test_kernels_that_compute_something_else_are_not_used(route, monkeypatch, caplog):
    check, arguments = (
        delta.kernels_are_right.__wrapped__,
        (DeltaSizes(1, 1, 16, 16), route.dtype, torch.device(route.device)),
    )
    assert check(*arguments)
    backward = TreeDelta.backward
    monkeypatch.setattr(TreeDelta, "backward", lambda *each: (found := backward(*each))._replace(beta=1.1 * found.beta))
    assert not check(*arguments)
    assert "runs in plain torch" in caplog.text
