"""Records an engine's steps, with torch's profiler or for Nsight Systems."""

import json
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from packtrain.batch import Example
from packtrain.bench.step import Steps, time_engine
from packtrain.bench.trace import MEASURED, breakdown
from packtrain.errors import UsageError
from packtrain.phases import phase
from packtrain.train.engine import Engine, Lesson


def profile_steps(
    engine: Engine, batches: Sequence[Sequence[Example]], *, top: int = 15, trace: str | Path | None = None
) -> dict[str, Any]:
    """Warms up on `batches`, times them, and then records them. The profiler slows the host, so it comes last."""
    timing, on_gpu = time_engine(engine, batches), engine.device.type == "cuda"
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities) as profiler:
        take_steps = _warmed_up(engine, batches)  # which bears the cost of the profiler's own start
        with torch.profiler.record_function(MEASURED):
            take_steps()
    with tempfile.TemporaryDirectory() as folder:
        recorded = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(recorded))
        events = json.loads(recorded.read_text(errors="replace"), strict=False)["traceEvents"]
        if trace is not None:
            try:
                shutil.copyfile(recorded, trace)
            except OSError as error:
                raise UsageError(f"{trace}: {error.strerror}. Give --trace another place.") from error
    parts = breakdown(events, len(batches), on_gpu=on_gpu)
    return timing | parts | {"top": parts["top"][:top]}


def capture_steps(engine: Engine, batches: Sequence[Sequence[Example]]) -> dict[str, Any]:
    """The same inside a capture range, and without torch's profiler: only one tool at a time can trace the card."""
    timing, take_steps = time_engine(engine, batches), _warmed_up(engine, batches)
    with torch.cuda.profiler.profile():
        take_steps()
    return timing


def _warmed_up(engine: Engine, batches: Sequence[Sequence[Example]]) -> Callable[[], None]:
    """Takes the last step, which packs the first, and returns the function that takes them all."""
    step, wait = Steps(engine, list(map(Lesson, batches))), torch.get_device_module(engine.device).synchronize

    def take_steps() -> None:
        for number in range(len(batches)):
            with phase("step"):
                step(number)
        wait()

    step(len(batches) - 1)
    wait()
    return take_steps
