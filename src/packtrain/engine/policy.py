"""A policy: a model's weights, its tokenizer and `logprobs`. It has no gradients and no optimizer.

The sampler, reference models and the commands that only score take a policy. `Engine` is a policy that also trains.
"""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from packtrain.batch import Batch, Example
from packtrain.config.engine import CPU_MICRO_BATCH_TOKENS, GPU_MICRO_BATCH_TOKENS, EngineOptions
from packtrain.data.sources import read_document
from packtrain.data.tokenize.encoding import Encoder
from packtrain.data.tokenize.labelled import LabelledEncoder
from packtrain.data.tokenize.whole_texts import WholeTextEncoder
from packtrain.distributed.mesh import Ranks
from packtrain.distributed.parallelize import check_layout, place
from packtrain.distributed.pipeline import Pipeline
from packtrain.distributed.sharding import shard_state
from packtrain.engine.device import check_fp8, compute_dtype, default_device, device_name, fixed_order, start_copy
from packtrain.engine.encoders import encoder_for, source_kind
from packtrain.engine.example_sums import ExampleSums, evaluated_sums
from packtrain.engine.examples import Examples, checked_examples, in_groups
from packtrain.engine.micro_batches import Packed, pack_examples
from packtrain.engine.model_choice import open_model
from packtrain.engine.objective import CROSS_ENTROPY, Objective, Totals
from packtrain.engine.origin import check_base
from packtrain.engine.shortage import communicates_in_blocks, passes_over
from packtrain.errors import UsageError
from packtrain.layers.four_bit import require_bitsandbytes
from packtrain.layers.heads import Outputs
from packtrain.layers.linear import LinearBase
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.hf.weights import read_deferred
from packtrain.models.loading import Loaded, load, resolve_four_bits
from packtrain.models.peft.adapter import check_options
from packtrain.models.trainable import TrainableModel, use_fp8
from packtrain.ops import backend, fp8
from packtrain.planner.gpu_memory import empty_cache
from packtrain.planner.task import MemoryConfig

logger = logging.getLogger(__name__)

ModelSource = str | os.PathLike[str] | Pretrained | TrainableModel


class WeightsHook:
    """Components that share a policy's weights, such as the sampler, add one to its `hooks`."""

    def release_memory(self) -> None:
        """Runs before a training pass and when the weights change, so that the sampler frees its KV cache."""

    def around_update(self) -> AbstractContextManager[object]:
        """Wraps a change of the weights, so that no other process reads half of it. On a GPU it ends once queued."""
        return nullcontext()


