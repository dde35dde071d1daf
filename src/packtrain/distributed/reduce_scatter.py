"""Reduce-scatters the gradients of the blocks' large sharded weights in fp32, straight from their matmul.

FSDP2 would take them from autograd in bf16, copy them into a buffer of its own, and round the reduced shard again.
"""

from collections import deque
from typing import Any, NamedTuple

from torch import Tensor, distributed, nn

from packtrain.distributed.mesh import MeshDim
from packtrain.ops.accumulate import WriteGrad, accumulator_of

_MAX_IN_FLIGHT = 2  # each holds a whole gradient, and travels while the next matmuls run
_reduce_scatter = getattr(distributed, "reduce_scatter_single", distributed.reduce_scatter_tensor)  # renamed in 2.13


class _InFlight(NamedTuple):
    work: Any
    whole: Tensor
    part: Tensor
    grad_sum: Tensor


class ReduceScatter:
    def __init__(self, shards: MeshDim) -> None:
        self._group, self._size = shards.group, shards.size
        self._in_flight: deque[_InFlight] = deque()

    def add(self, sharded: nn.Parameter, write: WriteGrad, overwrite: bool) -> None:
        """`write` gives this rank's term of the whole weight's gradient."""
        self.finish(keep=_MAX_IN_FLIGHT - 1)
        accumulator, rows = accumulator_of(sharded), -(-len(sharded) // self._size)
        assert accumulator is not None
        grad_sum = accumulator.grad_sum
        whole = grad_sum.new_empty(rows * self._size, *sharded.shape[1:])  # any rows past the weight's are never read
        write(whole[: len(sharded)], True)
        part = grad_sum if overwrite and len(grad_sum) == rows else grad_sum.new_empty(rows, *sharded.shape[1:])
        if overwrite and part is not grad_sum:
            grad_sum.zero_()
        work = _reduce_scatter(part, whole, group=self._group, async_op=True)
        self._in_flight.append(_InFlight(work, whole, part, grad_sum))

    def finish(self, keep: int = 0) -> None:
        while len(self._in_flight) > keep:
            work, _, part, grad_sum = self._in_flight.popleft()
            work.wait()
            if part is not grad_sum:
                grad_sum += part[: len(grad_sum)]
