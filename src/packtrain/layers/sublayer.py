"""The layer contract. A sublayer is a mixer or a feed-forward; the block around it owns the norms and the residual.

A new one needs a spec with `build`, and a module with `forward` in plain torch. It then trains with packing, LoRA,
recomputation, CUDA graphs and every kind of parallelism, and the planner traces its memory. The rest is optional:

    if it mixes tokens         `plan` to follow the prefix tree, and `page_shape` or `state_shape` for decoding
    to hold long rows          a `Mixer`, whose linear layers can run over tiles
    to split it over ranks     `SublayerSpec.split`; otherwise each tensor rank computes all of it
    to make it faster          `taped_forward` and `taped_backward` by hand, in place of `forward`
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from packtrain.batch import Layout
from packtrain.errors import UsageError
from packtrain.layers.context import Context
from packtrain.layers.linear import DeferredWeightGrad, Linear, LinearBase
from packtrain.layers.tape import Tape
from packtrain.ops.fp8 import Operand

InputGrad = tuple[Tensor | None, DeferredWeightGrad | None]
AllReduce = Callable[[Tensor], Tensor]  # a sum over the tensor ranks, in place
CountPairs = Callable[[int | None], int]  # a batch's pairs of a query and a key that it sees, within a window


class WorstBatch(NamedTuple):
    """Bounds on a run's micro-batches, on the GPU for which it is planned."""

    gpu_generation: int
    keys_per_query: float  # on average
    dense_tokens: int  # in a micro-batch that is one long sequence, or 0 if there is none
    tokens: int  # in any other
    keys: int  # of those, with a shared prefix counted once for each branch
    segments: int
    forks: int  # the segments that start inside another
    saves_memory: bool = False  # see `Sublayer.saves_memory`


@dataclass(frozen=True)
class SublayerSpec(ABC):
    """A sublayer's sizes and settings. Sublayers with equal specs share one plan for each batch."""

    @abstractmethod
    def build(self) -> "Sublayer":
        """With parameters that hold anything."""

    def split(self, parts: int) -> Self:
        """The spec of what each of `parts` tensor ranks computes, such that their outputs add up to the whole.

        The parameters' rules follow from it. One whose shape differs in the narrower sublayer is split there. One that
        keeps its shape sees only this rank's part of the work, so its gradient is all-reduced.
        """
        return self

    @property
    def reads(self) -> dict[str, int]:
        """The name and the width of each tensor in `Context.sides` that `forward` reads.

        An earlier sublayer writes it, or the model's `Entry`.
        """
        return {}

    @property
    def writes(self) -> tuple[str, ...]:
        return ()

    def on_tensor_rank(self, parts: int) -> Self:
        """`split`, unless it uses a side tensor, whose gradient would then need an all-reduce too."""
        return self if self.stays_whole else self.split(parts)

    @property
    def stays_whole(self) -> bool:
        """Whether each tensor rank computes all of it."""
        return bool(self.reads or self.writes) or type(self).split is SublayerSpec.split


def divided(size: int, parts: int, what: str) -> int:
    """For `SublayerSpec.split`."""
    if size % parts:
        raise UsageError(f"The model has {size} {what}. Give --tensor-parallel a number that divides that.")
    return size // parts


