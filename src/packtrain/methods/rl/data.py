"""GRPO's data is prompts, each of which becomes a group of completions."""

import math
from functools import cached_property

from packtrain.config.base import is_reward_model
from packtrain.config.training import DEFAULT_BATCH_SIZE
from packtrain.data.sources import Source, TaskSource, open_sources
from packtrain.distributed.mesh import MeshShape
from packtrain.engine.model_choice import open_model
from packtrain.engine.policy import Policy
from packtrain.engine.second_model import frozen_options
from packtrain.errors import UsageError
from packtrain.methods.rl.options import GrpoOptions
from packtrain.methods.rl.rewards.model import check_reward_model
from packtrain.methods.sampled import PromptData
from packtrain.models.hf.hub import fetch
from packtrain.models.hf.spec import ModelSpec
from packtrain.models.peft.files import ADAPTER_CONFIG
from packtrain.planner.task import FrozenTask


class GroupData(PromptData):
    options: GrpoOptions

    def __init__(self, options: GrpoOptions) -> None:
        super().__init__(options)
        self.completions, self.steps_on_a_batch = options.num_generations, options.num_iterations
        self.scores_reference = bool(options.beta)
        self.rows_in_a_step: int = math.ceil((options.batch_size or DEFAULT_BATCH_SIZE) / options.num_generations)
        self.batch_size = self.rows_in_a_step * options.num_generations

    def open(self) -> tuple[list[Source], list[Source]]:
        """Without data, every step has the same empty prompts, which `reset` fills."""
        options = self.options
        if options.data is not None:
            return super().open()
        if list(options.factories) != [None]:
            raise UsageError("--data is required, unless one unnamed --environment-factory writes the prompts.")
        if options.max_steps < 0:
            raise UsageError("Without --data there are no epochs. Give --max-steps.")
        if options.eval_fraction:
            raise UsageError("Without --data there are no rows to hold out. Give --eval-data for --eval-fraction.")
        rows = [{"prompt": [{"role": "user", "content": ""}]}] * self.rows_in_a_step
        return open_sources(options.model_copy(update={"data": rows}), options.eval_data, prompts=True, kind=TaskSource)

    def check_model(self, policy: Policy) -> None:
        names = filter(is_reward_model, self.options.reward)
        self.reward_sources = [open_model(str(name), frozen_options(self.options)) for name in names]
        for source in self.reward_sources:
            check_reward_model(source)

    def frozen_models(self, trained: ModelSpec, mesh: MeshShape) -> tuple[FrozenTask, ...]:
        return *self._reward_models(self.options.reward), *super().frozen_models(trained, mesh)

    @cached_property
    def holds_reference(self) -> bool:  # type: ignore[override]
        """Whether the KL penalty needs a second model. If only a new LoRA is trained, it is turned off instead."""
        options = self.options
        is_plain_lora = options.lora_r is not None and not options.lora_modules_to_save and not options.add_tokens
        is_plain_lora &= options.vision_tower != "full"
        return bool(options.beta) and not (is_plain_lora and fetch(options.model, ADAPTER_CONFIG) is None)
