"""Shards a model's gradient sum and optimizer state by buckets (ZeRO-2), and for the decoder its weights too (ZeRO-3).

A pass walks along a chain of buckets: the embeddings, groups of blocks, the head. While it computes one bucket, the
next one's weights are all-gathered, and in the backward pass the last one's gradients are reduce-scattered:

    compute    | head | blocks 4-5   | blocks 2-3     | blocks 0-1     | embeddings     |
    NCCL              | scatter head | scatter 4-5    | scatter 2-3    | scatter 0-1    | scatter embeddings |
                      | gather 2-3   | gather 0-1     |

What is used at both ends of the chain, as tied embeddings are, is *resident*. It has a slot to itself, and is gathered
and reduce-scattered once a step.

Every rank visits every bucket in the chain's order, whether it replays CUDA graphs or not, and even if its loss does
not lead back to that bucket. So the ranks make the same collectives whatever their micro-batches hold, and one that
has run out of memory can still make those that it owes.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from packtrain.distributed.buckets import Bucket, Flat, Share, in_groups
from packtrain.distributed.mesh import MeshDim, Ranks
from packtrain.distributed.slots import GradientSlots, WeightSlots, all_gather
from packtrain.layers.exchange import Exchange
from packtrain.layers.heads import OutputHead
from packtrain.models.decoder import Decoder
from packtrain.models.trainable import TrainableModel
from packtrain.ops.accumulate import Accumulator, attach_accumulator

_RESIDENT_SLOT = 2


class Sharding(Exchange):
    def __init__(
        self, model: TrainableModel, chain: Sequence[Bucket], resident: Bucket, ranks: Ranks, *, gathers: bool
    ) -> None:
        """With `gathers`, each flat has kept only its shard."""
        self.ranks = ranks.shards if gathers else ranks.zero2
        self._chain, self._resident, self._device = chain, resident, model.device
        self._buckets = [*chain, resident]
        self._index = {module: index for index, bucket in enumerate(chain) for module in bucket.modules}
        self._inputs = self._index.get(model.embed_tokens) if isinstance(model, Decoder) else None
        self._head = next((index for module, index in self._index.items() if isinstance(module, OutputHead)), None)
        # The embeddings and the head are the largest, so they share a slot.
        for index, bucket in enumerate(chain):
            bucket.slot = 0 if index == self._inputs else (len(chain) - index + (self._head is not None)) % 2
        resident.slot = _RESIDENT_SLOT
        self._flats = {parameter: flat for bucket in self._buckets for flat in bucket.flats for parameter in flat.spans}
        self._weights = WeightSlots(self._buckets, self.ranks.group, self._device) if gathers else None
        self._gradients: GradientSlots | None = None
        self._overwrites = False
        is_all_needed = resident.needs_backward or ranks.stages.size > 1
        needed = (index for index, bucket in enumerate(chain) if is_all_needed or bucket.needs_backward)
        self._lowest = next(needed, len(chain))  # where a backward pass ends
        self._forward_at, self._backward_at = -1, len(chain)  # the last bucket that each direction has visited
        self._written: set[int] = set()

    def share(self, parameter: nn.Parameter) -> Share | None:
        """None if every rank has all of it."""
        return self._flats[parameter].share(parameter) if parameter in self._flats else None

    @property
    def trained(self) -> list[Flat]:
        return [flat for bucket in self._buckets for flat in bucket.trained]

    def sum_into(self, shard_sums: Mapping[Flat, Tensor], overwritten: Collection[nn.Parameter]) -> None:
        """Allocates the gradients' slots, and points the backward pass at them."""
        self._gradients = GradientSlots(self._buckets, self.ranks.group, self._device, shard_sums, overwritten)
        self._overwrites = bool(overwritten)
        for bucket in self._buckets:
            if bucket.modules or bucket is self._resident:  # any other is filled from `.grad`, after the pass
                for flat in bucket.trained:
                    for parameter in flat.spans:
                        attach_accumulator(parameter, Accumulator(self._gradients.grad_sum(flat, parameter)))

    def bucket_of(self, module: nn.Module) -> int | None:
        return self._index.get(module)

    def overwrites(self, module: nn.Module) -> bool:
        return self._overwrites and module in self._index

    def before_forward(self, module: nn.Module) -> None:
        if self._weights is not None:
            self._weights.gather(self._resident)
        if (index := self._index.get(module)) is None:
            return
        self._forward_at = index
        self._gather(index, then=index + 1)
        if index == self._head and self._gradients is not None and torch.is_grad_enabled():
            self._gradients.open(self._chain[index])  # a fused loss writes its gradient in the forward pass

    def before_backward(self, module: nn.Module) -> None:
        if (index := self._index.get(module)) is not None:
            self._go_back_to(index)
            self._written.add(index)

    def end_micro_batch(self) -> None:
        """Sends the buckets that the backward pass has left."""
        assert self._gradients is not None
        self._go_back_to(self._lowest)
        self._send()
        self._gradients.take_grads(self._resident)
        self._backward_at = len(self._chain)
        self._written.clear()

    def end_pass(self) -> None:
        self._forward_at = -1

    def skip_pass(self, *, trains: bool) -> None:
        if self._weights is not None:
            self._weights.gather(self._resident)
        for index in range(self._forward_at + 1, len(self._chain)):
            self._gather(index, then=index + 1)
        if trains:
            self.end_micro_batch()
        self.end_pass()

    def begin_step(self) -> None:
        """Also throws away a step that is under way."""
        assert self._gradients is not None
        self._gradients.empty()
        self._gradients.sent.clear()
        self._gradients.open(self._resident)
        self._backward_at = len(self._chain)
        self._written.clear()

    def end_step(self, *, has_backward: bool) -> list[Flat]:
        """Completes the sums. Returns the flats whose sums are still the last step's, since no micro-batch came."""
        gradients = self._gradients
        assert gradients is not None
        gradients.send(self._resident, is_written=has_backward)
        gradients.empty()
        return [flat for bucket in self._chain if bucket not in gradients.sent for flat in bucket.trained]

    def after_update(self) -> None:
        if self._weights is not None:
            self._weights.empty()
            return
        for flat in self.trained:
            all_gather(flat.whole, flat.shard, group=self.ranks.group)  # in place

    def _go_back_to(self, index: int) -> None:
        assert self._gradients is not None
        while self._backward_at > index:
            self._send()
            self._backward_at -= 1
            if (at := self._backward_at) != self._inputs:  # whose backward pass reads no weights
                self._gather(at, then=at - 1 if at > self._lowest and at - 1 != self._inputs else at)
            self._gradients.open(self._chain[at])

    def _send(self) -> None:
        assert self._gradients is not None
        if (at := self._backward_at) < len(self._chain):
            self._gradients.send(self._chain[at], is_written=at in self._written)

    def _gather(self, index: int, *, then: int) -> None:
        if self._weights is not None:
            bucket = self._chain[index]
            self._weights.gather(bucket)
            if then < len(self._chain) and self._chain[then].slot != bucket.slot:
                self._weights.prefetch(self._chain[then])


