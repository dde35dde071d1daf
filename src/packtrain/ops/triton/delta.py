"""The delta rule's forward kernels. `ops/delta/__init__.py` has the formulas, and `ops/delta/tree.py` the tables.

A tile has a row for each token of a chunk. Rows past the chunk's end load as zeros, which leave the state as it is.
Matmuls take bf16, and the state is carried in fp32. No matmul's result is transposed, and no kernel has more than one
warp group: Triton has miscompiled both.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops import backend
from packtrain.ops.attention.contract import rounded_up
from packtrain.ops.delta import contract
from packtrain.ops.delta.contract import Chunks, DeltaInputs, DeltaSizes, FinalStates
from packtrain.ops.delta.tree import TreeDelta

CHUNK = tl.constexpr(contract.CHUNK)
_LEVELS = tl.constexpr(contract.CHUNK.bit_length() - 1)
# Places in `SIZES`, which is a `DeltaSizes`. A named tuple would lose its names in the kernel warm-up.
KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM = map(tl.constexpr, range(4))


@triton.jit
def cells_of(rows: tl.tensor, STRIDE: tl.constexpr, start: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return rows.to(tl.int64)[:, None] * STRIDE + start + columns[None, :]


@triton.jit
def qkv_start(PART: tl.constexpr, head: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """The first channel of a value head's queries (part 0), keys (1) or values (2)."""
    start = head * SIZES[VALUE_DIM] if PART == 2 else head // (SIZES[VALUE_HEADS] // SIZES[KEY_HEADS]) * SIZES[KEY_DIM]
    return PART * SIZES[KEY_HEADS] * SIZES[KEY_DIM] + start


@triton.jit
def qkv_cells(rows: tl.tensor, PART: tl.constexpr, head: tl.tensor, columns: tl.tensor, SIZES: tl.constexpr) -> Any:
    CHANNELS: tl.constexpr = 2 * SIZES[KEY_HEADS] * SIZES[KEY_DIM] + SIZES[VALUE_HEADS] * SIZES[VALUE_DIM]
    return cells_of(rows, CHANNELS, qkv_start(PART, head, SIZES), columns)


@triton.jit
def cells_by_head(rows: tl.tensor, head: tl.tensor, columns: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr) -> Any:
    """In a tensor of [tokens, HEADS, DIM]."""
    return cells_of(rows, HEADS * DIM, head * DIM, columns)


@triton.jit
def state_cells(index: tl.tensor, head: tl.tensor, rows: tl.tensor, columns: tl.tensor, SIZES: tl.constexpr) -> Any:
    """In a tensor of [states, *state_shape]."""
    start = (tl.cast(index, tl.int64) * SIZES[VALUE_HEADS] + head) * SIZES[KEY_DIM] * SIZES[VALUE_DIM]
    return start + rows[:, None] * SIZES[VALUE_DIM] + columns[None, :]


@triton.jit
def gates_of(
    beta: tl.tensor,
    cumulative_decay: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
) -> Any:
    """A chunk's `beta`, its cumulative log decay, and the last token's, which the rows past the end repeat."""
    rows, last = first + tl.arange(0, CHUNK), tl.minimum(first + CHUNK, stop) - 1
    cumulative = tl.load(cumulative_decay + tl.minimum(rows, last) * HEADS + head)
    strength = tl.load(beta + rows * HEADS + head, rows < stop, 0.0)
    return strength, cumulative, tl.load(cumulative_decay + last * HEADS + head)


@triton.jit
def decay_between(cumulative: tl.tensor, TRANSPOSED: tl.constexpr = False) -> tl.tensor:
    """From the column's token to the row's, or 0 if that is earlier."""
    lanes = tl.arange(0, CHUNK)
    sign: tl.constexpr = -1 if TRANSPOSED else 1
    is_causal = sign * (lanes[:, None] - lanes[None, :]) >= 0
    return tl.exp(tl.where(is_causal, sign * (cumulative[:, None] - cumulative[None, :]), -float("inf")))


