"""The options of the commands that time things. Imports no torch."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from packtrain.config.base import JsonOptions, Name, Names, flag
from packtrain.config.engine import ComputeOptions, FourBitOptions, SpeedOptions
from packtrain.errors import quoted

STRATEGIES: dict[str, dict[str, Any]] = {
    "default": {},
    "no-graphs": {"cuda_graphs": False},
    "recompute-nothing": {"recompute": "nothing"},
    "recompute-blocks": {"recompute": "blocks"},
    "fp8": {"fp8": True},
    "4bit": {"load_in_4bit": True},
}
SCRATCH_BUDGETS_MIB = (1536, 400, 128)  # at which the loss is timed
HEADING = "{workload}: {tokens:,} tokens a step in {dtype} on the {device}"  # of a report
_STRATEGY_KEYS = {"gradient_checkpointing"}.union(*STRATEGIES.values())


class TimedOptions(ComputeOptions, SpeedOptions, FourBitOptions, JsonOptions):
    """workload"""

    workload: Literal[
        "auto",
        "notebook",
        "lora8b",
        "lora4b",
        "lfm2",
        "hybrid",
        "hybrid4b",
        "gemma4",
        "moe",
        "moe-full",
        "gpt-oss",
        "long",
        "short",
        "tiny",
    ] = "auto"
    """the model's shape and the step's size; auto is notebook on a GPU, and tiny on the CPU"""
    model: Name | None = None
    """take the shape from this model's config.json instead; its weights are not read"""
    equal_rows: bool = False
    """use documents of one length instead of log-normal lengths"""


class BenchOptions(TimedOptions):
    """comparison"""

    only: Literal["step", "loss", "kernels", "generation"] | None = None
    """time only whole steps, the loss, each kernel against its reference implementation, or generation"""
    peers: bool = True
    """time transformers' generation beside packtrain's"""
    strategies: Names = Field([])
    """some of default, no-graphs, recompute-nothing, recompute-blocks, fp8 and 4bit (default: all)"""
    price_per_hour: float | None = Field(None, gt=0)
    """the machine's rent in dollars, to show the cost of a million tokens"""

    @model_validator(mode="after")
    def _check_choice(self) -> Self:
        if unknown := [name for name in self.strategies if name not in STRATEGIES]:
            raise ValueError(f"--strategies cannot have {quoted(unknown[0])}; choose among {', '.join(STRATEGIES)}")
        if self.strategies and self.strategy_flags:
            raise ValueError(f"{flag(self.strategy_flags[0])} times that one setting; give it or --strategies")
        if self.strategies and self.only not in (None, "step"):
            raise ValueError(f"--strategies are for whole steps; leave out --only {self.only}")
        return self

    @property
    def strategy_flags(self) -> list[str]:
        """The given options that a strategy would also set."""
        return sorted(self.model_fields_set & _STRATEGY_KEYS)


class ProfileOptions(TimedOptions):
    """profile"""

    steps: int = Field(3, ge=1, le=100)
    """steps to record, after warming up on the same batches"""
    top: int = Field(15, ge=0)
    """how many of the slowest kernels to list"""
    trace: Name | None = None
    """write a trace to this file, for ui.perfetto.dev"""
    nsys: bool = False
    """leave the recording to Nsight Systems: only mark the steps as a capture range"""

    @model_validator(mode="after")
    def _check_recorder(self) -> Self:
        if self.nsys and self.trace:
            raise ValueError("with --nsys, Nsight Systems writes the trace; leave out --trace")
        return self
