"""Axes with round ticks."""

import math
from dataclasses import dataclass

import numpy as np

from packtrain.report.series import Floats
from packtrain.report.units import COUNT, Unit, digits

TINY = 1e-200  # as good as zero; ticks far below it would underflow


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    labels: dict[float, str]
    is_log: bool = False

    def place(self, values: Floats | float) -> Floats:
        """From 0 at the low end to 100 at the high one."""
        scale = np.log if self.is_log else np.positive
        return np.asarray(100 * (scale(values) - scale(self.low)) / (scale(self.high) - scale(self.low)))

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return [(round(float(self.place(value)), 2), label) for value, label in self.labels.items()]


def step_axis(last: int) -> Axis:
    last = max(last, 1)
    return Axis(0, last, {step: COUNT(step) for step in range(0, last + 1, math.ceil(_round_step(last / 5)))})


def linear_axis(low: float, high: float, unit: Unit) -> Axis:
    size = max(abs(low), abs(high))
    if size < TINY:
        low, high, size = 0, 1, 1
    factor, suffix = unit.multiple_for(size)
    margin = size / 20 if high - low < size / 2000 else 0  # labels could not tell finer ticks apart
    low, high = (low - margin) / factor, (high + margin) / factor
    step = _round_step((high - low) / 5)
    ticks = [index * step for index in range(math.floor(low / step + 1e-6), math.ceil(high / step - 1e-6) + 1)]
    labels = {tick * factor: digits(tick, 6) + suffix * bool(tick) for tick in ticks}
    return Axis(min(labels), max(labels), labels)


def log_axis(low: float, high: float, unit: Unit) -> Axis:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    powers = range(first, last + 1, math.ceil((last - first) / 5))
    return Axis(10.0**first, 10.0**last, {10.0**power: unit(10.0**power) for power in powers}, is_log=True)


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * multiple for multiple in (1, 2, 5, 10) if power * multiple >= least * (1 - 1e-9))
