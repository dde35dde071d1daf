"""All-reduces the gradients of parameters that several ranks hold, once a step, and counts each once in the norm."""

from collections.abc import Mapping

import torch
from torch import Tensor, distributed, nn

from packtrain.distributed.buckets import ALIGNMENT
from packtrain.distributed.mesh import Ranks
from packtrain.distributed.sharding import sharding_of
from packtrain.models.trainable import TrainableModel


class GradSync:
    def __init__(self, model: TrainableModel, ranks: Ranks, flat: Tensor, spans: Mapping[nn.Parameter, slice]) -> None:
        """`spans` say where in `flat` this rank's part of each parameter's gradient is, and are aligned."""
        unit, self._sharding = ALIGNMENT, sharding_of(model)
        self._unsharded: list[Tensor] = []  # the sums of single trained rows, which lie in no bucket
        self._ranks, self._flat = ranks, flat
        self._partial: list[Tensor] = []
        self._tied: Tensor | None = None
        self._shares = None if ranks.size == 1 else flat.new_ones(len(flat) // unit, dtype=torch.float64)
        if self._shares is None:
            return
        self._shares /= ranks.replicas.size
        names = {parameter: name for name, parameter, _ in model.named_slices()}
        for parameter, span in spans.items():
            name, shares = names[parameter], self._shares[span.start // unit : span.stop // unit]
            if ranks.tensor.size > 1 and name not in model.splits:
                shares /= ranks.tensor.size
            if self._sharding is not None and parameter in model.trained_rows:
                shares /= self._sharding.ranks.size
                self._unsharded.append(flat[span])
            if name in model.partial_grads:
                self._partial.append(flat[span])
            if name == model.tied_across_stages:
                shares /= 2
                self._tied = flat[span]

    def add_up(self) -> None:
        self._ranks.replicas.sum_(self._flat)
        for sums in self._unsharded:
            if self._sharding is not None and len(sums):
                self._sharding.ranks.sum_(sums)
        if any(map(len, self._partial)):
            sums = self._ranks.tensor.sum_(torch.cat(self._partial)).split([len(each) for each in self._partial])
            torch._foreach_copy_(self._partial, sums)
        if self._tied is not None and len(self._tied):
            stages, theirs = self._ranks.stages, torch.empty_like(self._tied)
            other = {"group": stages.group, "group_peer": stages.size - 1 - stages.rank}
            both = (distributed.isend, self._tied), (distributed.irecv, theirs)
            for work in distributed.batch_isend_irecv([distributed.P2POp(*each, **other) for each in both]):
                work.wait()
            self._tied += theirs

    def counted_once(self, squares: Tensor) -> Tensor:
        """This rank's share of the squared norm. `squares` has a value for each unit of the flat buffer."""
        return squares.sum() if self._shares is None else squares @ self._shares
