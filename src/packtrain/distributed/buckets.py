"""Groups parameters into buckets, which ranks shard and send as flat buffers, whatever the tensors' shapes.

    a bucket of two blocks    | norm | qkv    | o   | norm | gate and up   | down  | norm | qkv    | ... | padding |
    its shards                | rank 0             | rank 1             | rank 2             | rank 3             |

A collective then costs the host one call for several blocks, and needs no copy before or after it.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from packtrain.distributed.mesh import MeshDim

Item = TypeVar("Item")

ALIGNMENT = 1024  # elements, of each parameter and each shard
BUCKET_ELEMENTS = 1 << 25  # at least, which is enough for a collective to reach the link's bandwidth


def aligned(elements: int) -> int:
    return elements + -elements % ALIGNMENT


class Share(NamedTuple):
    """The elements of a flattened parameter that this rank owns."""

    first: int
    values: Tensor


class Flat:
    """Parameters of one dtype, one after another. Each rank owns an equal stretch."""

    whole: Tensor  # of which the parameters are views
    shard: Tensor

    def __init__(self, parameters: Sequence[nn.Parameter], ranks: MeshDim, *, is_trained: bool) -> None:
        self.dtype, self.device, self.is_trained = parameters[0].dtype, parameters[0].device, is_trained
        self.spans: dict[nn.Parameter, slice] = {}
        size = 0
        for parameter in parameters:
            self.spans[parameter] = slice(size, size + parameter.numel())
            size += aligned(parameter.numel())
        self.shard_size = aligned(-(-size // ranks.size))
        self.size = self.shard_size * ranks.size
        self.own = slice(ranks.rank * self.shard_size, (ranks.rank + 1) * self.shard_size)

    def view(self, parameter: nn.Parameter, whole: Tensor) -> Tensor:
        return whole[self.spans[parameter]].view(parameter.shape)

    def span_in_shard(self, parameter: nn.Parameter) -> slice:
        span = self.spans[parameter]
        return slice(*(min(max(each - self.own.start, 0), self.shard_size) for each in (span.start, span.stop)))

    def share(self, parameter: nn.Parameter) -> Share:
        return Share(max(self.own.start - self.spans[parameter].start, 0), self.shard[self.span_in_shard(parameter)])

    def keep_whole(self) -> None:
        """Moves the parameters into a buffer of their own."""
        whole = torch.zeros(self.size, dtype=self.dtype, device=self.device)
        for parameter in self.spans:
            self.view(parameter, whole).copy_(parameter.detach())
        self.bind(whole)
        self.shard = whole[self.own]

    def keep_shard(self) -> None:
        """Frees all but this rank's stretch. The parameters keep their shapes, and wait for `bind`."""
        self.shard = torch.zeros(self.shard_size, dtype=self.dtype, device=self.device)
        for parameter in self.spans:
            first, values = self.share(parameter)
            values.copy_(parameter.detach().flatten()[first : first + len(values)])
            parameter.data = parameter.new_empty(()).expand(parameter.shape)

    def bind(self, whole: Tensor) -> None:
        self.whole = whole
        for parameter in self.spans:
            parameter.data = self.view(parameter, whole)


class Bucket:
    """The parameters of some neighbouring modules."""

    slot = 0  # which of the reused buffers it passes through

    def __init__(
        self,
        modules: Sequence[nn.Module],
        parameters: Iterable[nn.Parameter],
        ranks: MeshDim,
        in_part: Collection[nn.Parameter],
    ) -> None:
        """Those of which only some rows are trained (`in_part`) lie with the frozen ones."""
        self.modules = modules
        kinds: dict[tuple[torch.dtype, bool], list[nn.Parameter]] = {}
        for each in dict.fromkeys(parameters):
            kinds.setdefault((each.dtype, each.requires_grad and each not in in_part), []).append(each)
        flats = (Flat(members, ranks, is_trained=is_trained) for (_, is_trained), members in kinds.items())
        self.flats = [flat for flat in flats if flat.size]
        self.trained = [flat for flat in self.flats if flat.is_trained]
        self.needs_backward = any(each.requires_grad for members in kinds.values() for each in members)


def in_groups(sized: Iterable[tuple[Item, int]]) -> Iterator[list[Item]]:
    """Takes items with their numbers of elements, and yields each bucket's as soon as they fill it."""
    group, elements = [], 0
    for item, size in sized:
        group.append(item)
        elements += size
        if elements >= BUCKET_ELEMENTS:
            yield group
            group, elements = [], 0
    if group:
        yield group


def in_slots(sizes: Sequence[tuple[Bucket, list[int]]], dtype: torch.dtype, device: torch.device) -> Iterator[Tensor]:
    """Allocates each slot for the largest of its buckets, and yields a buffer there for each of the `sizes`."""
    largest: dict[int, int] = {}
    for bucket, parts in sizes:
        largest[bucket.slot] = max(largest.get(bucket.slot, 0), sum(parts))
    slots = {slot: torch.empty(size, dtype=dtype, device=device) for slot, size in largest.items()}
    for bucket, parts in sizes:
        yield from slots[bucket.slot][: sum(parts)].split(parts) if parts else ()
