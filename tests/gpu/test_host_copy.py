"""The host's copy of a checkpoint, which is pinned by hand."""

import gc

import pytest
import torch

from packtrain.distributed.mesh import Ranks
from packtrain.trainer.checkpoint.host_copy import HostCopy

pytestmark = pytest.mark.gpu


def test_each_copy_is_pinned_and_equal_where_a_freed_one_lay():
    for _ in range(3):  # a registration that outlived its pages would refuse the next, or take its values
        tensors = [torch.randn(1000, 777, device="cuda")[:, 2:], torch.randn(3, device="cuda").bfloat16()]
        copy = HostCopy(tensors, tensors[0].device, Ranks())
        assert copy.is_ready()
        assert all(each.is_pinned() for each in copy.of(tensors))
        torch.testing.assert_close(copy.of(tensors), [each.cpu() for each in tensors], rtol=0, atol=0)
        del copy
        gc.collect()
