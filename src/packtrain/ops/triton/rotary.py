"""A program holds some heads as two halves, whose elements the rotation mixes in pairs.

Only the first `TURNED` pairs are rotated. The rest of a head is paired up too, for the norm, with an angle of zero.
Fusing this into attention would save about 1% of a small model's step, and duplicate the attention kernels.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops import backend
from packtrain.ops.attention.contract import QKV
from packtrain.ops.rotary import HeadNorm, QkNorms
from packtrain.ops.triton.early_launch import early_launch, wait_for_inputs
from packtrain.ops.triton.rows import add_rows, head_cells, last_first, with_dense_heads

# Of each half: 16 a thread, so that no two threads hold one cell and working in place needs no barrier.
_BACKWARD_CELLS = 2048
_BACKWARD_PROGRAMS, _BACKWARD_REGISTERS = 4, 128  # on a multiprocessor, and what that leaves a thread
_HEAD_CELLS = 1024  # of each half, in the kernels for one strided tensor


@triton.jit
def _pairs(columns: tl.tensor, HALF: tl.constexpr, TURNED: tl.constexpr) -> Any:
    """Where in a head the two elements of each pair are."""
    if TURNED == HALF:
        first, second = columns, columns + HALF
    else:
        first = columns + tl.where(columns < TURNED, 0, TURNED)
        second = columns + tl.where(columns < TURNED, TURNED, HALF)
    return first, second


@triton.jit
def _load_halves(heads: tl.tensor, pairs: "Any", inside: tl.tensor) -> Any:
    return tl.load(heads + pairs[0], inside, 0.0).to(tl.float32), tl.load(heads + pairs[1], inside, 0.0).to(tl.float32)


@triton.jit
def _load_angles(
    rotation: tl.tensor, tokens: tl.tensor, columns: tl.tensor, inside: tl.tensor, TURNED: tl.constexpr
) -> Any:
    cells, is_turned = rotation + tokens * 2 * TURNED + columns, inside & (columns < TURNED)
    return tl.load(cells, is_turned, 1.0), tl.load(cells + TURNED, is_turned, 0.0)


@triton.jit
def _normalised(first: tl.tensor, second: tl.tensor, eps: tl.tensor, HALF: tl.constexpr) -> Any:
    scale = tl.rsqrt(tl.sum(first * first + second * second, -1, keep_dims=True) / (2 * HALF) + eps)
    return first * scale, second * scale, scale


@triton.jit(do_not_specialize=["num_tokens"])
def _rotate(
    qkv: tl.tensor,
    rotation: tl.tensor,
    norms: "Any",
    targets: "Any",
    num_tokens: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TURNED: tl.constexpr,
    TOKENS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A tile is [tokens, heads, half]. Part 0 is the queries, and part 1 the keys."""
    wait_for_inputs(EARLY)
    stride: tl.constexpr = (QUERY_HEADS + 2 * NUM_KV_HEADS) * 2 * HALF
    for PART in tl.static_range(2):
        tokens = last_first() * TOKENS + tl.arange(0, TOKENS)[:, None, None]
        heads = tl.arange(0, triton.next_power_of_2(NUM_KV_HEADS if PART else QUERY_HEADS))[None, :, None]
        columns = tl.arange(0, triton.next_power_of_2(HALF))[None, None, :]
        pairs, is_real = _pairs(columns, HALF, TURNED), (tokens < num_tokens) & (columns < HALF)
        inside = is_real & (heads < (NUM_KV_HEADS if PART else QUERY_HEADS))
        cos, sin = _load_angles(rotation, tokens, columns, is_real, TURNED)
        cells = qkv + tokens * stride + (PART * QUERY_HEADS + heads) * 2 * HALF
        first, second = _load_halves(cells, pairs, inside)
        if norms is not None:
            first_weight, second_weight = _load_halves(norms[PART], pairs, columns < HALF)
            first, second, _ = _normalised(first, second, eps, HALF)
            first, second = first * (first_weight + OFFSET), second * (second_weight + OFFSET)
            cells = targets[PART] + (tokens * (NUM_KV_HEADS if PART else QUERY_HEADS) + heads) * 2 * HALF
        tl.debug_barrier()  # in place, another thread may still be reading these
        tl.store(cells + pairs[0], first * cos - second * sin, inside)
        tl.store(cells + pairs[1], second * cos + first * sin, inside)