class Sublayer(nn.Module):
    """Its attributes have the names of the published checkpoint, but for each `Linear`, which states its own."""

    page_shape: tuple[int, ...] = (0,)  # what it caches for each page of tokens
    window: int | None = None  # how many of the last tokens' pages it reads, the new token included; None for all
    state_shape: tuple[int, ...] = (0,)  # what it caches for each sequence, in fp32
    is_capturable = True  # in a CUDA graph: no shape or branch depends on the values in a tensor
    saves_memory = False  # set while blocks are offloaded: of several kernels, it should plan for the most frugal

    def __init__(self, spec: SublayerSpec) -> None:
        super().__init__()
        self.spec = spec
        self.all_reduce: AllReduce | None = None  # set if it is one part of a split sublayer
        self.tensor_ranks = 1

    def check_kernels(self, like: Tensor) -> None:
        """Called before the first batch if Triton's kernels apply, for a sublayer that tests its own on this GPU."""

    def plan(self, layout: Layout, like: Tensor) -> Any:
        """Work on the host, once for each batch, whose result is `context.plans[self.spec]`.

        A CUDA graph serves all plans whose tensors have the same shapes and whose other values are equal.
        """
        return None

    def plan_continued(self, layout: Layout, positions: Sequence[range], like: Tensor) -> Any:
        """`plan` for a prefill from cached tokens. Each sequence is a root of `layout`, and has these positions."""
        return self.plan(layout, like)

    @property
    def is_rowwise(self) -> bool:
        """Whether it may run over tiles of the rows. Any plan must then be a tensor with a row for each token."""
        return type(self).plan is Sublayer.plan and not self.spec.writes

    def forward(self, inputs: Tensor, context: Context) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden]"""
        raise NotImplementedError

    @property
    def linears(self) -> list[Linear]:
        return [each for each in self.modules() if isinstance(each, Linear)]

    @property
    def handwritten_linears(self) -> Sequence[LinearBase]:
        """Those whose weight gradient the block's tape forms itself. All others are added up by autograd."""
        return [] if type(self).taped_backward is Sublayer.taped_backward else self.linears

    def input_buffer(self, residual: Tensor, tape: Tape) -> Operand:
        """Where the norm before it writes its inputs."""
        return Operand.empty(residual, residual.shape[1])

    def taped_forward(self, inputs: Operand, context: Context, tape: Tape) -> Tensor:
        """Runs `forward` under autograd."""
        assert inputs.plain is not None
        return self._record(self, inputs.plain, context, tape)

    def refill_tape(self, inputs: Operand, context: Context, tape: Tape) -> None:
        """`taped_forward` where nothing needs its outputs, as at the end of a recomputed block."""
        self.taped_forward(inputs, context, tape)

    def taped_backward(self, grad: Tensor, context: Context, tape: Tape, needs_input_grad: bool) -> InputGrad:
        """Returns the inputs' gradient, and any work on the weights' gradients that waits for the inputs."""
        return self._replay_backward(grad, context, tape), None

    def _record(
        self, function: Callable[[Tensor, Context], Tensor], inputs: Tensor, context: Context, tape: Tape
    ) -> Tensor:
        """`Tape.record`, with the side tensors among the function's inputs and outputs."""
        reads, writes = self.spec.reads, self.spec.writes

        def run(inputs: Tensor, *sides: Tensor) -> list[Tensor]:
            context.sides.update(zip(reads, sides, strict=True))
            return [function(inputs, context), *(context.sides[name] for name in writes)]

        results: list[Tensor] = tape.record(run, [inputs, *(context.sides[name] for name in reads)], self.parameters())
        outputs, *sides = results
        context.sides.update(zip(writes, sides, strict=True))
        return outputs

    def _replay_backward(self, grad: Tensor, context: Context, tape: Tape) -> Tensor:
        side_grads = [context.side_grads.pop(name, None) for name in self.spec.writes]
        grad_inputs, *read_grads = tape.replay_backward([grad, *side_grads])
        for name, read_grad in zip(self.spec.reads, read_grads, strict=True):
            context.add_side_grad(name, read_grad)
        return grad_inputs

    @property
    def transient_width(self) -> int:
        """The elements for each token that its backward pass holds for a moment, beyond what was saved."""
        return max((linear.outputs for linear in self.linears), default=0)

    def workspace_bytes(self, worst: WorstBatch) -> float:
        """What its kernels take for a moment besides, where that is not proportional to the tokens."""
        return 0

    def backward_bytes(self, worst: WorstBatch, tokens: int, itemsize: int) -> float:
        """All that its backward pass holds beyond what was saved, in an offloaded block: no MLP has freed room."""
        gradients = sum(max(linear.inputs, linear.outputs) for linear in self.linears)
        return tokens * itemsize * (gradients + self.transient_width) + self.workspace_bytes(worst)

    def mixing_flops(self, pairs: CountPairs) -> int:
        """Those of its forward pass outside its linear layers."""
        return 0
