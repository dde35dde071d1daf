"""FSDP2, which shards the models on transformers' layers, and what the engine asks of a parameter that it may hold."""

import sys
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from packtrain.distributed.mesh import MeshDim

if TYPE_CHECKING:  # DTensor and FSDP take a second to import, which a run on one device is spared
    from torch.distributed.tensor import DTensor


def shard(module: nn.Module, shards: MeshDim) -> None:
    """Makes a unit of the parameters that are not yet in one."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    unit: Any = fully_shard(module, mesh=shards.device_mesh, mp_policy=policy, reshard_after_forward=True)
    unit.set_gradient_divide_factor(1.0)  # the engine divides once, by the whole step's count
    unit.set_force_sum_reduction_for_comms(True)


def reduce_unused_too(module: nn.Module) -> None:
    """Gives unused parameters a zero gradient, since all ranks must reduce the same ones. Call it before `shard`."""

    def before_reshard(_: nn.Module, __: Any, outputs: Any) -> None:
        gathered = [each for each in module.parameters() if each.requires_grad and not _is_sharded(each)]

        def start_at_zero(_: Tensor) -> None:
            for parameter in gathered:
                if parameter.grad is None:
                    parameter.grad = parameter.new_zeros(parameter.shape)

        for output in pytree.tree_leaves(outputs):
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(start_at_zero)

    module.register_forward_hook(before_reshard)


def _is_sharded(tensor: Tensor) -> TypeGuard["DTensor"]:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's rows, as a plain tensor on the same memory."""
    with torch.no_grad():  # which spares a DTensor its dispatch
        return (tensor.to_local() if _is_sharded(tensor) else torch.atleast_1d(tensor)).detach()


def first_local_row(tensor: Tensor) -> int:
    if not _is_sharded(tensor):
        return 0
    device_mesh = tensor.device_mesh
    return -(-len(tensor) // device_mesh.size()) * device_mesh.get_local_rank()
