"""Distillation on the student's own samples, on the data's answers, or on both in turn."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from packtrain.batch import Example, Scored
from packtrain.config.parsing import narrowed
from packtrain.config.sampling import RequestOptions
from packtrain.data.store import ExampleIndex
from packtrain.engine.objective import CROSS_ENTROPY, Objective
from packtrain.inference.sampler import Sampler
from packtrain.inference.sequence import seed_from
from packtrain.methods.distill.data import Answers, AnswersAndPrompts, Prompts
from packtrain.methods.distill.options import DistillOptions
from packtrain.methods.distill.teacher import TeacherPass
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
        options, source = self.options, cast(Answers, training.data).teacher_source
        with training.ranks.together():
            check_unchanged(self.run, "teacher", source, source.adapter)
            self._teacher = TeacherPass(source, self.engine, options)
        # Of an unfinished run, the checkpoint that was chosen is recorded.
        training.options = options.model_copy(update={"teacher_model": source.name})
        self._objective = divergence_objective(self._teacher, options.temperature)
        self.can_prefetch = not options.lmbda
        self._sampled: dict[int, LossBatch] = {}  # by its step, which may be repeated
        if options.lmbda:
            self._sampler = Sampler(self.engine, parsed=options)
            self._request = narrowed(options, RequestOptions, max_new_tokens=options.max_completion_length)

    def loss_batch(self, indices: Iterable[ExampleIndex], step: int | None) -> LossBatch:
        stored = (store[index] for store, index in indices)
        if not self.options.is_on_policy(step):
            return LossBatch(map(self._teacher.fitted, stored), self._objective)
        if step is None:
            return self._sample(list(map(self._prompt_of, stored)), 0)
        if step not in self._sampled:
            self._sampled = {step: self._sample(list(map(self._prompt_of, stored)), step)}
        return self._sampled[step]

    def _prompt_of(self, example: Example) -> NDArray[np.int32]:
        """If answers are stored too, all before the last stretch of scored tokens."""
        tokens, weights = example.sequences[-1]
        if self.options.lmbda == 1:
            return tokens
        return tokens[: np.flatnonzero((weights[1:] != 0) & (weights[:-1] == 0))[-1] + 1]

    def _sample(self, prompts: Sequence[NDArray[np.int32]], step: int) -> LossBatch:
        """Each rank samples a share of the prompts, and all get the result."""
        ranks = self.engine.ranks
        own = ranks.share_of(len(prompts))
        seeds = [seed_from(self.options.seed, "step", step, at) for at in range(len(prompts))]
        with ranks.together():
            share = self._sampler.generate(
                [each.tolist() for each in prompts[own]], seed=seeds[own], parsed=self._request
            )
        pairs = list(zip(prompts, chain(*ranks.gather(share)), strict=True))
        examples = [
            Example.of(([*prompt, *each.token_ids], [0] * len(prompt) + [1] * len(each.token_ids)))
            for prompt, each in pairs
        ]
        decode = self.engine.pretrained.tokenizer.decode
        shown = [
            {"prompt": decode(prompt), "completion": each.text, "finish_reason": each.finish_reason}
            for prompt, each in pairs[: self.options.num_completions_to_log]
        ]
        lengths = [len(each.token_ids) for _, each in pairs]
        metrics = completion_metrics(lengths, [each.finish_reason != "stop" for _, each in pairs])
        return LossBatch(examples, self._objective, metrics, shown)


def divergence_objective(teacher: TeacherPass, temperature: float) -> Objective:
    """The mean divergence over the scored tokens, under their weights."""

    def loss(divergences: Tensor, scored: Scored) -> Tensor:
        return (divergences * scored.weights).sum()

    return replace(CROSS_ENTROPY, loss=loss, temperature=temperature, with_teacher=teacher)
