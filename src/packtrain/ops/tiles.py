"""The reference implementation of the two-level log-sum-exp's kernels; `logsumexp.py` explains the method."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from packtrain.ops.backend import widen

# How far a logit may exceed the target's before its tile is shifted. e^32 leaves fp32 and bf16, which end near e^88,
# room for the sum over a vocabulary and for the gradient's matmuls.
HEADROOM = 32.0


@dataclass(frozen=True)
class Logits:
    """The logits, unevaluated: `softcap * tanh((hidden @ weight.T + bias) / softcap) / temperature`."""

    weight: Tensor  # [vocabulary, hidden]
    bias: Tensor | None = None  # [vocabulary]
    softcap: float | None = None
    temperature: float = 1.0

    @property
    def are_trained(self) -> bool:
        return self.weight.requires_grad or (self.bias is not None and self.bias.requires_grad)

    def of_tokens(self, tokens: slice | Tensor) -> "Logits":
        return replace(self, weight=self.weight[tokens], bias=None if self.bias is None else self.bias[tokens])

    def transform(self, raw: Tensor) -> tuple[Tensor, Tensor | None]:
        """Applies the softcap and temperature to `hidden @ weight.T + bias`. Also returns the softcap's derivative."""
        if self.softcap is None:
            return raw if self.temperature == 1 else raw / self.temperature, None
        squashed = torch.tanh(raw / self.softcap)
        return squashed * (self.softcap / self.temperature), 1 - squashed.square()


class RowTerms(NamedTuple):
    """What is needed to recompute any span of the rows' exponentials on its own."""

    shift: Tensor  # [rows]
    balance: Tensor  # [rows]; the target's column is its negative
    tilt: Tensor | None  # [rows, 2], for the entropy's gradient; see `recompute`

    def of_rows(self, rows: slice) -> "RowTerms":
        return RowTerms(self.shift[rows], self.balance[rows], None if self.tilt is None else self.tilt[rows])


@dataclass(frozen=True)
class ReferenceTiles:
    """`partials` is [2 or 3, tiles, rows]: the shift, the sum of `e = exp(logit - shift)` and that of `e * log(e)`."""

    columns: int = 4096
    operations_per_byte: ClassVar[int] = 20  # FLOPs in the time to move a byte, on a CPU or a GPU in fp32

    def scratch_bytes_per_row(self, vocabulary: int, width: int) -> int:
        return 4 * (6 * min(self.columns, vocabulary) + 6 * -(-vocabulary // self.columns) + 3 * width)

    def _scores(self, hidden: Tensor, targets: Tensor, logits: Logits, first: int) -> tuple[Tensor, Tensor | float]:
        """The logits of the tile from column `first` on, without the targets', and the softcap's slope."""
        tile = logits.of_tokens(slice(first, first + self.columns))
        raw = widen(hidden) @ widen(tile.weight).T
        scores, slope = logits.transform(raw if tile.bias is None else raw.add_(tile.bias))
        columns = torch.arange(first, first + scores.shape[1], device=scores.device)
        return scores.masked_fill_(columns == targets[:, None], -torch.inf), 1.0 if slope is None else slope

    def exponentiate(
        self, hidden: Tensor, targets: Tensor, anchors: Tensor, logits: Logits, out: Tensor | None, moments: bool
    ) -> Tensor:
        """Level one: returns the partials, without the targets' columns. `anchors` [rows] are the targets' logits.

        Stores `e` in `out`, times the softcap's slope.
        """

        def partials_of_tile(first: int) -> Tensor:
            scores, slope = self._scores(hidden, targets, logits, first)
            peak = scores.amax(1)
            shift = torch.where(peak > anchors + HEADROOM, peak, anchors)
            exponentials = scores.sub_(shift[:, None]).exp()
            sums = [shift, exponentials.sum(1)]
            if moments:
                sums.append(scores.masked_fill_(exponentials == 0, 0).mul_(exponentials).sum(1))
            if out is not None:
                torch.mul(exponentials, slope, out=out[:, first : first + self.columns])
            return torch.stack(sums)

        return torch.stack([partials_of_tile(first) for first in range(0, len(logits.weight), self.columns)], 1)

    def merge(self, partials: Tensor) -> Tensor:
        """Level two: [2 or 3, tiles, rows] -> [2 or 3, rows], under each row's largest shift."""
        shift = partials[0].amax(0)
        lag = partials[0] - shift
        sums = [shift, (lag.exp() * partials[1]).sum(0)]
        if len(partials) == 3:
            sums.append((lag.exp() * (partials[2] + lag * partials[1])).sum(0))
        return torch.stack(sums)

    def normalise(self, merged: Tensor, anchors: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each row's log-probability, `-1 / (temperature * sum of e)` and, if there are moments, entropy."""
        lead, others = anchors - merged[0], merged[1]  # `lead` is 0 unless a tile overflowed
        own = lead.exp()
        total = others + own
        log_total = torch.where(lead == 0, others.log1p(), total.log())
        entropy = (log_total - (merged[2] + own * lead) / total).clamp(min=0) if len(merged) == 3 else None
        return lead - log_total, total.reciprocal() * (-1 / temperature), entropy

    def finish(
        self, out: Tensor, tile_shifts: Tensor, shift: Tensor, anchors: Tensor, targets: Tensor, balance: Tensor
    ) -> None:
        """Rescales every tile of `out` to its row's `shift`, and writes `-balance` in the targets' columns."""
        for tile, tile_shift in zip(out.split(self.columns, 1), tile_shifts, strict=True):
            tile.mul_((tile_shift - shift).exp()[:, None])
        _write_targets(out, targets, -balance)

    def recompute(
        self, hidden: Tensor, targets: Tensor, first_token: int, terms: RowTerms, logits: Logits, out: Tensor
    ) -> None:
        """Fills `out` as `exponentiate` and `finish` would, for `logits` of the tokens from `first_token` on.

        A tilt multiplies the columns other than the target's by `tilt[:, 0] + tilt[:, 1] * log(e)`.
        """

        def fill_tile(first: int) -> None:
            scores, slope = self._scores(hidden, targets, logits, first)
            exponentials = scores.sub_(terms.shift[:, None]).exp()
            if terms.tilt is not None:
                exponentials *= (
                    scores.masked_fill_(exponentials == 0, 0).mul_(terms.tilt[:, 1:]).add_(terms.tilt[:, :1])
                )
            torch.mul(exponentials, slope, out=out[:, first : first + self.columns])

        targets = targets - first_token
        for first in range(0, len(logits.weight), self.columns):
            fill_tile(first)
        _write_targets(out, targets, -terms.balance)


def _write_targets(out: Tensor, targets: Tensor, values: Tensor) -> None:
    clamped = targets.clamp(0, out.shape[1] - 1)[:, None]
    out.scatter_(
        1, clamped, torch.where(clamped == targets[:, None], values[:, None].to(out.dtype), out.gather(1, clamped))
    )
