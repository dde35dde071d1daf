"""The model card."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packtrain.credentials import redacted_json
from packtrain.storage.files import write_text
from packtrain.version import __version__


def write_card(folder: Path, base: str, settings: Mapping[str, Any], *, is_adapter: bool) -> None:
    """Writes README.md. A card is published with its model, so it names the base only if that is on the Hub."""
    origin = {} if is_local(base) else {"base_model": base}
    header = {"library_name": "peft" if is_adapter else "transformers", "pipeline_tag": "text-generation", **origin}
    lines = [f"{key}: {json.dumps(value)}" for key, value in (header | {"tags": ["packtrain"]}).items()]
    facts = json.dumps(redacted_json(origin | dict(settings)), indent=2).replace("`", "\\u0060")  # stays in its fence
    kind = "A LoRA adapter" if is_adapter else "A causal language model"
    body = f"# Model card\n\n{kind}, written by packtrain {__version__}, with these settings:"
    write_text(folder / "README.md", "---\n{}\n---\n\n{}\n\n```json\n{}\n```\n".format("\n".join(lines), body, facts))


def is_local(location: str) -> bool:
    """Whether a model's or a dataset's location is a path on this machine, and not a Hub name or a remote URL."""
    is_spelt_so = location.startswith(("/", ".", "~")) or re.search(r"(file|local)://", location, re.IGNORECASE)
    return bool(is_spelt_so) or os.path.exists(location)  # noqa: PTH110 (Path.exists fails on a long URL)
