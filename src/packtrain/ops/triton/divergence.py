"""One program takes a row three times: for both softmaxes' normalisers, for the divergence, and for its gradient."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from packtrain.ops.divergence import Teacher
from packtrain.ops.tiles import Logits

_BLOCK, _WARPS = 4096, 16


@triton.jit
def _logits(row: tl.tensor, columns: tl.tensor, inside: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr) -> Any:
    """The transformed logits, and their slope in the raw ones. Columns past the end get a finite value."""
    raw = tl.load(row + columns, inside, 0.0)
    if SOFTCAP is None:
        logits, slope = raw * scale, scale
    else:
        squashed = 2 * tl.sigmoid(raw * (2 / SOFTCAP)) - 1
        logits, slope = squashed * (SOFTCAP * scale), (1 - squashed * squashed) * scale
    return tl.where(inside, logits, -1e30), slope


@triton.jit
def _normaliser(
    row: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> Any:
    """The largest logit, and the log of the sum of exp(logit - largest). Added up, they would lose digits."""
    peaks, sums = tl.full((BLOCK,), -1e30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        logits, _ = _logits(row, columns, columns < WIDTH, scale, SOFTCAP)
        ratio = tl.exp(-tl.abs(logits - peaks))  # one exponential serves whichever is larger
        sums = tl.where(logits > peaks, sums * ratio + 1, sums + ratio)
        peaks = tl.maximum(peaks, logits)
    peak = tl.max(peaks)
    return peak, tl.log(tl.sum(sums * tl.exp(peaks - peak)))


@triton.jit
def _log_ratios(
    ours: tl.tensor, theirs: tl.tensor, BETA: tl.constexpr, LOG_ODDS: tl.constexpr, LOG_BETA: tl.constexpr
) -> Any:
    """From both log-probabilities, each one's log-ratio to the distribution that it is compared with."""
    if BETA == 0 or BETA == 1:
        ratios = ours - theirs, theirs - ours
    else:
        lead = ours - theirs - LOG_ODDS  # of the student's term in the mixture over the teacher's
        their_ratio = -LOG_BETA - tl.maximum(lead, 0.0) - tl.log(1 + tl.exp(-tl.abs(lead)))
        ratios = their_ratio + (ours - theirs), their_ratio
    return ratios


@triton.jit
def _divergences(
    student: tl.tensor,
    teacher: tl.tensor,
    out: tl.tensor,
    grad: "tl.tensor | None",
    scale: tl.tensor,
    their_scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    THEIR_SOFTCAP: tl.constexpr,
    BETA: tl.constexpr,
    LOG_ODDS: tl.constexpr,
    LOG_BETA: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * STRIDE
    peak, log_sum = _normaliser(student + start, scale, SOFTCAP, WIDTH, BLOCK)
    their_peak, their_log_sum = _normaliser(teacher + start, their_scale, THEIR_SOFTCAP, WIDTH, BLOCK)
    our_terms, their_terms = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        ours = _logits(student + start, columns, columns < WIDTH, scale, SOFTCAP)[0] - peak - log_sum
        theirs = _logits(teacher + start, columns, columns < WIDTH, their_scale, THEIR_SOFTCAP)[0]
        theirs = theirs - their_peak - their_log_sum
        our_ratio, their_ratio = _log_ratios(ours, theirs, BETA, LOG_ODDS, LOG_BETA)
        our_terms += tl.exp(ours) * our_ratio
        their_terms += tl.exp(theirs) * their_ratio
    our_kl = tl.sum(our_terms)
    our_share: tl.constexpr = BETA if BETA == 0 or BETA == 1 else 1 - BETA
    tl.store(out + tl.program_id(0), our_share * our_kl + (1 - our_share) * tl.sum(their_terms))

    if grad is not None:
        for first in range(0, WIDTH, BLOCK):
            columns = first + tl.arange(0, BLOCK)
            ours, slope = _logits(student + start, columns, columns < WIDTH, scale, SOFTCAP)
            theirs = _logits(teacher + start, columns, columns < WIDTH, their_scale, THEIR_SOFTCAP)[0]
            ours, theirs = ours - peak - log_sum, theirs - their_peak - their_log_sum
            if BETA == 0:
                by_logit = tl.exp(ours) - tl.exp(theirs)
            else:
                by_logit = our_share * tl.exp(ours) * (_log_ratios(ours, theirs, BETA, LOG_ODDS, LOG_BETA)[0] - our_kl)
            tl.store(grad + start + columns, by_logit * slope, columns < WIDTH)


def divergences(raw: Tensor, student: Logits, teacher: Teacher, grad: Tensor | None) -> Tensor:
    """`raw` is [2, rows, vocabulary]: the student's logits and the teacher's, with the row stride of `grad`."""
    _, rows, width = raw.shape
    beta, out = float(teacher.beta), raw.new_empty(rows)
    logs = (math.log(beta / (1 - beta)), math.log(beta)) if 0 < beta < 1 else (None, None)
    scales = 1 / student.temperature, 1 / teacher.logits.temperature
    softcaps = student.softcap, teacher.logits.softcap
    _divergences[(rows,)](
        *raw, out, grad, *scales, *softcaps, beta, *logs, width, raw.stride(1), _BLOCK, num_warps=_WARPS
    )
    return out
