"""The largest values of each row."""

from torch import Tensor

# Up to these k our kernel beats torch.topk on an H100, with few rows and with many.
_MOST_FOR_FEW, _MOST_FOR_MANY, _MANY_ROWS = 64, 256, 64


def top_k(logits: Tensor, k: int, *, tuned: bool) -> Tensor:
    """[rows, vocabulary] in fp32 -> [rows, k], descending. `k` is a power of two, or the vocabulary."""
    most = _MOST_FOR_MANY if len(logits) >= _MANY_ROWS else _MOST_FOR_FEW
    if tuned and 2 <= k <= min(most, logits.shape[1] // 2):
        from packtrain.kernels.triton.top_k import top_k

        return top_k(logits, k)
    return logits.topk(k).values
