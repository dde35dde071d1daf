"""How a method's data becomes steps, and what those ask of the GPU. Training and `plan` both go through this."""

from collections.abc import Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np

from packtrain.batch import Example
from packtrain.config.base import is_reward_model
from packtrain.config.parsing import narrowed
from packtrain.config.training import DEFAULT_BATCH_SIZE, TrainingOptions
from packtrain.data.corpus import HELD_OUT_SEED, Corpus, Selection, prepare_all
from packtrain.data.preparation import Labels, Prepared
from packtrain.data.prompts import Prompt, prompts_at
from packtrain.data.sources import Source, open_sources
from packtrain.data.steps import StepPlan
from packtrain.data.store import ExampleIndex
from packtrain.data.tokenize.encoding import Encoder
from packtrain.data.workload import ImageLoad, Sampling, Workload, blank_example
from packtrain.distributed.mesh import MeshShape
from packtrain.engine.policy import Policy
from packtrain.engine.second_model import frozen_options, spec_of
from packtrain.methods.counting import as_computed, counted_and_logged, unshared_workload
from packtrain.methods.episodes.options import ToolOptions
from packtrain.methods.episodes.toolbox import Toolbox
from packtrain.methods.evaluation.rows import EvaluatedRows, row_keys
from packtrain.methods.rl.options import reply_options
from packtrain.methods.rl.rewards.model import check_reward_model
from packtrain.models.hf.spec import ModelSpec
from packtrain.models.kinds import Kind
from packtrain.planner.task import FrozenTask

Spec = TypeVar("Spec", bound=ModelSpec)

_MOST_BLANK_ROWS = 256  # of a step, for each rank; the time of more is scaled up


