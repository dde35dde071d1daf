"""Fine-tune a model on chats, or continue its pretraining on text."""

from typing import Any

from packtrain.cli.training import run_method
from packtrain.config.training import SftOptions

OPTIONS = SftOptions


def run(given: dict[str, Any]) -> None:
    run_method("sft", OPTIONS, given)
