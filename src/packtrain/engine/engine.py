"""The four verbs that every method is made of: `logprobs`, `forward_backward`, `step` and `save`.

A step has a gradient phase, which only adds to sums and so can be thrown away and repeated, and then a commit.
Nothing is divided before the commit, so the way a step is cut into calls, micro-batches and ranks cannot matter.
"""

import math
import os
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from packtrain.batch import Batch, Example
from packtrain.config.engine import EngineOptions
from packtrain.config.parsing import parse
from packtrain.distributed.mesh import Ranks
from packtrain.distributed.pipeline import Forward
from packtrain.engine.device import fixed_order
from packtrain.engine.examples import Examples
from packtrain.engine.expert_load import load_metrics
from packtrain.engine.gradients import Gradients
from packtrain.engine.markers import markers_to_train
from packtrain.engine.micro_batches import Packed
from packtrain.engine.objective import CROSS_ENTROPY, Objective, Totals
from packtrain.engine.optimizer import AdamW
from packtrain.engine.policy import ModelSource, Policy
from packtrain.engine.saving import Snapshot, saving_into
from packtrain.engine.shared_weights.sharing import sharing_for
from packtrain.engine.shortage import communicates_in_blocks, passes_over
from packtrain.errors import UsageError
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.loading import stored_tensors
from packtrain.models.markers import template_tokens
from packtrain.models.vision.loading import check_tower_option
from packtrain.ops.backend import uses_triton
from packtrain.ops.profiling import phase
from packtrain.planner.oom_report import is_out_of_memory


