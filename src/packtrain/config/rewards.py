"""What all options that name rewards have in common."""

from typing import Annotated

from pydantic import BeforeValidator, Field, WrapValidator

from packtrain.config.base import Code, MayChange, Options, listed, one_message

REWARD_FORMS = (
    "file.py:function, module:function, a reward model, exact_match[:COLUMN], tool_call[:COLUMN], number[:COLUMN] or "
    "regex:PATTERN"
)

_Reward = Annotated[Code, WrapValidator(one_message(f"give {REWARD_FORMS}, or in Python the function itself"))]
RewardList = Annotated[list[_Reward], BeforeValidator(listed)]


class RewardCallOptions(Options):
    """rewards"""

    reward_timeout: MayChange[float] = Field(600.0, gt=0, le=1e6)
    """seconds for one call of a reward function, which scores a whole batch"""
    reward_retries: MayChange[int] = Field(3, ge=0, le=10)
    """how often a reward that raises or runs out of time is tried again, after 1, 2, 4... seconds"""
