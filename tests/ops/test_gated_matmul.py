"""The gate's backward pass inside a matmul, against transformers' activations in fp64."""

import pytest
import torch
from transformers.activations import ACT2FN

from packtrain.ops import backend
from packtrain.ops.gated import matmul_through_gate_
from packtrain.ops.matmul import LowRank
from packtrain.ops.triton import gated_matmul
from tests.support.oracle import error

EAGER = {"silu": ACT2FN["silu"], "gelu_tanh": ACT2FN["gelu_pytorch_tanh"]}


@pytest.mark.parametrize(
    ("rows", "depth", "width", "suits"),
    [
        (1, 64, 128, True),
        (150, 72, 384, True),
        pytest.param(1100, 8, 256, True, marks=pytest.mark.slow),  # more row blocks than a band
        (77, 72, 200, False),
        (77, 68, 128, False),
        pytest.param(4999, 1024, 1280, True, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize(
    ("activation", "recompute", "rank"), [("silu", True, 0), ("silu", False, 3), ("gelu_tanh", True, 64)]
)
def test_equals_fp64_and_stays_within_its_rows(
    head_route, monkeypatch, rows, depth, width, suits, activation, recompute, rank
):
    route, calls, launch = head_route, [], gated_matmul.matmul_through_gate_
    monkeypatch.setattr(gated_matmul, "matmul_through_gate_", lambda *given: calls.append(1) or launch(*given))
    grad, weight = route.normal(rows, depth, seed=0), route.normal(depth, width, seed=1, scale=depth**-0.5)
    room = route.normal(rows + 1, 2 * width, seed=2, scale=3)
    room[0, :2] = torch.tensor([-200.0, 50.0])
    leaf, beyond = room[:rows].double().requires_grad_(), room[rows].clone()
    exact = EAGER[activation](leaf[:, :width]) * leaf[:, width:]
    lora = LowRank(route.normal(rows, rank, seed=3), route.normal(rank, width, seed=4, scale=0.2))
    exact.backward(grad.double() @ weight.double() + lora.left.double() @ lora.right.double())

    recomputed = matmul_through_gate_(
        room[:rows], grad, weight, activation, lora if rank else None, recompute=recompute
    )
    tolerance = 5e-3 if route.dtype == torch.bfloat16 else 1e-5
    assert error(room[:rows], leaf.grad) < tolerance
    assert error(recomputed, exact) < tolerance if recompute else recomputed is None
    assert torch.equal(room[rows], beyond)
    assert len(calls) == (suits and route.name == "hopper" and backend.gpu_properties(grad.device).generation == 9)
