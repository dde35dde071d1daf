"""Options of preference training."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from packtrain.config.base import Name, Options, comma_separated, flag
from packtrain.config.training import TrainingOptions

LossType = Literal["sigmoid", "hinge", "ipo", "robust", "apo_zero", "apo_down", "simpo", "orpo", "sft", "kto"]
_REFERENCE_FREE = {"simpo", "orpo", "sft"}
_USED_BY = {
    "beta": set(get_args(LossType)) - {"sft"},
    "label_smoothing": {"sigmoid", "robust", "simpo"},
    "simpo_gamma": {"simpo"},
    "desirable_weight": {"kto"},
    "undesirable_weight": {"kto"},
    "ref_model": set(get_args(LossType)) - _REFERENCE_FREE,
}


class PreferenceOptions(Options):
    """preference loss"""

    loss_type: Annotated[list[LossType], BeforeValidator(comma_separated), Field(min_length=1)] = ["sigmoid"]
    """sigmoid, hinge, ipo, robust, apo_zero, apo_down, simpo, orpo, sft or kto; several add up, as in sigmoid,sft"""
    loss_weights: Annotated[list[Annotated[float, Field(ge=0)]], BeforeValidator(comma_separated)] = []
    """one for each loss (default: all 1)"""
    beta: float = Field(0.1, gt=0)
    """the scale of the rewards; a higher one keeps the model nearer the reference"""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """the share of pairs believed to be the wrong way round, for sigmoid, robust and simpo"""
    simpo_gamma: float = 0.5
    """simpo's target margin"""
    desirable_weight: float = Field(1.0, ge=0)
    """kto's weight for rows labelled true"""
    undesirable_weight: float = Field(1.0, ge=0)
    """kto's weight for rows labelled false"""
    ref_model: Name | None = None
    """the reference, with the same tokenizer (default: the model as it starts)"""

    @model_validator(mode="after")
    def _check_losses(self) -> Self:
        if self.is_unpaired and len(self.loss_type) > 1:
            raise ValueError("kto takes labelled rows and the other losses take pairs; give --loss-type kto alone")
        if self.loss_weights and len(self.loss_weights) != len(self.loss_type):
            raise ValueError("give --loss-weights one weight for each loss in --loss-type")
        if self.loss_weights and not any(self.loss_weights):
            raise ValueError("--loss-weights are all 0, which would train nothing; raise one")
        for key, users in _USED_BY.items():
            if getattr(self, key) != PreferenceOptions.model_fields[key].default and users.isdisjoint(self.loss_type):
                raise ValueError(f"{flag(key)} has no effect on --loss-type {','.join(self.loss_type)}; leave it out")
        return self

    @property
    def weighted_losses(self) -> list[tuple[str, float]]:
        return list(zip(self.loss_type, self.loss_weights or [1.0] * len(self.loss_type), strict=True))

    @property
    def is_unpaired(self) -> bool:
        return "kto" in self.loss_type

    @property
    def needs_reference(self) -> bool:
        return not _REFERENCE_FREE.issuperset(self.loss_type)


class DpoOptions(TrainingOptions, PreferenceOptions):
    common = (*TrainingOptions.common, "loss_type", "beta")

    learning_rate: float = Field(1e-6, ge=0)
    """AdamW's highest learning rate"""

    @model_validator(mode="before")
    @classmethod
    def _without_dropout(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Not even a stored adapter's: the reference has none, so it would read as a preference."""
        return {"lora_dropout": 0.0} | values

    @model_validator(mode="after")
    def _check_scored(self) -> Self:
        if self.train_on == "all":
            raise ValueError("a preference is between answers, so --train-on cannot be all; leave it out")
        return self
