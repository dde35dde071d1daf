"""The largest values of each row."""

from torch import Tensor

MOST_SELECTED = 256  # by our kernel; beyond that its network outgrows the registers


def top_k(logits: Tensor, k: int, *, tuned: bool) -> Tensor:
    """[rows, vocabulary] in fp32 -> [rows, k], descending. `k` is a power of two, or the vocabulary."""
    if tuned and 2 <= k <= min(MOST_SELECTED, logits.shape[1] // 2):
        from packtrain.kernels.triton.top_k import top_k

        return top_k(logits, k)
    return logits.topk(k).values
