"""Which parts of Hugging Face's tensors this rank holds, however the model is cut."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from packtrain.models.causal import CausalModel, NamedSlice
from packtrain.models.cuts import Cut
from packtrain.parallel.sharding import first_local_row, local
from packtrain.tensor_files import Piece


class Held(NamedTuple):
    piece: Piece
    parameter: nn.Parameter
    first_row: int  # of the piece in this rank's rows of the parameter


def held_by(model: CausalModel, slices: Iterator[NamedSlice] | None = None) -> Iterator[Held]:
    """Of the named `slices`; by default of all, each once."""
    for name, parameter, rows in slices or model.named_slices():
        values, offset, height = local(parameter), first_local_row(parameter), rows.stop - rows.start
        cut = model.cuts.get(name, Cut(0, (slice(0, height),), height))
        shape = [height, *parameter.shape[1:]]
        shape[cut.dim] = cut.length
        first, stop = max(offset - rows.start, 0), min(offset + len(values) - rows.start, height)
        for low, high, corner in cut.rectangles(first, stop) if first < stop else ():
            at = rows.start + low - offset
            piece = Piece(name, tuple(shape) if parameter.ndim else (), corner, values[at : at + high - low])
            yield Held(piece, parameter, at)


def rows_within(piece: Piece, rows: Tensor) -> tuple[int, Tensor]:
    """Of the whole tensor's ascending `rows`: how many lie before the piece, and its own numbers for those in it."""
    first = piece.corner[0]
    before, stop = torch.searchsorted(rows, rows.new_tensor([first, first + len(piece.values)])).tolist()
    return before, rows[before:stop] - first


def stretches(piece: Piece, rows: Tensor) -> Iterator[Piece]:
    """Each stretch of consecutive `rows` counts as a tensor of its own. These are the piece's parts of them."""
    numbers, offset = rows.cpu().numpy(), piece.corner[0]
    for stretch in np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1):
        first, stop = int(stretch[0]), int(stretch[-1]) + 1
        if (low := max(first, offset)) < (high := min(stop, offset + len(piece.values))):
            values = piece.values[low - offset : high - offset]
            yield Piece(f"{piece.name}[{first}:{stop}]", (stop - first, *piece.shape[1:]), (low - first, 0), values)
