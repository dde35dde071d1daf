"""The learning-rate schedules, and what each takes in `--lr-scheduler-kwargs`, under transformers' names."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationError, model_validator

from packtrain.config.base import Options


def _whole_or_share(value: float) -> float:
    if value > 1 and value % 1:
        raise ValueError("give a whole number of steps, or a share of the run below 1")
    return value


Steps = Annotated[float, AfterValidator(_whole_or_share)]
Curve = Literal["linear", "cosine", "1-sqrt"]
Schedule = Literal[
    "linear",
    "cosine",
    "cosine_with_min_lr",
    "warmup_stable_decay",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
]


class Cosine(Options):
    num_cycles: float = Field(0.5, gt=0)


class CosineWithMinLr(Cosine):
    min_lr: float | None = Field(None, ge=0)
    min_lr_rate: float | None = Field(None, ge=0, le=1)

    @model_validator(mode="after")
    def _check_floor(self) -> Self:
        if (self.min_lr is None) == (self.min_lr_rate is None):
            raise ValueError("give either min_lr or min_lr_rate, as in '{\"min_lr_rate\": 0.1}'")
        return self


class WarmupStableDecay(Options):
    num_decay_steps: Steps = Field(ge=0)
    num_stable_steps: Steps | None = Field(None, ge=0)
    warmup_type: Curve = "linear"
    decay_type: Curve = "cosine"
    min_lr_ratio: float = Field(0.0, ge=0, le=1)
    num_cycles: float = Field(0.5, gt=0)


class InverseSqrt(Options):
    timescale: int | None = Field(None, ge=1)


_SETTINGS: dict[Schedule, type[Options]] = {
    "cosine": Cosine,
    "cosine_with_min_lr": CosineWithMinLr,
    "warmup_stable_decay": WarmupStableDecay,
    "inverse_sqrt": InverseSqrt,
}


def schedule_settings(schedule: Schedule, kwargs: dict[str, Any] | None) -> Options:
    schema = _SETTINGS.get(schedule, Options)
    try:
        return schema.model_validate(kwargs or {})
    except ValidationError as error:
        problem = error.errors()[-1]  # a misspelt key comes after the missing one that it explains
    name = problem["loc"][0] if problem["loc"] else None
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "missing":
        reason = f"give {name}, as in '{{\"{name}\": 100}}'"
    elif problem["type"] == "extra_forbidden":
        reason = f"it has no {name!r}, and takes {', '.join(schema.model_fields) or 'none'}"
    elif name:
        reason = f"for {name}, {reason[0].lower()}{reason[1:]}"
    raise ValueError(f"the {schedule} schedule needs other --lr-scheduler-kwargs: {reason}")