class Policy:
    """Weights are loaded on first use. With several `ranks`, all make the same calls with the same examples."""

    trains = False

    def __init__(self, model: ModelSource, options: EngineOptions, ranks: Ranks | None = None) -> None:
        self.options = options
        self.ranks = ranks or Ranks()
        self.device = self.ranks.device or default_device()
        if isinstance(model, TrainableModel) and ranks is None:
            self.device = model.device
        self.dtype = compute_dtype(options.dtype, self.device)
        if options.fp8:
            is_bfloat16 = self.dtype == torch.bfloat16 or self.device.type != "cuda"
            check_fp8(options, device_name(self.device), has_fp8=backend.has_fp8(self.device), is_bfloat16=is_bfloat16)
        usual = GPU_MICRO_BATCH_TOKENS if self.device.type == "cuda" else CPU_MICRO_BATCH_TOKENS
        self.memory_config = MemoryConfig(
            options.micro_batch_tokens or usual,
            options.recomputed or "cheap",
            options.head_scratch_mib,
            options.cuda_graphs,
        )
        self.stops: set[int | str] = set()  # what ends the answers in the data: tokens, or else plain text
        self.fullest = 0  # the most tokens in any micro-batch since OOM recovery last set it to 0
        self.hooks: WeakSet[WeightsHook] = WeakSet()
        if isinstance(model, TrainableModel):
            self.loaded = Loaded(model, None)
            self._place_and_configure(model)
        elif isinstance(model, str | os.PathLike | Pretrained):
            self._open(model if isinstance(model, Pretrained) else open_model(os.fspath(model), options))
        else:
            kind = type(model).__name__
            raise UsageError(f"The model is a {kind}. Save it with save_pretrained, and give the folder.")

    def logprobs(self, examples: Examples, *, temperature: float = 1.0) -> list[Tensor]:
        """For each example, the log-probabilities of its scored tokens, sequence after sequence, on the CPU.

        A classifier gives its logits, [sequences, labels].
        """
        return self.start_logprobs(examples, split=True, temperature=temperature)()

    @torch.no_grad()
    def start_logprobs(
        self, examples: Examples, *, split: bool, temperature: float = 1.0, coming: Sequence[Example] = ()
    ) -> Callable[[], list[Tensor]]:
        """Queues `logprobs`, and returns the function that waits for it. Without `split`, examples stay whole.

        `coming` are the next call's examples, whose images are decoded meanwhile.
        """
        copies = []
        with self.held():
            packed = self._packed(examples, replace(CROSS_ENTROPY, per_token=split, temperature=temperature), coming)
            with passes_over(packed, self.model, self.ranks, trains=False) as batches:
                for batch, outputs in self._forward(batches):
                    scored = batch.scored
                    if len(scored.sequence_ids) and self.ranks.reports:
                        copies.append(start_copy(scored.sequence_ids[scored.sequences], outputs.logprobs))

        def finish() -> list[Tensor]:
            if not (found := [*chain(*self.ranks.gather([wait() for wait in copies]))]):
                return []
            sequence_ids, values = (torch.cat(column) for column in zip(*found, strict=True))
            sizes = [example.num_scored for example in packed.examples]
            return list(values[sequence_ids.argsort(stable=True)].split(sizes))

        return finish

    @torch.no_grad()
    def evaluate(
        self,
        examples: Examples,
        objective: Objective = CROSS_ENTROPY,
        *,
        with_accuracy: bool = False,
        by_example: ExampleSums | None = None,
    ) -> dict[str, float]:
        """The objective's loss and metrics over any number of examples. It also fills `by_example`."""
        totals = Totals(self.device)
        with self.held():
            for group in in_groups(examples):
                packed = self._packed(group, objective)
                totals.count += packed.count
                if by_example is not None:
                    by_example.begin(packed)
                with passes_over(packed, self.model, self.ranks, trains=False) as batches:
                    asked = (replace(objective.with_teacher(each), predicts=with_accuracy) for each in batches)
                    for batch, outputs in self._forward(asked):
                        totals.add(evaluated_sums(packed, batch, outputs), objective)
                        if by_example is not None:
                            by_example.add(packed, batch, outputs)
        return totals.start_reading(totals.all_reduce(self.ranks), {})()

    def held(self) -> AbstractContextManager[object]:
        """Keeps other processes from changing the weights. Only an attached policy has to do anything for that."""
        return nullcontext()

    def use(self, memory_config: MemoryConfig) -> None:
        """Applies new memory settings. Call it only between steps."""
        self.memory_config = memory_config
        if self.is_loaded:
            self._apply_memory_config(self.model)

    def release_memory(self) -> None:
        for hook in self.hooks:
            hook.release_memory()

    def release(self) -> None:
        """After running out of memory, frees the KV cache, the CUDA graphs and the allocator's cache."""
        self.release_memory()
        self.use(self.memory_config)
        empty_cache(self.device)

    def unload(self) -> None:
        """Frees the weights."""
        for name in ("loaded", "_pipeline"):
            vars(self).pop(name, None)
        empty_cache(self.device)

    @property
    def is_loaded(self) -> bool:
        return "loaded" in vars(self)

    @cached_property
    def loaded(self) -> Loaded:
        check_base(self.pretrained, self.options)
        like = torch.empty(0, device=self.device, dtype=self.dtype)
        markers, on_host = self._trained_markers(), self.ranks.split_the_model
        loaded = load(self.pretrained, self.options, like, trains=self.trains, on_host=on_host, markers=markers)
        self._place_and_configure(loaded.model)
        return loaded

    @property
    def model(self) -> TrainableModel:
        return self.loaded.model

    @cached_property
    def encoder(self) -> Encoder:
        return encoder_for(self.pretrained, self.options)

    @cached_property
    def _labelled_encoder(self) -> Encoder:
        return LabelledEncoder(self.encoder, self.options.model_copy(update={"long_chats": "drop"}))

    def _open(self, source: Pretrained) -> None:
        """Makes every check that needs no weights."""
        self.pretrained = source
        self.stops.update(source.stop_texts)
        check_options(self.options, source.adapter)
        self.options = resolve_four_bits(self.options, source.adapter)
        check_layout(source, self.options, self.ranks.mesh)
        if self.options.fp8:
            source.capabilities().require("fp8", "--fp8", source.name)
        if self.trains and self.options.recompute == "offload":
            source.capabilities().require("offload", "--recompute offload", source.name)
        if source.is_four_bit(self.options):
            require_bitsandbytes()

    def _trained_markers(self) -> list[int]:
        """The tokens whose embedding rows a new adapter trains."""
        return []

    def _place_and_configure(self, model: TrainableModel) -> None:
        """Reads this rank's part of the deferred weights, in FP8 if asked, and applies the memory settings."""
        if self.ranks.split_the_model:
            like = torch.empty(0, device=self.device, dtype=self.dtype)
            place(model, self.ranks, like, use_fp8 if self.options.fp8 else lambda _: None)
        else:
            read_deferred(model, next(model.parameters()), fp8=self.options.fp8)
        if self.trains and self.ranks.zero2.device_mesh is not None:
            shard_state(model, self.ranks)
            empty_cache(self.device)  # of the weights' old places
        if self.options.fp8:
            model.capabilities.require("fp8", "--fp8", "this model")
            linears = (each for each in model.modules() if isinstance(each, LinearBase) and each.is_roundable)
            if odd := sum(not each.fits_fp8 for each in linears):
                logger.warning(
                    "%d linear layers stay out of FP8: their sizes are not multiples of %d.", odd, fp8.MULTIPLE
                )
        model.check_kernels()
        self._apply_memory_config(model)

    def _apply_memory_config(self, model: TrainableModel) -> None:
        """Also forgets the CUDA graphs, which hold the old settings."""
        config = self.memory_config
        model.set_recomputation(config.recompute)
        model.head_scratch_bytes = config.head_scratch_mib and config.head_scratch_mib << 20
        model.use_graphs(config.cuda_graphs and not communicates_in_blocks(model, self.ranks))

    def _checked(self, examples: Examples, *, training: bool = False) -> list[Example]:
        return checked_examples(examples, self.model, partial(self._encoded, training=training))

    def _encoded(self, row: Mapping[str, Any], place: str, *, training: bool) -> Example:
        """Returns the row's example, and notes the tokens or texts that end its answers."""
        is_classifier = isinstance(self.encoder, WholeTextEncoder)
        document = read_document(row, place, kind=source_kind(self.pretrained))
        if training and not document.desirable:
            raise UsageError(f"{place} is labelled as a bad answer. Leave it out, or remove its label.")
        is_labelled = is_classifier and document.is_prompt  # a text, two texts or a chat, as `classify` reads them
        if len(document.sides) > 1 and not is_labelled:
            raise UsageError(f"{place} is a preference pair. Give each side as a row of its own.")
        result = (self._labelled_encoder if is_labelled else self.encoder).encode_document(document)
        if result.dropped or (document.is_prompt and not is_labelled):
            raise UsageError(f"{place} has nothing to score: {result.dropped or 'it has no answer'}. Leave it out.")
        if result.cut and not (training or self.encoder.is_told_to_cut):
            raise UsageError(
                f"{place} is longer than --max-length {self.encoder.max_length}, so only a part of it would be scored. "
                "Raise that, or give the engine --long-chats cut."
            )
        if result.cut:
            logger.warning("%s is cut at %d tokens (max_length).", place, self.encoder.max_length)
        self.stops.update(result.stops)
        return Example.joined(result.examples)

    def _packed(
        self, examples: Examples, objective: Objective, coming: Sequence[Example] = (), *, training: bool = False
    ) -> Packed:
        checked, most_tokens = self._checked(examples, training=training), self.memory_config.micro_batch_tokens
        packed = pack_examples(checked, objective, self.model, self.ranks, most_tokens, coming)
        self.fullest = max(self.fullest, packed.fullest)
        return packed

    def _forward(self, batches: Iterator[Batch]) -> Iterator[tuple[Batch, Outputs]]:
        """Runs in training's determinism mode, which decides the kernels, since it may capture a training graph."""
        with fixed_order(self.options.full_determinism):
            yield from self._pipeline.score(batches) if self._pipeline else ((b, self.model(b)) for b in batches)

    @cached_property
    def _pipeline(self) -> Pipeline | None:
        stages = self.ranks.stages
        return Pipeline(self.model, stages, self.dtype) if stages.size > 1 else None
