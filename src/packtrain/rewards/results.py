"""What a reward returns and logs, as plain values."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from numbers import Real
from typing import Any

_MOST_NESTING = 20


@dataclass
class Log:
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(str(name), []).append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.extras.setdefault(str(column), []).extend(map(_for_json, values))


def listed(returned: object) -> object:
    """A list if it is an array, a tensor or anything else with an order."""
    returned = _plain(returned)
    has_order = isinstance(returned, Iterable) and not isinstance(returned, str | bytes | Mapping | set | frozenset)
    return list(map(_plain, returned)) if isinstance(returned, Iterable) and has_order else returned


def finite(value: object) -> float | None:
    """None if it is anything but a finite number."""
    try:
        return float(value) if isinstance(value, Real | Decimal) and math.isfinite(value) else None
    except (OverflowError, ValueError):
        return None


def _plain(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else value


def _for_json(value: object, depth: int = 0) -> Any:
    value = _plain(value)
    if isinstance(value, Mapping) and depth < _MOST_NESTING:
        return {str(key): _for_json(each, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple) and depth < _MOST_NESTING:
        return [_for_json(each, depth + 1) for each in value]
    if value is None or type(value) in (bool, int):
        return value
    return float(value) if isinstance(value, float) and math.isfinite(value) else str(value)
