"""Follows the tensors that a step makes, fake ones too, as torch's CUDA allocator would hold them.

A CUDA graph's pool counts with all that it ever reserved, so it matters how its segments are split and reused.
"""

import weakref
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_MIB = 1 << 20


@dataclass(order=True)
class _Block:
    size: int
    start: int
    is_small: bool  # requests of up to 1 MiB have segments of their own


class Pool:
    """Takes the smallest free block that is large enough, and otherwise a new segment."""

    def __init__(self):
        self.reserved, self._free, self._end = 0, [], 0

    def allocate(self, size):
        size += -size % 512
        is_small = size <= _MIB
        fitting = [each for each in self._free if each.is_small == is_small and each.size >= size]
        block = min(fitting) if fitting else self._new_segment(size, is_small)
        self._free.remove(block)
        if block.size - size > (0 if is_small else _MIB):
            self._free.append(_Block(block.size - size, block.start + size, is_small))
            block.size = size
        return block

    def _new_segment(self, size, is_small):
        size = 20 * _MIB if _MIB < size < 10 * _MIB else size + -size % (2 * _MIB)
        self._free.append(_Block(size, self._end, is_small))
        self._end += size + 1  # the gap keeps segments from joining
        self.reserved += size
        return self._free[-1]

    def free(self, block):
        for other in list(self._free):
            if other.start + other.size == block.start or block.start + block.size == other.start:
                self._free.remove(other)
                block = _Block(block.size + other.size, min(block.start, other.start), block.is_small)
        self._free.append(block)


class Allocator(TorchDispatchMode):
    """`peak` is the most that was allocated outside the pools, with what the pools had reserved."""

    def __init__(self):
        super().__init__()
        self.allocated = self.peak = self.host_bytes = 0
        self._is_on_host = False
        self._pools, self._capturing = weakref.WeakKeyDictionary(), None

    @property
    def pool_bytes(self):
        return sum(pool.reserved for pool in self._pools.values())

    @contextmanager
    def capturing(self, owner):
        """Allocates from a pool that lasts as long as its `owner`."""
        self._capturing = self._pools.setdefault(owner, Pool())
        try:
            yield
        finally:
            self._capturing = None

    @contextmanager
    def on_host(self):
        """What is allocated inside counts only for `host_bytes`."""
        self._is_on_host = True
        try:
            yield
        finally:
            self._is_on_host = False

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        results = operator(*arguments, **options or {})
        if made := _storages(results):
            for storage in made - _storages((arguments, options)):
                self._add(storage)
            self.peak = max(self.peak, self.allocated + self.pool_bytes)
        return results

    def _add(self, storage):
        if self._is_on_host:
            self.host_bytes += storage.nbytes()
        elif (size := storage.nbytes()) and (pool := self._capturing):
            weakref.finalize(storage, pool.free, pool.allocate(size))
        else:
            self.allocated += size
            weakref.finalize(storage, self._free, size)

    def _free(self, size):
        self.allocated -= size


def _storages(values):
    tensors = (each for each in tree_leaves(values) if isinstance(each, torch.Tensor))
    return {each.untyped_storage() for each in tensors if not each.is_meta}
