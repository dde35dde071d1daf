"""The options of `distill`. Imports no torch."""

from typing import Self

from pydantic import Field, model_validator

from packtrain.config.base import MayChange, Name, Options
from packtrain.config.training import TrainingOptions
from packtrain.methods.episodes.options import EpisodeOptions


class TeacherOptions(Options):
    """distillation"""

    teacher_model: MayChange[Name]  # a resumed run compares its weights instead
    """the model to learn from, with the student's vocabulary: a folder or a Hugging Face name"""
    teacher_load_in_4bit: bool | None = None
    """keep the teacher's linear layers in 4 bits (default: as a stored adapter was trained)"""
    teacher_fp8: bool = False
    """keep the teacher's linear layers in FP8"""
    beta: float = Field(1.0, ge=0, le=1)
    """0 is the forward KL, KL(teacher || student), and 1 the reverse KL. Between them lie the generalised
    Jensen-Shannon divergences"""
    lmbda: float = Field(1.0, ge=0, le=1)
    """the share of the steps that train on the student's own samples. The others train on the data's answers"""


class DistillOptions(TrainingOptions, TeacherOptions, EpisodeOptions):
    common = (*TrainingOptions.common, "teacher_model", "lmbda", "beta")
    without = ("tensor_parallel", "pipeline_parallel")
    plan_note = "Every sampled completion is taken to be as long as it may be."

    learning_rate: float = Field(1e-6, ge=0)
    """AdamW's peak learning rate"""
    temperature: float = Field(1.0, gt=0, le=100)
    """divides both models' logits, in sampling and in the loss"""

    @model_validator(mode="after")
    def _check_fit(self) -> Self:
        if self.lmbda and self.shards_weights:
            raise ValueError(
                "each GPU samples with the whole student; give --sharding zero2 or replicated, or --lmbda 0"
            )
        if self.lmbda and self.batch_tokens:
            raise ValueError("a sample's length is not known ahead; give --batch-size instead of --batch-tokens")
        if 0 < self.lmbda < 1 and self.train_on == "all":
            raise ValueError("with --train-on all no prompt is left to sample from; leave it out, or give --lmbda 0")
        if self.has_tools_or_environment and self.lmbda != 1:
            raise ValueError("tools and environments need --lmbda 1, so that every step samples")
        if self.teacher_fp8 and self.teacher_load_in_4bit:
            raise ValueError("give only one of --teacher-fp8 and --teacher-load-in-4bit")
        return self

    def is_on_policy(self, step: int | None) -> bool:
        """Spreads the steps on samples evenly. An evaluation (None) uses the data's answers if any step does."""
        return self.lmbda == 1 if step is None else int(step * self.lmbda) > int((step - 1) * self.lmbda)
