"""The fused head as public functions: any leading dimensions, ignored targets and checked arguments."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.errors import UsageError
from packtrain.ops.head import Head
from packtrain.ops.tiles import Logits

# Cut Cross-Entropy trades accuracy for speed with these. They are accepted so that its users change one import.
_TUNING_ARGUMENTS = frozenset(
    {"impl", "filter_eps", "filter_e_grad", "filter_c_grad", "accum_e_fp32", "accum_c_fp32", "use_kahan"}
)
_LEAST_SCRATCH_BYTES = 1 << 20


class TokenLogprobs(NamedTuple):
    logprobs: Tensor
    entropy: Tensor


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    scratch_bytes: int | None = None,
) -> TokenLogprobs:
    """Each target's log-probability and each position's entropy under `softmax(logits / temperature)`.

    hidden [..., hidden], weight [vocabulary, hidden], targets [...]. Both results are differentiable, in fp32, of
    the targets' shape, and 0 where the target is `ignore_index`. `scratch_bytes` is as in `linear_cross_entropy`; a
    call may hold that much until its backward pass.
    """
    rows = _ScoredRows.select(
        hidden, Logits(weight, bias, softcap, temperature), targets, ignore_index, 0, scratch_bytes
    )
    logprobs, entropy = rows.head.logprobs(rows.hidden, rows.targets, entropy=True)
    assert entropy is not None
    return TokenLogprobs(rows.spread(logprobs), rows.spread(entropy))


def linear_cross_entropy(
    e: Tensor,
    c: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    softcap: float | None = None,
    reduction: str = "mean",
    shift: bool | int = 0,
    *,
    scratch_bytes: int | None = None,
    **tuning: object,
) -> Tensor:
    """`cross_entropy(e @ c.T + bias, targets)` in fp32 without storing the logits, with Cut Cross-Entropy's arguments.

    e [..., hidden] holds the hidden states, c [vocabulary, hidden] the head's weight. With `shift=n`, position i
    predicts target i + n along the last dimension, and "none" returns n fewer positions. The mean of no targets is 0.
    Tuning arguments such as `impl` and `filter_eps` change nothing: the result is always the exact one.

    `scratch_bytes` bounds the working memory, at 1.5 GiB on a GPU and 256 MiB on the CPU by default; less is slower.
    Copies of the inputs and the gradients' sums come on top, and some 128 bytes for each position are needed anyway.
    """
    if unknown := sorted(k for k, v in tuning.items() if k not in _TUNING_ARGUMENTS and not _is_off(k, v)):
        raise TypeError(f"linear_cross_entropy() does not support the argument {unknown[0]!r}")
    if reduction not in ("mean", "sum", "none"):
        raise UsageError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    rows = _ScoredRows.select(e, Logits(c, bias, softcap), targets, ignore_index, int(shift), scratch_bytes)
    if reduction == "none":
        return rows.spread(-rows.head.logprobs(rows.hidden, rows.targets)[0])
    divisor = max(len(rows.targets), 1) if reduction == "mean" else 1
    return rows.head.token_loss(rows.hidden, rows.targets, lambda logprobs, _: logprobs.sum() / -divisor)[0]


def summed_cross_entropy(hidden: Tensor, logits: Logits, targets: Tensor) -> Tensor:
    """`linear_cross_entropy` for any `Logits`, summed, with targets that are already shifted."""
    rows = _ScoredRows.select(hidden, logits, targets, -100, 0, None)
    return rows.head.token_loss(rows.hidden, rows.targets, lambda logprobs, _: -logprobs.sum())[0]


def _is_off(name: str, value: object) -> bool:
    """Cut Cross-Entropy's other features may be named as long as they are not asked for."""
    return name in ("return_lse", "vocab_parallel_options") and not value


