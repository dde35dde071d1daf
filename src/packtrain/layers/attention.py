"""Grouped-query attention over a prefix tree, with rotary positions, and optionally sinks and a QK norm.

qkv is [tokens, num_heads + 2 * num_kv_heads, head_dim], from one matmul.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor, nn

from packtrain.batch import Layout
from packtrain.layers.context import Context, Decode, Prefill
from packtrain.layers.linear import DeferredWeightGrad, Linear
from packtrain.layers.mixer import HandwrittenMixer, Mixer
from packtrain.layers.norm import NormSpec, RmsNorm
from packtrain.layers.rotary import Rotary
from packtrain.layers.sublayer import CountPairs, SublayerSpec, WorstBatch, divided
from packtrain.layers.tape import Tape, taped_call
from packtrain.ops.attention import (
    CUDNN_FROM_KEYS,
    CUDNN_FROM_KEYS_ON_TREES,
    attend,
    attend_backward,
    cudnn,
    kernel_for,
    planned_attention,
    suits_cudnn,
)
from packtrain.ops.attention.continued import ContinuedAttention
from packtrain.ops.attention.contract import QKV, AttentionParams, Kernel, Sizes, has_kernel, rounded_up
from packtrain.ops.attention.paged import PAGE, Paged, store
from packtrain.ops.backend import widen
from packtrain.ops.rotary import QkNorms, rotate, rotate_backward_

_BF16, _FP32 = 2, 4


@dataclass(frozen=True)
class AttentionSpec(SublayerSpec):
    hidden: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    params: AttentionParams
    rotary: Rotary
    norm: NormSpec
    qk_norm: Literal["per_head", "all_heads"] | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    sinks: bool = False  # a learnt term in each head's softmax; see `ops/sinks.py`
    qkv_names: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # one name if the checkpoint stores them fused
    output_name: str = "o_proj"
    norm_names: tuple[str, ...] = ("q_norm", "k_norm")
    sees_whole_images: bool = False  # an image's tokens then also see its later ones; see `Layout.bidirectional`

    def build(self) -> "AttentionBase":
        return Attention(self)

    def split(self, parts: int) -> Self:
        num_kv_heads = divided(self.num_kv_heads, parts, "KV heads (num_key_value_heads)")
        return replace(self, num_heads=divided(self.num_heads, parts, "attention heads"), num_kv_heads=num_kv_heads)


class AttentionBase(Mixer):
    """What all kinds of attention share: the weights, the plan, the KV cache and the costs."""

    spec: AttentionSpec

    def __init__(self, spec: AttentionSpec, qkv_heads: Sequence[int]) -> None:
        """`qkv_heads` is the width of each section of the first matmul, in heads."""
        super().__init__(spec)
        queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        self.projection = Linear(
            spec.hidden, [heads * spec.head_dim for heads in qkv_heads], spec.qkv_names, bias=spec.qkv_bias
        )
        self.output = Linear(queries, [spec.hidden], [spec.output_name], bias=spec.output_bias)
        if spec.qk_norm is not None:
            for name, width in zip(spec.norm_names, (queries, keys), strict=False):
                self.add_module(name, RmsNorm(spec.head_dim if spec.qk_norm == "per_head" else width, spec.norm))
        self.sinks = nn.Parameter(torch.empty(spec.num_heads)) if spec.sinks else None
        self.page_shape = (2, spec.num_kv_heads, PAGE, spec.head_dim)
        self.window = spec.params.window
        self.is_capturable = has_kernel(spec.head_dim)

    def plan(self, layout: Layout, like: Tensor) -> Kernel:
        return kernel_for(layout if self.spec.sees_whole_images else layout.causal, self._sizes(like), self.spec.params)

    def plan_continued(self, layout: Layout, positions: Sequence[range], like: Tensor) -> ContinuedAttention:
        runs = layout.bidirectional if self.spec.sees_whole_images else ()
        return ContinuedAttention.plan(positions, self._sizes(like), self.spec.params, runs)

    def _sizes(self, like: Tensor) -> Sizes:
        spec = self.spec
        return Sizes(spec.num_heads, spec.num_kv_heads, spec.head_dim, like.dtype, like.device, self.saves_memory)

    def _attend(self, heads: QKV, context: Context) -> tuple[Tensor, Tensor]:
        step = context.sampling
        if isinstance(step, Decode):
            cache = step.caches[self]
            return Paged(*cache.pages, cache.page_ids, step.positions).forward(heads, self.spec.params, self.sinks)
        if isinstance(step, Prefill):
            cache = step.caches[self]
            new = heads
            if cache.pages_read is not None:
                heads = self._gather(heads, context, cache.pages.values, cache.pages_read)
            store(cache.pages.values, new, cache.page_ids, step.positions)
        return self._attend_by_plan(heads, context)

    def _gather(self, heads: QKV, context: Context, pages: Tensor, page_ids: Tensor) -> QKV:
        plan: ContinuedAttention = context.plans[self.spec]
        gathered = plan.gather(pages, page_ids, heads)
        if self.spec.writes:  # its readers cannot gather, since a window's pages are overwritten by then
            context.gathered[self.spec.writes] = gathered[1:]
        return gathered

    def _attend_by_plan(self, heads: QKV, context: Context) -> tuple[Tensor, Tensor]:
        plan = context.plans[self.spec]
        if isinstance(plan, ContinuedAttention):
            return plan.forward(heads, self.spec.params, self.sinks), plan.new_rows  # no backward pass reads the second
        return attend(plan, heads, self.spec.params, self.sinks)

    def _attend_under_autograd(self, heads: QKV, context: Context) -> Tensor:
        """[tokens, num_heads, head_dim], for a subclass that has only `mix`."""
        if context.sampling is not None:
            return self._attend(heads, context)[0]
        return planned_attention(heads, context.plans[self.spec], self.spec.params, self.sinks)

    @property
    def _norms(self) -> list[RmsNorm]:
        return [getattr(self, name) for name in self.spec.norm_names]

    def mixing_flops(self, pairs: CountPairs) -> int:
        return 4 * self.spec.num_heads * self.spec.head_dim * pairs(self.spec.params.window)

    def workspace_bytes(self, worst: WorstBatch) -> float:
        """cuDNN's backward pass sums the queries' gradient in fp32, and forms grouped keys' for each query head."""
        spec = self.spec
        if not self._takes_cudnn(worst):
            return 0
        is_grouped = spec.num_heads > spec.num_kv_heads
        dense = (_FP32 + 2 * _BF16 * is_grouped) * spec.num_heads * worst.dense_tokens / self._dense_parts(worst)
        keys = worst.keys if worst.keys_per_query >= CUDNN_FROM_KEYS_ON_TREES else worst.tokens
        # Its ragged kernel takes room in fp32 for a bound on the rows.
        rows = rounded_up(worst.tokens, cudnn.LEAST_BOUND) + 2 * rounded_up(keys, cudnn.LEAST_BOUND) * is_grouped
        gathered = 4 * _BF16 * spec.num_kv_heads * keys * (keys > worst.tokens)  # and their gradients
        ragged = _FP32 * spec.num_heads * rows + gathered if worst.tokens and not worst.saves_memory else 0
        return max(dense, ragged) * spec.head_dim

    def backward_bytes(self, worst: WorstBatch, tokens: int, itemsize: int) -> float:
        """The gradients of qkv and of the outputs, and a kernel's own."""
        spec = self.spec
        queries, keys = (heads * spec.head_dim * itemsize for heads in (spec.num_heads, spec.num_kv_heads))
        held = tokens * (queries + itemsize * (self.projection.outputs + self.transient_width))
        if self._takes_cudnn(worst):  # it takes and gives contiguous tensors
            parts = self._dense_parts(worst)
            copies = 2 * queries if parts == 1 else 4 * (queries + keys) / parts
            own = self.workspace_bytes(worst) + worst.dense_tokens * copies
        elif worst.gpu_generation != 9:  # flash attention sums in the same way as cuDNN
            own = tokens * (5 * queries + 2 * keys)
        else:
            own = 0
        return held + own

    def _takes_cudnn(self, worst: WorstBatch) -> bool:
        spec, params = self.spec, self.spec.params
        suits = params.softcap is None and params.window is None and not spec.head_dim % cudnn.HEAD_MULTIPLE
        return suits and worst.keys_per_query >= CUDNN_FROM_KEYS and suits_cudnn(worst.gpu_generation, spec.head_dim)

    def _dense_parts(self, worst: WorstBatch) -> int:
        return cudnn.dense_parts(worst.dense_tokens, self.spec.num_heads, self.spec.num_kv_heads, self.spec.head_dim)


