import pytest
import torch

from packtrain.kernels import backend
from packtrain.kernels.lora import LowRank, Span, frozen_linear, lora_linear
from packtrain.kernels.noise import dropout, mix

SPANS = [Span(slice(0, 24), slice(0, 8), 2.0), Span(slice(40, 56), slice(8, 11), 0.3)]


@pytest.mark.parametrize("rate", [0, 0.5])
@pytest.mark.parametrize("with_weight", [False, True])
def test_lora_equals_separate_products(route, rate, with_weight):
    weight, keys = route.normal(56, 48, seed=0), torch.arange(37, device=route.device)

    def drop(values, index):
        return dropout(values, keys, index, rate)

    def ours(inputs, down, *ups):
        update = LowRank(56, SPANS, down, ups, drop if rate else None)
        return lora_linear(inputs, update, (lambda: weight) if with_weight else None)

    def reference(inputs, down, *ups):
        outputs = inputs @ weight.to(inputs).T * with_weight
        for index, (span, up) in enumerate(zip(SPANS, ups, strict=True)):
            mask = drop(weight.new_ones(inputs.shape), index)
            outputs[:, span.columns] += span.scale * (inputs * mask @ down[span.ranks].T @ up.T)
        return outputs

    shapes = (37, 48), (11, 48), (24, 8), (16, 3)
    route.check(ours, reference, *(route.normal(*shape, seed=seed) for seed, shape in enumerate(shapes, 1)))


def test_a_frozen_product_equals_eager(route):
    weight = route.normal(24, 16, seed=0)
    route.check(lambda x: frozen_linear(x, lambda: weight), lambda x: x @ weight.to(x).T, route.normal(9, 16, seed=1))


def test_dropout_masks_are_independent_and_follow_their_rows(route, monkeypatch):
    ones = torch.ones(64, 1500, device=route.device, dtype=route.dtype)
    keys = mix(torch.arange(64, device=route.device))
    first, second = (dropout(ones, keys, key, 0.2) for key in (1, 2**31 - 1))
    assert first.unique().tolist() == [0, 1.25]
    assert abs((first == 0).float().mean() - 0.2) < 0.005
    for other in (second, first.roll(1, 0), first.roll(1, 1)):
        assert abs(((first == 0) & (other == 0)).float().mean() - 0.04) < 0.003
    monkeypatch.setattr(backend, "uses_triton", lambda tensor: False)
    assert torch.equal(dropout(ones, keys.flip(0), 1, 0.2), first.flip(0))