class Engine(Policy):
    """A model with its optimizer, for writing a training method. Only the four verbs are public.

    `model` is a Hugging Face name or folder; its weights are loaded on first use. `options` are those of `sft` that
    concern one step, such as `learning_rate`, `dtype` and `micro_batch_tokens`; packtrain itself passes them `parsed`.
    An example is an `Example`, or a row in any format that `sft` reads.
    """

    trains = True

    def __init__(
        self, model: ModelSource, *, ranks: Ranks | None = None, parsed: EngineOptions | None = None, **options: Any
    ) -> None:
        super().__init__(model, parsed or parse(EngineOptions, options), ranks)
        self.markers: list[int] | None = None  # see `_trained_markers`; a run chooses them from its data
        self.sharing = sharing_for(self.model if self.is_loaded else self.pretrained, self.options, self.ranks)
        self._totals = Totals(self.device)
        self._is_warm = False

    def forward_backward(self, examples: Examples | Packed, objective: Objective = CROSS_ENTROPY) -> None:
        """Adds the examples' gradient to the step. If it fails part-way, the whole step's gradient is discarded."""
        packed = examples if isinstance(examples, Packed) else self.pack(examples, objective)
        self.fullest = max(self.fullest, packed.fullest)  # they may have been packed during the previous step
        self.release_memory()
        self.prepare()
        self.model.noise.step_key = zlib.crc32(f"{self.options.seed} {self.optimizer.updates}".encode())
        passes = passes_over(packed, self.model, self.ranks, trains=True)
        try:
            with passes as batches, torch.enable_grad(), fixed_order(self.options.full_determinism):
                if self._pipeline:
                    self._pipeline.train([*batches], partial(self._loss, packed), self.gradients.collect)
                else:
                    for batch in batches:
                        self._backward(packed, packed.objective.with_teacher(batch))
            self._totals.count += packed.count
        except BaseException:
            self._discard()
            raise

    def pack(self, examples: Examples, objective: Objective = CROSS_ENTROPY, coming: Sequence[Example] = ()) -> Packed:
        """Packs for `forward_backward`, and sends the first micro-batch to the device.

        `coming` are the next call's examples, whose images are decoded meanwhile.
        """
        packed = self._packed(examples, objective, coming, training=True)
        try:
            packed.send_first()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return self._packed(packed.examples, objective)  # the pass meets it again, where all ranks learn of it
        return packed

    def anticipate(self, packed: Packed) -> None:
        """For `meanwhile`: captures the next step's first CUDA graph and encodes its images, behind the GPU's work.

        An OOM or a changed image is ignored here. `forward_backward` raises it, once the current step is logged.
        """
        try:
            if (first := packed.first) is not None:
                with suppress(UsageError), torch.enable_grad(), fixed_order(self.options.full_determinism):
                    self.model.anticipate(first)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise

    def step(
        self, learning_rate: float | None = None, *, meanwhile: Callable[[], object] | None = None
    ) -> dict[str, float]:
        """Divides by the step's count, clips and updates. Returns `loss`, `grad_norm` and the objective's metrics.

        If the loss or the gradient is not finite, nothing is updated and the result has `skipped`. `meanwhile` runs
        before the wait for these numbers, while a GPU is still busy; it must not raise, train or save.
        """
        rate = self.options.learning_rate if learning_rate is None else learning_rate
        if not 0 <= rate < math.inf:
            raise UsageError(f"The learning rate must be a number from 0 up, not {rate}.")
        with ExitStack() as hooks:  # they stay entered until it is known whether the update counts
            with phase("optimizer"):
                totals, self._totals = self._totals, Totals(self.device)
                sums = totals.all_reduce(self.ranks, grad_norm=self.gradients.finish())
                norm = sums["grad_norm"] = sums["grad_norm"].sqrt()
                load = self.gradients.expert_load
                means = totals.start_reading(sums, {} if load is None else load_metrics(self.ranks.sum_(load)))
                if totals.count:  # the GPU decides on clipping and skipping, so it need not wait for the host
                    most = self.options.max_grad_norm or math.inf
                    scale = (most / (norm / totals.count + 1e-6)).clamp(max=1) / totals.count
                    nan_if_not_finite = 0 * (norm + sums["loss"])
                    self._update(rate, (scale + nan_if_not_finite).float(), hooks)
                    self.gradients.begin_step()
                else:
                    self.gradients.clear()
            if meanwhile is not None:
                meanwhile()
            metrics = means()
            if not (math.isfinite(metrics["grad_norm"]) and math.isfinite(metrics["loss"])):
                self.optimizer.updates -= bool(totals.count)
                return {**metrics, "skipped": True}
        return metrics

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the model and its tokenizer as a folder that transformers loads, or the adapter for PEFT."""
        self.check_trainable()
        self.snapshot(with_optimizer=False).write_over(saving_into(Path(folder), self.loaded), self.ranks)

    def snapshot(self, *, with_optimizer: bool) -> Snapshot:
        optimizer = self.optimizer.pieces() if with_optimizer else None
        return Snapshot(self.loaded, self.pretrained, self.stops, self.ranks, optimizer)

    def prepare(self) -> None:
        """Loads the weights and allocates the gradients and the optimizer's state."""
        _ = self.optimizer
        if self.sharing:
            self.sharing.serve(self, self.optimizer)

    def close(self, *, wait: bool = True) -> None:
        """Stops sharing the weights. With `wait`, other processes first finish their holds."""
        if self.sharing:
            self.sharing.close(wait=wait)

    def release(self) -> None:
        """Also throws away the step that was under way."""
        if self.is_prepared:
            self._discard()
        super().release()

    @property
    def is_prepared(self) -> bool:
        return "optimizer" in vars(self)

    def check_trainable(self) -> None:
        if hasattr(self, "pretrained"):
            self.pretrained.check_trainable(self.options)

    @cached_property
    def gradients(self) -> Gradients:
        self.check_trainable()
        if self.sharing:
            self.release_memory()
            self.sharing.export(self.model)
        return Gradients(self.model, self.ranks)

    @cached_property
    def optimizer(self) -> AdamW:
        optimizer = AdamW(self.gradients, self.options)
        if self.options.master_weights and hasattr(self, "pretrained"):
            optimizer.start_masters_from(stored_tensors(self.pretrained))
        return optimizer

    def _open(self, source: Pretrained) -> None:
        super()._open(source)
        check_tower_option(source, self.options)

    def _trained_markers(self) -> list[int]:
        if self.markers is None:  # no data is known yet, so a new adapter goes by the chat template
            is_new = self.options.lora_r is not None and self.pretrained.adapter is None
            used = template_tokens(self.pretrained) if is_new else ()
            self.markers = markers_to_train(self.pretrained, self.options, self.ranks, used)
        return self.markers

    def _loss(self, packed: Packed, batch: Batch, forward: Forward) -> Tensor:
        def chunk_loss(logprobs: Tensor, span: slice) -> Tensor:
            return packed.objective.sums(logprobs, batch.scored[span])["loss"]

        with phase("forward"):
            sums = packed.sums(batch, forward(chunk_loss if packed.objective.per_token else None))
        self._totals.add(sums, packed.objective)
        return sums["loss"]

    def _backward(self, packed: Packed, batch: Batch) -> None:
        if not self._is_warm and not communicates_in_blocks(self.model, self.ranks):
            self._warm_up(batch, per_token=packed.objective.per_token)
            self._is_warm = True
        loss = self._loss(packed, batch, partial(self.model, batch))
        with phase("backward"):
            loss.backward()
            self.gradients.collect()

    def _warm_up(self, batch: Batch, *, per_token: bool) -> None:
        """Takes a step that changes nothing, so that all its kernels compile in parallel. It clears the gradient."""
        model = self.model
        if not (model.capabilities.cuda_graphs and batch.tokens.is_cuda and uses_triton(next(model.parameters()))):
            return
        if model.offloads:  # cuBLAS and cuDNN are not skipped, and on such rows take longer than compiling does
            return
        from packtrain.ops.triton.parallel_compile import compiled_together

        def loss(logprobs: Tensor, span: slice) -> Tensor:  # not the user's objective, which may count its calls
            return logprobs.sum() if model.class_head else CROSS_ENTROPY.sums(logprobs, batch.scored[span])["loss"]

        try:
            with model.alone(), compiled_together(model.device):
                outputs = model(batch, loss if per_token else None)
                (loss(outputs.logprobs, slice(None)) if outputs.fused_loss is None else outputs.fused_loss).backward()
                self.optimizer.step(0.0, torch.full((), math.nan, device=model.device))
        finally:
            self.gradients.clear()

    def _update(self, learning_rate: float, gradient_scale: Tensor, hooks: ExitStack) -> None:
        self.release_memory()
        try:
            for hook in self.hooks:
                hooks.enter_context(hook.around_update())
        except BaseException:  # the step's count is gone, so its gradient must not reach the next step
            self._discard()
            raise
        self.optimizer.step(learning_rate, gradient_scale)
        self.model.exchange.after_update()
        self.optimizer.updates += 1  # before the wait, during which an interrupt is most likely

    def _discard(self) -> None:
        self.model.abandon()
        self.gradients.clear()
        self._totals = Totals(self.device)
