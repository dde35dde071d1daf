"""Learning rates and intervals, with transformers' conventions."""

import math

from packtrain.config.training import TrainingOptions


def in_steps(amount: float, total: int) -> int:
    """An amount below 1 is a share of the run."""
    return math.ceil(amount * total) if amount < 1 else int(amount)


def learning_rate(options: TrainingOptions, step: int, total: int) -> float:
    """For `step` counted from 1. A warm-up starts at 0, and a decay would reach 0 one step after the last."""
    done, warmup = step - 1, in_steps(options.warmup_steps, total)
    if done < warmup:
        return options.learning_rate * done / warmup
    progress = (done - warmup) / max(total - warmup, 1)
    match options.lr_scheduler_type:
        case "linear":
            factor = 1 - progress
        case "cosine":
            factor = (1 + math.cos(math.pi * progress)) / 2
        case "inverse_sqrt":
            factor = (1 + (done - warmup) / (warmup or 10_000)) ** -0.5
        case "constant" | "constant_with_warmup":
            factor = 1.0
    return options.learning_rate * factor
