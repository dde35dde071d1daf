"""Every option, once. Flags, TOML files and keyword arguments all become these models. Imports no torch."""

import codecs
import os
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _path_as_text(value: object) -> object:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111 (keeps "./")


def _data_paths(value: object) -> object:
    if not isinstance(value, list | tuple) or not value or isinstance(value[0], Mapping):
        return _path_as_text(value)
    return _path_as_text(value[0]) if len(value) == 1 else [_path_as_text(each) for each in value]


def _column_entries(value: object) -> object:
    if isinstance(value, Mapping):
        return [f"{target}={'' if path is None else path}" for target, path in value.items()]
    return [value] if isinstance(value, str) else value


def _comma_separated(value: object) -> object:
    values = value if isinstance(value, list | tuple) else [value]
    return [part for each in values for part in (each.split(",") if isinstance(each, str) else [each])]


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError("give an encoding that Python knows, such as cp1252 or gb18030") from None
    return codecs.lookup(name).name


def _whole_or_share(value: float) -> float:
    if value > 1 and value % 1:
        raise ValueError("give a whole number of steps, or a share of the run below 1")
    return value


Name = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
Names = Annotated[list[Annotated[str, AfterValidator(str.strip)]], BeforeValidator(_comma_separated)]
Steps = Annotated[float, AfterValidator(_whole_or_share)]
Data = Annotated[Any, BeforeValidator(_data_paths)]  # a location or from Python any iterable of rows, or a list of them
Schedule = Literal["linear", "cosine", "constant", "constant_with_warmup", "inverse_sqrt"]
Recompute = Literal["nothing", "cheap", "blocks"]

GPU_MICRO_BATCH_TOKENS, CPU_MICRO_BATCH_TOKENS = 8192, 2048  # where nothing is planned
DEFAULT_LORA_ALPHA = 32


class Options(BaseModel):
    """A subclass's docstring titles its options in `--help`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
    positional: ClassVar[str | None] = None  # the option that a command's first word may give


class ModelOptions(Options):
    """model and data"""

    model: Name
    """a Hugging Face model name or a folder"""


class TrustOptions(Options):
    """model and data"""

    trust_remote_code: bool = False
    """run the Python code that a model comes with; a resumed run needs it again"""


class DataOptions(Options):
    """model and data"""

    data: Data
    """files, folders, globs, URLs or Hub datasets; add :SPLIT to a folder or a dataset to choose its split"""
    data_weights: Annotated[list[Annotated[float, Field(gt=0)]], BeforeValidator(_comma_separated)] = []
    """each source's share of the examples (default: by size)"""
    columns: Annotated[list[str], BeforeValidator(_column_entries)] = []
    """what your columns mean, as in question=Title,answer=2 or messages=log.turns"""
    encoding: Annotated[str, AfterValidator(_text_encoding)] | None = None
    """of text files that are not UTF-8, UTF-16 or UTF-32, such as cp1252"""
    skip_bad_rows: bool = False
    """skip and count malformed rows instead of stopping"""
    cache_dir: Name | None = None
    """for tokenised data and downloads (default: PACKTRAIN_CACHE, or ~/.cache/packtrain)"""
    dataset_num_proc: int | None = Field(None, ge=1)
    """processes that tokenise (default: one for each core)"""


class EncodingOptions(Options):
    """tokens"""

    max_length: int | None = Field(None, ge=2)
    """tokens in a sequence; longer text is split and a longer chat is cut (default: the model's context)"""
    chat_template: Name | None = None
    """a Jinja file, or a model whose chat template to use (default: the model's own)"""
    train_on: Literal["answers", "last", "all"] = "answers"
    """which tokens are scored: every answer, only a chat's last one, or all, the prompts' too"""
    long_chats: Literal["cut", "drop"] = "cut"
    """what happens to a chat or a pair that would lose scored tokens to --max-length"""


class VocabularyOptions(Options):
    """tokens"""

    add_tokens: Name | None = None
    """a file of tokens to add to the tokenizer and the model: one on each line, or a JSON list"""


class MicroBatchOptions(Options):
    """speed and memory"""

    micro_batch_tokens: int | None = Field(None, ge=1)
    """tokens computed at once; never changes the result (default: what fits; 2048 on the CPU)"""


class ComputeOptions(MicroBatchOptions):
    """speed and memory"""

    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """the compute type; auto is bfloat16 on a GPU that has it, and otherwise float32"""


class FourBitOptions(Options):
    """speed and memory"""

    load_in_4bit: bool = False
    """keep the frozen linear layers in 4 bits (QLoRA), which is approximate; needs bitsandbytes"""


