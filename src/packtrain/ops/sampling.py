"""Samples one token for each row of logits.

Top-k, top-p and min-p only raise a floor under a row's logits, in that order, as in transformers; ties with the floor
stay. Sampling uses the Gumbel-max trick on two levels, first a tile and then a token in it, so that few logits need
noise. The noise is a hash of the row's seed and position, so it does not depend on the rest of the batch.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from packtrain.ops.noise import mix

TILE = 1024
LOWEST = -1e30  # stands for the logit of an impossible token
# Up to these k our kernel beats torch.topk on an H100, with few rows and with many.
_MOST_FOR_FEW, _MOST_FOR_MANY, _MANY_ROWS = 64, 256, 64


class SamplingTensors(NamedTuple):
    settings: Tensor  # [rows, 4] in fp32: the temperature, top-k, top-p and min-p
    seeds: Tensor  # [rows] of 32 bits
    positions: Tensor  # [rows]
    max_k: int  # 0 if no row has a top-k; otherwise a valid k for `top_k`, at least as large as any row's
    has_top_p_or_min_p: bool  # in any row


def sample(logits: Tensor, sampling: SamplingTensors, *, fused: bool) -> Tensor:
    """[rows, vocabulary], contiguous in fp32 -> [rows, 3]: the token, its log-probability, and the entropy.

    The last two are over the unfiltered vocabulary at the row's temperature, or at 1 for a greedy row.
    """
    floors = None
    if sampling.max_k:
        ks = sampling.settings[:, 1:2].long()
        kth = top_k(logits, sampling.max_k, fused=fused).gather(1, (ks - 1).clamp(min=0))
        floors = torch.where(ks > 0, kth, LOWEST)[:, 0]
    if fused:
        from packtrain.ops.triton import sampling as kernels

        return kernels.sample(logits, sampling, floors)
    temperatures = sampling.settings[:, :1]
    scaled = logits / torch.where(temperatures > 0, temperatures, 1)
    scaled = (scaled - scaled.amax(1, keepdim=True)).clamp_(min=LOWEST)
    weights = kept = scaled.exp()
    if floors is not None:
        kept = kept * (logits >= floors[:, None])
    if sampling.has_top_p_or_min_p:
        kept = _apply_top_p_and_min_p(kept, sampling.settings)
    tokens = torch.where(temperatures > 0, _sample_tokens(kept, sampling), logits.argmax(1, keepdim=True))
    total = weights.sum(1, keepdim=True)
    entropy = total.log() - (weights * scaled).sum(1, keepdim=True) / total
    return torch.cat([tokens.float(), scaled.gather(1, tokens) - total.log(), entropy], 1)


def top_k(logits: Tensor, k: int, *, fused: bool) -> Tensor:
    """[rows, vocabulary] in fp32 -> [rows, k], descending. `k` is a power of two, or the vocabulary."""
    most = _MOST_FOR_MANY if len(logits) >= _MANY_ROWS else _MOST_FOR_FEW
    if fused and 2 <= k <= min(most, logits.shape[1] // 2):
        from packtrain.ops.triton.top_k import top_k

        return top_k(logits, k)
    return logits.topk(k).values


def _apply_top_p_and_min_p(weights: Tensor, settings: Tensor) -> Tensor:
    """Zeroes the filtered `weights`: unnormalised probabilities, of which each row's largest is 1."""
    floors, top_p = settings[:, 3:], settings[:, 2:3]
    if bool((top_p < 1).any()):
        falling = weights.sort(descending=True).values
        sums = falling.cumsum(1, dtype=torch.float64)
        last = (sums < top_p * sums[:, -1:]).sum(1, keepdim=True)
        floors = torch.maximum(floors, falling.gather(1, last) * (top_p < 1))
    return weights * (weights >= floors)


def _sample_tokens(weights: Tensor, sampling: SamplingTensors) -> Tensor:
    tiles = functional.pad(weights, (0, -weights.shape[1] % TILE)).unflatten(1, (-1, TILE))
    keys = mix(sampling.seeds ^ mix(sampling.positions + 1))[:, None]
    tile = _gumbel_max(tiles.sum(2), keys, TILE)
    return tile * TILE + _gumbel_max(tiles.take_along_dim(tile[..., None], 1)[:, 0], keys, 0)


def _gumbel_max(weights: Tensor, keys: Tensor, first: int) -> Tensor:
    bits = mix(keys ^ mix(torch.arange(weights.shape[1], device=keys.device) + first + 1))
    return (weights / -torch.log1p(-(bits.double() + 0.5) / 2**32)).argmax(1, keepdim=True)