class MethodData:
    """Reads rows that have answers, as for SFT. A method that takes other rows overrides what differs."""

    kinds: tuple[Kind, ...] = ("causal",)  # of the models that the method can start from
    splits_examples = True  # as the method's objective does
    labels: Labels = "drop false"  # what happens to rows that are labelled true or false
    reference_model: str | None = None  # another model that scores the data before training
    has_reference_pass = False  # whether any model does
    steps_on_a_batch = 1
    sampling: Sampling | None = None  # for the planner, if the examples are sampled

    def __init__(self, options: TrainingOptions) -> None:
        self.options = options
        # The resolved --batch-size, which is None if steps are sized by tokens.
        self.batch_size = None if options.batch_tokens else options.batch_size or DEFAULT_BATCH_SIZE
        self.rows_in_a_step = self.batch_size

    @cached_property
    def toolbox(self) -> Toolbox:
        """It loads all of the user's code, and is empty unless the method has tools."""
        return Toolbox(narrowed(self.options, ToolOptions))

    def open(self) -> tuple[list[Source], list[Source]]:
        """Returns the sources to train on, and those to evaluate on."""
        sources, evaluated = open_sources(self.options, self.options.eval_data, rereads=bool(self.options.eval_reward))
        for source in sources:
            self.check_format(source)
        return sources, evaluated

    def check_format(self, source: Source) -> None:
        source.require("sft", "answers")

    def model_to_train(self, model: Spec) -> Spec:
        """What is loaded in place of the model as it is stored. It runs after `open`, if there is data."""
        return model

    def check_model(self, policy: Policy) -> None:
        """Runs once the model is open, before any data is tokenised."""

    def frozen_models(self, trained: ModelSpec, mesh: MeshShape) -> tuple[FrozenTask, ...]:
        """For the planner, the other models that the run holds."""
        return self._reward_models(self.options.eval_reward)

    def _reward_models(self, rewards: Sequence[object]) -> tuple[FrozenTask, ...]:
        options = frozen_options(self.options)
        specs = [spec_of(str(name), options) for name in filter(is_reward_model, rewards)]
        for spec in specs:
            check_reward_model(spec)
        return tuple(FrozenTask.of("reward model", spec, options) for spec in specs)

    def prepare(self, sources: Sequence[Source], encoder: Encoder) -> list[Prepared]:
        """Tokenises the sources into stores, or finds those in the cache."""
        return prepare_all(sources, encoder, self.options, labels=self.labels)

    def load(
        self,
        sources: list[Source],
        eval_sources: list[Source],
        encoder: Encoder,
        shares_up_to: int,
        held_out_seed: int = HELD_OUT_SEED,
    ) -> None:
        """Tokenises and mixes what `open` returned, for a model that shares prefixes up to that sequence length."""
        self.max_length = encoder.max_length
        self._longest_sequence = encoder.limit_after(encoder.max_length)
        self.shares_up_to = shares_up_to
        self.tokenised = self.prepare(sources, encoder)  # counted with every prefix shared
        self.trained = counted_and_logged(self.tokenised, shares_up_to)
        options = self.options
        self.corpus = Corpus(self.trained, options.seed, options.data_weights, options.eval_fraction, held_out_seed)
        evaluated = counted_and_logged(self.prepare(eval_sources, encoder), shares_up_to)
        self.evaluation = self.corpus.held_out or Selection.of_all(each.store for each in evaluated)
        self.prepared = [*self.trained, *evaluated]
        self._sources = [*sources, *eval_sources]

    @property
    def evaluated_rows(self) -> EvaluatedRows:
        return EvaluatedRows.of(self.evaluation, list(zip(self._sources, self.prepared, strict=True)))

    def prompts_of(self, rows: EvaluatedRows, encoder: Encoder) -> dict[int, Prompt]:
        """The rows' prompts, by their keys. The stores have only tokens, so the sources are read again."""
        found: dict[int, Prompt] = {}
        for number, part in enumerate(rows.parts):
            wanted = np.unique(part.rows)
            prompts = prompts_at(part.source, wanted.tolist(), encoder, self.options)
            found |= zip(row_keys(number, wanted).tolist(), prompts, strict=True)
        return found

    def steps(self, total: int | None = None) -> StepPlan:
        """`total` replaces the run's length in the options."""
        sizes = {"max_steps": total or self.options.max_steps, "batch_size": self.rows_in_a_step}
        return StepPlan(self.corpus, self.options.model_copy(update=sizes), self.steps_on_a_batch)

    def example_at(self, index: ExampleIndex) -> Example:
        """What is trained on for that stored example, or the largest that it could be."""
        store, position = index
        return store[position]

    def workload(self, plan: StepPlan) -> Workload:
        longest = max(each.summary["longest"] for each in self.prepared)
        workload = self._with_replies(self._workload(plan), self.evaluation.most_tokens()[0], self.max_length)
        return unshared_workload(workload, self.shares_up_to, longest)._replace(images=self.images)

    @property
    def images(self) -> ImageLoad | None:
        return ImageLoad.of([each.summary for each in self.prepared])

    def blank(self, max_length: int) -> Example:
        """The largest example that a row could make, for planning without data."""
        return blank_example(max_length)

    def blank_workload(self, max_length: int, shares_up_to: int) -> tuple[Workload, float]:
        """The workload if every row is `blank`, and how many times larger a real step is than its sampled one."""
        example = self.blank(max_length)
        batch_tokens = self.options.batch_tokens or 0
        rows = self.rows_in_a_step or max(batch_tokens // example.num_tokens, 1)
        sampled_rows = min(rows, _MOST_BLANK_ROWS * self.options.nproc)
        workload = Workload.of_steps([[example] * sampled_rows], per_token=self.splits_examples)
        # Real rows may be shorter, and may share a prefix.
        trained = workload.trained._replace(smallest=0, total=max(rows * example.num_tokens, batch_tokens))
        trees = workload.trees._replace(forks=len(example.segments) - 1)
        workload = workload._replace(trained=trained, trees=trees, sampling=self.sampling)
        workload = self._with_replies(workload, max_length, max_length)
        longest = as_computed(example, shares_up_to).num_tokens
        return unshared_workload(workload, shares_up_to, longest), rows / sampled_rows

    def _with_replies(self, workload: Workload, longest_prompt: int, max_length: int) -> Workload:
        if not self.options.eval_reward:
            return workload
        new_tokens = reply_options(self.options).max_completion_length
        return workload._replace(longest_reply=min(longest_prompt + new_tokens, max_length))

    def _workload(self, plan: StepPlan) -> Workload:
        """With every common prefix shared."""
        return Workload.of_run(plan, self.evaluation, self._longest_sequence, per_token=self.splits_examples)
