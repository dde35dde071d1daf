"""Learn from rewards on the model's own completions."""

from typing import Any

from packtrain.cli.training import run_method
from packtrain.config.sampling import GrpoOptions

OPTIONS = GrpoOptions


def run(given: dict[str, Any]) -> None:
    run_method("grpo", OPTIONS, given)
