import pytest
from torch.func import functional_call
from torch.nn import functional

from packtrain.ops.layer_norm import FusedLayerNorm


@pytest.mark.parametrize(
    ("rows", "width", "has_bias"),
    [(37, 24, True), (3, 130, False), pytest.param(9000, 768, True, marks=pytest.mark.gpu)],
)
def test_it_equals_torchs(route, rows, width, has_bias):
    def ours(values, weight, bias):
        norm = FusedLayerNorm(width, 1e-12, bias=has_bias)
        return functional_call(norm, {"weight": weight} | ({"bias": bias} if has_bias else {}), values.transpose(0, 1))

    def eager(values, weight, bias):
        return functional.layer_norm(values.transpose(0, 1), [width], weight, bias, 1e-12)

    bias = route.normal(width, seed=2) if has_bias else None
    route.check(ours, eager, 3 + route.normal(rows, 2, width, seed=0), route.normal(width, seed=1), bias)
