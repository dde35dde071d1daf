"""Pipeline parallelism: each rank keeps some blocks, and micro-batches pass through them under torch's 1F1B schedule.

All stages know the batches, so only the residual travels. A schedule wants one shape, so the residual is padded on the
way, but not computed so.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from packtrain.batch import Batch
from packtrain.distributed.mesh import MeshDim, MeshShape
from packtrain.errors import UsageError
from packtrain.layers.heads import Outputs
from packtrain.models.decoder import Decoder
from packtrain.models.trainable import TrainableModel
from packtrain.ops.head import ChunkLoss

# For each stage, the micro-batches in one schedule. More leave the stages idle for less, but each holds two buffers.
_MOST_AT_ONCE = 8
_BATCHES_FOR_EACH_STAGE = 4  # which keep a pipeline busy four fifths of the time
_FEWEST_TOKENS = 2048  # in a micro-batch that keeps a GPU busy

Forward = Callable[[ChunkLoss | None], Outputs]
LossOf = Callable[[Batch, Forward], Tensor]


def micro_batch_limit(most_tokens: int, step_tokens: int, mesh: MeshShape) -> int:
    """The tokens in a micro-batch. A pipeline needs several micro-batches to stay full, so it may get fewer."""
    if mesh.stages == 1:
        return most_tokens
    even = step_tokens // (mesh.data * mesh.stages * _BATCHES_FOR_EACH_STAGE)
    return min(most_tokens, max(even, _FEWEST_TOKENS))


class Pipeline:
    def __init__(self, model: TrainableModel, stages: MeshDim, dtype: torch.dtype) -> None:
        self._model = cast(Decoder, model)
        self._stages, self._dtype = stages, dtype
        self._is_first, self._is_last = stages.rank == 0, stages.rank + 1 == stages.size

    def score(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Outputs]]:
        """Runs the batches without gradients. Only the last stage yields results."""
        rank, _, _ = stages = self._stages
        for batch in batches:
            residual = None
            if not self._is_first:
                residual = self._model.empty_residual(len(batch.tokens), self._dtype, batch.tokens.device)
                distributed.recv(residual, group=stages.group, group_src=rank - 1)
            if self._is_last:
                yield batch, self._model(batch, None, residual)
            else:
                distributed.send(self._model.hidden_states(batch, residual), group=stages.group, group_dst=rank + 1)

    def train(self, batches: Sequence[Batch], loss_of: LossOf, after_backward: Callable[[], None]) -> None:
        """Runs forward and backward on at least as many `batches` as stages. Only the last stage calls `loss_of`."""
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
        residual = self._model.empty_residual(tokens, self._dtype, "meta").requires_grad_()
        number = torch.empty(1, device="meta")  # stands for the first stage's input and the last one's loss
        stage = Stage(
            _Calls(lambda given: self._forward(next(waiting), given, tokens, loss_of)),
            self._stages.rank,
            self._stages.size,
            device,
            input_args=number if self._is_first else residual,
            output_args=number.clone().requires_grad_() if self._is_last else residual,
            group=self._stages.group,
        )
        schedule = Schedule1F1B(stage, len(batches), loss_fn=lambda loss, _: loss.sum(), scale_grads=False)
        unused = torch.zeros(len(batches), device=device)  # the schedule cuts up an input and a target
        schedule.step(*[unused] * self._is_first, target=unused if self._is_last else None, return_outputs=False)

    def _forward(self, batch: Batch, given: Tensor, tokens: int, loss_of: LossOf) -> Tensor:
        residual = None if self._is_first else given[: len(batch.tokens)]
        if self._is_last:
            # A loss need not lead back to the residual, but the stage before waits for a gradient.
            return (loss_of(batch, partial(self._model, batch, residual=residual)) + given[:0].sum()).float()[None]
        residual = functional.pad(self._model.hidden_states(batch, residual), (0, 0, 0, tokens - len(batch.tokens)))
        return residual if residual.requires_grad else residual.requires_grad_()  # this stage may be frozen


class _Calls(nn.Module):
    """Hides the model from the schedule, which would keep a sharded one gathered for the whole step."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function
