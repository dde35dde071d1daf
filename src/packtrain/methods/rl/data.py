"""GRPO's data is prompts. Its examples are sampled, so the planner gets each completion at its longest."""

import math
from collections.abc import Sequence
from functools import cached_property

from packtrain.batch import Example
from packtrain.config.training import DEFAULT_BATCH_SIZE
from packtrain.data.preparation import Prepared
from packtrain.data.prompts import Prompt, stored_prompts
from packtrain.data.sources import Source, open_sources
from packtrain.data.steps import StepPlan
from packtrain.data.store import ExampleIndex, Store
from packtrain.data.tokenize.encoding import Encoder
from packtrain.data.workload import Sampling, Trees, Workload, blank_group
from packtrain.methods.data import MethodData
from packtrain.methods.rl.options import GrpoOptions
from packtrain.models.hf.hub import fetch
from packtrain.models.peft.files import ADAPTER_CONFIG


class PromptData(MethodData):
    options: GrpoOptions

    def __init__(self, options: GrpoOptions) -> None:
        super().__init__(options)
        self.prompts: dict[Store, list[Prompt]] = {}
        self.steps_on_a_batch = options.num_iterations
        self.rows_in_a_step: int = math.ceil((options.batch_size or DEFAULT_BATCH_SIZE) / options.num_generations)
        self.batch_size = self.rows_in_a_step * options.num_generations

    @cached_property
    def holds_reference(self) -> bool:
        """Whether the KL penalty needs a second model. If only a new LoRA is trained, it is turned off instead."""
        options = self.options
        is_plain_lora = options.lora_r is not None and not options.lora_modules_to_save and not options.add_tokens
        return bool(options.beta) and not (is_plain_lora and fetch(options.model, ADAPTER_CONFIG) is None)

    @cached_property
    def sampling(self) -> Sampling:  # type: ignore[override]
        options = self.options
        most = options.kv_cache_mib and round(options.kv_cache_mib * 2**20)
        return Sampling(options.max_sequences, most, options.num_iterations, bool(options.beta), self.holds_reference)

    def open(self) -> tuple[list[Source], list[Source]]:
        return open_sources(self.options, self.options.eval_data, prompts=True)

    def prepare(self, sources: Sequence[Source], encoder: Encoder) -> list[Prepared]:
        found = [stored_prompts(each, encoder, self.options) for each in sources]
        self.prompts |= {prepared.store: prompts for prepared, prompts in found}
        return [prepared for prepared, _ in found]

    def example_at(self, index: ExampleIndex) -> Example:
        store, position = index
        return self._group(int(store.sizes(position)), self.max_length)

    def blank(self, max_length: int) -> Example:
        return self._group(max(max_length - self.options.max_completion_length, 1), max_length)

    def _workload(self, plan: StepPlan) -> Workload:
        options = self.options
        prompts = super()._workload(plan)
        steps = [[self._group(each.num_tokens, self.max_length) for each in step] for step in prompts.steps]
        trained, evaluated = (
            extent._replace(
                largest=extent.largest and min(extent.largest + options.max_completion_length, self.max_length),
                total=extent.total + rows * options.num_generations * options.max_completion_length,
            )
            for extent, rows in ((prompts.trained, self.rows_in_a_step), (prompts.evaluated, len(self.evaluation)))
        )
        trees = Trees(options.num_generations - 1, prompts.trained.largest)
        return Workload(steps, trained, evaluated, True, trees, self.sampling)

    def _group(self, prompt: int, max_length: int) -> Example:
        length = min(prompt + self.options.max_completion_length, max_length)
        return blank_group(prompt, length, self.options.num_generations)
