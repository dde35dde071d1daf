"""Which parts of Hugging Face's tensors this rank holds, however the model is split."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from packtrain.distributed.fsdp import first_local_row, local
from packtrain.layers.splits import Split
from packtrain.models.trainable import NamedSlice, TrainableModel
from packtrain.storage.tensor_files import Piece


class Held(NamedTuple):
    piece: Piece
    parameter: nn.Parameter
    first_row: int  # of the piece in this rank's rows of the parameter


def held_by(model: TrainableModel, slices: Iterator[NamedSlice] | None = None) -> Iterator[Held]:
    """Yields this rank's pieces of the `slices`, or by default of every parameter."""
    for name, parameter, rows in slices or model.named_slices():
        values, offset, height = local(parameter), first_local_row(parameter), rows.stop - rows.start
        split = model.splits.get(name, Split(0, (slice(0, height),), height))
        shape = [height, *parameter.shape[1:]]
        shape[split.dim] = split.length
        first, stop = max(offset - rows.start, 0), min(offset + len(values) - rows.start, height)
        for low, high, corner in split.rectangles(first, stop) if first < stop else ():
            at = rows.start + low - offset
            piece = Piece(name, tuple(shape) if parameter.ndim else (), corner, values[at : at + high - low])
            yield Held(piece, parameter, at)


def rows_within(piece: Piece, rows: Tensor) -> tuple[int, Tensor]:
    """Returns how many of a tensor's ascending `rows` lie before the piece, and the local indices of those in it."""
    first = piece.corner[0]
    before, stop = torch.searchsorted(rows, rows.new_tensor([first, first + len(piece.values)])).tolist()
    return before, rows[before:stop] - first


def stretches(piece: Piece, rows: Tensor) -> Iterator[Piece]:
    """Treats each stretch of consecutive `rows` as a tensor of its own, and yields the piece's part of each."""
    numbers, offset = rows.cpu().numpy(), piece.corner[0]
    for stretch in np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1):
        first, stop = int(stretch[0]), int(stretch[-1]) + 1
        if (low := max(first, offset)) < (high := min(stop, offset + len(piece.values))):
            values = piece.values[low - offset : high - offset]
            yield Piece(f"{piece.name}[{first}:{stop}]", (stop - first, *piece.shape[1:]), (low - first, 0), values)
