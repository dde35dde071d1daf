"""Records an adapter's base model in the metadata of its safetensors file, which other tools ignore."""

from pathlib import Path
from typing import NamedTuple, Self

from safetensors import safe_open

from packtrain.errors import UsageError
from packtrain.storage.files import read_json

_PREFIX = "packtrain."


class BaseRecord(NamedTuple):
    """The base weights that an adapter was trained on. All fields are None for an adapter from another tool."""

    base_fingerprint: str | None = None
    base_commit: str | None = None
    base_precision: str | None = None  # of the frozen linear layers: "4bit", "fp8", or the compute dtype

    def as_metadata(self) -> dict[str, str]:
        return {_PREFIX + key: value for key, value in self._asdict().items() if value is not None}

    @classmethod
    def read(cls, weights: Path, folder: Path) -> Self:
        """Reads the metadata of `weights`, or else the run.json of the run that `folder` belongs to."""
        with safe_open(weights, "pt") as file:
            metadata = file.metadata() or {}
        if any(record := cls(*(metadata.get(_PREFIX + key) for key in cls._fields))):
            return record
        is_checkpoint = (folder / "state.json").exists() and not (folder / "run.json").exists()
        try:
            run = read_json((folder.resolve().parent if is_checkpoint else folder) / "run.json")
        except UsageError:  # the adapter works without its run
            return record
        settings = run.get("settings")
        precision = "4bit" if isinstance(settings, dict) and settings.get("load_in_4bit") is True else None
        stated = run.get("base_fingerprint"), run.get("base_commit"), precision
        return cls(*(each if isinstance(each, str) else None for each in stated))
