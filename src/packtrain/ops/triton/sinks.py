"""A program takes one head of a block of tokens. Neighbouring programs take neighbouring heads."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops.triton.rows import add_rows

_CELLS = 4096
_VARYING = ["num_tokens", "token_stride", "head_stride"]  # the log-sum-exp may be stored head by head


@triton.jit
def _tile(num_tokens: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, TOKENS: tl.constexpr) -> Any:
    program = tl.program_id(0).to(tl.int64)
    tokens, head = program // HEADS * TOKENS + tl.arange(0, TOKENS), program % HEADS
    columns = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    cells = (tokens * HEADS + head)[:, None] * DIM + columns
    return tokens, head, cells, (tokens < num_tokens)[:, None] & (columns < DIM)


@triton.jit(do_not_specialize=_VARYING)
def _apply_sinks(
    outputs: tl.tensor,
    logsumexp: tl.tensor,
    sinks: tl.tensor,
    with_sinks: tl.tensor,
    num_tokens: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    tokens, head, cells, inside = _tile(num_tokens, HEADS, DIM, TOKENS)
    slots = tokens * token_stride + head * head_stride
    lse, sink = tl.load(logsumexp + slots, tokens < num_tokens, 0.0), tl.load(sinks + head).to(tl.float32)
    ratio = tl.exp(-tl.abs(lse - sink))  # of the smaller of the two terms to the larger
    kept = tl.where(lse >= sink, 1.0, ratio) / (1 + ratio)
    tl.store(outputs + cells, tl.load(outputs + cells, inside, 0.0).to(tl.float32) * kept[:, None], inside)
    tl.store(with_sinks + slots, tl.maximum(lse, sink) + tl.log(1 + ratio), tokens < num_tokens)


@triton.jit(do_not_specialize=_VARYING)
def _sinks_gradient(
    outputs: tl.tensor,
    logsumexp: tl.tensor,
    sinks: tl.tensor,
    grad_outputs: tl.tensor,
    partials: tl.tensor,
    num_tokens: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    tokens, head, cells, inside = _tile(num_tokens, HEADS, DIM, TOKENS)
    lse = tl.load(logsumexp + tokens * token_stride + head * head_stride, tokens < num_tokens, float("inf"))
    shares = tl.exp(tl.load(sinks + head).to(tl.float32) - lse)
    grad = tl.load(grad_outputs + cells, inside, 0.0).to(tl.float32)
    deltas = tl.sum(grad * tl.load(outputs + cells, inside, 0.0).to(tl.float32), 1)
    tl.store(partials + tl.program_id(0), -tl.sum(shares * deltas))


def _tiling(outputs: Tensor) -> tuple[int, int]:
    """The number of blocks, and the tokens in each."""
    size = _CELLS // triton.next_power_of_2(outputs.shape[2])
    return -(-len(outputs) // size), size


def apply_sinks_(outputs: Tensor, logsumexp: Tensor, sinks: Tensor) -> Tensor:
    tokens, heads, head_dim = outputs.shape
    blocks, size = _tiling(outputs)
    # Not in place: several warps may read a token's log-sum-exp, and one of them would write it meanwhile.
    with_sinks = logsumexp.new_empty_strided(logsumexp.shape, logsumexp.stride())
    _apply_sinks[(blocks * heads,)](
        outputs, logsumexp, sinks, with_sinks, tokens, *logsumexp.stride(), heads, head_dim, size
    )
    return with_sinks


def add_sinks_grad(grad_sum: Tensor, outputs: Tensor, logsumexp: Tensor, sinks: Tensor, grad: Tensor) -> None:
    tokens, heads, head_dim = outputs.shape
    blocks, size = _tiling(outputs)
    partials = outputs.new_empty(blocks, heads, dtype=torch.float32)
    _sinks_gradient[(blocks * heads,)](
        outputs, logsumexp, sinks, grad, partials, tokens, *logsumexp.stride(), heads, head_dim, size
    )
    add_rows(grad_sum, partials)
