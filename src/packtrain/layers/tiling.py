"""How an offloaded block runs: all that treats each row alone takes a tile of the rows at a time.

    forward     tiles: norm, projection | whole: mix | tiles: output, norms, MLP
    backward    tiles: norm, projection | whole: mix | tiles: output, norms, MLP, and at once their backward pass
                | whole: mix's backward pass | tiles: the backward pass of the projection and the norm

So for the whole row, the GPU holds only the residual, any side tensors, what `mix` takes, saves and gives, and their
gradients. The tiles' weight gradients add up as those of micro-batches do.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from packtrain.layers.branch import BranchModules, added, branches_forward
from packtrain.layers.context import Context
from packtrain.layers.mixer import Mixer
from packtrain.layers.tape import Tape
from packtrain.ops.fp8 import Operand
from packtrain.ops.head_plan import spans

# Each tile unpacks 4-bit weights, or adds to trained ones' gradients, anew. With so many rows that costs little.
TILE_TOKENS = 8192


class _MixerBranch(NamedTuple):
    """A mixer's branch in three parts: up to the projection, `mix`, and from the output layer on."""

    branch: BranchModules
    mixer: Mixer

    def mixed(self, residual: Tensor, context: Context, tape: Tape) -> Tensor:
        """The first two parts. Only `mix` records on the tape."""
        projection, unrecorded = self.mixer.projection, Tape(records=False)

        def project(rows: slice) -> Tensor:
            return projection.taped_forward(self._inputs(residual[rows], unrecorded), context.of_rows(rows), unrecorded)

        return self.mixer.taped_mix(_joined(project, len(residual)), context, tape)

    def output(self, mixed: Tensor, tile: Context, tape: Tape) -> Tensor:
        return self.branch.leave(self.mixer.output.taped_forward(Operand(mixed), tile, tape), tape)

    def output_backward(self, mixed: Tensor, grad: Tensor, tile: Context, tape: Tape) -> Tensor:
        grad_mixed, deferred = self.mixer.output.taped_backward(self.branch.leave_backward(grad, tape), tile, tape)
        if deferred is not None:
            deferred(mixed)
        assert grad_mixed is not None
        return grad_mixed

    def projection_backward_(
        self, residual: Tensor, grad_projected: Tensor, grad: Tensor, context: Context, tape: Tape, needed: bool
    ) -> None:
        """Adds to `grad`, the residual's gradient."""
        projection = self.mixer.projection
        for rows in spans(len(residual), TILE_TOKENS):
            tile = context.of_rows(rows)
            projection.refill_tape(self._inputs(residual[rows], tape), tile, tape)
            grad[rows] = self.branch.enter_backward(projection, grad_projected[rows], grad[rows], tile, tape, needed)

    def _inputs(self, residual: Tensor, tape: Tape) -> Operand:
        buffer = self.branch.input_buffer(self.mixer.projection, residual, tape)
        return self.branch.enter(buffer, residual, None, tape)[1]


class Tiling(NamedTuple):
    """A block's branches, in their order."""

    whole: Sequence[BranchModules]  # those that cannot be tiled at all; no built-in family has any
    mixing: _MixerBranch | None  # the last branch that mixes rows, if its sublayer is a `Mixer`
    rowwise: Sequence[BranchModules]  # those after it, which treat each row alone

    @classmethod
    def of(cls, branches: Sequence[BranchModules]) -> Self:
        stop = max((index + 1 for index, each in enumerate(branches) if not each.sublayer.is_rowwise), default=0)
        if stop and isinstance(mixer := branches[stop - 1].sublayer, Mixer):
            return cls(branches[: stop - 1], _MixerBranch(branches[stop - 1], mixer), branches[stop:])
        return cls(branches[:stop], None, branches[stop:])

    def forward(self, inputs: Tensor, context: Context) -> Tensor:
        tape = Tape(records=False)
        residual = added(*branches_forward(self.whole, inputs, None, context, tape))
        mixed = self._mixed(residual, context, tape)

        def finish(rows: slice) -> Tensor:
            return added(*self._after_mix(residual[rows], mixed[rows], self._tile(context, rows), tape))

        return _joined(finish, len(residual))

    def backward(self, inputs: Tensor, grad: Tensor, context: Context, tape: Tape, needed: bool) -> Tensor:
        """Recomputes the block from its `inputs`, and returns their gradient if that is `needed`."""
        residual = added(*branches_forward(self.whole, inputs, None, context, tape))
        grad, grad_mixed = self._backward_to_mix(residual, grad, context, tape, needed)
        if self.mixing is not None:
            grad_projected = self.mixing.mixer.taped_mix_backward(grad_mixed, context, tape)
            del grad_mixed
            self.mixing.projection_backward_(residual, grad_projected, grad, context, tape, needed)
        for branch in reversed(self.whole):
            grad = branch.backward(grad, context, tape, needed)
        return grad

    def _backward_to_mix(
        self, residual: Tensor, grad: Tensor, context: Context, tape: Tape, needed: bool
    ) -> tuple[Tensor, Tensor]:
        """The backward pass as far as `mix`. Returns the gradients of the residual there and of `mix`'s result."""
        mixed = self._mixed(residual, context, tape)
        grad_residual, grad_mixed, side_grads = torch.empty_like(residual), mixed.new_empty(mixed.shape), []
        for rows in spans(len(residual), TILE_TOKENS):
            tile, tile_grad = self._tile(context, rows), grad[rows]
            self._after_mix(residual[rows], mixed[rows], tile, tape, needs_outputs=False)
            for branch in reversed(self.rowwise):
                tile_grad = branch.backward(tile_grad, tile, tape, needed)
            grad_residual[rows] = tile_grad
            if self.mixing is not None:
                grad_mixed[rows] = self.mixing.output_backward(mixed[rows], tile_grad, tile, tape)
            side_grads.append(tile.side_grads)
        for name in side_grads[0]:
            context.add_side_grad(name, torch.cat([each[name] for each in side_grads]))
        return grad_residual, grad_mixed

    def _after_mix(
        self, residual: Tensor, mixed: Tensor, tile: Context, tape: Tape, *, needs_outputs: bool = True
    ) -> tuple[Tensor, Tensor | None]:
        """One tile's forward pass from the mixer's output layer to the block's end."""
        pending = None if self.mixing is None else self.mixing.output(mixed, tile, tape)
        return branches_forward(self.rowwise, residual, pending, tile, tape, needs_outputs=needs_outputs)

    def _mixed(self, residual: Tensor, context: Context, tape: Tape) -> Tensor:
        """The result of `mix` for all rows. Without a mixer, it has no columns."""
        return residual[:, :0] if self.mixing is None else self.mixing.mixed(residual, context, tape)

    def _tile(self, context: Context, rows: slice) -> Context:
        return context.of_rows(rows, [branch.sublayer.spec for branch in self.rowwise])


def _joined(compute: Callable[[slice], Tensor], tokens: int) -> Tensor:
    """The results for all tiles in one tensor, which `torch.cat` would hold twice."""
    joined = None
    for rows in spans(tokens, TILE_TOKENS):
        part = compute(rows)
        if joined is None:
            joined = part.new_empty(tokens, part.shape[1])
        joined[rows] = part
        del part
    assert joined is not None
    return joined