class MemoryOptions(Options):
    """speed and memory"""

    recompute: Literal["auto", Recompute] = "auto"
    """what the backward pass makes again rather than keep: nothing, cheap activations, or whole blocks"""
    gradient_checkpointing: bool = False
    """TRL's name for --recompute blocks"""
    head_scratch_mib: int | None = Field(None, ge=1)
    """the most memory for the output head's temporaries; less is slower (default: what fits; 256 on the CPU)"""

    @model_validator(mode="after")
    def _check_level(self) -> Self:
        if self.gradient_checkpointing and self.recompute == "nothing":
            raise ValueError("--gradient-checkpointing means --recompute blocks; give only one of the two")
        return self

    @property
    def recomputed(self) -> Recompute | None:
        """The level that was asked for."""
        return "blocks" if self.gradient_checkpointing else None if self.recompute == "auto" else self.recompute


class GraphOptions(Options):
    """speed and memory"""

    cuda_graphs: bool = True
    """on a GPU, replay the blocks' kernels from CUDA graphs; changes only rounding"""


class SpeedOptions(GraphOptions):
    """speed and memory"""

    fp8: bool = False
    """multiply in 8-bit floats in the blocks' linear layers, which is approximate; needs an Ada or Hopper card"""


class SeedOptions(Options):
    """steps"""

    seed: int = Field(42, ge=0, lt=2**32)
    """decides the order of the data, the held-out rows and the rounding noise"""


class LoraOptions(SeedOptions):
    """LoRA"""

    lora_r: int | None = Field(None, ge=1, le=4096)
    """train an adapter of this rank instead of all weights; a model that is an adapter is trained further without it"""
    lora_alpha: float | None = Field(None, gt=0)
    """the update is scaled by this over the rank (default: 32)"""
    use_rslora: bool = False
    """scale by alpha over the rank's square root instead"""
    lora_dropout: float | None = Field(None, ge=0, lt=1)
    """dropout on the adapter's inputs (default: 0, or a stored adapter's)"""
    lora_target_modules: Names = []
    """ends of layer names, as in q_proj,v_proj (default: every linear layer but the head)"""
    lora_modules_to_save: Names = []
    """modules to train in full and store in the adapter, as in embed_tokens,lm_head"""


class RouterOptions(Options):
    """optimizer"""

    router_aux_loss_coef: float | None = Field(None, ge=0)
    """the weight of the load-balancing loss of a mixture of experts; 0 turns it off (default: as its config says)"""


class OptimizerOptions(SeedOptions):
    """optimizer"""

    learning_rate: float = Field(2e-5, ge=0)
    """AdamW's highest learning rate"""
    weight_decay: float = Field(0.0, ge=0)
    """decoupled decay, on all but norms and biases"""
    max_grad_norm: float = Field(1.0, ge=0)
    """clip the gradient to this norm; 0 turns clipping off"""
    adam_beta1: float = Field(0.9, ge=0, lt=1)
    """decay of the first moment"""
    adam_beta2: float = Field(0.999, ge=0, lt=1)
    """decay of the second moment"""
    adam_epsilon: float = Field(1e-8, gt=0)
    """added to the denominator"""
    master_weights: bool = False
    """keep fp32 weights and moments instead of rounding stochastically to bfloat16; 8 more bytes a parameter"""
    full_determinism: bool = False
    """on a GPU, add up gradients in a fixed order, so that a run repeats bit for bit; slower"""


class RunOptions(Options):
    """run folder"""

    output_dir: Name
    """the folder for the model, its checkpoints and its metrics"""
    resume: bool = False
    """continue the run in the output folder; options left out keep that run's values"""
    save_steps: Steps = Field(500, gt=0)
    """steps between checkpoints, or below 1 a share of the run"""
    save_minutes: float = Field(15, gt=0)
    """also save when this long has passed since the last checkpoint"""
    save_total_limit: int | None = Field(None, ge=1)
    """keep only this many of the newest checkpoints (default: all)"""


class WatchOptions(Options):
    """run folder"""

    report_to: Annotated[list[Literal["tensorboard", "wandb", "none"]], BeforeValidator(_comma_separated)] = []
    """also send the metrics to tensorboard, to wandb, or to both"""
    memory_snapshot: bool = False
    """record allocations, and on running out of memory write a snapshot for pytorch.org/memory_viz; slower"""


class BatchOptions(Options):
    """steps"""

    batch_size: int | None = Field(None, ge=1)
    """examples in an optimizer step (default: 8)"""
    batch_tokens: int | None = Field(None, ge=1)
    """size a step by at most this many tokens instead"""

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.batch_size and self.batch_tokens:
            raise ValueError("give --batch-size or --batch-tokens, not both")
        return self


class StepOptions(BatchOptions):
    """steps"""

    num_train_epochs: float = Field(3.0, gt=0)
    """passes over the data"""
    max_steps: int = Field(-1, ge=-1)
    """if positive, the number of steps, whatever the epochs"""
    lr_scheduler_type: Schedule = "linear"
    """how the learning rate moves after the warm-up"""
    warmup_steps: Steps = Field(0, ge=0)
    """steps over which the learning rate rises from 0, or below 1 a share of the run"""

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        if self.max_steps == 0:
            raise ValueError("--max-steps 0 would train nothing; give 1 or more, or leave it out")
        if self.warmup_steps and self.lr_scheduler_type == "constant":
            raise ValueError("the constant schedule has no warm-up; use --lr-scheduler-type constant_with_warmup")
        return self


