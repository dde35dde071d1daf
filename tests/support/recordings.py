"""A stand-in for CUDA graphs, which records operations and runs them again on replay."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from packtrain.layers import cuda_graphs


class Recording(TorchDispatchMode):
    """Like a capture, it fixes each operation with its tensors. It may not read a tensor's values on the host."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default
        assert function.namespace != "c10d", "a collective must not be captured"
        results = function(*args, **kwargs or {})
        if not function.is_view:
            self.calls.append((function, args, kwargs or {}, results))
        return results

    @torch.no_grad()
    def replay(self):
        for function, args, kwargs, fixed in self.calls:
            results = function(*args, **kwargs)
            for target, values in zip(pytree.tree_leaves(fixed), pytree.tree_leaves(results), strict=True):
                if isinstance(target, torch.Tensor):
                    target.data.copy_(values)


@contextmanager
def capturing():
    with torch.no_grad(), Recording() as recording:
        yield recording


def record_graphs(monkeypatch):
    """Unlike a capture, a recording computes, so its inputs must hold valid indices."""
    fixed = cuda_graphs.Graphs._fixed

    def filled(graphs, leaf, *others):
        return fixed(graphs, leaf, *others).copy_(leaf) if isinstance(leaf, torch.Tensor) else leaf

    monkeypatch.setattr(cuda_graphs.Graphs, "_fixed", filled)
    monkeypatch.setattr(cuda_graphs, "Pool", lambda: SimpleNamespace(capturing=capturing, counted=nullcontext))
