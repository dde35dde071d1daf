"""Each row's likeliest token, for token accuracy. It is one more matmul with the head, so only evaluation asks."""

import torch
from torch import Tensor, distributed

from packtrain.ops.accumulate import add_matmul
from packtrain.ops.backend import wide_dtype
from packtrain.ops.head import Head
from packtrain.ops.head_plan import spans

_MOST_ROWS = 2048
_MOST_BYTES = 64 << 20  # of a block of logits; a larger one is no faster


@torch.no_grad()
def top_tokens(head: Head, hidden: Tensor) -> Tensor:
    """hidden [rows, hidden] -> [rows], as `logits.argmax(1)`. A softcap and a temperature keep the logits' order."""
    weight, bias, wide = head.logits.weight, head.logits.bias, wide_dtype(hidden)
    peaks = hidden.new_full((len(hidden),), -torch.inf, dtype=wide)
    tokens = hidden.new_zeros(len(hidden), dtype=torch.int64)
    cells = min(head.budget(hidden), _MOST_BYTES) // wide.itemsize
    height = max(min(len(hidden), _MOST_ROWS), 1)
    width = max(cells // max(height, weight.shape[1]), 1)  # a CPU also widens that many rows of the weight
    width = 1 << (width.bit_length() - 1)  # cuBLAS is slow on rows that are not aligned
    for rows in spans(len(hidden), height):
        for columns in spans(len(weight), width):
            block = hidden.new_empty(rows.stop - rows.start, columns.stop - columns.start, dtype=wide)
            add_matmul(block, hidden[rows], weight[columns].T, overwrite=True)
            values, places = (block if bias is None else block.add_(bias[columns])).max(1)
            is_higher = values > peaks[rows]
            peaks[rows] = values.where(is_higher, peaks[rows])
            tokens[rows] = (places + (head.shard.offset + columns.start)).where(is_higher, tokens[rows])
    if (group := head.shard.group) is None:
        return tokens
    own = torch.stack([peaks.double(), tokens.double()])
    by_rank = [torch.empty_like(own) for _ in range(group.size())]
    distributed.all_gather(by_rank, own, group=group)
    both = torch.stack(by_rank, 1)  # [2, ranks, rows]
    return both[1].gather(0, both[0].argmax(0, keepdim=True))[0].long()
