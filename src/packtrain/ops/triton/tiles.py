from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from packtrain.ops import backend, tiles
from packtrain.ops.tiles import Logits, RowTerms
from packtrain.ops.triton.rows import LOG2_E, sigmoid_of

_BAND = 16  # row blocks
_HEADROOM = tl.constexpr(tiles.HEADROOM)


@triton.jit(
    do_not_specialize=["num_rows", "first_token"],
    do_not_specialize_on_alignment=["targets", "anchors", "balances", "tilt"],  # a block may start at any row
)
def _exponentiate(
    hidden: "tl.tensor | tl.tensor_descriptor",
    weight: "tl.tensor | tl.tensor_descriptor",
    out: "tl.tensor | tl.tensor_descriptor",
    bias: "tl.tensor | None",
    targets: tl.tensor,
    anchors: tl.tensor,
    partials: "tl.tensor | None",
    balances: "tl.tensor | None",
    tilt: "tl.tensor | None",
    num_rows: tl.tensor,
    first_token: tl.tensor,
    vocabulary: tl.tensor,
    out_stride: tl.tensor,
    softcap: "tl.tensor | None",
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    MOMENTS: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    """A persistent matmul. `hidden`, `weight` and `out` are tensor descriptors or plain pointers.

    The forward pass gives `partials` to fill. A recomputation gives `balances` instead, and final shifts as `anchors`.
    """
    row_blocks, num_tiles = tl.cdiv(num_rows, ROWS), tl.cdiv(vocabulary, COLUMNS)
    plane = tl.cast(num_tiles, tl.int64) * num_rows
    # The whole tiles, then a ragged last one in its own copy of the loop, so that only it pays for masking columns.
    # A run-time branch would not do: in a flattened loop it makes every matrix instruction wait for the one before.
    for RAGGED in tl.static_range(2):
        first_tile = vocabulary // COLUMNS * RAGGED
        count = num_tiles - first_tile if RAGGED else vocabulary // COLUMNS
        for work in tl.range(tl.program_id(0), row_blocks * count, PROGRAMS, flatten=DESCRIPTORS):
            # A band of row blocks stays in the L2 cache while the vocabulary streams past it.
            band_start = work // (BAND * count) * BAND
            band_size = tl.minimum(row_blocks - band_start, BAND)
            in_band = work % (BAND * count)
            first_row, tile = (band_start + in_band % band_size) * ROWS, first_tile + in_band // band_size
            first_column = tile * COLUMNS
            rows, columns = first_row + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)
            real_rows, real_columns = rows < num_rows, columns < vocabulary
            target = tl.load(targets + rows, real_rows, -1).to(tl.int32) - (first_token + first_column)
            anchor = tl.load(anchors + rows, real_rows, 0.0)
            if balances is not None:
                balance = tl.load(balances + rows, real_rows, 0.0)

            acc = tl.zeros((ROWS, COLUMNS), tl.float32)
            for start in range(0, WIDTH, DEPTH):
                if DESCRIPTORS:
                    left, right = hidden.load([first_row, start]), weight.load([first_column, start])
                else:
                    depths = start + tl.arange(0, DEPTH)[None, :]
                    deep = depths < WIDTH
                    left = tl.load(hidden + rows.to(tl.int64)[:, None] * WIDTH + depths, real_rows[:, None] & deep, 0.0)
                    right = tl.load(
                        weight + columns.to(tl.int64)[:, None] * WIDTH + depths, real_columns[:, None] & deep, 0.0
                    )
                acc = tl.dot(left, right.T, acc, input_precision="ieee")

            if bias is not None:
                acc += tl.load(bias + columns, real_columns, 0.0).to(tl.float32)[None, :]
            if softcap is not None:
                acc = 2 * sigmoid_of(acc * (2 / softcap)) - 1  # tanh; `scale` has the factor of `softcap`
                slope = 1 - acc * acc
            # The tensor cores idle from here on, so each instruction counts, above all before the maximum.
            # Warp specialisation would hide some of that (0.3 ms of a 0.6B step), but needs Triton's Gluon dialect.
            shift = anchor
            if partials is not None:
                if RAGGED:
                    acc = tl.where(real_columns[None, :], acc, -float("inf"))
                peak = tl.max(acc, 1) * scale
                shift = tl.where(peak > anchor + _HEADROOM, peak, anchor)
            exponents = acc * (scale * LOG2_E) - (shift * LOG2_E)[:, None]
            exponentials, is_target = tl.exp2(exponents), tl.arange(0, COLUMNS)[None, :] == target[:, None]
            if MOMENTS or tilt is not None:
                exponents = tl.maximum(exponents, -1e4)  # so that a masked column gives 0 rather than 0 * inf

            if partials is not None:
                exponentials = tl.where(is_target, 0.0, exponentials)
                results = partials + tl.cast(tile, tl.int64) * num_rows + rows
                tl.store(results, shift, real_rows)
                tl.store(results + plane, tl.sum(exponentials, 1), real_rows)
                if MOMENTS:
                    tl.store(results + 2 * plane, tl.sum(exponentials * exponents, 1) / LOG2_E, real_rows)
            if out is not None:
                if tilt is not None:
                    level, rate = tl.load(tilt + 2 * rows, real_rows, 0.0), tl.load(tilt + 2 * rows + 1, real_rows, 0.0)
                    exponentials *= level[:, None] + (rate / LOG2_E)[:, None] * exponents
                if softcap is not None:
                    exponentials *= slope
                if balances is not None:
                    exponentials = tl.where(is_target, -balance[:, None], exponentials)
                if DESCRIPTORS:
                    out.store([first_row, first_column], exponentials.to(out.dtype))
                else:
                    cells = out + rows.to(tl.int64)[:, None] * out_stride + columns[None, :]
                    tl.store(cells, exponentials, real_rows[:, None] & real_columns[None, :])


