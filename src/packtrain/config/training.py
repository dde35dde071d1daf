"""Options of a whole run."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from packtrain.config.base import ANY_ORDER, JsonObject, MayChange, Name, Options, comma_separated, flag
from packtrain.config.data import Data, DataOptions, ModelOptions
from packtrain.config.engine import EngineOptions
from packtrain.config.rewards import RewardCallOptions, RewardList
from packtrain.config.schedules import CosineWithMinLr, Schedule, Steps, schedule_settings

DEFAULT_BATCH_SIZE = 8


class RunOptions(Options):
    """run folder"""

    output_dir: MayChange[Name]
    """the folder for the model, its checkpoints and its metrics"""
    resume: bool = False
    """continue the run in the output folder; options left out keep that run's values"""
    accept_changed_data: bool = False
    """with --resume, go on although the data's tokens have changed, keeping the optimizer, the step and the schedule"""
    save_steps: MayChange[Steps] = Field(500, gt=0)
    """steps between checkpoints, or below 1 a share of the run"""
    save_minutes: MayChange[float] = Field(15, gt=0)
    """also save when this long has passed since the last checkpoint"""
    save_total_limit: MayChange[int | None] = Field(None, ge=1)
    """keep only this many of the newest checkpoints, and any best one (default: all)"""

    @model_validator(mode="after")
    def _check_acceptance(self) -> Self:
        if self.accept_changed_data and not self.resume:
            raise ValueError("--accept-changed-data is for a run that is resumed; add --resume, or leave it out")
        return self


class LoggingOptions(Options):
    """run folder"""

    report_to: MayChange[
        Annotated[list[Literal["tensorboard", "wandb", "none"]], BeforeValidator(comma_separated), ANY_ORDER]
    ] = []
    """also send the metrics to tensorboard, to wandb, or to both"""
    memory_snapshot: MayChange[bool] = False
    """record allocations, and on running out of memory write a snapshot for pytorch.org/memory_viz; slower"""


class BatchOptions(Options):
    """steps"""

    batch_size: int | None = Field(None, ge=1)
    """examples in an optimizer step (default: 8)"""
    batch_tokens: int | None = Field(None, ge=1)
    """size each step by at most this many tokens, instead of by --batch-size"""

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.batch_size and self.batch_tokens:
            raise ValueError("give --batch-size or --batch-tokens, not both")
        return self


class StepOptions(BatchOptions):
    """steps"""

    # A resumed run may change its length, as long as the learning rates so far stay the same.
    num_train_epochs: MayChange[float] = Field(3.0, gt=0)
    """passes over the data"""
    max_steps: MayChange[int] = Field(-1, ge=-1)
    """if positive, the number of steps; overrides --num-train-epochs"""
    lr_scheduler_type: Schedule = "linear"
    """the learning-rate schedule after the warm-up"""
    lr_scheduler_kwargs: JsonObject | None = None
    """the schedule's settings under transformers' names, as in '{"min_lr_rate": 0.1}' or '{"num_decay_steps": 200}'"""
    warmup_steps: Steps = Field(0, ge=0)
    """steps over which the learning rate rises from 0, or below 1 a share of the run"""

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        if self.max_steps == 0:
            raise ValueError("--max-steps 0 would train nothing; give 1 or more, or leave it out")
        if self.warmup_steps and self.lr_scheduler_type == "constant":
            raise ValueError("the constant schedule has no warm-up; use --lr-scheduler-type constant_with_warmup")
        return self

    @property
    def schedule_settings(self) -> Options:
        return schedule_settings(self.lr_scheduler_type, self.lr_scheduler_kwargs)


class EvalOptions(Options):
    """evaluation"""

    eval_data: MayChange[Data] = None
    """data to evaluate on, in any form that --data takes"""
    eval_fraction: float = Field(0.0, ge=0, lt=1)
    """hold out this share of the training rows instead; they are the same for every --seed"""
    eval_steps: MayChange[Steps | None] = Field(None, gt=0)
    """steps between evaluations, or below 1 a share of the run (default: after each epoch); the last step has one"""
    eval_on_start: MayChange[bool] = False
    """also evaluate before the first step, as a baseline"""

    @property
    def evaluates(self) -> bool:
        return self.eval_data is not None or bool(self.eval_fraction)

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.eval_data is not None and self.eval_fraction:
            raise ValueError("give --eval-data or --eval-fraction, not both")
        self._require_evaluation("eval_steps", "eval_on_start")
        return self

    def _require_evaluation(self, *keys: str) -> None:
        for key in keys:
            if getattr(self, key) and not self.evaluates:
                raise ValueError(f"{flag(key)} needs something to evaluate on; add --eval-data or --eval-fraction")


