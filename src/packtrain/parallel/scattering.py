"""The gradients of the blocks' large sharded weights, which go from their product to their owners' sums in fp32.

FSDP2 would take them from autograd in bf16, copy them into a buffer of its own, and round the reduced shard again.
"""

from collections import deque
from typing import Any, NamedTuple

from torch import Tensor, distributed, nn

from packtrain.kernels.accumulate import accumulator_of, add_product
from packtrain.parallel.ranks import Axis

_MOST_UNDER_WAY = 2  # each holds a whole gradient, and travels while the next products run
_reduce_scatter = getattr(distributed, "reduce_scatter_single", distributed.reduce_scatter_tensor)  # renamed in 2.13


class _UnderWay(NamedTuple):
    work: Any
    whole: Tensor
    part: Tensor
    total: Tensor


class Scattering:
    def __init__(self, shards: Axis) -> None:
        self._group, self._size = shards.group, shards.size
        self._under_way: deque[_UnderWay] = deque()

    def add_product(self, sharded: nn.Parameter, left: Tensor, right: Tensor, overwrite: bool) -> None:
        """`left @ right` is this rank's term of the whole weight's gradient."""
        self.finish(keep=_MOST_UNDER_WAY - 1)
        accumulator, rows = accumulator_of(sharded), -(-len(left) // self._size)
        assert accumulator is not None
        total = accumulator.total
        whole = total.new_empty(rows * self._size, right.shape[1])  # any rows past the weight's are never read
        add_product(whole[: len(left)], left, right, overwrite=True)
        part = total if overwrite and len(total) == rows else total.new_empty(rows, right.shape[1])
        if overwrite and part is not total:
            total.zero_()
        work = _reduce_scatter(part, whole, group=self._group, async_op=True)
        self._under_way.append(_UnderWay(work, whole, part, total))

    def finish(self, keep: int = 0) -> None:
        while len(self._under_way) > keep:
            work, _, part, total = self._under_way.popleft()
            work.wait()
            if part is not total:
                total += part[: len(total)]
