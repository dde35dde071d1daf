"""The model card."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packtrain.credentials import redacted_json
from packtrain.models.kinds import Kind
from packtrain.storage.files import write_text
from packtrain.storage.s3_settings import is_on_s3
from packtrain.version import __version__

# For each kind of model: its description in the model card, and its pipeline_tag on the Hub.
_SHOWN = {
    "causal": ("A causal language model", "text-generation"),
    "classifier": ("A classifier", "text-classification"),
    "seq2seq": ("An encoder-decoder model", "text2text-generation"),
    "encoder": ("An encoder", "fill-mask"),
}


def write_card(
    folder: Path, base: str, settings: Mapping[str, Any], kind: Kind, *, is_adapter: bool, library: str = "transformers"
) -> None:
    """Writes README.md. A card is published with its model, so it names the base only if that is on the Hub."""
    origin = {} if is_local(base) or is_on_s3(base) else {"base_model": base}
    called, task = _SHOWN[kind]
    header = {"library_name": "peft" if is_adapter else library, "pipeline_tag": task, **origin}
    lines = [f"{key}: {json.dumps(value)}" for key, value in (header | {"tags": ["packtrain"]}).items()]
    facts = _fenced(origin | dict(settings))
    called = "A LoRA adapter" if is_adapter else called
    body = f"# Model card\n\n{called}, written by packtrain {__version__}, with these settings:"
    write_text(folder / "README.md", "---\n{}\n---\n\n{}\n\n```json\n{}\n```\n".format("\n".join(lines), body, facts))


def add_metrics(folder: Path, metrics: Mapping[str, Any]) -> None:
    """Appends to the model card the metrics of the step that the weights are from."""
    card = folder / "README.md"
    section = f"\n## Metrics\n\nLogged at the step of these weights:\n\n```json\n{_fenced(metrics)}\n```\n"
    write_text(card, card.read_text(encoding="utf-8") + section)


def _fenced(facts: Mapping[str, Any]) -> str:
    return json.dumps(redacted_json(facts), indent=2).replace("`", "\\u0060")  # stays in its fence


def is_local(location: str) -> bool:
    """Whether a model's or a dataset's location is a path on this machine, and not a Hub name or a remote URL."""
    is_spelt_so = location.startswith(("/", ".", "~")) or re.search(r"(file|local)://", location, re.IGNORECASE)
    return bool(is_spelt_so) or os.path.exists(location)  # noqa: PTH110 (Path.exists fails on a long URL)
