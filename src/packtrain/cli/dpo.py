"""Train on preference pairs or labelled answers."""

from typing import Any

from packtrain.config import DpoOptions
from packtrain.parsing import parse

OPTIONS = DpoOptions


def run(given: dict[str, Any]) -> None:
    if "resume" not in given:  # then nothing can come from a run folder, so mistakes need not wait for torch
        parse(OPTIONS, given)
    from packtrain.recipes.dpo import dpo

    dpo(**given)
    print(given["output_dir"])
