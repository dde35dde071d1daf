"""FSDP2 over a one-dimensional mesh, and the few questions that the engine asks of a parameter or of the ranks."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from packtrain.models.decoder import Decoder

Item = TypeVar("Item")


@dataclass(frozen=True)
class Ranks:
    mesh: DeviceMesh | None = None

    @property
    def rank(self) -> int:
        return self.mesh.get_local_rank() if self.mesh is not None else 0

    @property
    def size(self) -> int:
        return self.mesh.size() if self.mesh is not None else 1

    def sum_(self, values: Tensor) -> Tensor:
        if self.mesh is not None:
            distributed.all_reduce(values, group=self.mesh.get_group())
        return values

    def concatenate(self, items: list[Item]) -> list[Item]:
        """Every rank's items, in the order of the ranks."""
        if self.mesh is None:
            return items
        gathered: list[list[Item]] = [[] for _ in range(self.size)]
        distributed.all_gather_object(gathered, items, group=self.mesh.get_group())
        return [item for share in gathered for item in share]


def shard(model: Decoder, mesh: DeviceMesh) -> None:
    """Each block is a unit. The embeddings and the head stay together in the root, since they may be one weight."""
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        assert isinstance(module, FSDPModule)
        module.set_gradient_divide_factor(1.0)  # the engine divides once, by the whole step's count
        module.set_force_sum_reduction_for_comms(True)


def local(tensor: Tensor) -> Tensor:
    """This rank's rows, as a plain tensor on the same memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else torch.atleast_1d(tensor)


def first_local_row(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 0
    mesh = tensor.device_mesh
    return -(-len(tensor) // mesh.size()) * mesh.get_local_rank()


def whole(tensor: Tensor) -> Tensor:
    """All rows. Every rank must call it."""
    tensor = tensor.detach()
    return tensor.full_tensor().cpu() if isinstance(tensor, DTensor) else tensor
