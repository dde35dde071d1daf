"""Where a model's tensors lie, in terms that another process can map.

On the CPU they move into one anonymous file. That takes one descriptor for any model, is not bound by the size of
/dev/shm, and goes when its last user does. On a card they stay where they are.
"""

import math
import mmap
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from packtrain.errors import UsageError
from packtrain.models.projection import Projection
from packtrain.train.live import cuda
from packtrain.train.live.messages import Message

_ALIGNMENT = 64  # bytes, as torch's own allocator gives


class Place(Message):
    block: int
    offset: int  # in bytes


class Memory(Message):
    card: str | None  # its UUID
    blocks: list[cuda.Block]  # none on the CPU
    places: dict[str, Place]


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Each once, by its first name."""
    names: dict[Tensor, str] = {}
    for name, tensor in _slots(model):
        names.setdefault(tensor, name)
    return {name: tensor for tensor, name in names.items()}


def _slots(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    for path, module in model.named_modules():
        if isinstance(module, Projection):  # FP8's scales are plain attributes
            yield from ((f"{path}.{name}", each) for name, each in vars(module).items() if isinstance(each, Tensor))


def export(tensors: Mapping[str, Tensor], device: torch.device) -> tuple[Memory, list[int]]:
    """Also returns the descriptors that a reader needs. Views made earlier do not follow a tensor that moves."""
    if device.type == "cuda":
        blocks, found = cuda.export(tensors.values(), device)
        places = {name: Place(block=block, offset=at) for name, (block, at) in zip(tensors, found, strict=True)}
        return Memory(card=cuda.uuid_of(device), blocks=blocks, places=places), []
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
    places = {name: Place(block=0, offset=offset) for name, offset in zip(tensors, offsets, strict=True)}
    return Memory(card=None, blocks=[], places=places), [descriptor]


def bind(model: nn.Module, memory: Memory, descriptors: Sequence[int]) -> None:
    """Replaces the tensors of a model on the meta device by the trainer's."""
    outlines = tensors_of(model)
    if outlines.keys() != memory.places.keys():
        raise UsageError("The trainer's model has other tensors than this packtrain builds. Use one release for both.")
    if memory.card is None and not descriptors:
        raise UsageError("This process has no file descriptor left for the weights. Raise `ulimit -n`.")
    blocks = [_mapped(descriptors[0])] if memory.card is None else cuda.mapped(memory.blocks, memory.card)
    bound: dict[Tensor, Tensor] = {}
    for name, outline in outlines.items():
        values = _within(blocks[memory.places[name].block], memory.places[name].offset, outline)
        bound[outline] = nn.Parameter(values, requires_grad=False) if isinstance(outline, nn.Parameter) else values
    for name, outline in list(_slots(model)):
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, bound[outline])


def _mapped(descriptor: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)


def _within(block: Tensor, offset: int, like: Tensor) -> Tensor:
    """With a storage of its own, or saving or copying one tensor would take the whole block."""
    storage = block.untyped_storage()[offset : offset + like.nbytes]
    return block.new_empty(0, dtype=like.dtype).set_(storage).view(like.shape)