class EvalRewardOptions(EvalOptions, RewardCallOptions):
    """evaluation"""

    eval_reward: MayChange[RewardList] = []
    """generate a greedy reply to each evaluation prompt, and score it: exact_match[:COLUMN], tool_call[:COLUMN],
    number[:COLUMN], regex:PATTERN, file.py:function, module:function or a reward model; several add up"""
    eval_max_new_tokens: MayChange[int | None] = Field(None, ge=1)
    """the most tokens in such a reply (default: 512, or a method's --max-completion-length)"""
    eval_completions_to_log: MayChange[int] = Field(8, ge=0)
    """how many of those replies go into completions.jsonl, always to the same prompts"""

    @model_validator(mode="after")
    def _check_replies(self) -> Self:
        self._require_evaluation("eval_reward")
        if self.eval_max_new_tokens and not self.eval_reward:
            raise ValueError("--eval-max-new-tokens is for --eval-reward; add that, or leave it out")
        return self


# Those that need a model that generates.
REPLY_OPTIONS = tuple(key for key in EvalRewardOptions.model_fields if key not in EvalOptions.model_fields)


def _with_eval_prefix(metric: str) -> str:
    return metric if metric.startswith("eval_") else f"eval_{metric}"


class BestModelOptions(EvalOptions):
    """best model"""

    usual_metric: ClassVar[str] = "eval_loss"

    load_best_model_at_end: bool = False
    """the run's model is that of its best evaluation, instead of its last step's"""
    metric_for_best_model: Annotated[str, Field(min_length=1), AfterValidator(_with_eval_prefix)] | None = None
    """the metric that decides which step is best, with or without eval_; that step's checkpoint is always saved and
    kept (default: loss, and in grpo reward)"""
    greater_is_better: bool | None = None
    """whether a higher value of that metric is better (default: unless it is a loss, kl, mae or rmse)"""
    early_stopping_patience: MayChange[int | None] = Field(None, ge=1)
    """end the run after this many evaluations in a row with no new best"""

    @property
    def criterion(self) -> dict[str, Any]:
        """The metric and its direction with their defaults filled in, or nothing if no best step is kept."""
        if not (self.load_best_model_at_end or self.metric_for_best_model or self.early_stopping_patience):
            return {}
        metric = self.metric_for_best_model or self.usual_metric
        usually = not metric.endswith(("loss", "_kl", "_mae", "_rmse"))
        is_greater_better = usually if self.greater_is_better is None else self.greater_is_better
        return {"metric_for_best_model": metric, "greater_is_better": is_greater_better}

    @model_validator(mode="after")
    def _check_criterion(self) -> Self:
        self._require_evaluation("load_best_model_at_end", "metric_for_best_model", "early_stopping_patience")
        if self.greater_is_better is not None and not self.criterion:
            raise ValueError("--greater-is-better cannot be given alone; add --metric-for-best-model, or leave it out")
        return self


class ParallelOptions(Options):
    """several GPUs"""

    nproc: MayChange[int] = Field(1, ge=1, le=1024)
    """processes to start on this machine, one for each GPU; under torchrun, its own number counts"""
    sharding: MayChange[Literal["auto", "replicated", "zero2", "full", "hybrid"]] = "auto"
    """zero2 shards gradients and optimizer state, full the weights too, hybrid per node; auto: the fastest that fits"""
    shard_size: MayChange[int | None] = Field(None, ge=1)
    """for hybrid sharding, how many GPUs share a copy of the model (default: as many as fit in a node)"""
    tensor_parallel: MayChange[int] = Field(1, ge=1)
    """split each layer and the vocabulary over this many GPUs"""
    pipeline_parallel: MayChange[int] = Field(1, ge=1)
    """split the blocks into this many pipeline stages"""
    ddp_timeout: MayChange[int] = Field(1800, ge=1, le=7 * 24 * 3600)
    """seconds that a rank waits for the others in a step's collective before the job fails"""

    @property
    def shards_weights(self) -> bool:
        return self.sharding in ("full", "hybrid")

    @model_validator(mode="after")
    def _check_shard_size(self) -> Self:
        if self.shard_size and self.sharding != "hybrid":
            raise ValueError("--shard-size is for --sharding hybrid; add that, or leave it out")
        return self


class TrainingOptions(
    ModelOptions,
    DataOptions,
    RunOptions,
    LoggingOptions,
    StepOptions,
    EvalRewardOptions,
    BestModelOptions,
    EngineOptions,
    ParallelOptions,
):
    common: ClassVar[tuple[str, ...]] = (
        *("model", "data", "output_dir", "lora_r", "learning_rate", "batch_size", "num_train_epochs", "max_steps"),
        *("max_length", "eval_fraction", "resume", "nproc"),
    )
    plan_note: ClassVar[str | None] = None  # what `plan` assumes about the method, as a sentence
    plan_blanks: ClassVar[tuple[str, ...]] = ()  # options of its own that training requires and `plan` does not

    @model_validator(mode="after")
    def _check_layout_for_replies(self) -> Self:
        if self.eval_reward and (self.shards_weights or self.tensor_parallel * self.pipeline_parallel > 1):
            raise ValueError(
                "for --eval-reward each GPU samples with the whole model; give --sharding replicated or zero2 with no "
                "tensor or pipeline parallelism, or run `packtrain eval` on the checkpoints"
            )
        return self

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        settings = self.schedule_settings
        if isinstance(settings, CosineWithMinLr) and (settings.min_lr or 0) > self.learning_rate:
            raise ValueError("the min_lr of --lr-scheduler-kwargs is above --learning-rate; lower it")
        return self
