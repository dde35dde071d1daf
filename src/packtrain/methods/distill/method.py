"""Distillation on the student's own samples, on the data's answers, or on both in turn."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import cast

import numpy as np
from torch import Tensor

from packtrain.batch import Example, Scored
from packtrain.data.prompts import Prompt
from packtrain.data.store import ExampleIndex
from packtrain.engine.objective import CROSS_ENTROPY, Objective
from packtrain.engine.policy import Policy
from packtrain.engine.second_model import check_same_images
from packtrain.engine.shortage import as_shortage
from packtrain.inference.sequence import seed_from
from packtrain.methods.distill.data import Answers, AnswersAndPrompts, Prompts
from packtrain.methods.distill.options import DistillOptions
from packtrain.methods.distill.teacher import TeacherPass
from packtrain.methods.episodes.episode import episode_metrics, sequences_of
from packtrain.methods.episodes.runner import EpisodeRunner
from packtrain.methods.sampled import completion_metrics
from packtrain.methods.training import Training, TrainingMethod
from packtrain.trainer.method import LossBatch
from packtrain.trainer.run_dir.resume import check_unchanged


class Distill(TrainingMethod):
    options: DistillOptions

    @classmethod
    def data_for(cls, options: DistillOptions) -> Answers:
        return {0.0: Answers, 1.0: Prompts}.get(options.lmbda, AnswersAndPrompts)(options)

    def __init__(self, training: Training[DistillOptions]) -> None:
        super().__init__(training)
        data = cast(Answers, training.data)
        source = data.teacher_source
        with training.ranks.together():
            check_unchanged(self.run, "teacher", source, source.adapter)
        self._batches = TaughtBatches(self.engine, data, self.options)
        # Of an unfinished run, the checkpoint that was chosen is recorded.
        training.options = self.options.model_copy(update={"teacher_model": source.name})
        self.can_prefetch = not self.options.lmbda

    def loss_batch(self, indices: Iterable[ExampleIndex], step: int | None) -> LossBatch:
        return self._batches(indices, step)


class TaughtBatches:
    """Loads the teacher, and makes the loss batches of a run or of `packtrain eval`."""

    def __init__(self, student: Policy, data: Answers, options: DistillOptions) -> None:
        self._student = student
        self._options = options
        if data.images:
            check_same_images(student, data.teacher_source, "--teacher-model")
        with student.ranks.together():
            self._teacher = TeacherPass(data.teacher_source, student, options)
        self._objective = divergence_objective(self._teacher, options.temperature)
        self._sampled: dict[int, LossBatch] = {}  # by its step, which may be repeated
        self._data = cast(Prompts, data)
        if options.lmbda:
            self._runner = EpisodeRunner(student, data.toolbox, options, size=1, rows=data.rows_in_a_step or 1)
        if options.lmbda == 1:
            with student.ranks.together():
                self._runner.check([each for some in self._data.prompts.values() for each in some])

    def __call__(self, indices: Iterable[ExampleIndex], step: int | None = None) -> LossBatch:
        if not self._options.is_on_policy(step):
            return LossBatch((self._teacher.fitted(store[index]) for store, index in indices), self._objective)
        if step is None:
            return self._sample(list(map(self._prompt_at, indices)), 0)
        if step not in self._sampled:
            self._sampled = {step: self._sample(list(map(self._prompt_at, indices)), step)}
        return self._sampled[step]

    def _prompt_at(self, index: ExampleIndex) -> Prompt:
        """If answers are stored too, all before the last stretch of scored tokens."""
        store, position = index
        if self._options.lmbda == 1:
            return self._data.prompts[store][position]
        last = store[position].sequences[-1]
        end = np.flatnonzero((last.weights[1:] != 0) & (last.weights[:-1] == 0))[-1] + 1
        return Prompt(last.tokens[:end], "", {}, "", images=tuple(each for each in last.images if each.stop <= end))

    def _sample(self, prompts: Sequence[Prompt], step: int) -> LossBatch:
        """Each rank plays a share of the prompts, and all get the result."""
        ranks = self._student.ranks
        own = ranks.share_of(len(prompts))
        seeds = [seed_from(self._options.seed, "step", step, at) for at in range(len(prompts))]
        with ranks.together(), as_shortage(ranks):
            share = [play.episode for plays in self._runner.play(prompts[own], seeds[own]) for play in plays]
        episodes = [*chain(*ranks.gather(share))]
        self._runner.report_errors(episodes)
        pairs = list(zip(prompts, episodes, strict=True))
        examples = [self._teacher.fitted(Example.of(*sequences_of(each.turns, row))) for row, each in pairs]
        decode = self._student.pretrained.tokenizer.decode
        has_tools = self._options.has_tools_or_environment
        shown = [
            {"prompt": each.prompt if has_tools else decode(row.tokens), "completion": each.reply.text, **each.shown()}
            for row, each in pairs[: self._options.num_completions_to_log]
        ]
        is_cut = [each.finish_reason == "length" for each in episodes]
        metrics = completion_metrics([each.length for each in episodes], is_cut)
        return LossBatch(examples, self._objective, metrics | (episode_metrics(episodes) if has_tools else {}), shown)


def divergence_objective(teacher: TeacherPass, temperature: float) -> Objective:
    """The mean divergence over the scored tokens, under their weights."""

    def loss(divergences: Tensor, scored: Scored) -> Tensor:
        return (divergences * scored.weights).sum()

    return replace(CROSS_ENTROPY, loss=loss, temperature=temperature, with_teacher=teacher)
