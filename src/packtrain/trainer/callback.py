"""The function that a user gives in Python to see each step's metrics, and to end the run."""

from collections.abc import Callable, Mapping

import numpy as np

from packtrain.errors import UserCodeFailed, first_line, fit_to_show

Callback = Callable[[dict[str, float | None]], object]


def asks_to_end(callback: Callback, metrics: Mapping[str, float | None]) -> bool:
    try:
        answer = callback(dict(metrics))
    except Exception as error:
        message = f"The callback failed at step {metrics.get('step')}: {type(error).__name__}"
        raise UserCodeFailed(f"{message}: {first_line(error)}.") from fit_to_show(error)
    return isinstance(answer, bool | np.bool_) and bool(answer)  # not what a lambda returns by chance
