"""Options of the commands that do not train."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from packtrain.config.base import JsonOptions, Name, Options, SeedOptions, flag, listed
from packtrain.config.data import Data, DataOptions, EncodingOptions, ModelOptions, TrustOptions, VocabularyOptions
from packtrain.config.engine import ChangedBaseOptions, ComputeOptions, FourBitOptions, GraphOptions, MicroBatchOptions
from packtrain.config.sampling import CacheOptions, RequestOptions
from packtrain.config.training import BatchOptions


class PolicyOptions(EncodingOptions, ComputeOptions, GraphOptions, FourBitOptions, ChangedBaseOptions):
    """Those of the engine's options that matter without training."""


class ScoreOptions(ModelOptions, DataOptions, TrustOptions, PolicyOptions):
    without = ("data_weights",)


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
    prompts: bool = False
    """read the rows as grpo and generate do, without their answers"""
    loss_type: Literal["kto"] | None = None
    """read the rows as dpo does with this loss: those labelled false too, and only a chat's last reply scored"""

    @model_validator(mode="after")
    def _check_reading(self) -> Self:
        if self.loss_type and self.export:
            raise ValueError(
                "shards cannot hold a row's true or false label, so --loss-type kto does not go with --export; "
                "leave out --export, and give dpo the data as it is"
            )
        if self.loss_type and self.prompts:
            raise ValueError("give --prompts or --loss-type kto, not both")
        return self


class TargetOptions(Options):
    """plan"""

    gpu: Name | None = None
    """a GPU such as h100, a100, l40s or rtx-4090 (default: the one present, with the memory that is free now)"""
    gpu_memory_gib: float | None = Field(None, gt=0, le=2**20)
    """the memory of each GPU"""
    price_per_hour: float | None = Field(None, gt=0)
    """the hourly price of one GPU in dollars, to show the cost"""


class GenerateOptions(
    ModelOptions, DataOptions, TrustOptions, RequestOptions, SeedOptions, PolicyOptions, CacheOptions
):
    """prompts and output"""

    common = ("model", "prompt", "data", "max_new_tokens", "temperature")
    without = ("data_weights", "dataset_num_proc", "train_on")

    model: Name = ""
    """a Hugging Face model name or a folder"""
    data: Data = None
    """files, folders, globs, URLs or Hub datasets; a row's answer is left out"""
    prompt: Annotated[list[str], BeforeValidator(listed)] = []
    """a user's turn, or for a model with no chat template a text to continue"""
    image: Annotated[list[str], BeforeValidator(listed)] = []
    """image files that every --prompt shows, at its <image> marks or else before its words"""
    long_chats: Literal["cut", "drop"] = "drop"
    """whether to cut an encoder-decoder model's source at --max-length, as training does, or to drop its row"""
    attach: Name | None = None
    """instead of --model, the --share-weights socket of a run in progress, which waits meanwhile"""
    hold_seconds: float = Field(300, gt=0)
    """with --attach, the longest that the run waits; generating then ends with an error"""
    logprobs: bool = False
    """also write each token's log-probability"""
    base64: bool = False
    """write the arrays in base64, with input_ids and completion_mask, so that sft and score can read the lines"""

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if bool(self.model) == bool(self.attach):
            raise ValueError("give either --model or --attach")
        if bool(self.prompt) == (self.data is not None):
            raise ValueError("give either --data or --prompt")
        if self.image and not self.prompt:
            raise ValueError("--image goes with --prompt; the rows of --data name their own images")
        return self


class FetchOptions(ModelOptions, TrustOptions):
    positional = "model"


# llama.cpp's types, less those that need an importance matrix.
GgufType = Literal[
    "f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0",
    "iq4_nl", "iq4_xs", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k",
]  # fmt: skip


class ExportOptions(TrustOptions, ChangedBaseOptions):
    """export"""

    positional = "run"

    run: Name
    """a run folder, a checkpoint, an adapter or a model"""
    output_dir: Name | None = None
    """a new folder for the model; required without --push-to-hub"""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """the weights' dtype; auto keeps it, but merges the adapter of a float32 run in float32"""
    format: Literal["safetensors", "gguf"] = "safetensors"
    """a folder for transformers, or a file for llama.cpp with a Modelfile for Ollama"""
    quantization: GgufType | None = None
    """the GGUF file's type, in lower or upper case (default: the weights' dtype)"""
    llama_cpp_dir: Name | None = None
    """llama.cpp's source folder, which has convert_hf_to_gguf.py (default: where that script is on PATH)"""
    llama_cpp_python: Name | None = None
    """the interpreter for that script (default: the one in that folder's .venv, or else python3)"""
    push_to_hub: Name | None = None
    """a repository on the Hugging Face Hub to upload the model to, as owner/model; a new one is private"""
    public: bool = False
    """create that repository as a public one, or push to one that is public"""

    @field_validator("quantization", mode="before")
    @classmethod
    def _lower_case(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_targets(self) -> Self:
        if not (self.output_dir or self.push_to_hub):
            raise ValueError("--output-dir is required, unless --push-to-hub names a repository")
        if self.public and not self.push_to_hub:
            raise ValueError("--public needs --push-to-hub")
        for key in ("quantization", "llama_cpp_dir", "llama_cpp_python"):
            if getattr(self, key) and self.format != "gguf":
                raise ValueError(f"{flag(key)} needs --format gguf")
        return self
