import pytest
import torch

from packtrain.ops.movable import Movable, shift_between


@pytest.mark.parametrize("shape", [(1,), (2, 7), (3, 700)])
def test_rows_are_read_and_written_as_by_indexing(route, shape):
    values = route.normal(6, *shape, seed=0).float()
    movable, expected = Movable.of(values), values.clone()
    indices = torch.tensor([4, 0, 5], device=route.device)
    assert torch.equal(movable.rows(indices), expected[indices])

    new = route.normal(3, 2, *shape, seed=1)[:, 1]  # strided, and on a GPU in bf16
    movable.set_rows(indices, new)
    expected[indices] = new.float()
    assert torch.equal(values, expected)


def test_the_kernel_follows_the_shift_as_a_graph_must(route):
    if route.name == "reference":
        pytest.skip("plain indexing is in no graph")
    old, new = (route.normal(4, 5, seed=seed).float() for seed in range(2))
    movable, before = Movable.of(old), old.clone()
    movable.shift.fill_(shift_between(movable.anchor, new))
    indices = torch.tensor([3, 1], device=route.device)
    assert torch.equal(movable.rows(indices), new[indices])
    movable.set_rows(indices, old[:2])
    assert torch.equal(new[indices], old[:2])
    assert torch.equal(old, before)
