"""Gated DeltaNet, Qwen3.5's recurrent mixer: a convolution, the gated delta rule (`ops/delta/`) and a gated norm.

One matmul gives `projected`, [tokens, ...], whose columns are the convolution's inputs, the norm's gate, and the
logits of beta and of the decay. The backward pass overwrites each part with its gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from packtrain.batch import Layout
from packtrain.layers.context import Context, Decode, Prefill
from packtrain.layers.linear import DeferredWeightGrad, Linear
from packtrain.layers.mixer import HandwrittenMixer
from packtrain.layers.norm import NormSpec, RmsNorm
from packtrain.layers.sublayer import CountPairs, SublayerSpec, WorstBatch, divided
from packtrain.layers.tape import Tape
from packtrain.ops import backend
from packtrain.ops.conv import ConvPlan, inputs_at
from packtrain.ops.delta import kernels_are_right
from packtrain.ops.delta.contract import CHUNK, Chunks, DeltaInputs, DeltaKernel, DeltaSizes, FinalStates
from packtrain.ops.delta.conv import conv_qkv, conv_qkv_backward_
from packtrain.ops.delta.reference import ReferenceDelta
from packtrain.ops.delta.spans import spans_of
from packtrain.ops.delta.step import DecayWeights, delta_step, log_decay_and_beta, state_parts, state_size
from packtrain.ops.delta.tree import TreeDelta, workspace_bytes
from packtrain.ops.gated_norm import gated_norm, gated_norm_backward_

_NAMES = ("in_proj_qkv",) * 3 + ("in_proj_z", "in_proj_b", "in_proj_a")


@dataclass(frozen=True)
class DeltaNetSpec(SublayerSpec):
    hidden: int
    sizes: DeltaSizes
    taps: int
    norm: NormSpec

    def build(self) -> "DeltaNet":
        return DeltaNet(self)

    def split(self, parts: int) -> Self:
        key_heads = divided(self.sizes.num_key_heads, parts, "linear attention key heads (linear_num_key_heads)")
        sizes = self.sizes._replace(num_key_heads=key_heads, num_value_heads=self.sizes.num_value_heads // parts)
        return replace(self, sizes=sizes)


class DeltaNetPlan(NamedTuple):
    conv: ConvPlan
    rule: DeltaKernel


class _Taps(nn.Module):
    """The convolution's weight, as `nn.Conv1d` stores it."""

    def __init__(self, widths: list[int], taps: int) -> None:
        super().__init__()
        self.widths = widths  # the sections of its rows, as in a `Linear`
        self.weight = nn.Parameter(torch.empty(sum(widths), 1, taps))


