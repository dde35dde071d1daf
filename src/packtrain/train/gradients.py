"""The one owner of gradient accumulation: a flat fp32 sum over this rank's part of every trained parameter."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from packtrain.kernels.accumulate import Accumulator, attach_accumulator
from packtrain.kernels.adamw import Segment
from packtrain.models.causal import CausalModel, NamedSlice
from packtrain.parallel.sharding import first_local_row, local

_ALIGNMENT = 1024  # elements; also the width of the norm's first level


class Gradients:
    def __init__(self, model: CausalModel, *, is_sharded: bool) -> None:
        self._model, overwritten = model, set() if is_sharded else set(model.overwritten())
        self._overwrites = model.overwrites = bool(overwritten)
        shapes: dict[nn.Parameter, torch.Size] = {}
        starts: dict[nn.Parameter, int] = {}
        size = 0
        for parameter in sorted(model.parameters(), key=lambda each: -each.element_size()):  # as `AdamW` needs them
            if parameter.requires_grad:
                height = len(model.trained_rows.get(parameter, local(parameter)))
                shapes[parameter], starts[parameter] = torch.Size((height, *parameter.shape[1:])), size
                size += -(-shapes[parameter].numel() // _ALIGNMENT) * _ALIGNMENT
        self.flat = torch.zeros(size, dtype=torch.float32, device=model.device)

        self._sums: dict[nn.Parameter, Accumulator] = {}
        for parameter, start in starts.items():
            total = self.flat[start : start + shapes[parameter].numel()].view(shapes[parameter])
            self._sums[parameter] = Accumulator(total, model.trained_rows.get(parameter))
            attach_accumulator(parameter, self._sums[parameter])

        self.segments: list[Segment] = []
        for each in model.named_slices():
            if (start := starts.get(each.parameter, -1)) >= 0:
                rows = self._sums[each.parameter].rows
                clears = each.parameter not in overwritten
                self.segments += (
                    [_local_part(each, start, clears)] if rows is None else _trained_rows(each, start, rows)
                )

    def collect(self) -> None:
        """Takes in what a backward pass left in `.grad` rather than adding to the sums itself."""
        for parameter, (total, rows) in self._sums.items():
            if parameter.grad is not None:
                total.add_(local(parameter.grad) if rows is None else parameter.grad[rows])
                parameter.grad = None

    def clear(self) -> None:
        for parameter in self._sums:
            parameter.grad = None
        self.flat.zero_()
        self.begin_step()

    def begin_step(self) -> None:
        """After an update, which leaves alone the sums that the next backward pass replaces."""
        self._model.overwrites = self._overwrites

    def squared_norm(self) -> Tensor:
        """Of this rank's part, in fp64. One level in fp32 would lose digits over a billion elements."""
        rows: Tensor = torch.linalg.vector_norm(self.flat.view(-1, _ALIGNMENT), dim=1)
        return rows.double().square().sum()


def _local_part(named: NamedSlice, start: int, clears: bool) -> Segment:
    name, parameter, rows = named
    offset, row_size = first_local_row(parameter), parameter.shape[1:].numel()
    first, stop = max(rows.start - offset, 0), max(rows.stop - offset, 0)
    first_index, decays = (offset + first - rows.start) * row_size, parameter.ndim > 1 and not name.endswith("bias")
    return Segment(name, local(parameter)[first:stop], start + first * row_size, first_index, decays, clears)


def _trained_rows(named: NamedSlice, start: int, rows: Tensor) -> Iterator[Segment]:
    """A segment for each stretch of consecutive rows."""
    numbers = rows.cpu().numpy()
    for stretch in np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1):
        first, stop = int(stretch[0]), int(stretch[-1]) + 1
        weights = named.parameter.detach()[first:stop]
        yield Segment(f"{named.name}[{first}:{stop}]", weights, start, 0, True)
        start += weights.numel()
