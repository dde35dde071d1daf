"""The one owner of gradient accumulation: a flat fp32 sum over this rank's part of every trained parameter."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from packtrain.distributed.buckets import ALIGNMENT, Flat, aligned
from packtrain.distributed.fsdp import local
from packtrain.distributed.grad_sync import GradSync
from packtrain.distributed.mesh import Ranks
from packtrain.distributed.pieces import computed_by, offset_in, owned, rows_within, stretches
from packtrain.distributed.sharding import sharding_of
from packtrain.models.trainable import TrainableModel
from packtrain.ops.accumulate import Accumulator, attach_accumulator
from packtrain.ops.adamw import TensorSlice
from packtrain.storage.tensor_files import Piece


class _Room(NamedTuple):
    span: slice  # of the flat buffer, aligned
    origin: int  # where the parameter's first element lies in it, or would if this rank owned that


class Gradients:
    """A backward pass adds to the flat sum itself, or if that is sharded by buckets, to their slots."""

    def __init__(self, model: TrainableModel, ranks: Ranks) -> None:
        self._model, self._sharding = model, sharding_of(model)
        # A pipeline runs several forward passes before a backward one, and single rows are added to.
        overwritten = set(model.overwritten()).difference(model.trained_rows) if ranks.stages.size == 1 else set()
        self._overwrites = bool(overwritten)
        pieces = [each for each in computed_by(model) if each.parameter.requires_grad]
        own_rows = {p: rows_within(piece, model.trained_rows[p])[1] for piece, p in pieces if p in model.trained_rows}
        flats = self._sharding.trained if self._sharding else []
        in_flats = {parameter for flat in flats for parameter in flat.spans}
        shapes = {
            each: torch.Size((len(own_rows.get(each, local(each))), *each.shape[1:]))
            for each in model.parameters()
            if each.requires_grad and each not in in_flats
        }
        sizes = {flat: flat.shard_size for flat in flats} | {each: aligned(shapes[each].numel()) for each in shapes}
        spans, size = {}, 0
        for each in sorted(sizes, key=lambda each: -each.dtype.itemsize):  # as `AdamW` needs them
            spans[each] = slice(size, size + sizes[each])
            size += sizes[each]
        self.flat = torch.zeros(size, dtype=torch.float32, device=model.device)

        rooms = {each: _Room(spans[each], spans[each].start) for each in shapes}
        self._sums: dict[nn.Parameter, Accumulator] = {}
        for each, shape in shapes.items():
            self._sums[each] = Accumulator(self.flat[spans[each]][: shape.numel()].view(shape), own_rows.get(each))
            attach_accumulator(each, self._sums[each])
        self._shard_sums = {flat: self.flat[spans[flat]] for flat in flats}
        for flat in flats:
            rooms.update(_rooms_in(flat, spans[flat].start))
        if self._sharding:
            self._sharding.sum_into(self._shard_sums, overwritten)
        self._copies = GradSync(model, ranks, self.flat, {each: room.span for each, room in rooms.items()})

        replaced = overwritten | in_flats
        self.slices: list[TensorSlice] = []
        for piece, parameter in pieces:
            start = rooms[parameter].origin + offset_in(parameter, piece)
            decays, clears = model.decays(piece.name, parameter), parameter not in replaced
            for whole in stretches(piece, model.trained_rows[parameter]) if parameter in own_rows else [piece]:
                for offset, (name, shape_of_all, corner, values) in owned(model, whole, parameter):
                    places = start + offset, _first_index(whole) + offset
                    self.slices.append(TensorSlice(name, values, *places, decays, clears, shape_of_all, corner))
                start += whole.values.numel()
        self.expert_load = model.expert_load  # counted by the same backward passes, and thrown away with them
        self.begin_step()

    def collect(self) -> None:
        """Ends a micro-batch. Takes in what its backward pass left in `.grad` rather than adding to the sums itself."""
        for parameter, (total, rows, _) in self._sums.items():
            if parameter.grad is not None:
                total.add_(local(parameter.grad) if rows is None else local(parameter.grad)[rows])
                parameter.grad = None
        if self._sharding:  # last, since a rank that fails before it still has these collectives to make
            self._sharding.end_micro_batch()

    def clear(self) -> None:
        self._model.zero_grad()
        self.begin_step()  # first, since it waits for the collectives that write to the sum
        self.flat.zero_()

    def begin_step(self) -> None:
        """After an update, which leaves alone the sums that the next backward pass replaces."""
        self._model.overwrites = self._overwrites
        if self._sharding:
            self._sharding.begin_step()
            for total, _, _ in self._sums.values():  # of single rows, of which the update clears only this rank's
                total.zero_()
        if self.expert_load is not None:
            self.expert_load.zero_()

    def finish(self) -> Tensor:
        """Adds up the sums of a parameter's copies. Returns this rank's share of the squared norm, in fp64."""
        has_backward = not self._model.overwrites  # that has reached the blocks
        if self._sharding:
            for flat in self._sharding.end_step(has_backward=has_backward):
                self._shard_sums[flat].zero_()
        elif not has_backward:
            self.clear()
        self._copies.add_up()
        # One level in fp32 would lose digits over a billion elements.
        rows = torch.linalg.vector_norm(self.flat.view(len(self.flat) // ALIGNMENT, ALIGNMENT), dim=1)
        return self._copies.counted_once(rows.double().square())


def _rooms_in(flat: Flat, start: int) -> Iterator[tuple[nn.Parameter, _Room]]:
    for parameter, span in flat.spans.items():
        own = flat.span_in_shard(parameter)
        origin = start + span.start - flat.own.start
        yield parameter, _Room(slice(start + own.start, start + aligned(own.stop)), origin)


def _first_index(piece: Piece) -> int:
    """Whole rows keep their elements' indices. Bands of columns get theirs one band after another."""
    (row, column), height = piece.corner, (*piece.shape, 1)[0]
    return column * height + row * piece.values.shape[1:].numel()
