"""Takes a step, and reads and packs the next one's examples while the GPU is still finishing it.

Images take longer to decode, so those of step n + 2 are begun when step n + 1 is packed. The decoding threads compete
for the GIL, which at that moment costs nothing, since the host only waits for the GPU.
"""

from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial

from packtrain.batch import Example
from packtrain.data.steps import StepPlan
from packtrain.data.workload import BatchWorkload
from packtrain.engine.engine import Engine
from packtrain.engine.micro_batches import Packed
from packtrain.engine.objective import Objective
from packtrain.planner.task import MemoryConfig
from packtrain.trainer.logging.telemetry import Telemetry
from packtrain.trainer.method import LossBatch, Method


class Prefetcher:
    def __init__(self, engine: Engine, method: Method, plan: StepPlan, telemetry: Telemetry) -> None:
        self._engine, self._method, self._plan, self._telemetry = engine, method, plan, telemetry
        self._ahead: dict[MemoryConfig, tuple[LossBatch, Packed]] = {}  # by the settings that it was packed for
        self._has_images = any(store.has_images for store in plan.corpus.stores)
        self._pool_tokens: dict[MemoryConfig, int] = {}  # the micro-batch that sized the CUDA graphs' pool

    def take_step(self, number: int, learning_rate: float) -> tuple[dict[str, float], LossBatch, int]:
        """Returns the engine's metrics, what was trained on, and its number of tokens."""
        prefetched = self._ahead.get(self._engine.memory_config)
        self._ahead = {}
        # The pool is held in every step, so OOM recovery has to halve its size rather than a small step's.
        self._engine.fullest = max(self._engine.fullest, self._pool_tokens.get(self._engine.memory_config, 0))
        loss_batch, packed = prefetched or self._prepare(number)
        packed.decode_images(self._engine.model)  # an evaluation may have displaced them
        with self._timing_images():
            self._engine.forward_backward(packed)
        work = BatchWorkload.of(packed.examples)
        self._telemetry.end_gradients(work)
        results = self._engine.step(learning_rate, meanwhile=partial(self._prefetch, number + 1))
        self._method.review(results)
        return results, loss_batch, work.tokens

    def _timing_images(self) -> AbstractContextManager[None]:
        """Counts the wait for an image's pixels as a wait for data, but not the vision tower's work."""
        images = self._engine.encoder.images if self._has_images else None
        return images.decoder.timing_waits(self._telemetry.waiting_for_data) if images else nullcontext()

    def _prefetch(self, number: int) -> None:
        """Any GPU work that this queues comes after the update, and so sees the new weights."""
        if number <= self._plan.total and self._method.can_prefetch:
            # The next step meets the error again, once this one is logged. Among ranks, that would repeat collectives.
            with suppress(Exception) if self._engine.ranks.size == 1 else nullcontext():
                loss_batch, packed = self._prepare(number)
                self._capture_largest_step(number, packed.objective)
                with self._timing_images():
                    self._engine.anticipate(packed)
                self._ahead = {self._engine.memory_config: (loss_batch, packed)}

    def _capture_largest_step(self, number: int, objective: Objective) -> None:
        """Sizes the CUDA graphs' pool once. Otherwise each step that is larger than any before drops all graphs."""
        engine = self._engine
        if engine.model.graphs is None or engine.memory_config in self._pool_tokens:
            return
        self._pool_tokens = {engine.memory_config: 0}
        if (largest := self._plan.largest_step(number)) > number:
            packed = engine.pack(map(_without_images, self._plan[largest].examples), objective)
            self._pool_tokens = {engine.memory_config: packed.fullest}
            engine.anticipate(packed)

    def _prepare(self, number: int) -> tuple[LossBatch, Packed]:
        waiting = self._telemetry.waiting_for_data
        with waiting() if self._method.can_prefetch else nullcontext():  # sampling is work, and no wait for data
            loss_batch = self._method.loss_batch(self._plan[number].indices, number)
        with waiting():
            coming = self._plan[number + 1].examples if self._has_images and number < self._plan.total else []
            return loss_batch, self._engine.pack(loss_batch.examples, loss_batch.objective, coming)


def _without_images(example: Example) -> Example:
    """The same tokens, so that its CUDA graph can be captured without decoding an image."""
    return replace(example, sequences=tuple(replace(each, images=()) for each in example.sequences))
