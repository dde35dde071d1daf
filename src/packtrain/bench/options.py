"""The options of the commands that time things. Imports no torch."""

from typing import Literal

from packtrain.config import ComputeOptions, FourBitOptions, JsonOptions, MemoryOptions, Options, SpeedOptions


class WorkloadOptions(Options):
    """workload"""

    workload: Literal["auto", "notebook", "lora8b", "tiny"] = "auto"
    """the model's shape and the step's size; auto is notebook on a GPU, and tiny on the CPU"""
    only: Literal["step", "loss"] | None = None
    """time only whole steps, or only the loss"""
    equal_rows: bool = False
    """use documents of one length instead of log-normal lengths"""


class BenchOptions(WorkloadOptions, ComputeOptions, MemoryOptions, SpeedOptions, FourBitOptions, JsonOptions):
    pass
