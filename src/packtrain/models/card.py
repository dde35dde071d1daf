"""The model card."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packtrain.storage import write_text
from packtrain.version import __version__


def write_card(folder: Path, base: str, settings: Mapping[str, Any], *, is_adapter: bool) -> None:
    header = {"library_name": "peft" if is_adapter else "transformers", "pipeline_tag": "text-generation"}
    if not Path(base).is_absolute():  # the Hub refuses a card whose base model is a folder
        header["base_model"] = base
    lines = [f"{key}: {json.dumps(value)}" for key, value in (header | {"tags": ["packtrain"]}).items()]
    facts = json.dumps({"base_model": base} | dict(settings), indent=2).replace("`", "\\u0060")  # stays in its fence
    kind = "A LoRA adapter" if is_adapter else "A causal language model"
    body = f"# Model card\n\n{kind}, written by packtrain {__version__}, with this base model and these settings:"
    write_text(folder / "README.md", "---\n{}\n---\n\n{}\n\n```json\n{}\n```\n".format("\n".join(lines), body, facts))