class DeltaNet(HandwrittenMixer):
    spec: DeltaNetSpec

    def __init__(self, spec: DeltaNetSpec) -> None:
        super().__init__(spec)
        sizes = spec.sizes
        heads, values = sizes.num_value_heads, sizes.widths[2]
        self.projection = Linear(spec.hidden, [*sizes.widths, values, heads, heads], _NAMES)
        self.conv1d = _Taps(sizes.widths, spec.taps)
        self.A_log = nn.Parameter(torch.empty(heads))
        self.dt_bias = nn.Parameter(torch.empty(heads))
        self.norm = RmsNorm(sizes.value_dim, spec.norm)
        self.output = Linear(values, [spec.hidden], ["out_proj"])
        self.state_shape = (state_size(sizes, spec.taps),)
        self._has_kernels = sizes.has_kernels
        self.is_capturable = self._has_kernels  # the reference's loops follow each batch's layout

    def check_kernels(self, like: Tensor) -> None:
        if self._has_kernels and not kernels_are_right(self.spec.sizes, like.dtype, like.device):
            self._has_kernels = self.is_capturable = False

    def plan(self, layout: Layout, like: Tensor) -> DeltaNetPlan:
        return DeltaNetPlan(ConvPlan.of(layout, self.spec.taps, like.device), self._rule(layout, like))

    def plan_continued(self, layout: Layout, positions: Sequence[range], like: Tensor) -> DeltaNetPlan:
        return DeltaNetPlan(ConvPlan.after_histories(layout, self.spec.taps, like.device), self._rule(layout, like))

    def _rule(self, layout: Layout, like: Tensor) -> DeltaKernel:
        if self._has_kernels and backend.uses_triton(like):
            return TreeDelta.plan(spans_of(layout), self.spec.sizes, like.device)
        return ReferenceDelta(tuple(spans_of(layout)), self.spec.sizes)

    def taped_mix(self, projected: Tensor, context: Context, tape: Tape) -> Tensor:
        step = context.sampling
        conv_inputs, gate, logits = self._parts(projected)
        if isinstance(step, Decode):
            states = step.caches[self].states
            heads = delta_step(conv_inputs, logits, self._taps, self._decay, states, step.slots, self.spec.sizes)
        elif isinstance(step, Prefill):
            heads = self._prefill(step, conv_inputs, logits, context.plans[self.spec])
        else:
            plan: DeltaNetPlan = context.plans[self.spec]
            qkv = conv_qkv(conv_inputs, self._taps, plan.conv, self.spec.sizes)
            heads, chunks = plan.rule.forward(DeltaInputs(qkv, *log_decay_and_beta(logits, self._decay)))
            tape.save(projected, qkv if tape.saves_all else None, heads, *chunks)
        return gated_norm(heads, gate, self.norm.scale)

    def _prefill(self, step: Prefill, conv_inputs: Tensor, logits: Tensor, plan: DeltaNetPlan) -> Tensor:
        matrices, history = state_parts(step.caches[self].states.values, self.spec.sizes)
        tokens, initial = len(conv_inputs), None
        if step.continues:
            initial = step.states_before(matrices).contiguous()
            conv_inputs = torch.cat([step.states_before(history).flatten(0, 1).to(conv_inputs.dtype), conv_inputs])
        qkv = conv_qkv(conv_inputs, self._taps, plan.conv, self.spec.sizes)[-tokens:]
        history[step.slots] = inputs_at(conv_inputs, plan.conv.sources[-tokens:][step.last_rows]).to(history.dtype)
        gates = log_decay_and_beta(logits, self._decay)
        for gate in gates:  # each last token is taken again, so here it neither decays the state nor writes to it
            gate.index_fill_(0, step.last_rows, 0)
        finals = FinalStates(matrices, step.slots, step.last_rows, initial)
        return plan.rule.forward(DeltaInputs(qkv, *gates), finals)[0]

    def taped_mix_backward(
        self, grad: Tensor, context: Context, tape: Tape, deferred: DeferredWeightGrad | None = None
    ) -> Tensor:
        plan: DeltaNetPlan = context.plans[self.spec]
        qkv, heads, *chunks = tape.pop(4)
        projected: Tensor = tape.pop(1)[0]
        conv_inputs, gate, logits = self._parts(projected)
        gated_norm_backward_(heads, gate, self.norm.scale, grad, tape.grad_sum_if_trained(self.norm.weight))
        if deferred is not None:
            deferred(heads.flatten(1))  # now the norm's result
        if qkv is None:
            qkv = conv_qkv(conv_inputs, self._taps, plan.conv, self.spec.sizes)
        gates = tape.record(lambda logits: log_decay_and_beta(logits, self._decay), [logits], self._decay)
        grads = plan.rule.backward(DeltaInputs(qkv, *gates), Chunks(*chunks), grad.view_as(heads))
        del qkv
        logits.copy_(tape.replay_backward(grads[1:])[0])
        grad_taps = tape.grad_sum_if_trained(self.conv1d.weight)
        grad_taps = None if grad_taps is None else grad_taps.squeeze(1)
        conv_qkv_backward_(conv_inputs, self._taps, plan.conv, self.spec.sizes, grads.qkv, grad_taps)
        return projected

    def _parts(self, projected: Tensor) -> tuple[Tensor, ...]:
        sizes = self.spec.sizes
        return projected.split_with_sizes([sum(sizes.widths), sizes.widths[2], 2 * sizes.num_value_heads], 1)

    @property
    def _taps(self) -> Tensor:
        return self.conv1d.weight.squeeze(1)

    @property
    def _decay(self) -> DecayWeights:
        return DecayWeights(self.A_log, self.dt_bias)

    @property
    def transient_width(self) -> int:
        """qkv and its gradient, three tensors like the values, and two with a chunk's pairs."""
        sizes = self.spec.sizes
        return 2 * sum(sizes.widths) + 3 * sizes.widths[2] + 2 * sizes.num_value_heads * CHUNK

    def workspace_bytes(self, worst: WorstBatch) -> float:
        return workspace_bytes(self.spec.sizes, max(worst.tokens, worst.dense_tokens), worst.segments, worst.forks)

    def backward_bytes(self, worst: WorstBatch, tokens: int, itemsize: int) -> float:
        """The projection's gradient takes the place of its result."""
        return super().backward_bytes(worst, tokens, itemsize) - tokens * itemsize * self.projection.outputs

    def mixing_flops(self, pairs: CountPairs) -> int:
        """The recurrence's own: it predicts, writes and reads, each with the whole state."""
        heads, key_dim, value_dim = self.spec.sizes.state_shape
        return 6 * heads * key_dim * value_dim * pairs(1)
