"""A decoder block: for each of its branches, `residual += scale * post_norm(sublayer(pre_norm(residual)))`.

The block owns all that is the same for every sublayer: the norms, the residual, activation checkpointing, and the
all-reduces of tensor parallelism. Tensors are flat, [tokens, hidden].

A branch's output is added to the residual inside the next norm's kernel. So blocks hand on the residual as two terms,
of which the second is called `pending`.

At the level `offload`, a block keeps nothing on the GPU: its input waits on the host (`layers/offload.py`). The
branches after its mixer treat each row alone, so they run over tiles of the rows, and the backward pass recomputes a
tile and at once takes its gradient. The mixer runs whole, with its projections: its own backward pass is the peak, and
needs their results for all rows anyway.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from packtrain.config.engine import Recompute
from packtrain.layers.context import Context
from packtrain.layers.linear import LinearBase
from packtrain.layers.norm import NormSpec, RmsNorm
from packtrain.layers.offload import HostMemory
from packtrain.layers.sublayer import Sublayer, SublayerSpec
from packtrain.layers.tape import Tape, taped_call
from packtrain.ops.fp8 import Operand
from packtrain.ops.head_plan import spans
from packtrain.ops.rows import scale_rows

UNNAMED = "unnamed"  # begins a branch's name, if the checkpoint has its sublayer's tensors directly on the layer
# Each tile unpacks 4-bit weights, or adds to trained ones' gradients, anew. With so many rows that costs little.
TILE_TOKENS = 8192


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


def added(residual: Tensor, pending: Tensor | None) -> Tensor:
    return residual if pending is None else residual + pending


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
    def sublayers(self) -> list[Sublayer]:
        return [self._parts(branch)[1] for branch in self.spec.branches]

    @property
    def has_cache(self) -> bool:
        return any(math.prod(each.page_shape) or math.prod(each.state_shape) for each in self.sublayers)

    @property
    def handwritten_linears(self) -> list[LinearBase]:
        return [linear for sublayer in self.sublayers for linear in sublayer.handwritten_linears]

    @property
    def whole_and_tiled(self) -> tuple[tuple[Branch, ...], tuple[Branch, ...]]:
        """The branches up to the last that mixes rows, and those after it, which `offload` runs over tiles."""
        first = max((index + 1 for index, each in enumerate(self.sublayers) if not each.is_rowwise), default=0)
        return self.spec.branches[:first], self.spec.branches[first:]

    def _parts(self, branch: Branch) -> tuple[RmsNorm | None, Sublayer, RmsNorm | None]:
        modules: Any = self._modules
        return modules.get(branch.pre_norm), modules[branch.name], modules.get(branch.post_norm)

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
            residual, pending = self._branches(self.spec.branches, residual, pending, context, tape)
        if self.spec.output_scale is None:
            return residual, pending
        return self._times(added(residual, pending), self.spec.output_scale), None

    def _branches(
        self,
        branches: Sequence[Branch],
        residual: Tensor,
        pending: Tensor | None,
        context: Context,
        tape: Tape,
        *,
        needs_outputs: bool = True,
    ) -> tuple[Tensor, Tensor | None]:
        """`needs_outputs` is about those of the block's last branch."""
        tape.saves_all = self.recompute == "nothing"
        for branch in branches:
            pre_norm, sublayer, post_norm = self._parts(branch)
            if pre_norm is None:
                residual = added(residual, pending)
                tape.save(residual)
                inputs = Operand(residual)
            else:
                inputs = sublayer.input_buffer(residual, tape)
                residual = pre_norm.add_and_norm(residual, pending, inputs, tape)
            pending = None
            if not needs_outputs and branch is self.spec.branches[-1] and post_norm is None:
                sublayer.refill_tape(inputs, context, tape)
                break
            pending = sublayer.taped_forward(inputs, context, tape)
            if sublayer.all_reduce is not None:
                sublayer.all_reduce(pending)
            if post_norm is not None:
                pending = post_norm.taped_forward(pending, tape)
            pending = self._scaled(pending)
        return residual, pending

    def taped_backward(self, grad: Tensor, context: Context, tape: Tape, needs_input_grad: bool) -> Tensor:
        """The result is the input's gradient only if that is needed."""
        if self.recompute == "blocks":
            self._branches(self.spec.branches, tape.pop(1)[0], None, context, tape, needs_outputs=False)
        if self.spec.output_scale is not None:
            grad = self._times(grad, self.spec.output_scale)
        stale = self.handwritten_linears if context.overwrites else []
        tape.stale = set(stale)
        if self.recompute == "offload":
            grad = self._offloaded_backward(grad, context, tape, needs_input_grad)
        else:
            for branch in reversed(self.spec.branches):
                grad = self._branch_backward(branch, grad, context, tape, needs_input_grad)
        for linear in stale:
            linear.clear_if_stale(tape)
        return grad

    def _branch_backward(self, branch: Branch, grad: Tensor, context: Context, tape: Tape, needed: bool) -> Tensor:
        pre_norm, sublayer, post_norm = self._parts(branch)
        grad_outputs = self._scaled(grad)
        if post_norm is not None:
            grad_outputs = post_norm.taped_backward(grad_outputs, tape)
        needed = needed or branch is not self.spec.branches[0]
        needed = needed or (pre_norm is not None and pre_norm.weight.requires_grad)
        grad_inputs, deferred = sublayer.taped_backward(grad_outputs, context, tape, needed)
        del grad_outputs
        if grad_inputs is not None and sublayer.all_reduce is not None:
            sublayer.all_reduce(grad_inputs)
        if pre_norm is not None:
            return pre_norm.taped_backward(grad_inputs, tape, grad, deferred)
        (inputs,) = tape.pop(1)
        if deferred is not None:
            deferred(inputs)
        return added(grad, grad_inputs)

    def _offloaded_forward(self, residual: Tensor, context: Context, tape: Tape) -> Tensor:
        if not tape.records:
            return self._tiled_forward(residual, context)
        assert self.host_memory is not None
        with self.host_memory.sending(residual, context.offloaded):
            return self._tiled_forward(residual, context)

    def _tiled_forward(self, residual: Tensor, context: Context) -> Tensor:
        whole, tiled = self.whole_and_tiled
        tape = Tape(records=False)
        residual = added(*self._branches(whole, residual, None, context, tape))
        if not tiled:
            return residual
        outputs = residual if whole else torch.empty_like(residual)  # the block's input must stay as it is
        for rows in spans(len(residual), TILE_TOKENS):
            outputs[rows] = added(*self._branches(tiled, residual[rows], None, self._tile(context, tiled, rows), tape))
        return outputs

    def _offloaded_backward(self, grad: Tensor, context: Context, tape: Tape, needs_input_grad: bool) -> Tensor:
        assert self.host_memory is not None
        whole, tiled = self.whole_and_tiled
        with self.host_memory.fetching(context.offloaded) as inputs:
            residual, pending = self._branches(whole, inputs, None, context, tape, needs_outputs=False)
            if tiled:
                residual, pending = added(residual, pending), None
                grad = self._tiled_backward_(residual, grad, context, tape, needs_input_grad)
            del residual, pending
            for branch in reversed(whole):
                grad = self._branch_backward(branch, grad, context, tape, needs_input_grad)
        return grad

    def _tiled_backward_(self, residual: Tensor, grad: Tensor, context: Context, tape: Tape, needed: bool) -> Tensor:
        """Recomputes the tiled branches from their input `residual`, and overwrites that with its gradient."""
        _, tiled = self.whole_and_tiled
        side_grads = []
        for rows in spans(len(residual), TILE_TOKENS):
            tile, tile_grad = self._tile(context, tiled, rows), grad[rows]
            self._branches(tiled, residual[rows], None, tile, tape, needs_outputs=False)
            for branch in reversed(tiled):
                tile_grad = self._branch_backward(branch, tile_grad, tile, tape, needed)
            residual[rows] = tile_grad
            side_grads.append(tile.side_grads)
        for name in side_grads[0]:
            context.add_side_grad(name, torch.cat([each[name] for each in side_grads]))
        return residual

    def _tile(self, context: Context, branches: Sequence[Branch], rows: slice) -> Context:
        return context.of_rows(rows, [self._parts(branch)[1].spec for branch in branches])

    def _times(self, values: Tensor, name: str) -> Tensor:
        return scale_rows(values.contiguous(), getattr(self, name)[0], values.new_empty(values.shape))

    def _scaled(self, values: Tensor) -> Tensor:
        return values if self.spec.branch_scale == 1 else torch.mul(values, self.spec.branch_scale)
