"""From logits to one token for each row.

Top-k, top-p and min-p only raise a floor under a row's logits, in that order, as in transformers; ties with the floor
stay. A token is drawn by the Gumbel-max rule on two levels, a tile and then a token in it, so that few need noise. The
noise is a hash of the row's seed and position, so no other row can change it.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from packtrain.kernels.noise import mix
from packtrain.kernels.top_k import top_k

TILE = 1024
LOWEST = -1e30  # stands for the logit of an impossible token


class Draws(NamedTuple):
    settings: Tensor  # [rows, 4] in fp32: the temperature, top-k, top-p and min-p
    seeds: Tensor  # [rows] of 32 bits
    positions: Tensor  # [rows]
    most_k: int  # 0 if no row has a top-k; otherwise as `top_k` takes it, and no less than any row's
    has_mass_limits: bool  # some row has a top-p or a min-p


def draw(logits: Tensor, draws: Draws, *, tuned: bool) -> Tensor:
    """[rows, vocabulary], contiguous in fp32 -> [rows, 3]: the token, its log-probability, and the entropy.

    The last two are those of all tokens at the row's temperature, or at 1 for a greedy row.
    """
    floors = None
    if draws.most_k:
        ks = draws.settings[:, 1:2].long()
        kth = top_k(logits, draws.most_k, tuned=tuned).gather(1, (ks - 1).clamp(min=0))
        floors = torch.where(ks > 0, kth, LOWEST)[:, 0]
    if tuned:
        from packtrain.kernels.triton import sampling

        return sampling.draw(logits, draws, floors)
    temperatures = draws.settings[:, :1]
    scaled = logits / torch.where(temperatures > 0, temperatures, 1)
    scaled = (scaled - scaled.amax(1, keepdim=True)).clamp_(min=LOWEST)
    weights = kept = scaled.exp()
    if floors is not None:
        kept = kept * (logits >= floors[:, None])
    if draws.has_mass_limits:
        kept = _within_mass_limits(kept, draws.settings)
    tokens = torch.where(temperatures > 0, _drawn(kept, draws), logits.argmax(1, keepdim=True))
    total = weights.sum(1, keepdim=True)
    entropy = total.log() - (weights * scaled).sum(1, keepdim=True) / total
    return torch.cat([tokens.float(), scaled.gather(1, tokens) - total.log(), entropy], 1)


def _within_mass_limits(weights: Tensor, settings: Tensor) -> Tensor:
    """The largest weight is 1."""
    floors, top_p = settings[:, 3:], settings[:, 2:3]
    if bool((top_p < 1).any()):
        falling = weights.sort(descending=True).values
        sums = falling.cumsum(1, dtype=torch.float64)
        last = (sums < top_p * sums[:, -1:]).sum(1, keepdim=True)
        floors = torch.maximum(floors, falling.gather(1, last) * (top_p < 1))
    return weights * (weights >= floors)


def _drawn(weights: Tensor, draws: Draws) -> Tensor:
    tiles = functional.pad(weights, (0, -weights.shape[1] % TILE)).unflatten(1, (-1, TILE))
    keys = mix(draws.seeds ^ mix(draws.positions + 1))[:, None]
    tile = _winner(tiles.sum(2), keys, TILE)
    return tile * TILE + _winner(tiles.take_along_dim(tile[..., None], 1)[:, 0], keys, 0)


def _winner(weights: Tensor, keys: Tensor, first: int) -> Tensor:
    bits = mix(keys ^ mix(torch.arange(weights.shape[1], device=keys.device) + first + 1))
    return (weights / -torch.log1p(-(bits.double() + 0.5) / 2**32)).argmax(1, keepdim=True)
