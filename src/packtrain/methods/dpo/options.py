"""The options of `dpo`. Imports no torch."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from packtrain.config.base import Name, Options, comma_separated, flag
from packtrain.config.training import TrainingOptions
from packtrain.methods.dpo.losses import LOSSES


class PreferenceOptions(Options):
    """preference loss"""

    loss_type: Annotated[list[Literal[*LOSSES]], BeforeValidator(comma_separated)] = Field(  # type: ignore[valid-type]
        ["sigmoid"], min_length=1, description=f"any of {', '.join(LOSSES)}; several add up, as in sigmoid,sft"
    )
    loss_weights: Annotated[list[Annotated[float, Field(ge=0)]], BeforeValidator(comma_separated)] = []
    """a weight for each loss in --loss-type (default: all 1)"""
    beta: float = Field(0.1, gt=0)
    """scales the implicit rewards; a higher value keeps the model nearer the reference"""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """the fraction of pairs assumed to be mislabelled, for sigmoid, robust and simpo"""
    simpo_gamma: float = 0.5
    """simpo's target margin"""
    desirable_weight: float = Field(1.0, ge=0)
    """kto's weight for rows labelled true"""
    undesirable_weight: float = Field(1.0, ge=0)
    """kto's weight for rows labelled false"""
    ref_model: Name | None = None
    """the reference model, which must have the same tokenizer (default: the starting model)"""

    @model_validator(mode="after")
    def _check_losses(self) -> Self:
        if self.is_unpaired and len(self.loss_type) > 1:
            raise ValueError("kto takes labelled rows and the other losses take pairs; give --loss-type kto alone")
        if self.loss_weights and len(self.loss_weights) != len(self.loss_type):
            raise ValueError("give --loss-weights one weight for each loss in --loss-type")
        if self.loss_weights and not any(self.loss_weights):
            raise ValueError("--loss-weights are all 0, which would train nothing; raise one")
        for key, field in PreferenceOptions.model_fields.items():
            users = {name for name, loss in LOSSES.items() if key in loss.uses}
            if users and users.isdisjoint(self.loss_type) and getattr(self, key) != field.default:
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
        return any("ref_model" in LOSSES[name].uses for name in self.loss_type)


class DpoOptions(TrainingOptions, PreferenceOptions):
    common = (*TrainingOptions.common, "loss_type", "beta")

    learning_rate: float = Field(1e-6, ge=0)
    """AdamW's peak learning rate"""

    @model_validator(mode="before")
    @classmethod
    def _without_dropout(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Turns off even a stored adapter's dropout: the reference has none, so noise would read as a preference."""
        return {"lora_dropout": 0.0} | values

    @model_validator(mode="after")
    def _check_scored(self) -> Self:
        if self.train_on == "all":
            raise ValueError("a preference is between answers, so --train-on cannot be all; leave it out")
        return self
