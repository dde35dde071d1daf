"""The one owner of gradient accumulation: a flat fp32 sum over this rank's part of every trained parameter."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from packtrain.distributed.fsdp import local
from packtrain.distributed.grad_sync import GradSync
from packtrain.distributed.mesh import Ranks
from packtrain.distributed.pieces import held_by, rows_within, stretches
from packtrain.models.trainable import TrainableModel
from packtrain.ops.accumulate import Accumulator, attach_accumulator
from packtrain.ops.adamw import TensorSlice
from packtrain.storage.tensor_files import Piece

_ALIGNMENT = 1024  # elements; also the width of the norm's first level


class _Room(NamedTuple):
    span: slice  # of the flat buffer, aligned
    shape: torch.Size
    rows: Tensor | None  # this rank's numbers for the trained ones, if not all are


class Gradients:
    def __init__(self, model: TrainableModel, ranks: Ranks) -> None:
        overwritten = _overwritten(model, ranks)
        self._model = model
        self._overwrites = bool(overwritten)
        held = [each for each in held_by(model) if each.parameter.requires_grad]
        own_rows = {p: rows_within(piece, model.trained_rows[p])[1] for piece, p, _ in held if p in model.trained_rows}
        rooms, size = {}, 0
        for parameter in sorted(model.parameters(), key=lambda each: -each.element_size()):  # as `AdamW` needs them
            if parameter.requires_grad:
                shape = torch.Size((len(own_rows.get(parameter, local(parameter))), *parameter.shape[1:]))
                start, size = size, size + -(-shape.numel() // _ALIGNMENT) * _ALIGNMENT
                rooms[parameter] = _Room(slice(start, size), shape, own_rows.get(parameter))
        self.flat = torch.zeros(size, dtype=torch.float32, device=model.device)

        self._sums: dict[nn.Parameter, Accumulator] = {}
        for parameter, (span, shape, rows) in rooms.items():
            self._sums[parameter] = Accumulator(self.flat[span][: shape.numel()].view(shape), rows)
            attach_accumulator(parameter, self._sums[parameter])
        self._copies = GradSync(model, ranks, self.flat, {each: room.span for each, room in rooms.items()}, _ALIGNMENT)

        self.slices: list[TensorSlice] = []
        for piece, parameter, first_row in held:
            start = rooms[parameter].span.start + first_row * parameter.shape[1:].numel()
            for part in stretches(piece, model.trained_rows[parameter]) if parameter in own_rows else [piece]:
                decays = model.decays(piece.name, parameter)
                self.slices.append(_tensor_slice(part, start, decays=decays, clears=parameter not in overwritten))
                start += part.values.numel()
        self.expert_load = model.expert_load  # counted by the same backward passes, and thrown away with them
        self.begin_step()

    def collect(self) -> None:
        """Takes in what a backward pass left in `.grad` rather than adding to the sums itself."""
        self._model.settle_gradients()
        for parameter, (total, rows, _) in self._sums.items():
            if parameter.grad is not None:
                total.add_(local(parameter.grad) if rows is None else local(parameter.grad)[rows])
                parameter.grad = None

    def clear(self) -> None:
        for parameter in self._sums:
            parameter.grad = None
        self.flat.zero_()
        self.begin_step()

    def begin_step(self) -> None:
        """After an update, which leaves alone the sums that the next backward pass replaces."""
        self._model.overwrites = self._overwrites
        if self.expert_load is not None:
            self.expert_load.zero_()

    def finish(self) -> Tensor:
        """Adds up the sums of a parameter's copies. Returns this rank's share of the squared norm, in fp64."""
        if self._model.overwrites:  # no backward pass has reached the blocks
            self.clear()
        self._copies.add_up()
        # One level in fp32 would lose digits over a billion elements.
        rows = torch.linalg.vector_norm(self.flat.view(len(self.flat) // _ALIGNMENT, _ALIGNMENT), dim=1)
        return self._copies.counted_once(rows.double().square())


def _overwritten(model: TrainableModel, ranks: Ranks) -> set[nn.Parameter]:
    if ranks.stages.size > 1:  # a pipeline runs several forward passes before a backward one
        return set()
    # FSDP2 hands over a sharded head's gradient to be added, and single rows are added to as well.
    added_to = model.trained_rows if ranks.shards.device_mesh is None else model.vocabulary_parameters().values()
    return set(model.overwritten()).difference(added_to)


def _tensor_slice(piece: Piece, start: int, *, decays: bool, clears: bool) -> TensorSlice:
    (row, column), height = piece.corner, (*piece.shape, 1)[0]
    # Whole rows keep their elements' indices. Bands of columns get theirs one band after another.
    first_index = column * height + row * piece.values.shape[1:].numel()
    return TensorSlice(piece.name, piece.values, start, first_index, decays, clears, piece.shape, piece.corner)
