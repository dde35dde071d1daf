"""Train on preference pairs or labelled answers."""

from typing import Any

from packtrain.cli.training import run_method
from packtrain.config.preferences import DpoOptions

OPTIONS = DpoOptions


def run(given: dict[str, Any]) -> None:
    run_method("dpo", OPTIONS, given)
