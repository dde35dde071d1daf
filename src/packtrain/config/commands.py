"""Options of the commands that do not train."""

from typing import Literal

from pydantic import Field

from packtrain.config.base import JsonOptions, Name, Options, SeedOptions
from packtrain.config.data import Data, DataOptions, EncodingOptions, ModelOptions, TrustOptions, VocabularyOptions
from packtrain.config.engine import ComputeOptions, FourBitOptions, GraphOptions, MicroBatchOptions
from packtrain.config.preferences import PreferenceOptions
from packtrain.config.training import BatchOptions, TrainingOptions


class ScoreOptions(
    ModelOptions, DataOptions, TrustOptions, EncodingOptions, ComputeOptions, GraphOptions, FourBitOptions
):
    pass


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
