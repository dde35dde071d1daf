from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops.attention.contract import rounded_up
from packtrain.ops.sampling import LOWEST, TILE, SamplingTensors
from packtrain.ops.triton.noise import mix

_LOWEST = tl.constexpr(LOWEST)
_NEGLIGIBLE = tl.constexpr(40.0)  # so far below the peak, a whole vocabulary weighs less than fp32 can tell
_PASS_CELLS = 16_384


@triton.jit
def _temperature(settings: tl.tensor, row: tl.tensor) -> Any:
    given = tl.load(settings + 4 * row)
    return tl.where(given > 0, given, 1.0), given > 0


@triton.jit
def _logits_at(logits: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    values = tl.load(logits + columns, columns < WIDTH, _LOWEST)
    return tl.where(values < _LOWEST, _LOWEST, values)  # which keeps a NaN


@triton.jit
def _around(
    logits: tl.tensor, pivot: tl.tensor, peak: tl.tensor, inv_temp: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> Any:
    """Returns the probability mass from the pivot up, the least logit there, and the largest logit below the pivot."""
    mass, above = tl.zeros((BLOCK,), tl.float32), tl.full((BLOCK,), -_LOWEST, tl.float32)
    below = tl.full((BLOCK,), _LOWEST, tl.float32)
    for start in range(0, WIDTH, BLOCK):
        values = _logits_at(logits, start + tl.arange(0, BLOCK), WIDTH)
        mass += tl.where(values >= pivot, tl.exp((values - peak) * inv_temp), 0.0)
        above = tl.where(values >= pivot, tl.minimum(above, values), above)
        below = tl.where(values < pivot, tl.maximum(below, values), below)
    return tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _raise_floors(
    logits: tl.tensor,
    settings: tl.tensor,
    given: "tl.tensor | None",
    floors: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Top-p by bisection. Each bound moves to a logit that exists, so a few passes find the edge, with no sorting."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    temperature, _ = _temperature(settings, row)
    top_p, min_p = tl.load(settings + 4 * row + 2), tl.load(settings + 4 * row + 3)
    floor = tl.full((), _LOWEST, tl.float32) if given is None else tl.load(given + row)
    peaks = tl.full((BLOCK,), _LOWEST, tl.float32)
    for start in range(0, WIDTH, BLOCK):
        peaks = tl.maximum(peaks, _logits_at(logits, start + tl.arange(0, BLOCK), WIDTH))
    peak = tl.max(peaks)
    if top_p < 1:
        lowest = tl.maximum(floor, peak - _NEGLIGIBLE * temperature)
        total, floor, _below = _around(logits, lowest, peak, 1 / temperature, WIDTH, BLOCK)
        ceiling = peak
        while (floor < ceiling) & (total < float("inf")):
            middle = floor + (ceiling - floor) / 2
            middle = tl.where(middle > floor, middle, ceiling)
            mass, above, below = _around(logits, middle, peak, 1 / temperature, WIDTH, BLOCK)
            floor = tl.where(mass >= top_p * total, above, floor)
            ceiling = tl.where(mass >= top_p * total, ceiling, below)
    least = tl.where(min_p > 0, peak + temperature * tl.log(tl.maximum(min_p, 1e-37)), _LOWEST)
    tl.store(floors + row, tl.minimum(tl.maximum(floor, least), peak))


@triton.jit
def _tile_sums(
    logits: tl.tensor,
    settings: tl.tensor,
    floors: "tl.tensor | None",
    sums: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A tile's maximum and, relative to that, its mass, its mass-weighted logits and its mass above the floor."""
    row, tile, tiles = tl.program_id(1).to(tl.int64), tl.program_id(0), tl.num_programs(0)
    values = _logits_at(logits + row * WIDTH, tile * TILE + tl.arange(0, TILE), WIDTH)
    peak = tl.max(values)
    scaled = (values - peak) / _temperature(settings, row)[0]
    weights = tl.exp(scaled)
    total = tl.sum(weights)
    sums += row * 4 * tiles + tile
    tl.store(sums, peak)
    tl.store(sums + tiles, total)
    tl.store(sums + 2 * tiles, tl.sum(weights * scaled))
    tl.store(sums + 3 * tiles, total if floors is None else tl.sum(weights * (values >= tl.load(floors + row))))


@triton.jit
def _gumbel(key: tl.tensor, places: tl.tensor) -> tl.tensor:
    uniform = (mix(key ^ mix((places + 1).to(tl.uint32))).to(tl.float32) + 0.5) * 2.3283064365386963e-10
    series = uniform * (1 + uniform * (0.5 + uniform / 3))  # the winners lie here, where 1 - uniform has no digits
    return -tl.log(tl.where(uniform < 0.004, series, -tl.log(tl.maximum(1 - uniform, 3e-8))))


@triton.jit
def _sample(
    logits: tl.tensor,
    settings: tl.tensor,
    floors: "tl.tensor | None",
    sums: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    results: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    row, tiles = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(TILES))
    temperature, is_random = _temperature(settings, row)
    key = mix(tl.load(seeds + row).to(tl.uint32) ^ mix((tl.load(positions + row) + 1).to(tl.uint32)))
    sums, inside = sums + row * 4 * TILES + tiles, tiles < TILES
    peaks, totals = tl.load(sums, inside, _LOWEST), tl.load(sums + TILES, inside, 0.0)
    peak = tl.max(peaks)
    shifts = (peaks - peak) / temperature
    total = tl.sum(tl.exp(shifts) * totals)
    moment = tl.sum(tl.exp(shifts) * tl.load(sums + 2 * TILES, inside, 0.0) + tl.exp(shifts) * totals * shifts)

    kept = tl.load(sums + 3 * TILES, inside, 0.0)
    scores = tl.where(kept > 0, shifts + tl.log(tl.maximum(kept, 1e-37)) + _gumbel(key, TILE + tiles), -float("inf"))
    columns = tl.minimum(tl.argmax(tl.where(is_random, scores, peaks), 0), TILES - 1) * TILE + tl.arange(0, TILE)
    values = _logits_at(logits + row * WIDTH, columns, WIDTH)
    noisy = (values - peak) / temperature + _gumbel(key, tl.arange(0, TILE))
    if floors is not None:
        noisy = tl.where(values >= tl.load(floors + row), noisy, -float("inf"))
    token = tl.minimum(tl.min(columns) + tl.argmax(tl.where(is_random, noisy, values), 0), WIDTH - 1)
    tl.store(results + 3 * row, token.to(tl.float32))
    tl.store(results + 3 * row + 1, (tl.load(logits + row * WIDTH + token) - peak) / temperature - tl.log(total))
    tl.store(results + 3 * row + 2, tl.log(total) - moment / total)


def sample(logits: Tensor, sampling: SamplingTensors, floors: Tensor | None) -> Tensor:
    (rows, width), settings = logits.shape, sampling.settings
    if sampling.has_top_p_or_min_p:
        given, floors, block = floors, logits.new_empty(rows), min(rounded_up(width, 32), _PASS_CELLS)
        _raise_floors[(rows,)](logits, settings, given, floors, width, block, num_warps=max(block // 1024, 1))
    tiles = -(-width // TILE)
    sums, results = logits.new_empty(rows, 4, tiles), logits.new_empty(rows, 3)
    _tile_sums[tiles, rows](logits, settings, floors, sums, width, TILE, num_warps=2)
    _sample[(rows,)](logits, settings, floors, sums, sampling.seeds, sampling.positions, results, width, TILE, tiles)
    return results