@triton.jit(do_not_specialize=["num_rows"])
def _rotate_backward(
    source: tl.tensor,
    rotation: tl.tensor,
    norms: "Any",
    grad: tl.tensor,
    grad_queries: tl.tensor,
    partials: "tl.tensor | None",
    query_stride: tl.tensor,
    num_rows: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    BANDS: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TURNED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program keeps to one band of `HEADS` heads: the last band is the keys, and the others are the queries.

    A row is one head of a token. `partials` gets a program's part of its norm weight's gradient.
    """
    band, program, programs = tl.program_id(0) % BANDS, tl.program_id(0) // BANDS, tl.num_programs(0) // BANDS
    columns = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    pairs = _pairs(columns, HALF, TURNED)
    stride: tl.constexpr = (BANDS + 1) * HEADS * 2 * HALF
    given = grad if band == BANDS - 1 else grad_queries
    given_stride = tl.where(band == BANDS - 1, stride, query_stride)
    if norms is not None:
        weight = norms[1] if band == BANDS - 1 else norms[0]
        first_weight, second_weight = _load_halves(weight, pairs, columns < HALF)
    grad_first_weight = tl.zeros((ROWS, columns.shape[1]), tl.float32)
    grad_second_weight = tl.zeros_like(grad_first_weight)
    for start in range(program * ROWS, num_rows, programs * ROWS):
        rows = (num_rows - 1) // ROWS * ROWS - start + tl.arange(0, ROWS)[:, None]  # the last are still in the L2 cache
        tokens, inside = (rows // HEADS).to(tl.int64), (rows < num_rows) & (columns < HALF)
        places = (band * HEADS + rows % HEADS) * 2 * HALF
        offsets = tokens * stride + places
        along, across = _load_halves(given + tokens * given_stride + places, pairs, inside)
        cos, sin = _load_angles(rotation, tokens, columns, inside, TURNED)
        grad_first, grad_second = along * cos + across * sin, across * cos - along * sin
        if norms is not None:
            first, second = _load_halves(source + offsets, pairs, inside)
            first, second, scale = _normalised(first, second, eps, HALF)
            grad_first_weight += grad_first * first
            grad_second_weight += grad_second * second
            grad_first, grad_second = grad_first * (first_weight + OFFSET), grad_second * (second_weight + OFFSET)
            radial = tl.sum(grad_first * first + grad_second * second, 1, keep_dims=True) / (2 * HALF)
            grad_first, grad_second = scale * (grad_first - first * radial), scale * (grad_second - second * radial)
        tl.store(grad + offsets + pairs[0], grad_first, inside)
        tl.store(grad + offsets + pairs[1], grad_second, inside)
    if partials is not None:
        partials += (band * programs + program) * 2 * HALF
        tl.store(partials + pairs[0], tl.sum(grad_first_weight, 0, keep_dims=True), columns < HALF)
        tl.store(partials + pairs[1], tl.sum(grad_second_weight, 0, keep_dims=True), columns < HALF)


def _block_half(qkv: Tensor) -> int:
    return 1 << (qkv.shape[2] // 2 - 1).bit_length()


def _arguments(norms: QkNorms) -> tuple[tuple[Tensor, Tensor] | None, tuple[float, float]]:
    """The weights, and the epsilon and offset that they share."""
    return (None, (0.0, 0.0)) if norms is None else ((norms[0].weight, norms[1].weight), norms[0][1:])


def rotate(qkv: Tensor, rotation: Tensor, norms: QkNorms, target: QKV) -> None:
    (tokens, query_heads, head_dim), num_kv_heads = target.queries.shape, target.keys.shape[1]
    cells = (1 << (query_heads - 1).bit_length()) * _block_half(qkv)
    warps = min(max(cells // 256, 4), 16)
    each = max(512 * warps // cells, 1)
    weights, settings = _arguments(norms)
    sizes = query_heads, num_kv_heads, head_dim // 2, rotation.shape[1] // 2, each
    arguments = qkv, rotation, weights, target[:2], tokens
    _rotate[(-(-tokens // each),)](*arguments, *settings, *sizes, num_warps=warps, **early_launch(qkv))


def rotate_backward_(
    grad_qkv: Tensor,
    grad_queries: Tensor,
    qkv: Tensor,
    rotation: Tensor,
    norms: QkNorms,
    grad_sums: Sequence[Tensor | None],
) -> None:
    tokens, query_heads, head_dim = grad_queries.shape
    num_kv_heads = QKV.within(qkv, query_heads).keys.shape[1]
    bands, block_rows = query_heads // num_kv_heads + 1, max(_BACKWARD_CELLS // _block_half(qkv), 1)
    programs, partials = -(-tokens * num_kv_heads // block_rows), None
    if any(grad_sum is not None for grad_sum in grad_sums):
        programs = min(
            programs, max(backend.gpu_properties(qkv.device).multiprocessors * _BACKWARD_PROGRAMS // bands, 1)
        )
        partials = qkv.new_empty(bands * programs, head_dim, dtype=backend.wide_dtype(qkv))
    weights, settings = _arguments(norms)
    sizes = bands, num_kv_heads, head_dim // 2, rotation.shape[1] // 2, block_rows
    arguments = qkv, rotation, weights, grad_qkv, grad_queries, partials, grad_queries.stride(0), tokens * num_kv_heads
    _rotate_backward[(bands * programs,)](*arguments, *settings, *sizes, maxnreg=_BACKWARD_REGISTERS)
    if partials is not None:
        for grad_sum, rows in zip(grad_sums, (partials[:-programs], partials[-programs:]), strict=True):
            if grad_sum is not None:
                add_rows(grad_sum, rows)


@triton.jit(do_not_specialize=["num_rows"])
def _norm_and_rotate(
    heads: tl.tensor,
    weight: "tl.tensor | None",
    rotation: "tl.tensor | None",
    outputs: tl.tensor,
    num_rows: tl.tensor,
    eps: "tl.tensor | None",
    OFFSET: tl.constexpr,
    STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TURNED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A row is one head of a token. Without `eps` there is no norm."""
    rows = last_first() * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    pairs, inside = _pairs(columns, HALF, TURNED), (rows < num_rows) & (columns < HALF)
    first, second = _load_halves(heads + head_cells(rows, HEADS, STRIDES), pairs, inside)
    if eps is not None:
        first, second, _ = _normalised(first, second, eps, HALF)
    if weight is not None:
        first_weight, second_weight = _load_halves(weight, pairs, columns < HALF)
        first, second = first * (first_weight + OFFSET), second * (second_weight + OFFSET)
    if rotation is not None:
        cos, sin = _load_angles(rotation, rows // HEADS, columns, inside, TURNED)
        first, second = first * cos - second * sin, second * cos + first * sin
    tl.store(outputs + rows * 2 * HALF + pairs[0], first, inside)
    tl.store(outputs + rows * 2 * HALF + pairs[1], second, inside)


@triton.jit(do_not_specialize=["num_rows"])
def _norm_and_rotate_backward(
    heads: "tl.tensor | None",
    weight: "tl.tensor | None",
    rotation: "tl.tensor | None",
    grad: tl.tensor,
    grad_heads: tl.tensor,
    partials: "tl.tensor | None",
    num_rows: tl.tensor,
    eps: "tl.tensor | None",
    OFFSET: tl.constexpr,
    STRIDES: tl.constexpr,
    GRAD_STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TURNED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each program takes many rows, and writes one row of partial sums of the weight's gradient."""
    columns = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    pairs = _pairs(columns, HALF, TURNED)
    if weight is not None:
        first_weight, second_weight = _load_halves(weight, pairs, columns < HALF)
    grad_first_weight = tl.zeros((ROWS, columns.shape[1]), tl.float32)
    grad_second_weight = tl.zeros_like(grad_first_weight)
    for start in range(tl.program_id(0) * ROWS, num_rows, tl.num_programs(0) * ROWS):
        rows = (start + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside = (rows < num_rows) & (columns < HALF)
        grad_first, grad_second = _load_halves(grad + head_cells(rows, HEADS, GRAD_STRIDES), pairs, inside)
        if rotation is not None:
            cos, sin = _load_angles(rotation, rows // HEADS, columns, inside, TURNED)
            grad_first, grad_second = grad_first * cos + grad_second * sin, grad_second * cos - grad_first * sin
        if eps is not None:
            first, second = _load_halves(heads + head_cells(rows, HEADS, STRIDES), pairs, inside)
            first, second, scale = _normalised(first, second, eps, HALF)
            if weight is not None:
                grad_first_weight += grad_first * first
                grad_second_weight += grad_second * second
                grad_first, grad_second = grad_first * (first_weight + OFFSET), grad_second * (second_weight + OFFSET)
            radial = tl.sum(grad_first * first + grad_second * second, 1, keep_dims=True) / (2 * HALF)
            grad_first, grad_second = scale * (grad_first - first * radial), scale * (grad_second - second * radial)
        tl.store(grad_heads + rows * 2 * HALF + pairs[0], grad_first, inside)
        tl.store(grad_heads + rows * 2 * HALF + pairs[1], grad_second, inside)
    if partials is not None:
        partials += tl.program_id(0) * 2 * HALF
        tl.store(partials + pairs[0], tl.sum(grad_first_weight, 0, keep_dims=True), columns < HALF)
        tl.store(partials + pairs[1], tl.sum(grad_second_weight, 0, keep_dims=True), columns < HALF)


def _head_arguments(heads: Tensor, norm: HeadNorm | None, rotation: Tensor | None) -> dict[str, Any]:
    tokens, count, head_dim = heads.shape
    weight, eps, offset = norm or (None, None, 0.0)
    turned = head_dim if rotation is None else rotation.shape[1]
    sizes = {"HEADS": count, "HALF": head_dim // 2, "TURNED": turned // 2}
    rows = {"num_rows": tokens * count, "ROWS": max(_HEAD_CELLS // _block_half(heads), 1)}
    return {"weight": weight, "rotation": rotation, "eps": eps, "OFFSET": offset} | sizes | rows


def norm_and_rotate(heads: Tensor, norm: HeadNorm | None, rotation: Tensor | None) -> Tensor:
    heads, outputs = with_dense_heads(heads), heads.new_empty(heads.shape)
    arguments = _head_arguments(heads, norm, rotation)
    programs = -(-arguments["num_rows"] // arguments["ROWS"])
    _norm_and_rotate[(programs,)](heads, outputs=outputs, STRIDES=heads.stride()[:2], **arguments)
    return outputs


def norm_and_rotate_backward(
    heads: Tensor | None, norm: HeadNorm | None, rotation: Tensor | None, grad: Tensor, grad_sum: Tensor | None
) -> Tensor:
    heads = None if heads is None else with_dense_heads(heads)
    grad, grad_heads = with_dense_heads(grad), grad.new_empty(grad.shape)
    arguments = _head_arguments(grad, norm, rotation)
    programs, partials = -(-arguments["num_rows"] // arguments["ROWS"]), None
    if grad_sum is not None:
        programs = min(programs, backend.gpu_properties(grad.device).multiprocessors * _BACKWARD_PROGRAMS)
        partials = grad_sum.new_empty(programs, len(grad_sum))
    strides = {"STRIDES": None if heads is None else heads.stride()[:2], "GRAD_STRIDES": grad.stride()[:2]}
    _norm_and_rotate_backward[(programs,)](
        heads, grad=grad, grad_heads=grad_heads, partials=partials, **strides, **arguments
    )
    if grad_sum is not None and partials is not None:
        add_rows(grad_sum, partials)
    return grad_heads
