"""Fine-tune a model on chats, or continue its pretraining on text."""

from typing import Any

from packtrain.config import SftOptions
from packtrain.parsing import parse

OPTIONS = SftOptions


def run(given: dict[str, Any]) -> None:
    if "resume" not in given:  # then nothing can come from a run folder, so mistakes need not wait for torch
        parse(OPTIONS, given)
    from packtrain.recipes.sft import sft

    sft(**given)
    print(given["output_dir"])
