import gc
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakBytes(TorchDispatchMode):
    """The most that the tensors made inside it hold at one time, on any device."""

    def __init__(self, interpreted=False):
        super().__init__()
        self.peak, self._live, self._interpreted = 0, weakref.WeakKeyDictionary(), interpreted

    def __enter__(self):
        gc.freeze()  # which makes the collections below quick
        return super().__enter__()

    def __exit__(self, *exception):
        gc.unfreeze()
        return super().__exit__(*exception)

    def __torch_dispatch__(self, operator, types, arguments, options=None):
        results = operator(*arguments, **options or {})
        for storage in _storages(results) - _storages((arguments, options)):
            if self._interpreted:
                gc.collect()  # Triton's interpreter leaves a launch's arguments in a reference cycle
            self._live[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self._live.values()))
        return results


def _storages(values):
    return {each.untyped_storage() for each in tree_leaves(values) if isinstance(each, torch.Tensor)}
