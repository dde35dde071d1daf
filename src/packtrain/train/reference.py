"""The reference model's log-probabilities: two numbers for each example, kept in the cache and in the run folder."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from packtrain.data.preparation import Prepared
from packtrain.data.store import Place
from packtrain.errors import UsageError, first_line
from packtrain.storage import new_files, read_json, write_json
from packtrain.tensor_files import TensorFiles, write_tensors
from packtrain.train.engine import Engine
from packtrain.version import __version__

FORMAT_VERSION = 1

_MODEL_FILES = ("model*.safetensors*", "adapter_model.safetensors", "config.json", "adapter_config.json", "*.py")


def identity_of(engine: Engine) -> str:
    """Covers what decides the engine's log-probabilities before it trains. It reads the weights, and loads none."""
    source, options = engine.pretrained, engine.options
    digest = xxhash.xxh3_128(repr((engine.dtype, options.load_in_4bit, source.runs_own_code)).encode())
    new_rows = source.added.new and (source.added.new, options.lora_r is None)  # LoRA starts their biases otherwise
    digest.update(repr((source.vocabulary, new_rows or None)).encode())
    for folder in (source.fetch_weights(), *([source.adapter.folder] if source.adapter is not None else [])):
        for path in sorted(path for pattern in _MODEL_FILES for path in folder.glob(pattern)):
            if path.suffix != ".py" or source.runs_own_code:
                with path.open("rb") as file:
                    while block := file.read(1 << 22):
                        digest.update(block)
    return digest.hexdigest()


class Reference:
    """A table holds the complement of each float's bits, so the zeros of a new file read as NaN: not yet computed."""

    def __init__(self, prepared: Sequence[Prepared]) -> None:
        self._fingerprints = {each.store: each.summary["fingerprint"] for each in prepared}
        self._tables = {name: np.zeros((len(store), 2), np.int64) for store, name in self._fingerprints.items()}
        self._cached: dict[str, NDArray[np.int64]] = {}
        self._others: dict[str, torch.Tensor] = {}  # a resumed run's, of data that it is not given this time
        self.identity: str | None = None

    def __getitem__(self, places: Iterable[Place]) -> NDArray[np.float64]:
        rows = [self._tables[self._fingerprints[store]][index] for store, index in places]
        return (~np.array(rows, np.int64).reshape(-1, 2)).view(np.float64)

    def __setitem__(self, place: Place, values: Sequence[float]) -> None:
        store, index = place
        for tables in filter(None, (self._tables, self._cached)):
            tables[self._fingerprints[store]][index] = ~np.array(values, np.float64).view(np.int64)

    def missing(self, places: Iterable[Place]) -> list[Place]:
        return [place for place in places if not self._tables[self._fingerprints[place[0]]][place[1]].all()]

    @property
    def is_complete(self) -> bool:
        return all(table.all() for table in self._tables.values())

    def use_cache(self, folder: Path, settings: object) -> None:
        """Takes what is there, and adds each new value at once, so a killed pass loses nothing."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for name, table in self._tables.items():
                key = hashlib.sha256(repr((__version__, self.identity, name, settings)).encode()).hexdigest()[:32]
                with (folder / key).open("ab") as file:
                    os.posix_fallocate(file.fileno(), 0, table.nbytes)  # a full disk would kill a writer to a mapping
                self._cached[name] = np.memmap(folder / key, np.int64, "r+", shape=table.shape)
                np.copyto(table, self._cached[name], where=table == 0)
        except OSError as error:
            raise UsageError(
                f"The cache in {folder} cannot be used: {first_line(error)}. Free some space, or set --cache-dir."
            ) from error

    def load(self, folder: Path) -> None:
        self.identity = read_json(folder / "reference.json", newest_format=FORMAT_VERSION).get("identity")
        for name, stored in TensorFiles(folder, "logprobs").items():
            if name not in self._tables:
                self._others[name] = stored.clone()
            elif stored.shape == self._tables[name].shape and stored.dtype == torch.float64:
                self._tables[name][:] = np.where(stored.isnan(), 0, ~stored.numpy().view(np.int64))
            else:
                raise UsageError(f"{folder} does not fit the run's data. Restore it from a copy.")

    def save(self, folder: Path) -> None:
        tensors = {name: torch.from_numpy((~table).view(np.float64)) for name, table in self._tables.items()}
        with new_files(folder) as staging:
            write_tensors(staging, "logprobs", self._others | tensors, shard=False)
            write_json(staging / "reference.json", {"format_version": FORMAT_VERSION, "identity": self.identity})