class _ScoredRows(NamedTuple):
    head: Head
    hidden: Tensor  # [scored, hidden]
    targets: Tensor  # [scored]
    shape: torch.Size  # of the shifted targets
    places: Tensor | None  # [scored] in the flattened `shape`; None if every position is scored

    @classmethod
    def select(
        cls, hidden: Tensor, logits: Logits, targets: Tensor, ignore_index: int, shift: int, scratch_bytes: int | None
    ) -> "_ScoredRows":
        _check_arguments(hidden, logits, targets, shift, scratch_bytes)
        dtype = _compute_dtype(hidden, logits.weight)
        softcap = None if logits.softcap is None else float(logits.softcap)
        logits = Logits(logits.weight.to(dtype), logits.bias, softcap, float(logits.temperature))
        head = Head(logits, scratch_bytes=scratch_bytes)
        if shift:
            hidden, targets = hidden[..., :-shift, :], targets[..., shift:]
        shape, vocabulary = targets.shape, len(logits.weight)
        hidden, targets = hidden.reshape(-1, hidden.shape[-1]), targets.reshape(-1).to(hidden.device, torch.int64)
        scored = targets != ignore_index
        stray = scored & ((targets < 0) | (targets >= vocabulary))
        # Dropping the ignored rows needs their number on the host, so the check adds no wait for the device.
        num_scored, num_stray = torch.stack([scored, stray]).sum(1).tolist()
        if num_stray:
            raise UsageError(
                f"Target {int(targets[stray][0])} is outside the vocabulary of {vocabulary}. Use the model's own "
                f"tokenizer, and mark unscored positions with ignore_index ({ignore_index})."
            )
        places = None
        if num_scored < len(targets):
            places = scored.nonzero()[:, 0]
            hidden, targets = hidden.index_select(0, places), targets[places]
        return cls(head, hidden.to(dtype), targets, shape, places)

    def spread(self, values: Tensor) -> Tensor:
        if self.places is not None:
            values = values.new_zeros(self.shape.numel()).index_copy(0, self.places, values)
        return values.view(self.shape)


def _compute_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    if torch.is_autocast_enabled(hidden.device.type) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(hidden.device.type)
    return torch.float32 if dtype == torch.float16 else dtype  # fp16 lacks the range for unnormalised exponentials


def _check_arguments(hidden: Tensor, logits: Logits, targets: Tensor, shift: int, scratch_bytes: int | None) -> None:
    if scratch_bytes is not None and (not isinstance(scratch_bytes, int) or scratch_bytes < _LEAST_SCRATCH_BYTES):
        raise UsageError(
            f"scratch_bytes must be a whole number of bytes, at least {_LEAST_SCRATCH_BYTES} (1 MiB), "
            f"not {scratch_bytes!r}."
        )
    weight, bias = logits.weight, logits.bias
    if weight.ndim != 2 or not weight.numel() or hidden.shape != (*targets.shape, weight.shape[1]):
        raise UsageError(
            "Expected hidden states [..., hidden], a weight [vocabulary, hidden] and targets [...], not "
            f"{list(hidden.shape)}, {list(weight.shape)} and {list(targets.shape)}."
        )
    if bias is not None and (not isinstance(bias, Tensor) or bias.shape != weight.shape[:1]):
        raise UsageError(f"bias must be a tensor of shape [{len(weight)}]. Pass the arguments after it by name.")
    if any(tensor is not None and tensor.device != hidden.device for tensor in (weight, bias)):
        raise UsageError(f"The weight and the bias must be on {hidden.device}, like the hidden states.")
    if targets.is_floating_point() or targets.dtype == torch.bool:
        raise UsageError(f"Targets must be integer token ids, not {targets.dtype}.")
    if shift < 0 or (shift and (not targets.ndim or shift > targets.shape[-1])):
        raise UsageError(f"shift must be from 0 to the length of the targets' last dimension, not {shift}.")
    for name, value in (("softcap", logits.softcap), ("temperature", logits.temperature)):
        if value is not None and not 0 < value < math.inf:
            raise UsageError(f"{name} must be a positive number, not {value}.")
