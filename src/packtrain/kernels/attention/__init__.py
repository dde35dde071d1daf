"""Causal attention over packed runs. A run's queries see the keys on its path from the root, up to their own."""

from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from packtrain.batch import Layout
from packtrain.kernels import backend
from packtrain.kernels.attention import cudnn
from packtrain.kernels.attention.contract import Heads, Kernel, Scoring, Sizes
from packtrain.kernels.attention.gathered import Gathered
from packtrain.kernels.attention.links import Linked
from packtrain.kernels.attention.twin import Twin, attention_twin

# On Hopper, cuDNN overtakes our kernel at about this many keys for the average query.
CUDNN_FROM_KEYS = 1500

KernelName = Literal["cudnn", "linked", "flash", "twin"]

_plans: WeakKeyDictionary[Layout, dict[tuple[Sizes, Scoring], Kernel]] = WeakKeyDictionary()


def kernel_for(layout: Layout, sizes: Sizes, scoring: Scoring) -> Kernel:
    """The fastest kernel that this machine has for the layout."""
    plans = _plans.setdefault(layout, {})
    if (sizes, scoring) not in plans:
        plans[sizes, scoring] = _planned(layout, sizes, scoring)
    return plans[sizes, scoring]


def _planned(layout: Layout, sizes: Sizes, scoring: Scoring) -> Kernel:
    name = choose(layout, sizes, scoring)
    if name == "cudnn" and cudnn.Lone.suits(layout):
        return cudnn.Lone(sum(run.length for run in layout.runs))
    if name in ("cudnn", "flash"):
        return Gathered.plan(layout, sizes, with_cudnn=name == "cudnn")
    return Linked.plan(layout, sizes, scoring) if name == "linked" else Twin(layout.runs)


def choose(layout: Layout, sizes: Sizes, scoring: Scoring) -> KernelName:
    """The first of `ranking` that can run here. Its last always can."""
    for name in ranking(layout, sizes, scoring):
        if name == "cudnn" and not cudnn.takes(layout, sizes):
            continue
        if name != "linked" or backend.uses_triton(torch.empty(0, dtype=sizes.dtype, device=sizes.device)):
            break
    return name


def ranking(layout: Layout, sizes: Sizes, scoring: Scoring) -> list[KernelName]:
    """The kernels that suit the problem and the card, the fastest first."""
    if sizes.head_dim % 8 or sizes.head_dim > 256:
        return ["twin"]
    if scoring.softcap is not None or not backend.is_tuned(sizes.device, sizes.dtype):
        return ["linked", "twin"]
    if not has_choice_of_kernels(backend.card(sizes.device).generation, sizes.head_dim):
        return ["flash"]
    is_long = scoring.window is None and _keys_per_query(layout) >= CUDNN_FROM_KEYS
    return ["cudnn", "linked", "flash"] if is_long else ["linked", "flash"]


def has_choice_of_kernels(generation: int, head_dim: int) -> bool:
    """Whether cuDNN's and our own are known to beat PyTorch's flash kernel."""
    return generation == 9 and head_dim <= 128


def _keys_per_query(layout: Layout) -> float:
    return sum(run.length * (run.start + run.length / 2) for run in layout.runs) / sum(r.length for r in layout.runs)


def packed_attention(
    queries: Tensor, keys: Tensor, values: Tensor, layout: Layout, scoring: Scoring, sinks: Tensor | None = None
) -> Tensor:
    """Under autograd. The inputs are as in `Heads`, and the result has the queries' shape.

    `sinks` [heads] are the scores of one more key, which every query sees and whose value is zero.
    """
    sizes = Sizes(queries.shape[1], keys.shape[1], queries.shape[2], queries.dtype, queries.device)
    kernel = kernel_for(layout, sizes, scoring)
    if isinstance(kernel, Twin) or values.shape != keys.shape:
        return attention_twin(queries, keys, values, layout, scoring, sinks)
    outputs: Tensor = _Attention.apply(queries, keys, values, sinks, kernel, scoring)
    return outputs


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None, kernel: Kernel, scoring: Scoring
    ) -> Tensor:
        outputs, logsumexp = kernel.forward(Heads(queries, keys, values), scoring)
        if sinks is not None:  # they only enlarge the softmax's divisor, so the kernel's backward pass still holds
            outputs.mul_(torch.sigmoid(logsumexp - sinks)[..., None])
            logsumexp = torch.logaddexp(logsumexp, sinks.float())
        ctx.kernel, ctx.scoring = kernel, scoring
        ctx.save_for_backward(queries, keys, values, sinks, outputs, logsumexp)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, sinks, outputs, logsumexp = ctx.saved_tensors
        tokens, heads, head_dim = queries.shape
        grads = Heads.within(queries.new_empty(tokens, heads + 2 * keys.shape[1], head_dim), heads)
        inputs = Heads(queries, keys, values)
        grad_queries = ctx.kernel.backward(inputs, ctx.scoring, outputs, logsumexp, grad.contiguous(), grads)
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            grad_sinks = -((sinks - logsumexp).exp() * (grad.float() * outputs).sum(-1)).sum(0)
        return grad_queries, *grads[1:], grad_sinks, None, None
