"""The options of `reward`. Imports no torch."""

from pydantic import Field

from packtrain.config.base import IMAGE_OPTIONS, Options
from packtrain.config.training import REPLY_OPTIONS, TrainingOptions


class RewardLossOptions(Options):
    """reward loss"""

    center_rewards_coefficient: float = Field(0.0, ge=0)
    """the weight of a penalty on the squared sum of a pair's scores, which keeps scores around 0; 0.01 is usual"""


class RewardModelOptions(TrainingOptions, RewardLossOptions):
    without = (
        *("train_on", "long_chats", "share_weights", "tensor_parallel", "pipeline_parallel"),
        *REPLY_OPTIONS,
        *IMAGE_OPTIONS,
    )

    learning_rate: float = Field(1e-4, ge=0)
    """AdamW's peak learning rate"""
    max_length: int | None = Field(None, ge=2)
    """the most tokens in a side of a pair; a longer pair is dropped (default: the model's context)"""
