"""The processes of a job, as a mesh. One process is a mesh too, and needs no process group."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar, cast

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from packtrain.errors import TrainingError, UsageError

Item = TypeVar("Item")

# Another rank may be tokenising, downloading or uploading. One that has died closes its connections.
_PATIENCE = timedelta(days=7)


class Shortage(torch.OutOfMemoryError):
    """Some ranks ran out of memory, and all raise this at the same point. On those ranks it has a `__cause__`."""


class MeshShape(NamedTuple):
    """The mesh's dimensions from the outside in, so that those which communicate most lie within a node."""

    replicas: int = 1
    stages: int = 1
    shards: int = 1
    tensor: int = 1
    zero2: int = 1  # data-parallel ranks that have whole weights, and shard the gradient sum and the optimizer's state

    @property
    def size(self) -> int:
        return math.prod(self)

    @property
    def data(self) -> int:
        """The ranks that take different examples."""
        return self.replicas * self.shards * self.zero2

    @property
    def keeps_model_whole(self) -> bool:
        return self.size == self.replicas * self.zero2


class MeshDim(NamedTuple):
    rank: int = 0
    size: int = 1
    device_mesh: DeviceMesh | None = None  # None if there is nothing to do along it

    @property
    def group(self) -> Any:
        return None if self.device_mesh is None else self.device_mesh.get_group()

    def sum_(self, values: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(values, group=self.group)
        return values


class Ranks:
    """This process's place in the mesh. All ranks must call the collective methods, in the same order."""

    timeout: timedelta | None = None  # of the collectives within a step

    def __init__(self, mesh: MeshShape | None = None, device: torch.device | None = None, *, alone: str = "") -> None:
        """A `mesh` needs the default process group. The dimension `alone` is used even with one rank, to time it."""
        self.mesh, self.device, self.rank, self.size = MeshShape(), device, 0, 1
        self.replicas = self.stages = self.shards = self.tensor = self.zero2 = MeshDim()
        if mesh is not None:
            self.arrange(mesh, alone=alone)

    def arrange(self, mesh: MeshShape, *, alone: str = "") -> None:
        """Takes this place in another mesh. No model may have been loaded for the last one."""
        assert self.device is not None
        device_mesh = init_device_mesh(self.device.type, tuple(mesh), mesh_dim_names=mesh._fields)
        self.mesh, self.rank, self.size = mesh, distributed.get_rank(), mesh.size
        dims = [MeshDim()] * len(mesh)
        for index, (name, size) in enumerate(mesh._asdict().items()):
            if size > 1 or name == alone:
                dims[index] = MeshDim(device_mesh.get_local_rank(name), size, device_mesh[name])
                if self.timeout is not None:  # a mesh's groups do not inherit it
                    dims[index].group.set_timeout(self.timeout)
        self.replicas, self.stages, self.shards, self.tensor, self.zero2 = dims

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def data(self) -> MeshDim:
        """The ranks that take different examples."""
        rank = (self.replicas.rank * self.shards.size + self.shards.rank) * self.zero2.size + self.zero2.rank
        return MeshDim(rank, self.mesh.data)

    def share_of(self, count: int) -> slice:
        """This rank's part of so many items."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    @property
    def split_the_model(self) -> bool:
        return any(dim.device_mesh is not None for dim in (self.stages, self.shards, self.tensor))

    @property
    def reports(self) -> bool:
        """Of the ranks that work on one micro-batch, whether this is the one whose results count."""
        return self.tensor.rank == 0 and self.stages.rank == self.stages.size - 1

    def sum_(self, values: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    @cached_property
    def on_host(self) -> Any:
        """The group for what lies in host memory, so that it does not wait for the GPUs."""
        return distributed.new_group(backend="gloo", timeout=_PATIENCE)

    def for_another_thread(self) -> Self:
        """The same ranks, with a host group of their own. Nothing else of them may be used in that thread."""
        other = copy.copy(self)
        if self.size > 1:
            other.on_host = distributed.new_group(backend="gloo", timeout=_PATIENCE)
        return other

    def gather(self, item: Item) -> list[Item]:
        """Returns every rank's `item`, in the order of the ranks."""
        items = [item] * self.size
        if self.size > 1:
            distributed.all_gather_object(items, item, group=self.on_host)
        return items

    def any(self, is_so: bool) -> bool:
        """Whether it is so on any rank. Like a step's other collectives, it gives up on one that is stuck."""
        if self.size == 1:
            return is_so
        count = torch.tensor([int(is_so)])
        work: Any = distributed.all_reduce(count, group=self.on_host, async_op=True)
        work.wait(self.timeout or _PATIENCE)
        return bool(count)

    def on_first(self, work: Callable[[], Item]) -> Item:
        """Only the first rank does the `work`. All get its result, or its expected error."""
        with self.together():
            result = work() if self.is_first else None
        return cast(Item, self.gather(result)[0])

    @contextmanager
    def together(self) -> Iterator[None]:
        """Waits for all ranks at the end, and raises on each an expected error of any, such as a full disk."""
        failure = None
        try:
            yield
        except (Shortage, OSError, UsageError, TrainingError) as error:
            if self.size == 1:
                raise
            failure = error
        plain = OSError(str(failure)) if isinstance(failure, OSError) else failure  # a library's own may not pickle
        failures = [each for each in (failure, *self.gather(plain)) if each]
        try:
            if failures:  # if any rank cannot go on, none may take it for a mere shortage
                raise min(failures, key=lambda each: isinstance(each, Shortage))
        finally:
            del failure, plain, failures  # a cycle with the traceback would keep a failed pass's tensors
