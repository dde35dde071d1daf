"""The modules that hold weights. They are built empty; `weights.py` fills them."""

from collections.abc import Mapping
from itertools import accumulate

import torch
from torch import Tensor, nn

from packtrain.batch import Scored
from packtrain.kernels.accumulate import accumulator_of
from packtrain.kernels.head import ChunkLoss, Head
from packtrain.kernels.linear import Rebuild, embed, linear
from packtrain.kernels.lora import Frozen, frozen_linear
from packtrain.kernels.norm import add_rms_norm
from packtrain.kernels.tiles import Logits
from packtrain.models.four_bit import FourBitWeight
from packtrain.models.lora import Lora


class Projection(nn.Module):
    """One product for one or more of Hugging Face's linear layers. `widths` gives their names and widths, in order."""

    def __init__(self, inputs: int, widths: Mapping[str, int], bias: bool) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, sum(widths.values())
        stops = zip(widths.items(), accumulate(widths.values()), strict=True)
        self.slices = {name: slice(stop - width, stop) for (name, width), stop in stops}
        self.weight = nn.Parameter(torch.empty(self.outputs, inputs))
        self.bias = nn.Parameter(torch.empty(self.outputs)) if bias else None
        self.lora: Lora | None = None
        self._four_bit: Frozen | None = None

    def quantise(self) -> None:
        self._four_bit = FourBitWeight([self.weight.detach()[rows] for rows in self.slices.values()])
        del self.weight

    def forward(self, inputs: Tensor, rebuild: Rebuild | None = None) -> Tensor:
        if self.lora is not None:
            outputs: Tensor = self.lora(inputs, self.outputs, self._four_bit or (lambda: self.weight), rebuild)
        elif self._four_bit is not None:
            outputs = frozen_linear(inputs, self._four_bit)
        else:
            return linear(inputs, self.weight, self.bias, rebuild)
        return outputs if self.bias is None else outputs.add_(self.bias)


class RmsNorm(nn.Module):
    def __init__(self, width: int, eps: float, offset: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.settings = eps, offset

    def forward(self, stream: Tensor, update: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns `stream + update` and its normalised form."""
        return add_rms_norm(stream, update, self.weight, *self.settings)

    def rebuild(self, stream: Tensor) -> Rebuild:
        return Rebuild(lambda rows, weight: add_rms_norm(rows, None, weight, *self.settings)[1], (stream, self.weight))


class Embedding(nn.Module):
    def __init__(self, vocabulary: int, hidden: int, padding_id: int | None, scale: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocabulary, hidden))
        self.padding_id, self.scale = padding_id, scale

    def forward(self, tokens: Tensor) -> Tensor:
        rows = embed(tokens, self.weight, self.padding_id)
        return rows if self.scale == 1 else rows * torch.tensor(self.scale, dtype=rows.dtype)  # Gemma rounds it too


class OutputHead(nn.Module):
    def __init__(self, weight: nn.Parameter, softcap: float | None, temperature: float) -> None:
        super().__init__()
        self.weight, self.softcap, self.temperature = weight, softcap, temperature

    def forward(self, hidden: Tensor, scored: Scored, loss: ChunkLoss | None) -> tuple[Tensor, Tensor | None]:
        return score_entries(hidden, Logits(self.weight, None, self.softcap, self.temperature), scored, loss)


def score_entries(
    hidden: Tensor, logits: Logits, scored: Scored, loss: ChunkLoss | None
) -> tuple[Tensor, Tensor | None]:
    """hidden [entries, hidden] -> log-probabilities, and the summed `loss` if there is one to fuse."""
    if loss is None:
        return Head(logits).logprobs(hidden, scored.targets)[0], None
    total, logprobs = Head(logits).token_loss(hidden, scored.targets, loss, accumulator_of(logits.weight))
    return logprobs, total
