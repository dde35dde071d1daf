"""FSDP2 over a one-dimensional mesh, and the few questions that the engine asks of a parameter or of the ranks."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeGuard, TypeVar

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh

from packtrain.models.decoder import Decoder

if TYPE_CHECKING:  # DTensor and FSDP take a second to import, which a run on one device is spared
    from torch.distributed.tensor import DTensor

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
    from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        assert isinstance(module, FSDPModule)
        module.set_gradient_divide_factor(1.0)  # the engine divides once, by the whole step's count
        module.set_force_sum_reduction_for_comms(True)


def _is_sharded(tensor: Tensor) -> TypeGuard["DTensor"]:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's rows, as a plain tensor on the same memory."""
    tensor = tensor.detach()
    return tensor.to_local() if _is_sharded(tensor) else torch.atleast_1d(tensor)


def first_local_row(tensor: Tensor) -> int:
    if not _is_sharded(tensor):
        return 0
    mesh = tensor.device_mesh
    return -(-len(tensor) // mesh.size()) * mesh.get_local_rank()


def whole(tensor: Tensor) -> Tensor:
    """All rows. Every rank must call it."""
    tensor = tensor.detach()
    return tensor.full_tensor().cpu() if _is_sharded(tensor) else tensor
