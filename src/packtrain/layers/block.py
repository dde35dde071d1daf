"""A decoder block: a few branches (`layers/branch.py`), each of which adds a sublayer's result to the residual.

The block owns all that is the same for every sublayer: the norms, the residual, activation checkpointing, and the
all-reduces of tensor parallelism. Tensors are flat, [tokens, hidden].

At the level `offload`, a block keeps nothing on the GPU: its input waits on the host (`layers/offload.py`), and it runs
over tiles of the rows (`layers/tiling.py`).
"""

import math
from abc import ABC, abstractmethod
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from packtrain.config.engine import Recompute
from packtrain.layers.branch import BranchModules, added, branches_forward
from packtrain.layers.context import Context
from packtrain.layers.linear import LinearBase
from packtrain.layers.norm import NormSpec, RmsNorm
from packtrain.layers.offload import HostMemory
from packtrain.layers.sublayer import Sublayer, SublayerSpec
from packtrain.layers.tape import Tape, taped_call
from packtrain.layers.tiling import Tiling
from packtrain.ops.rows import scale_rows

UNNAMED = "unnamed"  # begins a branch's name, if the checkpoint has its sublayer's tensors directly on the layer


class Branch(NamedTuple):
    """The strings are the modules' names in the published checkpoint. A norm without a name is left out."""

    name: str
    sublayer: SublayerSpec
    pre_norm: str | None
    post_norm: str | None = None


class LayerSpec(NamedTuple):
    branches: tuple[Branch, ...]  # usually a mixer and a feed-forward
    hidden: int
    norm: NormSpec
    branch_scale: float = 1.0
    output_scale: str | None = None  # the name of a stored constant that multiplies the residual after the last branch

    def split(self, parts: int) -> "LayerSpec":
        """What each of `parts` tensor ranks computes."""
        return self._replace(
            branches=tuple(each._replace(sublayer=each.sublayer.on_tensor_rank(parts)) for each in self.branches)
        )


class Stage(nn.Module, ABC):
    """A step from the residual to the residual. Calling it runs it as one autograd node."""

    recompute: Recompute = "cheap"

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.hidden = hidden  # the width of its result

    @abstractmethod
    def taped_forward(
        self, residual: Tensor, pending: Tensor | None, context: Context, tape: Tape
    ) -> tuple[Tensor, Tensor | None]: ...

    @abstractmethod
    def taped_backward(self, grad: Tensor, context: Context, tape: Tape, needs_input_grad: bool) -> Tensor: ...

    def forward(self, residual: Tensor, context: Context) -> Tensor:
        return taped_call(
            lambda residual, tape: added(*self.taped_forward(residual, None, context, tape)),
            lambda grad, tape, needed: self.taped_backward(grad, context, tape, needed),
            residual,
            self.parameters(),
        )


class FinalNorm(Stage):
    def __init__(self, hidden: int, spec: NormSpec) -> None:
        super().__init__(hidden)
        self.norm = RmsNorm(hidden, spec)

    def taped_forward(
        self, residual: Tensor, pending: Tensor | None, context: Context, tape: Tape
    ) -> tuple[Tensor, None]:
        return self.norm.taped_forward(added(residual, pending), tape), None

    def taped_backward(self, grad: Tensor, context: Context, tape: Tape, needs_input_grad: bool) -> Tensor:
        return self.norm.taped_backward(grad, tape)


class Block(Stage):
    host_memory: HostMemory | None = None  # at the level `offload`; all blocks share it

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__(spec.hidden)
        self.spec = spec
        for branch in spec.branches:
            if branch.pre_norm is not None:
                self.add_module(branch.pre_norm, RmsNorm(spec.hidden, spec.norm))
            self.add_module(branch.name, branch.sublayer.build())
            if branch.post_norm is not None:
                self.add_module(branch.post_norm, RmsNorm(spec.hidden, spec.norm))
        if spec.output_scale is not None:
            self.register_parameter(spec.output_scale, nn.Parameter(torch.empty(1), requires_grad=False))
        if not all(each.ndim for each in self.parameters()):
            raise TypeError("A sublayer holds a scalar with the shape [1], since checkpoints address rows.")

    @property
    def branches(self) -> list[BranchModules]:
        modules: Any = self._modules
        return [
            BranchModules(modules.get(pre_norm), modules[name], modules.get(post_norm), self.spec.branch_scale, at > 0)
            for at, (name, _, pre_norm, post_norm) in enumerate(self.spec.branches)
        ]

    @property
    def sublayers(self) -> list[Sublayer]:
        return [branch.sublayer for branch in self.branches]

    @property
    def has_cache(self) -> bool:
        return any(math.prod(each.page_shape) or math.prod(each.state_shape) for each in self.sublayers)

    @property
    def handwritten_linears(self) -> list[LinearBase]:
        return [linear for sublayer in self.sublayers for linear in sublayer.handwritten_linears]

    def taped_forward(
        self, residual: Tensor, pending: Tensor | None, context: Context, tape: Tape
    ) -> tuple[Tensor, Tensor | None]:
        if self.recompute == "blocks" and tape.records:
            residual, pending = added(residual, pending), None
            tape.save(residual)
            tape = Tape(records=False)
        if self.recompute == "offload" and context.sampling is None:
            residual, pending = self._offloaded_forward(added(residual, pending), context, tape), None
        else:
            tape.saves_all = self.recompute == "nothing"
            residual, pending = branches_forward(self.branches, residual, pending, context, tape)
        if self.spec.output_scale is None:
            return residual, pending
        return self._times(added(residual, pending), self.spec.output_scale), None

    def taped_backward(self, grad: Tensor, context: Context, tape: Tape, needs_input_grad: bool) -> Tensor:
        """The result is the input's gradient only if that is needed."""
        if self.recompute == "blocks":
            branches_forward(self.branches, tape.pop(1)[0], None, context, tape, needs_outputs=False)
        if self.spec.output_scale is not None:
            grad = self._times(grad, self.spec.output_scale)
        stale = self.handwritten_linears if context.overwrites else []
        tape.stale = set(stale)
        if self.recompute == "offload":
            assert self.host_memory is not None
            with self.host_memory.fetching(context.offloaded) as inputs:
                grad = Tiling.of(self.branches).backward(inputs, grad, context, tape, needs_input_grad)
        else:
            for branch in reversed(self.branches):
                grad = branch.backward(grad, context, tape, needs_input_grad)
        for linear in stale:
            linear.clear_if_stale(tape)
        return grad

    def _offloaded_forward(self, residual: Tensor, context: Context, tape: Tape) -> Tensor:
        assert self.host_memory is not None
        with self.host_memory.sending(residual, context.offloaded) if tape.records else nullcontext():
            return Tiling.of(self.branches).forward(residual, context)

    def _times(self, values: Tensor, name: str) -> Tensor:
        return scale_rows(values.contiguous(), getattr(self, name)[0], values.new_empty(values.shape))
