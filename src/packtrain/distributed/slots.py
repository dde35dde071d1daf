"""The reused buffers through which whole buckets pass: weights are all-gathered, and gradients reduce-scattered.

Neighbouring buckets take turns in two slots, so one is computed while the other travels. The addresses never change,
which CUDA graphs need, and nothing is allocated during a step.

There is no stream here. NCCL runs an asynchronous collective on a stream of its own, behind all that the current stream
has queued so far, and `wait` makes the current stream wait for it without holding up the host.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn

from packtrain.distributed.buckets import Bucket, Flat, in_slots

# Both were renamed in torch 2.13.
all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
_reduce_scatter = getattr(distributed, "reduce_scatter_single", distributed.reduce_scatter_tensor)


class _Slots:
    def __init__(self, group: Any) -> None:
        self._group = group
        self._holds: dict[int, Bucket] = {}
        self._in_flight: dict[int, list[Any]] = defaultdict(list)

    def wait(self, slot: int) -> None:
        for work in self._in_flight.pop(slot, ()):
            work.wait()

    def empty(self) -> None:
        """Waits for all collectives, and forgets what the slots hold."""
        for slot in list(self._in_flight):
            self.wait(slot)
        self._holds.clear()


class WeightSlots(_Slots):
    """The parameters become views of their bucket's slot, and hold their values only while it is gathered."""

    def __init__(self, buckets: Sequence[Bucket], group: Any, device: torch.device) -> None:
        super().__init__(group)
        sizes = [(bucket, [flat.size * flat.dtype.itemsize for flat in bucket.flats]) for bucket in buckets]
        flats = (flat for bucket in buckets for flat in bucket.flats)
        for flat, buffer in zip(flats, in_slots(sizes, torch.uint8, device), strict=True):
            flat.bind(buffer.view(flat.dtype))

    def prefetch(self, bucket: Bucket) -> None:
        if self._holds.get(bucket.slot) is not bucket:
            self.wait(bucket.slot)
            self._holds[bucket.slot] = bucket
            for flat in bucket.flats:
                work = all_gather(flat.whole, flat.shard, group=self._group, async_op=True)
                self._in_flight[bucket.slot].append(work)

    def gather(self, bucket: Bucket) -> None:
        self.prefetch(bucket)
        self.wait(bucket.slot)


class _Staged(NamedTuple):
    whole: Tensor  # a flat's gradient on this rank, in fp32
    shard_sum: Tensor  # the sum over ranks and micro-batches, of this rank's stretch
    added_to: list[Tensor]  # the stretches of `whole` that must start at zero, padding included
    overwritten: list[Tensor]  # those that a backward pass replaces


class GradientSlots(_Slots):
    def __init__(
        self,
        buckets: Sequence[Bucket],
        group: Any,
        device: torch.device,
        shard_sums: Mapping[Flat, Tensor],
        overwritten: Collection[nn.Parameter],
    ) -> None:
        super().__init__(group)
        self.sent: set[Bucket] = set()  # in this step; the first replaces the last step's sum
        self._staged: dict[Flat, _Staged] = {}
        sizes = [(bucket, [flat.size for flat in bucket.trained]) for bucket in buckets]
        flats = (flat for bucket in buckets for flat in bucket.trained)
        for flat, whole in zip(flats, in_slots(sizes, torch.float32, device), strict=True):
            spans = [span for parameter, span in flat.spans.items() if parameter in overwritten]
            gaps = zip([0, *(span.stop for span in spans)], [*(span.start for span in spans), flat.size], strict=True)
            added_to = [whole[start:stop] for start, stop in gaps if start < stop]
            self._staged[flat] = _Staged(whole, shard_sums[flat], added_to, [whole[span] for span in spans])

    def grad_sum(self, flat: Flat, parameter: nn.Parameter) -> Tensor:
        """Where the backward pass puts the parameter's gradient while its bucket is open."""
        return flat.view(parameter, self._staged[flat].whole)

    def open(self, bucket: Bucket) -> None:
        if bucket.trained and self._holds.get(bucket.slot) is not bucket:
            self.wait(bucket.slot)
            self._holds[bucket.slot] = bucket
            _zero([each for flat in bucket.trained for each in self._staged[flat].added_to])

    def take_grads(self, bucket: Bucket) -> None:
        """Moves what autograd has left in `.grad` into an open bucket."""
        for flat in bucket.trained:
            for parameter in flat.spans:
                if parameter.grad is not None:
                    self.grad_sum(flat, parameter).add_(parameter.grad)
                    parameter.grad = None

    def send(self, bucket: Bucket, *, is_written: bool) -> None:
        """Adds all ranks' gradients to their owners' sums. One that no backward pass has written counts as zero."""
        if not bucket.trained:
            return
        self.open(bucket)
        self.take_grads(bucket)
        for flat in bucket.trained:
            whole, shard_sum, _, overwritten = self._staged[flat]
            if not is_written:
                _zero(overwritten)
            if bucket in self.sent:  # the sum so far joins this rank's term, so the collective can write over it
                whole[flat.own].add_(shard_sum)
            self._in_flight[bucket.slot].append(_reduce_scatter(shard_sum, whole, group=self._group, async_op=True))
        self.sent.add(bucket)
        del self._holds[bucket.slot]


def _zero(tensors: list[Tensor]) -> None:
    if tensors:
        torch._foreach_zero_(tensors)
