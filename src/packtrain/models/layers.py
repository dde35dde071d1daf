"""Norms, the embedding and the head. Modules are built empty; `weights.py` fills them."""

import torch
from torch import Tensor, nn

from packtrain.batch import Batch, Scored
from packtrain.kernels.accumulate import accumulator_of
from packtrain.kernels.embedding import embed
from packtrain.kernels.fp8 import Operand
from packtrain.kernels.head import ChunkLoss, Head
from packtrain.kernels.logsumexp import VocabularyShard
from packtrain.kernels.norm import Gain, add_norm, norm_backward, normalised
from packtrain.kernels.tape import Tape
from packtrain.kernels.tiles import Logits
from packtrain.models.projection import Learn


class RmsNorm(nn.Module):
    def __init__(self, width: int, eps: float, offset: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.settings = eps, offset

    @property
    def gain(self) -> Gain:
        return Gain(self.weight, *self.settings)

    @property
    def is_trained(self) -> bool:
        return self.weight.requires_grad

    def compute(self, stream: Tensor, update: Tensor | None, tape: Tape, normed: Operand, keeps_all: bool) -> Tensor:
        """Returns `stream + update`, and writes its normalised form."""
        stream = add_norm(stream, update, self.gain, normed)
        tape.keep(stream, normed.plain if keeps_all else None)
        return stream

    def alone(self, values: Tensor, tape: Tape) -> Tensor:
        tape.keep(values, None)
        return normalised(values, self.gain)

    def differentiate(
        self, grad_normed: Tensor | None, tape: Tape, grad_stream: Tensor | None = None, learn: Learn | None = None
    ) -> Tensor:
        """The stream's whole gradient. `learn` is that of the product that took the normalised form."""
        stream, normed = tape.take(2)
        if grad_normed is not None:
            total, remake = tape.total_if_trained(self.weight), learn is not None and normed is None
            grad_stream, remade = norm_backward(stream, self.gain, grad_normed, grad_stream, total, remake=remake)
            normed = remade if remake else normed
        if learn is not None:
            learn(normalised(stream, self.gain) if normed is None else normed)
        assert grad_stream is not None
        return grad_stream


class Embedding(nn.Module):
    def __init__(self, vocabulary: int, hidden: int, padding_id: int | None, scale: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocabulary, hidden))
        self.padding_id, self.scale, self.shard = padding_id, scale, VocabularyShard()

    def forward(self, tokens: Tensor) -> Tensor:
        rows = embed(tokens, self.weight, self.padding_id) if self.shard.group is None else self._from_all_ranks(tokens)
        return rows if self.scale == 1 else rows * torch.tensor(self.scale, dtype=rows.dtype)  # Gemma rounds it too

    def _from_all_ranks(self, tokens: Tensor) -> Tensor:
        numbers = self.shard.own_numbers(tokens)
        held = numbers.clamp(0, len(self.weight) - 1)
        padding_id = None if self.padding_id is None else self.padding_id - self.shard.offset
        own = embed(held, self.weight, padding_id).masked_fill((held != numbers)[:, None], 0)
        return own + (self.shard.sum_(own.detach().clone()) - own.detach())  # each rank has the whole gradient


class OutputHead(nn.Module):
    def __init__(self, weight: nn.Parameter, softcap: float | None, temperature: float) -> None:
        super().__init__()
        self.weight, self.softcap, self.temperature = weight, softcap, temperature
        self.shard = VocabularyShard()

    def logits(self, temperature: float = 1.0) -> Logits:
        return Logits(self.weight, None, self.softcap, self.temperature * temperature)

    def forward(
        self, hidden: Tensor, batch: Batch, loss: ChunkLoss | None, scratch_bytes: int | None, overwrites: bool
    ) -> tuple[Tensor, Tensor | None]:
        head = Head(self.logits(batch.temperature), self.shard, scratch_bytes)
        return score_entries(hidden, head, batch.scored, loss, overwrites=overwrites)


def score_entries(
    hidden: Tensor, head: Head, scored: Scored, loss: ChunkLoss | None, *, overwrites: bool = False
) -> tuple[Tensor, Tensor | None]:
    """hidden [entries, hidden] -> log-probabilities, and the summed `loss` if there is one to fuse."""
    accumulator = accumulator_of(head.logits.weight)
    if accumulator is not None:
        accumulator = accumulator._replace(is_stale=overwrites)
    if loss is None:
        return head.logprobs(hidden, scored.targets, accumulator)[0], None
    total, logprobs = head.token_loss(hidden, scored.targets, loss, accumulator)
    return logprobs, total
