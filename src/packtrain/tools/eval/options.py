"""The options of `eval`. Imports no torch."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from packtrain.config.base import Name, Options, SeedOptions, listed
from packtrain.config.commands import PolicyOptions
from packtrain.config.data import DataOptions, TrustOptions
from packtrain.config.sampling import CacheOptions, SamplingOptions
from packtrain.methods.dpo.options import PreferenceOptions
from packtrain.methods.episodes.options import ToolOptions
from packtrain.methods.reward.options import RewardLossOptions
from packtrain.methods.rl.options import RewardOptions


class ComparedOptions(Options):
    """model and data"""

    model: Annotated[list[Name], BeforeValidator(listed), Field(min_length=1)]
    """Hugging Face names, or folders of models, adapters, runs or checkpoints; each is compared with the first"""
    eval_fraction: float = Field(0.0, ge=0, lt=1)
    """evaluate only the rows that training holds out of --data with this option (default: all rows)"""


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
    PolicyOptions,
    CacheOptions,
):
    common = ("model", "data", "eval_fraction", "reward", "max_new_tokens", "max_length")
    without = ("data_weights", "scale_rewards")

    @property
    def has_rewards(self) -> bool:
        return bool(self.reward or self.environment_factory)

    @model_validator(mode="after")
    def _check_rewards(self) -> Self:
        if self.reward_weights and len(self.reward_weights) != len(self.reward):
            raise ValueError("give --reward-weights one weight for each --reward")
        if (self.tools or self.num_completions_to_log) and not self.has_rewards:
            raise ValueError("replies are generated only for a reward; add --reward")
        return self
