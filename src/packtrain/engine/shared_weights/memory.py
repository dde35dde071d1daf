"""Where a model's tensors lie, in terms that another process can map.

On the CPU they move into one anonymous file. That takes one descriptor for any model, is not bound by the size of
/dev/shm, and goes when its last user does. On a GPU they stay where they are.
"""

import math
import mmap
import os
from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.utils import swap_tensors

from packtrain.engine.shared_weights import cuda
from packtrain.engine.shared_weights.messages import Message
from packtrain.errors import UsageError
from packtrain.layers.linear import LinearBase

_ALIGNMENT = 64  # bytes, as torch's own allocator gives


class Memory(Message):
    gpu_uuid: str | None
    blocks: list[cuda.Block]  # none on the CPU
    places: dict[str, tuple[int, int]]  # each tensor's block, and its offset in bytes


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Each once, by its first name."""
    tensors: dict[str, Tensor] = dict(model.named_parameters()) | dict(model.named_buffers())
    for path, module in model.named_modules():
        if isinstance(module, LinearBase):  # FP8's scales are plain attributes
            tensors |= {f"{path}.{name}": each for name, each in vars(module).items() if isinstance(each, Tensor)}
    return tensors


def export(tensors: Mapping[str, Tensor], device: torch.device) -> tuple[Memory, list[int]]:
    """Also returns the descriptors that a reader needs. Views made earlier do not follow a tensor that moves."""
    if device.type == "cuda":
        blocks, found = cuda.export(tensors.values(), device)
        return Memory(gpu_uuid=cuda.uuid_of(device), blocks=blocks, places=dict(zip(tensors, found, strict=True))), []
    *offsets, size = accumulate((math.ceil(t.nbytes / _ALIGNMENT) * _ALIGNMENT for t in tensors.values()), initial=0)
    descriptor = os.memfd_create("packtrain-weights")
    try:
        os.ftruncate(descriptor, size)
        block = _mapped(descriptor)
    except OSError:
        os.close(descriptor)
        raise
    for tensor, offset in zip(tensors.values(), offsets, strict=True):
        tensor.data = _within(block, offset, tensor).copy_(tensor.detach())  # one at a time, so never all twice
    places = {name: (0, offset) for name, offset in zip(tensors, offsets, strict=True)}
    return Memory(gpu_uuid=None, blocks=[], places=places), [descriptor]


def bind(model: nn.Module, memory: Memory, descriptors: Sequence[int]) -> None:
    """Replaces the tensors of a model on the meta device by the trainer's."""
    outlines = tensors_of(model)
    if outlines.keys() != memory.places.keys():
        raise UsageError("The trainer's model has other tensors than this packtrain builds. Use one release for both.")
    if memory.gpu_uuid is None and not descriptors:
        raise UsageError("This process has no file descriptor left for the weights. Raise `ulimit -n`.")
    blocks = [_mapped(descriptors[0])] if memory.gpu_uuid is None else cuda.mapped(memory.blocks, memory.gpu_uuid)
    for name, outline in outlines.items():
        block, offset = memory.places[name]
        values = _within(blocks[block], offset, outline)
        if isinstance(outline, nn.Parameter):
            values = nn.Parameter(values, requires_grad=False)
        swap_tensors(outline, values)  # in place, so a tied weight stays tied


def _mapped(descriptor: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)


def _within(block: Tensor, offset: int, like: Tensor) -> Tensor:
    """With a storage of its own, or saving or copying one tensor would take the whole block."""
    storage = block.untyped_storage()[offset : offset + like.nbytes]
    return block.new_empty(0, dtype=like.dtype).set_(storage).view(like.shape)
