"""Which metrics share a chart, and in which section it stands."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from packtrain.tools.report.units import BYTES, COUNT, PLAIN, SECONDS, SHARE, Unit

PLANNED = "memory/planned_bytes"  # not a metric: the plan's peak, drawn as a level line

_NOT_DRAWN = {"step", "epoch", "num_tokens", "skipped"}


@dataclass(frozen=True)
class Panel:
    title: str
    labels: dict[str, str]  # by metric, in the order solid, dashed, dotted
    unit: Unit = PLAIN
    from_zero: bool = False


def _with_evaluation(title: str, metric: str, unit: Unit = PLAIN) -> Panel:
    return Panel(title, {metric: "train", f"eval_{metric}": "eval"}, unit, from_zero=unit is not PLAIN)


def _with_evaluation_apart(panel: Panel) -> list[Panel]:
    """A chart has only three strokes, so evaluation gets one of its own."""
    labels = {f"eval_{metric}": label for metric, label in panel.labels.items()}
    return [panel, replace(panel, title=f"{panel.title} in evaluation", labels=labels)]


_TRAINING = [
    _with_evaluation("Reward", "reward"),
    _with_evaluation("Loss", "loss"),
    Panel("Gradient norm", {"grad_norm": ""}),
    Panel("Learning rate", {"learning_rate": ""}, from_zero=True),
]
_EXPERTS = [
    Panel("Busiest expert's tokens over the mean", {"expert_imbalance": ""}, from_zero=True),
    Panel("Experts without a token", {"idle_experts": ""}, SHARE, from_zero=True),
]
_LENGTHS = {f"completions/{name}_length": name for name in ("mean", "max", "min")}
_CLIPPED = {"clip_ratio/region_mean": "all", "clip_ratio/high_mean": "high", "clip_ratio/low_mean": "low"}
_TURNS = {f"episodes/{name}_turns": name for name in ("mean", "max")}
_FAILED = {"tools/failure_frequency": "all", "tools/timeout_frequency": "timed out"}
_ENDED = {f"episodes/{name}_ratio": name for name in ("unanswered", "error")}
_SAMPLING = [
    _with_evaluation("Groups with equal rewards", "frac_reward_zero_std", SHARE),
    *_with_evaluation_apart(Panel("Tokens in a completion", _LENGTHS, COUNT, from_zero=True)),
    _with_evaluation("Completions cut off", "completions/clipped_ratio", SHARE),
    *_with_evaluation_apart(Panel("Turns in an episode", _TURNS, from_zero=True)),
    _with_evaluation("Tool calls in an episode", "tools/call_frequency"),
    *_with_evaluation_apart(Panel("Tool calls that failed", _FAILED, SHARE, from_zero=True)),
    *_with_evaluation_apart(Panel("Episodes that ended early", _ENDED, SHARE, from_zero=True)),
    *_with_evaluation_apart(Panel("Tokens clipped", _CLIPPED, SHARE, from_zero=True)),
    _with_evaluation("Sampler's gap in log-probability", "sampling/sampling_logp_difference/mean"),
    _with_evaluation("Importance weights out of bounds", "sampling/frac_modified_importance_sampling_ratio", SHARE),
]
_SPEED = [
    Panel("Tokens per second", {"tokens_per_second": ""}, COUNT, from_zero=True),
    Panel("MFU", {"share_of_peak": ""}, SHARE, from_zero=True),
    Panel("Wait for data", {"data_wait_seconds": ""}, SECONDS, from_zero=True),
    _with_evaluation("Time spent sampling", "sampling/seconds", SECONDS),
]
_ALLOCATOR = {f"memory/{name}_bytes": name for name in ("reserved", "allocated", "active")}
_MEMORY = [
    Panel("Peak memory", {"memory/peak_bytes": "measured", PLANNED: "planned"}, BYTES, from_zero=True),
    Panel("Allocator", _ALLOCATOR, BYTES, from_zero=True),
    Panel("Allocator retries", {"memory/retries": ""}, COUNT, from_zero=True),
]


def says_how_good(metric: str) -> bool:
    """Whether it is about the result, and not about sampling, speed or a spread."""
    is_about_the_work = any(metric in panel.labels for panel in _EXPERTS + _SAMPLING + _SPEED + _MEMORY)
    return not (is_about_the_work or metric.endswith("std") or "sampling/" in metric)


def sections(metrics: Collection[str]) -> dict[str, list[Panel]]:
    """The panels of each section. A metric that has no panel here gets one under "Method"."""
    known = _NOT_DRAWN.union(*(panel.labels for panel in _TRAINING + _EXPERTS + _SAMPLING + _SPEED + _MEMORY))
    names = sorted({metric.removeprefix("eval_") for metric in metrics if metric not in known})
    names.sort(key=lambda name: (not name.startswith("reward"), name.endswith("std")))
    method = [_with_evaluation(name, name) for name in names]
    return {
        "Training": _TRAINING,
        "Method": method,
        "Experts": _EXPERTS,
        "Sampling": _SAMPLING,
        "Speed": _SPEED,
        "Memory": _MEMORY,
    }
