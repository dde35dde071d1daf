"""Records an adapter's base model in the metadata of its safetensors file, which other tools ignore."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

from safetensors import safe_open

from packtrain.errors import UsageError
from packtrain.storage.files import read_json

_PREFIX = "packtrain."
DROPOUT = f"{_PREFIX}lora_dropout"
# The fallback leaves a mixture's fused experts unrounded, and the decoder rounds them too.
LINEARS_IN_4_BITS, EXPERTS_IN_4_BITS = FOUR_BITS = "4bit", "4bit+experts"


def metadata_of(weights: Path) -> dict[str, str]:
    with safe_open(weights, "pt") as file:
        return file.metadata() or {}


class BaseRecord(NamedTuple):
    """The base weights that an adapter was trained on. All fields are None for an adapter from another tool."""

    base_fingerprint: str | None = None
    base_commit: str | None = None
    base_precision: str | None = None  # of the frozen linear layers: one of `FOUR_BITS`, "fp8", or the compute dtype

    def as_metadata(self) -> dict[str, str]:
        return {_PREFIX + key: value for key, value in self._asdict().items() if value is not None}

    @classmethod
    def read(cls, metadata: Mapping[str, str], folder: Path) -> Self:
        """Reads the weights' `metadata`, or else the run.json of the run that `folder` belongs to."""
        if any(record := cls(*(metadata.get(_PREFIX + key) for key in cls._fields))):
            return record
        is_checkpoint = (folder / "state.json").exists() and not (folder / "run.json").exists()
        try:
            run = read_json((folder.resolve().parent if is_checkpoint else folder) / "run.json")
        except UsageError:  # the adapter works without its run
            return record
        settings = run.get("settings")
        precision = LINEARS_IN_4_BITS if isinstance(settings, dict) and settings.get("load_in_4bit") is True else None
        stated = run.get("base_fingerprint"), run.get("base_commit"), precision
        return cls(*(each if isinstance(each, str) else None for each in stated))
