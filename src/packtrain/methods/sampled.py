"""The data of methods that sample their examples. The planner gets each completion at its longest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from packtrain.batch import Example
from packtrain.data.formats.documents import Document
from packtrain.data.preparation import Prepared
from packtrain.data.prompts import Prompt, stored_prompts, unless_empty
from packtrain.data.sources import Source, TaskSource, open_sources
from packtrain.data.steps import StepPlan
from packtrain.data.store import ExampleIndex, Store
from packtrain.data.tokenize.encoding import Encoder
from packtrain.data.workload import Sampling, Trees, Workload, blank_group
from packtrain.methods.data import MethodData
from packtrain.methods.evaluation.rows import EvaluatedRows


class SampledData(MethodData):
    """Takes each stored example to be a prompt. The options include `EpisodeOptions`."""

    options: Any
    completions = 1  # of each prompt
    scores_reference = holds_reference = False

    @property
    def sampling(self) -> Sampling:  # type: ignore[override]
        options = self.options
        most = options.kv_cache_mib and round(options.kv_cache_mib * 2**20)
        return Sampling(options.max_sequences, most, self.steps_on_a_batch, self.scores_reference, self.holds_reference)

    def example_at(self, index: ExampleIndex) -> Example:
        store, position = index
        return self._group(int(store.sizes(position)), self.max_length)

    def blank(self, max_length: int) -> Example:
        return self._group(max(max_length - self.options.max_completion_length, 1), max_length)

    def _workload(self, plan: StepPlan) -> Workload:
        longest, prompts = self.options.max_completion_length, super()._workload(plan)
        steps = [[self._group(each.num_tokens, self.max_length) for each in step] for step in prompts.steps]
        trained, evaluated = (
            extent._replace(
                largest=extent.largest and min(extent.largest + longest, self.max_length),
                total=extent.total + rows * self.completions * longest,
            )
            for extent, rows in ((prompts.trained, self.rows_in_a_step or 0), (prompts.evaluated, len(self.evaluation)))
        )
        trees = Trees.covering([prompts.trees, (self.completions - 1, prompts.trained.largest)])
        return Workload(steps, trained, evaluated, self.splits_examples, trees, self.sampling)

    def _group(self, prompt: int, max_length: int) -> Example:
        prompt = min(prompt, max_length - 1)
        return blank_group(prompt, min(prompt + self.options.max_completion_length, max_length), self.completions)


class PromptData(SampledData):
    """Reads only the rows' prompts, and leaves out any answers."""

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self.prompts: dict[Store, list[Prompt]] = {}

    def open(self) -> tuple[list[Source], list[Source]]:
        kind = TaskSource if self.toolbox.has_environments else Source
        return open_sources(self.options, self.options.eval_data, prompts=True, kind=kind)

    def prepare(self, sources: Sequence[Source], encoder: Encoder) -> list[Prepared]:
        found = [stored_prompts(each, encoder, self.options, self._as_played) for each in sources]
        self.prompts |= {prepared.store: prompts for prepared, prompts in found}
        return [prepared for prepared, _ in found]

    def prompts_of(self, rows: EvaluatedRows, encoder: Encoder) -> dict[int, Prompt]:
        prompts = (self.prompts[store][index] for store, index in rows.selection)
        return dict(zip(rows.keys.tolist(), prompts, strict=True))

    def _as_played(self, document: Document) -> Document:
        toolbox = self.toolbox
        if not toolbox.has_environments:  # or else `reset` may give the text
            document = unless_empty(document)
        return document if toolbox.is_empty else toolbox.with_tools(document)


def completion_metrics(lengths: ArrayLike, is_cut: ArrayLike) -> dict[str, float]:
    """Under TRL's names."""
    counts = np.asarray(lengths)
    return {
        "completions/mean_length": float(counts.mean()),
        "completions/min_length": int(counts.min()),
        "completions/max_length": int(counts.max()),
        "completions/clipped_ratio": float(np.asarray(is_cut).mean()),
    }
