"""Causal attention over packed segments. A query sees the keys on its path from the root, up to its own.

A query in one of the layout's `bidirectional` runs, such as an image, also sees the rest of that run. A window limits
only how far back it sees.
"""

from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from packtrain.batch import Layout
from packtrain.ops import backend
from packtrain.ops.attention import cudnn
from packtrain.ops.attention.contract import QKV, WIDEST_FLASH_HEAD, AttentionParams, Kernel, Sizes, has_kernel
from packtrain.ops.attention.gathered import Gathered
from packtrain.ops.attention.reference import ReferenceAttention, reference_attention
from packtrain.ops.attention.tree import TreeAttention
from packtrain.ops.sinks import add_sinks_grad, apply_sinks_

# On Hopper, cuDNN overtakes our kernel at about this many keys for the average query. On a tree it must first make up
# for copying the trunk's keys and adding up their gradients.
CUDNN_FROM_KEYS, CUDNN_FROM_KEYS_ON_TREES = 1500, 8192

KernelName = Literal["cudnn", "tree", "flash", "reference"]

_plans: WeakKeyDictionary[Layout, dict[tuple[Sizes, AttentionParams], Kernel]] = WeakKeyDictionary()


def kernel_for(layout: Layout, sizes: Sizes, params: AttentionParams) -> Kernel:
    """The fastest kernel that this machine has for the layout."""
    plans = _plans.setdefault(layout, {})
    if (sizes, params) not in plans:
        plans[sizes, params] = _planned(layout, sizes, params)
    return plans[sizes, params]


def _planned(layout: Layout, sizes: Sizes, params: AttentionParams) -> Kernel:
    name = choose(layout, sizes, params)
    if name == "cudnn" and cudnn.Dense.suits(layout):
        return cudnn.Dense(sum(segment.length for segment in layout.segments))
    if name in ("cudnn", "flash"):
        return Gathered.plan(layout, sizes, with_cudnn=name == "cudnn")
    if name == "tree":
        return TreeAttention.plan(layout, sizes, params)
    return ReferenceAttention(layout.segments, layout.bidirectional)


def choose(layout: Layout, sizes: Sizes, params: AttentionParams) -> KernelName:
    """The first of `ranking` that can run here. Its last always can."""
    for name in ranking(layout, sizes, params):
        if name == "cudnn" and cudnn.why_not(layout, sizes):
            continue
        if name != "tree" or backend.uses_triton(torch.empty(0, dtype=sizes.dtype, device=sizes.device)):
            break
    return name


def ranking(layout: Layout, sizes: Sizes, params: AttentionParams) -> list[KernelName]:
    """The kernels that suit the problem and the GPU, the fastest first."""
    if not has_kernel(sizes.head_dim):
        return ["reference"]
    flash_suits = params.softcap is None and sizes.head_dim <= WIDEST_FLASH_HEAD and not layout.bidirectional
    if not flash_suits or not backend.has_fast_path(sizes.device, sizes.dtype):
        return ["tree", "reference"]
    is_tree = any(segment.start for segment in layout.segments)
    if sizes.saves_memory and is_tree:  # the others copy the trunk's keys
        return ["tree", "flash"]
    if (generation := backend.gpu_properties(sizes.device).generation) != 9:  # ours is tuned only for Hopper
        return ["flash"]
    least = CUDNN_FROM_KEYS_ON_TREES if is_tree else CUDNN_FROM_KEYS
    is_long = params.window is None and _keys_per_query(layout) >= least
    if sizes.saves_memory:  # the workspace of cuDNN's ragged kernels would exceed all the rest of a block
        is_long = is_long and cudnn.Dense.suits(layout)
    return ["cudnn", "tree", "flash"] if is_long and suits_cudnn(generation, sizes.head_dim) else ["tree", "flash"]


def suits_cudnn(generation: int, head_dim: int) -> bool:
    """Whether cuDNN's kernel is known to beat the others on long sequences."""
    return generation == 9 and head_dim <= 128


def _keys_per_query(layout: Layout) -> float:
    pairs = sum(segment.length * (segment.start + segment.length / 2) for segment in layout.segments)
    return pairs / sum(segment.length for segment in layout.segments)


def attend(kernel: Kernel, heads: QKV, params: AttentionParams, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """`kernel.forward`, with any `sinks` as in `ops/sinks.py`."""
    if isinstance(kernel, ReferenceAttention):  # which has no log-sum-exp to correct
        return kernel.forward(heads, params, sinks)
    outputs, logsumexp = kernel.forward(heads, params)
    return outputs, logsumexp if sinks is None else apply_sinks_(outputs, logsumexp, sinks)


def attend_backward(
    kernel: Kernel,
    heads: QKV,
    params: AttentionParams,
    sinks: Tensor | None,
    outputs: Tensor,
    logsumexp: Tensor,
    grad: Tensor,
    grads: QKV,
    sinks_grad_sum: Tensor | None,
) -> Tensor:
    """`kernel.backward` for the results of `attend`. The sinks' gradient is added to `sinks_grad_sum`, if given."""
    if isinstance(kernel, ReferenceAttention):
        return kernel.backward(heads, params, outputs, logsumexp, grad, grads, sinks, sinks_grad_sum)
    if sinks is not None and sinks_grad_sum is not None:
        add_sinks_grad(sinks_grad_sum, outputs, logsumexp, sinks, grad)
    return kernel.backward(heads, params, outputs, logsumexp, grad, grads)


def packed_attention(
    queries: Tensor, keys: Tensor, values: Tensor, layout: Layout, params: AttentionParams, sinks: Tensor | None = None
) -> Tensor:
    """Attention under autograd. The inputs are as in `QKV`, and the result has the queries' shape."""
    sizes = Sizes(queries.shape[1], keys.shape[1], queries.shape[2], queries.dtype, queries.device)
    kernel = kernel_for(layout, sizes, params)
    if isinstance(kernel, ReferenceAttention) or values.shape != keys.shape:
        return reference_attention(queries, keys, values, layout, params, sinks)
    return planned_attention(QKV(queries, keys, values), kernel, params, sinks)


def planned_attention(heads: QKV, kernel: Kernel, params: AttentionParams, sinks: Tensor | None) -> Tensor:
    """Attention under autograd, from a plan. Unlike a layout, a plan can be the input of a CUDA graph."""
    outputs: Tensor = _Attention.apply(*heads, sinks, kernel, params)
    return outputs


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        sinks: Tensor | None,
        kernel: Kernel,
        params: AttentionParams,
    ) -> Tensor:
        outputs, logsumexp = attend(kernel, QKV(queries, keys, values), params, sinks)
        ctx.kernel, ctx.params = kernel, params
        ctx.save_for_backward(queries, keys, values, sinks, outputs, logsumexp)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, sinks, outputs, logsumexp = ctx.saved_tensors
        inputs = QKV(queries, keys, values)
        grads = QKV(*(each.new_empty(each.shape) for each in inputs))  # torch joins contiguous parts far faster
        grad_sinks = torch.zeros_like(sinks, dtype=backend.wide_dtype(sinks)) if ctx.needs_input_grad[3] else None
        grad_queries = attend_backward(
            ctx.kernel, inputs, ctx.params, sinks, outputs, logsumexp, grad.contiguous(), grads, grad_sinks
        )
        return grad_queries, *grads[1:], grad_sinks, None, None