class Attention(AttentionBase, HandwrittenMixer):
    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__(spec, [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads])

    def taped_mix(self, projected: Tensor, context: Context, tape: Tape) -> Tensor:
        spec, head_norms = self.spec, self._head_norms
        qkv = projected.unflatten(1, (-1, spec.head_dim))
        normed = self._norm_all_heads(qkv)[0] if spec.qk_norm == "all_heads" else qkv
        heads = rotate(normed, context.rotations[spec.rotary], spec.num_heads, head_norms)
        mixed, logsumexp = self._attend(heads, context)
        tape.save(qkv, mixed, logsumexp, *(heads[:2] if tape.saves_all and head_norms else (None, None)))
        return mixed.flatten(1)

    def taped_mix_backward(
        self, grad: Tensor, context: Context, tape: Tape, deferred: DeferredWeightGrad | None = None
    ) -> Tensor:
        spec, head_norms = self.spec, self._head_norms
        qkv, mixed, logsumexp, queries, keys = tape.pop(5)
        if deferred is not None:
            deferred(mixed.flatten(1))
        rotation = context.rotations[spec.rotary]
        if spec.qk_norm == "all_heads":
            (qkv,) = tape.record(self._norm_all_heads, [qkv], (each.weight for each in self._norms))
        heads = QKV.within(qkv, spec.num_heads)  # without a norm they were rotated in place
        if queries is not None:
            heads = QKV(queries, keys, heads.values)
        elif spec.qk_norm is not None:
            heads = rotate(qkv, rotation, spec.num_heads, head_norms)
        grad_qkv: Tensor = qkv.new_empty(qkv.shape)
        grad_queries = attend_backward(
            context.plans[spec],
            heads,
            spec.params,
            self.sinks,
            mixed,
            logsumexp,
            grad.view_as(mixed),
            QKV.within(grad_qkv, spec.num_heads),
            tape.grad_sum_if_trained(self.sinks),
        )
        grad_sums = [tape.grad_sum_if_trained(norm.weight) for norm in head_norms or ()]
        rotate_backward_(grad_qkv, grad_queries, qkv, rotation, head_norms, grad_sums)
        del grad_queries
        if spec.qk_norm == "all_heads":
            (grad_qkv,) = tape.replay_backward([grad_qkv])
        return grad_qkv.flatten(1)

    @property
    def _head_norms(self) -> QkNorms:
        """The norms that the rotary kernel applies."""
        if self.spec.qk_norm != "per_head":
            return None
        query_norm, key_norm = self._norms
        return query_norm.scale, key_norm.scale

    def _norm_all_heads(self, qkv: Tensor) -> list[Tensor]:
        *parts, values = qkv.flatten(1).split_with_sizes(self.projection.widths, 1)
        normed = [self._across_ranks(norm(part), part) for norm, part in zip(self._norms, parts, strict=True)]
        return [torch.cat([*normed, values], 1).view(qkv.shape)]

    def _across_ranks(self, normed: Tensor, values: Tensor) -> Tensor:
        """Replaces the mean square of this rank's heads, by which `normed` was divided, with that of all heads."""
        if (all_reduce := self.all_reduce) is None:
            return normed
        own = widen(values).square().mean(1, keepdim=True) + self.spec.norm.eps
        summed = taped_call(lambda own, _: all_reduce(own.clone()), lambda grad, *_: all_reduce(grad.clone()), own, [])
        return (normed * (own * self.tensor_ranks / summed).sqrt()).to(normed.dtype)

    @property
    def transient_width(self) -> int:
        copies = {None: 0, "per_head": 1, "all_heads": 3}[self.spec.qk_norm]
        return copies * sum(self.projection.widths[:2])