@triton.jit(do_not_specialize=["num_rows", "num_tiles"])
def _merge(
    partials: tl.tensor,
    merged: tl.tensor,
    num_rows: tl.tensor,
    num_tiles: tl.tensor,
    MOMENTS: tl.constexpr,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    real_rows = rows < num_rows
    plane = num_tiles.to(tl.int64) * num_rows
    shift = tl.full((ROWS,), -float("inf"), tl.float32)
    total, moment = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    for first in range(0, num_tiles, TILES):
        indices = first + tl.arange(0, TILES)[:, None]
        cells = partials + indices.to(tl.int64) * num_rows + rows[None, :]
        real = (indices < num_tiles) & real_rows[None, :]
        shifts, sums = tl.load(cells, real, -float("inf")), tl.load(cells + plane, real, 0.0)
        highest = tl.where(real_rows, tl.maximum(shift, tl.max(shifts, 0)), 0.0)
        # Clamped where the exponential is 0 anyway, which keeps infinity out of the moments.
        lag, lags = tl.maximum(shift - highest, -1e4), tl.maximum(shifts - highest[None, :], -1e4)
        if MOMENTS:
            moments = tl.load(cells + 2 * plane, real, 0.0) + lags * sums
            moment = tl.exp(lag) * (moment + lag * total) + tl.sum(tl.exp(lags) * moments, 0)
        total = tl.exp(lag) * total + tl.sum(tl.exp(lags) * sums, 0)
        shift = highest
    tl.store(merged + rows, shift, real_rows)
    tl.store(merged + num_rows + rows, total, real_rows)
    if MOMENTS:
        tl.store(merged + 2 * num_rows + rows, moment, real_rows)


@triton.jit(do_not_specialize=["num_rows"])
def _normalise(
    merged: tl.tensor,
    anchors: tl.tensor,
    logprobs: tl.tensor,
    row_scales: tl.tensor,
    entropies: "tl.tensor | None",
    num_rows: tl.tensor,
    factor: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    real_rows = rows < num_rows
    lead = tl.load(anchors + rows, real_rows, 0.0) - tl.load(merged + rows, real_rows, 0.0)
    others = tl.load(merged + num_rows + rows, real_rows, 0.0)
    own = tl.where(lead == 0, 1.0, tl.exp(lead))
    total = others + own
    # log(1 + others) for small `others`: take back, to first order, what the sum's rounding added.
    log_total = tl.log(total) - tl.where((lead == 0) & (others < 1), (total - 1 - others) / total, 0.0)
    tl.store(logprobs + rows, lead - log_total, real_rows)
    tl.store(row_scales + rows, factor / total, real_rows)
    if entropies is not None:
        entropy = log_total - (tl.load(merged + 2 * num_rows + rows, real_rows, 0.0) + own * lead) / total
        tl.store(entropies + rows, tl.where(entropy < 0, 0.0, entropy), real_rows)  # a maximum would hide a NaN


@triton.jit(do_not_specialize=["num_rows"])
def _finish(
    out: tl.tensor,
    tile_shifts: tl.tensor,
    shifts: tl.tensor,
    anchors: tl.tensor,
    targets: tl.tensor,
    balances: tl.tensor,
    num_rows: tl.tensor,
    vocabulary: tl.tensor,
    out_stride: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    out += row * out_stride
    shift, target = tl.load(shifts + row), tl.load(targets + row)
    if shift != tl.load(anchors + row):
        for tile in range(tl.cdiv(vocabulary, COLUMNS)):
            columns = tile * COLUMNS + tl.arange(0, COLUMNS)
            others = (columns < vocabulary) & (columns != target)
            factor = tl.exp(tl.load(tile_shifts + tl.cast(tile, tl.int64) * num_rows + row) - shift)
            tl.store(out + columns, tl.load(out + columns, others).to(tl.float32) * factor, others)
    tl.store(out + target, -tl.load(balances + row), (target >= 0) & (target < vocabulary))


@dataclass(frozen=True)
class TritonTiles:
    rows: int
    columns: int
    depth: int
    stages: int
    warps: int
    programs_per_multiprocessor: int
    descriptors: bool = False  # Hopper's TMA, which needs rows aligned to 16 bytes
    operations_per_byte: ClassVar[int] = 230  # an H100's; an A100 has 150

    @classmethod
    def for_gpu(cls, hidden: Tensor) -> Self:
        # 64 KB of shared memory, within the 99 KB of the smallest Ampere GPU.
        portable = cls(rows=128, columns=128, depth=64, stages=3, warps=8, programs_per_multiprocessor=2)
        if hidden.dtype.itemsize > 2:
            portable = replace(portable, rows=64, depth=32)
        if backend.gpu_properties(hidden.device).generation != 9 or hidden.shape[1] * hidden.dtype.itemsize % 16:
            return portable
        return replace(portable, columns=256, programs_per_multiprocessor=1, descriptors=True)

    def scratch_bytes_per_row(self, vocabulary: int, width: int) -> int:
        return 3 * 4 * -(-vocabulary // self.columns)

    def exponentiate(
        self, hidden: Tensor, targets: Tensor, anchors: Tensor, logits: Logits, out: Tensor | None, moments: bool
    ) -> Tensor:
        partials = anchors.new_empty(2 + moments, -(-len(logits.weight) // self.columns), len(hidden))
        self._multiply(hidden, targets, anchors, logits, out, partials=partials)
        return partials

    def recompute(
        self, hidden: Tensor, targets: Tensor, first_token: int, terms: RowTerms, logits: Logits, out: Tensor
    ) -> None:
        self._multiply(
            hidden, targets, terms.shift, logits, out, balance=terms.balance, tilt=terms.tilt, first_token=first_token
        )

    def _multiply(
        self,
        hidden: Tensor,
        targets: Tensor,
        anchors: Tensor,
        logits: Logits,
        out: Tensor | None,
        *,
        partials: Tensor | None = None,
        balance: Tensor | None = None,
        tilt: Tensor | None = None,
        first_token: int = 0,
    ) -> None:
        (rows, width), vocabulary = hidden.shape, len(logits.weight)
        programs = backend.gpu_properties(hidden.device).multiprocessors * self.programs_per_multiprocessor
        _exponentiate[(programs,)](
            self._operand(hidden, self.rows, self.depth),
            self._operand(logits.weight, self.columns, self.depth),
            None if out is None else self._operand(out, self.rows, self.columns),
            logits.bias,
            targets,
            anchors,
            partials,
            balance,
            tilt,
            rows,
            first_token,
            vocabulary,
            0 if out is None else out.stride(0),
            logits.softcap,
            (logits.softcap or 1.0) / logits.temperature,
            WIDTH=width,
            MOMENTS=partials is not None and len(partials) == 3,
            DESCRIPTORS=self.descriptors,
            ROWS=self.rows,
            COLUMNS=self.columns,
            DEPTH=self.depth,
            BAND=_BAND,
            PROGRAMS=programs,
            num_stages=self.stages,
            num_warps=self.warps,
        )

    def _operand(self, tensor: Tensor, *block: int) -> Any:
        return TensorDescriptor.from_tensor(tensor, list(block)) if self.descriptors else tensor

    def merge(self, partials: Tensor) -> Tensor:
        planes, num_tiles, rows = partials.shape
        merged = partials.new_empty(planes, rows)
        _merge[(-(-rows // 16),)](partials, merged, rows, num_tiles, MOMENTS=planes == 3, ROWS=16, TILES=128)
        return merged

    def normalise(self, merged: Tensor, anchors: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor | None]:
        rows = len(anchors)
        logprobs, row_scale = anchors.new_empty(rows), anchors.new_empty(rows)
        entropy = anchors.new_empty(rows) if len(merged) == 3 else None
        _normalise[(-(-rows // 128),)](merged, anchors, logprobs, row_scale, entropy, rows, -1 / temperature, ROWS=128)
        return logprobs, row_scale, entropy

    def finish(
        self, out: Tensor, tile_shifts: Tensor, shift: Tensor, anchors: Tensor, targets: Tensor, balance: Tensor
    ) -> None:
        rows, vocabulary = out.shape
        _finish[(rows,)](
            out,
            tile_shifts,
            shift,
            anchors,
            targets,
            balance,
            rows,
            vocabulary,
            out.stride(0),
            self.columns,
            num_warps=1,
        )
