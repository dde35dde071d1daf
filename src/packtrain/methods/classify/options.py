"""The options of `classify`. Imports no torch."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from packtrain.config.base import IMAGE_OPTIONS, Options, comma_separated
from packtrain.config.training import REPLY_OPTIONS, TrainingOptions


def _distinct(names: list[str]) -> list[str]:
    names = [name.strip() for name in names]
    if len(set(names)) < len(names) or not all(names):
        raise ValueError("give each class once, and none that is blank")
    return names


class ClassOptions(Options):
    """classes"""

    problem_type: Literal["single_label_classification", "multi_label_classification", "regression"] | None = None
    """what the labels mean (default: as a classifier's config says; else lists are multi-label, and fractions are
    regression)"""
    class_names: Annotated[list[str], BeforeValidator(comma_separated), AfterValidator(_distinct)] = []
    """the classes in order; labels may then also be their numbers, from 0 (default: a classifier's own; else the
    data's labels, sorted)"""


class ClassifyOptions(TrainingOptions, ClassOptions):
    common = (*TrainingOptions.common, "problem_type")
    without = ("train_on", "share_weights", "tensor_parallel", "pipeline_parallel", *REPLY_OPTIONS, *IMAGE_OPTIONS)

    long_chats: Literal["cut", "drop"] = "cut"
    """whether to truncate or drop a text or a chat that is longer than --max-length"""
    max_length: int | None = Field(None, ge=2)
    """the most tokens in a text, two texts or a chat (default: the model's context)"""
