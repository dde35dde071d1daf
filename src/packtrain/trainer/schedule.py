"""Learning rates and intervals, with transformers' conventions."""

import math

from packtrain.config.schedules import Cosine, CosineWithMinLr, Curve, InverseSqrt, WarmupStableDecay
from packtrain.config.training import TrainingOptions
from packtrain.data.steps import StepPlan


def in_steps(amount: float, total: int) -> int:
    """An amount below 1 is a share of the run."""
    return math.ceil(amount * total) if amount < 1 else int(amount)


def evaluation_is_due(eval_steps: float | None, step: int, total: int, plan: StepPlan) -> bool:
    return (step % in_steps(eval_steps, total) if eval_steps else plan[step].epoch % 1) == 0


def learning_rate(options: TrainingOptions, step: int, total: int) -> float:
    """For `step` counted from 1. A warm-up starts at 0, and a decay would reach its end one step after the last."""
    peak, settings = options.learning_rate, options.schedule_settings
    done, warmup = step - 1, in_steps(options.warmup_steps, total)
    if isinstance(settings, WarmupStableDecay):  # the only one that also warms up from its floor
        floor = settings.min_lr_ratio
        return peak * (floor + (1 - floor) * _warmup_stable_decay(settings, done, warmup, total))
    if done < warmup:
        return peak * done / warmup
    progress = (done - warmup) / max(total - warmup, 1)
    match settings:
        case CosineWithMinLr():
            lowest = settings.min_lr or peak * (settings.min_lr_rate or 0)
            return lowest + (peak - lowest) * _falling("cosine", progress, settings.num_cycles)
        case Cosine():
            factor = _falling("cosine", progress, settings.num_cycles)
        case InverseSqrt():
            factor = (1 + (done - warmup) / (settings.timescale or warmup or 10_000)) ** -0.5
        case _:
            factor = 1 - progress if options.lr_scheduler_type == "linear" else 1.0
    return peak * factor


def _warmup_stable_decay(settings: WarmupStableDecay, done: int, warmup: int, total: int) -> float:
    if done < warmup:
        return _falling(settings.warmup_type, 1 - done / warmup)
    decay = in_steps(settings.num_decay_steps, total)
    start = total - decay if settings.num_stable_steps is None else warmup + in_steps(settings.num_stable_steps, total)
    if done < start:
        return 1.0
    return _falling(settings.decay_type, (done - start) / decay, settings.num_cycles) if done < start + decay else 0.0


def _falling(curve: Curve, progress: float, cycles: float = 0.5) -> float:
    """Goes from 1 to 0 as `progress` goes from 0 to 1."""
    if curve == "cosine":
        return (1 + math.cos(2 * cycles * math.pi * progress)) / 2
    return 1 - (progress if curve == "linear" else math.sqrt(progress))