def sharding_of(model: TrainableModel) -> Sharding | None:
    return model.exchange if isinstance(model.exchange, Sharding) else None


def shard_state(model: TrainableModel, ranks: Ranks) -> None:
    """ZeRO-2: the weights stay whole, and the trained ones move into their buckets."""
    buckets = _Buckets(model, ranks.zero2, gathers=False)
    if model.capabilities.model_parallel:
        decoder = cast(Decoder, model)
        chain, resident = buckets.of_decoder(decoder, decoder.stages)
    else:
        chain, resident = buckets.of_transformers_model()
    model.exchange = Sharding(model, chain, resident, ranks, gathers=False)


def shard_decoder(model: Decoder, stages: Iterable[nn.Module], ranks: Ranks) -> None:
    """ZeRO-3. `stages` may load each as it is asked for, and the embeddings and the head after the last."""
    chain, resident = _Buckets(model, ranks.shards, gathers=True).of_decoder(model, stages)
    model.exchange = Sharding(model, chain, resident, ranks, gathers=True)


class _Buckets:
    """Makes a model's buckets, and moves each one's weights at once, so that few lie twice."""

    def __init__(self, model: TrainableModel, ranks: MeshDim, *, gathers: bool) -> None:
        self._model, self._ranks, self._gathers = model, ranks, gathers

    def of_decoder(self, model: Decoder, stages: Iterable[nn.Module]) -> tuple[list[Bucket], Bucket]:
        sized = ((stage, sum(each.numel() for each in self._sharded(stage.parameters()))) for stage in stages)
        chain = [self._bucket(group, _parameters(group)) for group in in_groups(sized)]
        embeddings, head = [model.embed_tokens, *model.tables], model.head
        is_last = isinstance(head, OutputHead)  # of a pipeline's stages
        # A class head's gradient comes through autograd, at a time of its choosing.
        is_resident = is_last and (not head.has_vocabulary or head.weight in set(model.embed_tokens.parameters()))
        resident = {head.weight} if is_resident else set()
        if inputs := [each for each in _parameters(embeddings) if each not in resident]:
            chain.insert(0, self._bucket(embeddings, inputs))
        if is_last and not is_resident:
            chain.append(self._bucket([head], [head.weight]))
        # Only some ranks' micro-batches may have images, so a tower that trains takes no part in the chain.
        return chain, self._bucket([], [*resident, *(model.tower.parameters() if model.tower else ())])

    def of_transformers_model(self) -> tuple[list[Bucket], Bucket]:
        """Its layers do not announce themselves, so their gradients wait in `.grad` until the pass has ended."""
        parameters = self._sharded(self._model.parameters())
        if self._model.capabilities.cuda_graphs:  # an encoder's graphs need all sums at once
            return [], self._bucket([], parameters)
        groups = in_groups((each, each.numel()) for each in parameters)
        return [self._bucket([], group) for group in groups], self._bucket([], [])

    def _sharded(self, parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
        in_part = self._model.trained_rows
        return [each for each in parameters if self._gathers or (each.requires_grad and each not in in_part)]

    def _bucket(self, modules: Sequence[nn.Module], parameters: Iterable[nn.Parameter]) -> Bucket:
        bucket = Bucket(modules, self._sharded(parameters), self._ranks, self._model.trained_rows)
        for flat in bucket.flats:
            if self._gathers:
                flat.keep_shard()
            else:
                flat.keep_whole()
        return bucket


def _parameters(modules: Iterable[nn.Module]) -> Iterator[nn.Parameter]:
    return (parameter for module in modules for parameter in module.parameters())