@triton.jit
def own_walk(walks: tl.tensor, SIZES: tl.constexpr, BAND: tl.constexpr) -> Any:
    """A program of a scan takes one walk, one head and a band of the state's columns."""
    bands: tl.constexpr = (SIZES[VALUE_DIM] + BAND - 1) // BAND
    walks += 2 * (tl.program_id(0) // (bands * SIZES[VALUE_HEADS]))
    columns = tl.program_id(0) % bands * BAND + tl.arange(0, BAND)
    return tl.load(walks), tl.load(walks + 1), tl.program_id(0) // bands % SIZES[VALUE_HEADS], columns


@triton.jit
def _invert_chunks(
    inputs: "Any", saved: "Any", chunks: tl.tensor, SIZES: tl.constexpr, KEY_WIDTH: tl.constexpr
) -> None:
    """Finds T by joining the inverses of diagonal blocks in pairs, which is as stable as forward substitution."""
    qkv, log_decay, beta = inputs
    inverses, cumulative_decay = saved
    HEADS: tl.constexpr = SIZES[VALUE_HEADS]
    chunk, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    first, stop = tl.load(chunks + 2 * chunk), tl.load(chunks + 2 * chunk + 1)
    if first == stop:
        return
    lanes, dims = tl.arange(0, CHUNK), tl.arange(0, KEY_WIDTH)
    rows = first + lanes
    cumulative = tl.cumsum(tl.load(log_decay + rows * HEADS + head, rows < stop, 0.0))
    tl.store(cumulative_decay + rows * HEADS + head, cumulative, rows < stop)
    keys = tl.load(
        qkv + qkv_cells(rows, 1, head, dims, SIZES), (rows < stop)[:, None] & (dims < SIZES[KEY_DIM])[None, :], 0.0
    )
    strength = tl.load(beta + rows * HEADS + head, rows < stop, 0.0)
    overlaps = tl.dot(keys, keys.T) * strength[:, None] * decay_between(cumulative)

    # No entry of either matrix exceeds 1, so fp16 is safe, and it has three more bits than bf16.
    dtype: tl.constexpr = tl.float32 if keys.dtype == tl.float32 else tl.float16
    level = lanes[:, None] ^ lanes[None, :]  # shifted right by n, it is 1 where two blocks of 2^n meet
    inverse = tl.where(level == 0, 1.0, tl.where(level == 1, -overlaps, 0.0))
    for n in tl.static_range(1, _LEVELS):
        corners, blocks = tl.where(level >> n == 1, -overlaps, 0.0).to(dtype), inverse.to(dtype)
        inverse = tl.dot(tl.dot(blocks, corners).to(dtype), blocks, inverse)
    cells = cells_by_head(rows, head, lanes, HEADS, CHUNK)
    tl.store(inverses + cells, tl.where(level == 0, 0.0, inverse), (rows < stop)[:, None])


@triton.jit
def _scan_states(
    inputs: "Any",
    saved: "Any",
    spans: tl.tensor,
    walks: tl.tensor,
    forks: tl.tensor,
    outputs: "tl.tensor | None",
    replayed: "Any",
    finals: "Any",
    SIZES: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    BAND: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Writes the `outputs`, or for the backward pass what is `replayed`: each chunk's first state, and the updates."""
    qkv, _, beta = inputs
    inverses, cumulative_decay = saved
    HEADS: tl.constexpr = SIZES[VALUE_HEADS]
    dtype: tl.constexpr = qkv.dtype.element_ty
    first_span, stop_span, head, columns = own_walk(walks, SIZES, BAND)
    lanes, dims = tl.arange(0, CHUNK), tl.arange(0, KEY_WIDTH)
    in_state = (dims < SIZES[KEY_DIM])[:, None] & (columns < SIZES[VALUE_DIM])[None, :]
    for span in range(first_span, stop_span):
        entry = spans + 6 * span
        first, stop, first_chunk, parent = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
        state = tl.load(forks + state_cells(parent, head, dims, columns, SIZES), in_state & (parent >= 0), 0.0)
        for chunk in tl.range(tl.cdiv(stop - first, CHUNK), num_stages=STAGES):
            rows = first + chunk * CHUNK + lanes
            in_keys = (rows < stop)[:, None] & (dims < SIZES[KEY_DIM])[None, :]
            in_values = (rows < stop)[:, None] & (columns < SIZES[VALUE_DIM])[None, :]
            strength, cumulative, last = gates_of(beta, cumulative_decay, first + chunk * CHUNK, stop, head, HEADS)
            keys = tl.load(qkv + qkv_cells(rows, 1, head, dims, SIZES), in_keys, 0.0)
            values = tl.load(qkv + qkv_cells(rows, 2, head, columns, SIZES), in_values, 0.0)
            inverse = tl.load(inverses + cells_by_head(rows, head, lanes, HEADS, CHUNK), (rows < stop)[:, None], 0.0)
            rounded, decay = state.to(dtype), tl.exp(cumulative)[:, None]
            errors = strength[:, None] * (values.to(tl.float32) - decay * tl.dot(keys, rounded))
            updates = tl.dot(inverse, errors.to(dtype), errors)
            cells = cells_by_head(rows, head, columns, HEADS, SIZES[VALUE_DIM])
            if outputs is None:
                tl.store(replayed[0] + state_cells(first_chunk + chunk, head, dims, columns, SIZES), rounded, in_state)
                tl.store(replayed[1] + cells, updates, in_values)
            else:
                queries = tl.load(qkv + qkv_cells(rows, 0, head, dims, SIZES), in_keys, 0.0)
                scores = (tl.dot(queries, keys.T) * decay_between(cumulative)).to(dtype)
                tl.store(
                    outputs + cells, tl.dot(scores, updates.to(dtype), decay * tl.dot(queries, rounded)), in_values
                )
            remaining = (tl.exp(last - cumulative)[:, None] * updates).to(dtype)
            state = tl.dot(keys.T, remaining, tl.exp(last) * state)
        has_children = tl.load(entry + 4) >= 0
        tl.store(forks + state_cells(span, head, dims, columns, SIZES), state, in_state & has_children)
        if finals is not None:
            states, offsets = finals
            offset = tl.load(offsets + stop - 1)
            tl.store(states + offset + state_cells(0, head, dims, columns, SIZES), state, in_state & (offset >= 0))
        tl.debug_barrier()  # the next span may read this state


def width_of(dim: int, device: torch.device) -> int:
    """A head's size in a tile. With tiles of 32, Hopper's matmul instructions have read outside shared memory."""
    return rounded_up(dim, 64 if _has_room(device) else 16)


def launch_sizes(sizes: DeltaSizes, device: torch.device) -> dict[str, Any]:
    return {"SIZES": tuple(sizes), "KEY_WIDTH": width_of(sizes.key_dim, device), "num_warps": 4}


def _has_room(device: torch.device) -> bool:
    """The others have 99 KB of shared memory or little more, and hold a matmul's operands in registers."""
    return backend.gpu_properties(device).generation in (9, 10)


def band_of(dim: int, device: torch.device) -> int:
    """How many of a state's columns, or of its rows, one program holds."""
    return min(width_of(dim, device), 64 if _has_room(device) else 32)


def scan(
    kernel: Any,
    plan: TreeDelta,
    walks: tuple[Tensor, ...],
    inputs: DeltaInputs,
    saved: Chunks,
    *others: Any,
    stages: int,
    forks: Tensor | None = None,
) -> None:
    """Launches a scan's kernel for each of the two sets of `walks`."""
    sizes, band = plan.sizes, band_of(plan.sizes.value_dim, plan.spans.device)
    if forks is None:
        forks = inputs.beta.new_empty(plan.forked, *sizes.state_shape)
    stages = stages if _has_room(forks.device) else 1
    for each in walks:
        grid = (len(each) * sizes.num_value_heads * -(-sizes.value_dim // band),)
        arguments = tuple(inputs), tuple(saved), plan.spans, each, forks, *others
        kernel[grid](*arguments, BAND=band, STAGES=stages, **launch_sizes(sizes, forks.device))


def forward(plan: TreeDelta, inputs: DeltaInputs, finals: FinalStates | None) -> tuple[Tensor, Chunks]:
    sizes, saved = plan.sizes, Chunks.empty(inputs)
    grid = (len(plan.chunks) * sizes.num_value_heads,)
    _invert_chunks[grid](tuple(inputs), tuple(saved), plan.chunks, **launch_sizes(sizes, plan.chunks.device))
    outputs = inputs.qkv.new_empty(*inputs.beta.shape, sizes.value_dim)
    targets = None
    if finals is not None:
        offsets = torch.full((len(outputs),), -1, device=outputs.device)  # by row: where the state after it goes
        offsets[finals.last_rows] = finals.slots * finals.states.stride(0)
        targets = finals.states, offsets
    if (initial := None if finals is None else finals.initial) is not None:  # each span finds it as its parent's state
        plan = plan._replace(spans=plan.spans.clone())
        plan.spans[:, 3] = torch.arange(len(plan.spans), device=outputs.device)
    scan(_scan_states, plan, plan.walks.unbind(), inputs, saved, outputs, None, targets, stages=2, forks=initial)
    return outputs, saved


def replay(plan: TreeDelta, inputs: DeltaInputs, saved: Chunks) -> tuple[Tensor, Tensor]:
    """Each chunk's first state, and each token's update. Saving them would take more than the layer's inputs."""
    states = inputs.qkv.new_empty(len(plan.chunks), *plan.sizes.state_shape)
    updates = inputs.qkv.new_empty(*inputs.beta.shape, plan.sizes.value_dim)
    scan(_scan_states, plan, plan.walks.unbind(), inputs, saved, None, (states, updates), None, stages=3)
    return states, updates