class EvalOptions(Options):
    """evaluation"""

    eval_data: Data = None
    """data to evaluate on, in any form that --data takes"""
    eval_fraction: float = Field(0.0, ge=0, lt=1)
    """hold out this share of the training rows instead"""
    eval_steps: Steps | None = Field(None, gt=0)
    """steps between evaluations, or below 1 a share of the run (default: after each epoch); the last step has one"""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.eval_data is not None and self.eval_fraction:
            raise ValueError("give --eval-data or --eval-fraction, not both")
        if self.eval_steps and self.eval_data is None and not self.eval_fraction:
            raise ValueError("--eval-steps needs something to evaluate on; add --eval-data or --eval-fraction")
        return self


class ParallelOptions(Options):
    """several GPUs"""

    nproc: int = Field(1, ge=1, le=1024)
    """processes to start on this machine, one for each GPU; under torchrun, its own number counts"""
    sharding: Literal["auto", "full", "replicated", "hybrid"] = "auto"
    """each GPU holds a part of the model (FSDP2), all of it, or a part within its node; auto is full, but for 4 bits"""
    shard_size: int | None = Field(None, ge=1)
    """for hybrid sharding, how many GPUs share a copy of the model (default: as many as fit in a node)"""
    tensor_parallel: int = Field(1, ge=1)
    """split each layer and the vocabulary over this many GPUs"""
    pipeline_parallel: int = Field(1, ge=1)
    """cut the blocks into this many stages"""

    @model_validator(mode="after")
    def _check_shard_size(self) -> Self:
        if self.shard_size and self.sharding != "hybrid":
            raise ValueError("--shard-size is for --sharding hybrid; add that, or leave it out")
        return self


class EngineOptions(
    TrustOptions,
    OptimizerOptions,
    RouterOptions,
    LoraOptions,
    EncodingOptions,
    VocabularyOptions,
    ComputeOptions,
    MemoryOptions,
    SpeedOptions,
    FourBitOptions,
):
    pass


class LoopOptions(RunOptions, WatchOptions, StepOptions, EvalOptions, EngineOptions):
    pass


class TrainingOptions(ModelOptions, DataOptions, LoopOptions, ParallelOptions):
    pass


class SftOptions(TrainingOptions):
    pass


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

    loss_type: Annotated[list[LossType], BeforeValidator(_comma_separated), Field(min_length=1)] = ["sigmoid"]
    """sigmoid, hinge, ipo, robust, apo_zero, apo_down, simpo, orpo, sft or kto; several add up, as in sigmoid,sft"""
    loss_weights: Annotated[list[Annotated[float, Field(ge=0)]], BeforeValidator(_comma_separated)] = []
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
    """optimizer"""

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


class ScoreOptions(
    ModelOptions, DataOptions, TrustOptions, EncodingOptions, ComputeOptions, GraphOptions, FourBitOptions
):
    pass


class JsonOptions(Options):
    """output"""

    json_output: bool = Field(False, alias="json")
    """print one JSON object instead of a table"""


class InspectOptions(
    ModelOptions,
    DataOptions,
    TrustOptions,
    EncodingOptions,
    VocabularyOptions,
    BatchOptions,
    SeedOptions,
    MicroBatchOptions,
    JsonOptions,
):
    """output"""

    show: int = Field(2, ge=0)
    """rows to show from each source"""
    export: Name | None = None
    """a new folder or URL for packed MDS shards"""


class TargetOptions(Options):
    """plan"""

    method: Literal["sft", "dpo"] = "sft"
    """the command to plan for"""
    gpu: Name | None = None
    """a card such as h100, a100, l40s or rtx-4090 (default: the one present, with the memory that is free now)"""
    gpu_memory_gib: float | None = Field(None, gt=0, le=2**20)
    """the memory of each card"""
    price_per_hour: float | None = Field(None, gt=0)
    """the rent of one GPU in dollars, to show the cost"""


class PlanOptions(TargetOptions, JsonOptions, TrainingOptions, PreferenceOptions):
    """plan"""

    data: Data = None
    """as for training (default: rows that all have --max-length)"""
    output_dir: Name = "OUTPUT"
    """only for the command that is printed"""


class FetchOptions(ModelOptions, TrustOptions):
    positional = "model"


class ExportOptions(TrustOptions):
    """export"""

    positional = "run"

    run: Name
    """a run folder, a checkpoint, an adapter or a model"""
    output_dir: Name
    """a new folder for the model"""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """the weights' type; auto keeps it, but merges the adapter of a float32 run in float32"""


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")
