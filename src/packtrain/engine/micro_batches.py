"""Packs a call's examples into this rank's micro-batches, which are collated and sent to the device one at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor

from packtrain.batch import Batch, Example, ImageSpan, sent
from packtrain.data.images.processing import decode_ahead
from packtrain.data.packing import Tree, collate, pack
from packtrain.distributed.mesh import Ranks
from packtrain.distributed.pipeline import micro_batch_limit
from packtrain.engine.objective import Objective
from packtrain.errors import UsageError
from packtrain.layers.heads import Outputs
from packtrain.models.trainable import TrainableModel
from packtrain.ops.profiling import phase


@dataclass
class Packed:
    """Examples whose first micro-batch is on its way to the device. The rest are collated while that one runs."""

    examples: list[Example]
    objective: Objective
    batches: Iterator[Batch] | None  # until they are taken
    size: int  # their number, which is the same on all ranks
    fullest: int  # the tokens in the largest on any rank, without padding
    images: list[ImageSpan]  # those that this rank needs, in order, and then those of its next call
    first: Batch | None = None  # from `send_first` until they are taken

    def send_first(self) -> None:
        """Collates the first micro-batch now, and starts its copy to the device."""
        batches = self.take()
        self.first, self.batches = next(batches, None), batches

    def decode_images(self, model: TrainableModel) -> None:
        """Starts decoding those that a vision tower has yet to encode. A teacher has a tower of its own."""
        vision = None if self.objective.has_teacher else model.vision
        decode_ahead(each for each in self.images if vision is None or not vision.has_features(each))

    def take(self) -> Iterator[Batch]:
        first, batches, self.first, self.batches = self.first, self.batches, None, None
        assert batches is not None, "packed examples can be used only once"
        return batches if first is None else chain([first], batches)

    @property
    def count(self) -> float:
        return sum(map(self.objective.count, self.examples))

    def sums(self, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        """The objective's sums on one micro-batch, with the model's auxiliary loss added, such as a router's."""
        sums = dict(self.objective.sums(outputs.logprobs, batch.scored))
        if outputs.fused_loss is not None:
            sums["loss"] = outputs.fused_loss
        if outputs.auxiliary is not None:
            counts = sent(self._sequence_counts, outputs.auxiliary.device)[batch.scored.sequence_ids]
            sums["auxiliary_loss"] = outputs.auxiliary @ counts.to(outputs.auxiliary.dtype)
            sums["loss"] = sums["loss"] + sums["auxiliary_loss"]
        return sums

    @cached_property
    def _sequence_counts(self) -> Tensor:
        """Each example's count, divided among its sequences by their scored tokens."""
        counts: list[float] = []
        for example in self.examples:
            per_token = self.objective.count(example) / (example.num_scored or 1)
            counts += (per_token * int((sequence.weights != 0).sum()) for sequence in example.sequences)
        return torch.tensor(counts)


def pack_examples(
    examples: list[Example],
    objective: Objective,
    model: TrainableModel,
    ranks: Ranks,
    most_tokens: int,
    coming: Sequence[Example] = (),
) -> Packed:
    """All ranks get the same number of micro-batches, and a pipeline enough to fill it.

    The images start to be decoded, and after them those of the examples that are `coming` in the next call.
    """
    if not 0 < objective.temperature < math.inf:
        raise UsageError(f"The temperature must be a number above 0, not {objective.temperature}.")
    plans = _plans(examples, objective, model, ranks, most_tokens)
    images = own = _images_in(plans, ranks)
    if coming:
        images = own + _images_in(_plans(list(coming), objective, model, ranks, most_tokens), ranks)
    last_uses = {  # by an image's digest, the last of this rank's micro-batches that has it
        image.digest: number
        for number, trees in enumerate(plans[ranks.data.rank])
        for tree in trees
        for sequence in tree.example.sequences
        for image in sequence.images
    }

    @phase("batch")
    def collated(number: int) -> Batch:
        by_rank = [plan[number] if number < len(plan) else [] for plan in plans]
        segments = _segments_for_equal_calls(model, by_rank, ranks.data.rank) if model.needs_equal_calls else 0
        shift = 0 if model.class_head else 1
        batch = collate(by_rank[ranks.data.rank], model.token_multiple, segments, shift=shift).to(model.device)
        scored = batch.scored
        if not len(scored.sequence_ids):
            scored = scored.with_blank_columns(examples[0].sequences[0])
        if batch.images is not None:
            later = frozenset(digest for digest, last in last_uses.items() if last > number)
            batch = replace(batch, images=replace(batch.images, needed_later=later))
        return replace(batch, scored=scored, temperature=objective.temperature)

    count = max(len(plans[0]), ranks.stages.size) if plans[0] else 0
    sizes = (sum(tree.example.num_tokens for tree in trees) for plan in plans for trees in plan)
    packed = Packed(examples, objective, map(collated, range(count)), count, max(sizes, default=0), images)
    if objective.has_teacher:  # its tower needs them decoded again, so the coming ones must not fill the memory yet
        decode_ahead(own)
    else:
        packed.decode_images(model)
    return packed


def _plans(
    examples: list[Example], objective: Objective, model: TrainableModel, ranks: Ranks, most_tokens: int
) -> list[list[list[Tree]]]:
    return pack(
        examples,
        micro_batch_limit(most_tokens, sum(example.num_tokens for example in examples), ranks.mesh),
        split=objective.splits_examples,
        keeps_trunks=model.offloads,
        ranks=ranks.data.size,
        keys_worth_a_token=model.keys_worth_a_token,
    )


def _images_in(plans: list[list[list[Tree]]], ranks: Ranks) -> list[ImageSpan]:
    own = [] if ranks.stages.rank else plans[ranks.data.rank]  # only a pipeline's first stage has the vision tower
    return [image for trees in own for tree in trees for each in tree.example.sequences for image in each.images]


def _segments_for_equal_calls(model: TrainableModel, by_rank: list[list[Tree]], rank: int) -> int:
    """With so many, this rank runs the blocks as often as the busiest does: a segment of padding takes one call."""
    wholes = [Example.joined([tree.example for tree in trees]) for trees in by_rank]
    calls = [model.count_calls(whole) for whole in wholes]
    return sum(segment.length > 0 for segment in wholes[rank].segments) + max(calls) - calls[rank]
