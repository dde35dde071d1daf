"""The options of `eval`. Imports no torch."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from packtrain.config.base import Name, Options, SeedOptions, listed
from packtrain.config.commands import PolicyOptions
from packtrain.config.data import DataOptions, TrustOptions
from packtrain.config.sampling import CacheOptions, SamplingOptions
from packtrain.methods.distill.options import TeacherOptions
from packtrain.methods.dpo.options import PreferenceOptions
from packtrain.methods.episodes.options import ToolOptions
from packtrain.methods.reward.options import RewardLossOptions
from packtrain.methods.rl.options import RewardOptions


class ComparedOptions(Options):
    """model and data"""

    model: Annotated[list[Name], BeforeValidator(listed), Field(min_length=1)]
    """Hugging Face names, or folders of models, adapters, runs or checkpoints; each is compared with the first"""
    eval_fraction: float = Field(0.0, ge=0, lt=1)
    """evaluate only the rows that training holds out of --data with this option; 0 evaluates all"""


class ReplyOptions(SamplingOptions):
    """sampling"""

    temperature: float = Field(0.0, ge=0, le=100)
    """divides the logits; 0 is greedy, as in training's evaluations"""
    max_new_tokens: int = Field(512, ge=1)
    """the most tokens in a reply"""
    num_completions_to_log: int = Field(0, ge=0)
    """how many replies to add to each model's result"""


class EvalCommandOptions(
    ComparedOptions,
    DataOptions,
    TrustOptions,
    RewardOptions,
    ReplyOptions,
    SeedOptions,
    ToolOptions,
    PreferenceOptions,
    RewardLossOptions,
    TeacherOptions,
    PolicyOptions,
    CacheOptions,
):
    common = ("model", "data", "eval_fraction", "reward", "max_new_tokens", "max_length")
    without = ("data_weights", "scale_rewards")

    teacher_model: Name | None = None  # type: ignore[assignment]
    """gives distill's divergence from this model as the loss"""
    beta: float = Field(0.1, ge=0)
    """as in dpo. With --teacher-model it is as in distill, and 1 unless it is given"""

    @property
    def has_rewards(self) -> bool:
        return bool(self.reward or self.environment_factory)

    @model_validator(mode="after")
    def _check_rewards(self) -> Self:
        if self.reward_weights and len(self.reward_weights) != len(self.reward):
            raise ValueError("give --reward-weights one weight for each --reward")
        is_sampled = self.teacher_model is not None and self.lmbda == 1
        if (self.tools or self.num_completions_to_log) and not (self.has_rewards or is_sampled):
            raise ValueError("replies are generated only for a reward; add --reward")
        return self

    @model_validator(mode="after")
    def _check_teacher(self) -> Self:
        if self.teacher_model is None:
            if not self.beta or self.model_fields_set & (TeacherOptions.model_fields.keys() - {"beta"}):
                raise ValueError("--lmbda, a --beta of 0 and the teacher's rounding need --teacher-model; add that")
        elif self.beta > 1:
            raise ValueError("with --teacher-model, --beta lies from 0 to 1; lower it")
        elif self.lmbda != 1 and self.has_tools_or_environment:
            raise ValueError("tools and environments need --lmbda 1")
        return self
