"""The blocks' forward and backward passes as CUDA graphs, captured once for each shape of batch.

The embedding, the head and the objective stay outside, so a graph serves any method and any number of scored tokens.
All graphs share one pool of memory, since a backward pass follows its forward pass at once. A pool's blocks can be
split but not joined, so the largest batch is captured first, and a still larger one starts a new pool.

Collectives are never captured. A sharded model's passes are cut into a graph for each bucket, and the host launches
the collectives between the replays. So each rank can capture whenever it meets a new shape.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from packtrain.layers.block import Stage
from packtrain.layers.branch import added
from packtrain.layers.context import Context
from packtrain.layers.exchange import Exchange
from packtrain.layers.tape import Tape, taped_call
from packtrain.ops.accumulate import accumulator_of
from packtrain.ops.graph_pool import Pool

TOKEN_MULTIPLE = 256  # to which batches are padded, so that there are few shapes

Announce = Callable[[Stage], None]
_Pass = list[Callable[[], None]]  # replays, and the exchange's calls between them


class _Call(NamedTuple):
    """The residual and the context, flattened. The residual is the first leaf."""

    leaves: list[Any]
    structure: pytree.TreeSpec
    trains: bool
    needs_gradient: bool  # of the residual

    @property
    def tokens(self) -> int:
        return len(self.leaves[0])

    @property
    def key(self) -> tuple[Any, ...]:
        shapes = (leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in self.leaves)
        return self.trains, self.needs_gradient, *shapes


class _Captured(NamedTuple):
    call: _Call  # on the tensors that the graphs read; the residual's also receives its gradient
    outputs: Tensor  # which is also where the backward graph reads their gradient
    forward: _Pass
    backward: _Pass


def chained(
    stages: Sequence[Stage],
    residual: Tensor,
    context: Context,
    tape: Tape,
    first: int = 0,
    announce: Announce | None = None,
) -> Tensor:
    """Runs the stages without autograd. Those from `first` on record on the tape."""
    later = range(max(first, 1), len(stages)) if tape.records else []
    recomputed = [index for index in later if stages[index].recompute == "blocks"]
    # One allocation for the saved inputs. Taken one by one, they would split the large buffers that the MLPs free.
    buffers = dict(zip(recomputed, residual.new_empty(len(recomputed), len(residual), stages[0].hidden), strict=True))
    pending = None
    for index, stage in enumerate(stages):
        if announce is not None:
            announce(stage)
        if index in buffers:
            buffer = buffers[index]
            residual = buffer.copy_(residual) if pending is None else torch.add(residual, pending, out=buffer)
            pending = None
        residual, pending = stage.taped_forward(
            residual, pending, context, tape if index >= first else Tape(records=False)
        )
    return added(residual, pending)


class Graphs:
    def __init__(self, stages: Sequence[Stage], exchange: Exchange | None = None) -> None:
        self._stages, self._exchange = stages, exchange or Exchange()
        self._trained = [each for stage in stages for each in stage.parameters() if each.requires_grad]
        # Stands for the parameters in autograd. A live graph that held a real one would tie it to the default stream,
        # and an autograd sublayer could then not be captured.
        self._anchor = torch.empty(0, requires_grad=True)
        self._captured: dict[tuple[Any, ...], _Captured] = {}
        self._largest: dict[bool, _Call] = {}  # by whether it trains
        self._buffers: dict[tuple[Any, ...], Tensor] = {}  # with a row for each token; all graphs use their first rows
        self._pool = Pool()
        self._awaited: weakref.ref[Any] | None = None  # lives while a backward pass may still come

    def __len__(self) -> int:
        return len(self._captured)

    def prepare(self, residual: Tensor, context: Context) -> tuple[_Call, _Captured] | None:
        """Finds or captures the graphs for such inputs. None if no graph can take them now."""
        if self._awaited is not None and self._awaited() is not None:
            return None
        needs_gradient = torch.is_grad_enabled() and residual.requires_grad
        trains = needs_gradient or (torch.is_grad_enabled() and bool(self._trained))
        call = _Call(*pytree.tree_flatten((residual.detach(), context.graph_inputs)), trains, needs_gradient)
        if (captured := self._captured.get(call.key)) is not None:
            return call, captured
        return (call, self._add(call)) if not trains or all(map(accumulator_of, self._trained)) else None

    def run(self, residual: Tensor, context: Context) -> Tensor | None:
        """The stages' result, valid until the next call or the backward pass. None if no graph can give it."""
        if (prepared := self.prepare(residual, context)) is None:
            return None
        call, captured = prepared

        def forward(_: Tensor, __: Tape) -> Tensor:
            for fixed, given in zip(captured.call.leaves, call.leaves, strict=True):
                if isinstance(fixed, Tensor):
                    fixed.copy_(given)
            for step in captured.forward:
                step()
            return captured.outputs.detach()

        def backward(grad: Tensor, _: Tape, needs_input_grad: bool) -> Tensor | None:
            captured.outputs.copy_(grad)
            for step in captured.backward:
                step()
            self.release()
            return captured.call.leaves[0].detach() if needs_input_grad else None

        self._awaited = weakref.ref(backward)
        return taped_call(forward, backward, residual, [self._anchor] if self._trained else [])

    def release(self) -> None:
        """Frees the pool for the next forward pass, even if a traceback still refers to the last one."""
        self._awaited = None

    def _add(self, call: _Call) -> _Captured:
        try:
            if call.trains not in self._largest or call.tokens > self._largest[call.trains].tokens:
                self._start_again(self._largest | {call.trains: call})
            else:
                self._capture(call)
        except BaseException:
            self._forget()
            raise
        return self._captured[call.key]

    def _forget(self) -> None:
        self._captured, self._largest, self._buffers, self._pool = {}, {}, {}, Pool()

    def _start_again(self, largest: dict[bool, _Call]) -> None:
        self._forget()
        torch.cuda.empty_cache()  # which the allocator cannot do by itself during a capture
        self._largest = largest
        for trains in sorted(largest, reverse=True):
            largest[trains] = self._capture(largest[trains]).call

    def _capture(self, call: _Call) -> _Captured:
        """Captures the graphs for one shape. Nothing is computed, so it does not matter what the inputs hold."""
        leaves = [self._fixed(leaf, place, call.tokens) for place, leaf in enumerate(call.leaves)]
        residual, inputs = pytree.tree_unflatten(leaves, call.structure)
        outputs = self._fixed(residual[:, :1].expand(-1, self._stages[-1].hidden), -1, call.tokens)
        with self._pool.counted():
            graphs = self._passes(call, residual, Context(*inputs), outputs)
        self._captured[call.key] = _Captured(call._replace(leaves=leaves), outputs, *graphs)
        return self._captured[call.key]

    def _passes(self, call: _Call, residual: Tensor, context: Context, outputs: Tensor) -> tuple[_Pass, _Pass]:
        tape = Tape(records=call.trains)
        trained = [any(each.requires_grad for each in stage.parameters()) for stage in self._stages]
        first = 0 if call.needs_gradient or not call.trains else trained.index(True)  # earlier ones need no tape
        forward: _Pass = []
        backward: _Pass = []
        with self._capturing(forward, self._exchange.before_forward) as announce:
            outputs.copy_(chained(self._stages, residual, context, tape, first, announce))
        if call.trains:
            with self._capturing(backward, self._exchange.before_backward) as announce:
                grad: Any = outputs
                for index in reversed(range(first, len(self._stages))):
                    announce(self._stages[index])
                    grad = self._stages[index].taped_backward(grad, context, tape, index > first or call.needs_gradient)
                if call.needs_gradient:
                    residual.copy_(grad)
        return forward, backward

    @contextmanager
    def _capturing(self, steps: _Pass, exchange: Announce) -> Iterator[Announce]:
        """Captures a pass into `steps`. Yields the function to call before each stage, which may begin a new graph."""
        current = None

        def announce(stage: Stage) -> None:
            nonlocal current
            if (bucket := self._exchange.bucket_of(stage)) in (None, current):
                return
            if current is not None:
                capture.close()
                steps.append(capture.enter_context(self._pool.capturing()).replay)
            steps.insert(-1, partial(exchange, stage))
            current = bucket

        with ExitStack() as capture:
            steps.append(capture.enter_context(self._pool.capturing()).replay)
            yield announce

    def _fixed(self, leaf: Any, place: int, tokens: int) -> Any:
        """The buffer from which a graph reads this input. Those with a row for each token are shared by all graphs."""
        if not isinstance(leaf, Tensor):
            return leaf
        if len(leaf) != tokens:
            return torch.empty_like(leaf)
        if (key := (place, leaf.shape[1:], leaf.dtype)) not in self._buffers:
            self._buffers[key] = leaf.new_empty(max(call.tokens for call in self._largest.values()), *leaf.shape[1:])
        return self._buffers[key][:tokens]
