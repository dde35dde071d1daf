"""Takes a step, and reads and packs the next one's examples while the GPU is still finishing it.

Images take longer, so the next step's are decoded during all of this one.
"""

from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

from packtrain.data.images.processing import decode_ahead
from packtrain.data.steps import StepPlan
from packtrain.data.workload import BatchWorkload
from packtrain.engine.engine import Engine
from packtrain.engine.micro_batches import Packed, images_needed
from packtrain.planner.task import MemoryConfig
from packtrain.trainer.logging.telemetry import Telemetry
from packtrain.trainer.method import LossBatch, Method


class Prefetcher:
    def __init__(self, engine: Engine, method: Method, plan: StepPlan, telemetry: Telemetry) -> None:
        self._engine, self._method, self._plan, self._telemetry = engine, method, plan, telemetry
        self._ahead: dict[MemoryConfig, tuple[LossBatch, Packed]] = {}  # by the settings that it was packed for
        self._has_images = any(store.has_images for store in plan.corpus.stores)

    def take_step(self, number: int, learning_rate: float) -> tuple[dict[str, float], LossBatch, int]:
        """Returns the engine's metrics, what was trained on, and its number of tokens."""
        prefetched = self._ahead.get(self._engine.memory_config)
        self._ahead = {}
        loss_batch, packed = prefetched or self._prepare(number, ahead=False)
        with self._decoding_images(number, packed):
            self._engine.forward_backward(packed)
        work = BatchWorkload.of(packed.examples)
        self._telemetry.end_gradients(work)
        results = self._engine.step(learning_rate, meanwhile=partial(self._prefetch, number + 1))
        self._method.review(results)
        return results, loss_batch, work.tokens

    def _decoding_images(self, number: int, packed: Packed) -> AbstractContextManager[None]:
        """Starts on this step's images and then the next one's. The context times any wait for them."""
        engine = self._engine
        if not (self._has_images and engine.encoder.images):
            return nullcontext()
        coming = self._plan[number + 1].examples if number < self._plan.total else []
        most_tokens = engine.memory_config.micro_batch_tokens
        decode_ahead(packed.images + images_needed(coming, packed.objective, engine.model, engine.ranks, most_tokens))
        return engine.encoder.images.decoder.timing_waits(self._telemetry.waiting_for_data)

    def _prefetch(self, number: int) -> None:
        """Any GPU work that this queues comes after the update, and so sees the new weights."""
        if number <= self._plan.total and self._method.can_prefetch:
            # The next step meets the error again, once this one is logged. Among ranks, that would repeat collectives.
            with suppress(Exception) if self._engine.ranks.size == 1 else nullcontext():
                self._ahead = {self._engine.memory_config: self._prepare(number, ahead=True)}

    def _prepare(self, number: int, *, ahead: bool) -> tuple[LossBatch, Packed]:
        waiting = self._telemetry.waiting_for_data
        with waiting() if self._method.can_prefetch else nullcontext():  # sampling is work, and no wait for data
            loss_batch = self._method.loss_batch(self._plan[number].indices, number)
        with waiting():
            return loss_batch, self._engine.pack(loss_batch.examples, loss_batch.objective, ahead=ahead)
