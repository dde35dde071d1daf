"""Pipeline parallelism: each rank keeps some blocks, and micro-batches pass through them under torch's 1F1B schedule.

All stages know the batches, so only the stream travels. A schedule wants one shape, so the stream is padded on the way,
but not computed so.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from packtrain.batch import Batch
from packtrain.errors import UsageError
from packtrain.kernels.head import ChunkLoss
from packtrain.models.causal import Outputs
from packtrain.models.decoder import Decoder
from packtrain.parallel.ranks import Axis, Grid

# For each stage, the micro-batches in one schedule. More leave the stages idle for less, but each holds two buffers.
_MOST_AT_ONCE = 8
_BATCHES_FOR_EACH_STAGE = 4  # which keep a pipeline busy four fifths of the time
_FEWEST_TOKENS = 2048  # in a micro-batch that keeps a card busy

Forward = Callable[[ChunkLoss | None], Outputs]
LossOf = Callable[[Batch, Forward], Tensor]


def blocks_of(count: int, head: float, stage: int, stages: int) -> range:
    """The last stage gets fewer, since the head costs as much as `head` blocks."""

    def start(stage: int) -> int:
        return max(min(round((count + head) * stage / stages), count - stages + stage), stage)

    return range(start(stage), count if stage + 1 == stages else start(stage + 1))


def micro_batch_limit(most_tokens: int, step_tokens: int, grid: Grid) -> int:
    """Lower for a pipeline, which needs several to fill it."""
    if grid.stages == 1:
        return most_tokens
    even = step_tokens // (grid.replicas * grid.shards * grid.stages * _BATCHES_FOR_EACH_STAGE)
    return min(most_tokens, max(even, _FEWEST_TOKENS))


def keep_stage(model: Decoder, stages: Axis) -> None:
    """Drops the other stages' modules. Tied embeddings stay at both ends, under the one name."""
    is_first, is_last, is_tied = stages.rank == 0, stages.rank + 1 == stages.size, model.is_tied
    head = model.lm_head.weight.numel() / sum(each.numel() for each in model.layers[0].parameters())
    own = blocks_of(len(model.layers), head, stages.rank, stages.size)
    dropped = [f"layers.{index}" for index in range(len(model.layers)) if index not in own]
    if not is_last:
        dropped += "norm", "lm_head"
    if is_tied and (is_first or is_last):
        model.tied_across_stages = f"{model.embedding_name}.weight"
    elif not is_first:
        dropped.append("embed_tokens")
    for name in dropped:
        model.set_submodule(name, nn.Identity())


class Pipeline:
    def __init__(self, model: Decoder, stages: Axis, dtype: torch.dtype) -> None:
        self._model, self._stages, self._dtype = model, stages, dtype
        self._is_first, self._is_last = stages.rank == 0, stages.rank + 1 == stages.size

    def _stream(self, tokens: int, device: torch.device | str) -> Tensor:
        return torch.empty(tokens, self._model.shape.hidden, dtype=self._dtype, device=device)

    def score(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Outputs]]:
        """Without gradients. Only the last stage has results."""
        rank, _, _ = stages = self._stages
        for batch in batches:
            stream = None if self._is_first else self._stream(len(batch.tokens), batch.tokens.device)
            if stream is not None:
                distributed.recv(stream, group=stages.group, group_src=rank - 1)
            if self._is_last:
                yield batch, self._model(batch, None, stream)
            else:
                distributed.send(self._model.advance(batch, stream), group=stages.group, group_dst=rank + 1)

    def train(self, batches: Sequence[Batch], loss_of: LossOf, after_backward: Callable[[], None]) -> None:
        """There are at least as many `batches` as stages. Only the last stage calls `loss_of`."""
        rounds = -(-len(batches) // (_MOST_AT_ONCE * self._stages.size))
        try:
            for first, stop in pairwise(len(batches) * number // (rounds or 1) for number in range(rounds + 1)):
                self._run(batches[first:stop], loss_of, after_backward)
        except RuntimeError as error:  # the schedule wraps whatever a stage raises
            if isinstance(error.__cause__, UsageError | RuntimeError):  # a shortage of memory may be any of these
                raise error.__cause__ from None
            raise

    def _run(self, batches: Sequence[Batch], loss_of: LossOf, after_backward: Callable[[], None]) -> None:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        class Stage(PipelineStage):
            def backward_one_chunk(self, *arguments: Any, **options: Any) -> None:
                super().backward_one_chunk(*arguments, **options)
                after_backward()

        tokens, device, waiting = max(len(each.tokens) for each in batches), self._model.device, iter(batches)
        stream, number = self._stream(tokens, "meta").requires_grad_(), torch.empty(1, device="meta")
        stage = Stage(
            _Calls(lambda given: self._forward(next(waiting), given, tokens, loss_of)),
            self._stages.rank,
            self._stages.size,
            device,
            input_args=number if self._is_first else stream,
            output_args=number.clone().requires_grad_() if self._is_last else stream,
            group=self._stages.group,
        )
        schedule = Schedule1F1B(stage, len(batches), loss_fn=lambda loss, _: loss.sum(), scale_grads=False)
        unused = torch.zeros(len(batches), device=device)  # the schedule cuts up an input and a target
        schedule.step(*[unused] * self._is_first, target=unused if self._is_last else None, return_outputs=False)

    def _forward(self, batch: Batch, given: Tensor, tokens: int, loss_of: LossOf) -> Tensor:
        stream = None if self._is_first else given[: len(batch.tokens)]
        if self._is_last:
            # A loss need not lead back to the stream, but the stage before waits for a gradient.
            return (loss_of(batch, partial(self._model, batch, stream=stream)) + given[:0].sum()).float()[None]
        stream = functional.pad(self._model.advance(batch, stream), (0, 0, 0, tokens - len(batch.tokens)))
        return stream if stream.requires_grad else stream.requires_grad_()  # this stage may be frozen


class _Calls(nn.Module):
    """Hides the model from the schedule, which would keep a sharded one gathered for the whole step."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function
