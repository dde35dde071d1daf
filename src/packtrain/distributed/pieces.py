"""Which parts of Hugging Face's tensors this rank holds, however the model is split."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from packtrain.distributed.buckets import Share
from packtrain.distributed.fsdp import first_local_row, local
from packtrain.distributed.sharding import sharding_of
from packtrain.layers.splits import Split
from packtrain.models.trainable import NamedSlice, TrainableModel
from packtrain.storage.tensor_files import Piece


class Held(NamedTuple):
    piece: Piece
    parameter: nn.Parameter


def held_by(model: TrainableModel, slices: Iterator[NamedSlice] | None = None) -> Iterator[Held]:
    """Yields this rank's pieces of the `slices`, or by default of every parameter."""
    for piece, parameter in computed_by(model, slices):
        yield from (Held(part, parameter) for _, part in owned(model, piece, parameter))


def owned(model: TrainableModel, piece: Piece, parameter: nn.Parameter) -> Iterator[tuple[int, Piece]]:
    """Cuts a piece of `computed_by` down to this rank's shard. Each part comes with its offset in the piece."""
    sharding = sharding_of(model)
    if sharding is None or (share := sharding.share(parameter)) is None:
        yield 0, piece
    else:
        yield from rectangles(piece, Share(share.first - offset_in(parameter, piece), share.values))


def offset_in(parameter: nn.Parameter, piece: Piece) -> int:
    """Of a piece of `computed_by`, in elements."""
    return int(piece.values.storage_offset() - local(parameter).storage_offset())


def rectangles(piece: Piece, share: Share) -> Iterator[tuple[int, Piece]]:
    """A stretch of a piece's elements is the end of a row, some whole rows, and the start of a row."""
    inner, width = piece.values.shape[1:], piece.values.shape[1:].numel()
    at, stop = max(share.first, 0), min(share.first + len(share.values), piece.values.numel())
    while at < stop:
        row, column = divmod(at, width)
        rows = 0 if column else (stop - at) // width
        shape = torch.Size((rows, *inner) if rows else (1, min(width - column, stop - at)))
        values = share.values[at - share.first :][: shape.numel()].view(shape)
        yield at, piece._replace(corner=(piece.corner[0] + row, piece.corner[1] + column), values=values)
        at += shape.numel()


def computed_by(model: TrainableModel, slices: Iterator[NamedSlice] | None = None) -> Iterator[Held]:
    """The pieces that this rank's parameters stand for. Those in buckets hold their values only while gathered."""
    for name, parameter, rows in slices or model.named_slices():
        values, offset, height = local(parameter), first_local_row(parameter), rows.stop - rows.start
        split = model.splits.get(name, Split(0, (slice(0, height),), height))
        shape = [height, *parameter.shape[1:]]
        shape[split.dim] = split.length
        first, stop = max(offset - rows.start, 0), min(offset + len(values) - rows.start, height)
        for low, high, corner in split.rectangles(first, stop) if first < stop else ():
            at = rows.start + low - offset
            piece = Piece(name, tuple(shape) if parameter.ndim else (), corner, values[at : at + high - low])
            yield Held(piece, parameter)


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
