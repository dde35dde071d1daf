import torch

from packtrain.ops import backend
from packtrain.ops.noise import dropout, mix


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
