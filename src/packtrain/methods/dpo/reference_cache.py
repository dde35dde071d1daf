"""The reference model's log-probabilities: two numbers for each example, kept in the cache and in the run folder."""

import hashlib
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from packtrain.data.cache import code_identity, using_cache
from packtrain.data.preparation import Prepared
from packtrain.data.store import ExampleIndex
from packtrain.engine.policy import Policy
from packtrain.errors import UsageError
from packtrain.models.peft.files import ADAPTER_CONFIG
from packtrain.storage.files import check_format, read_json, write_json
from packtrain.storage.tensor_files import TensorFiles, write_tensors
from packtrain.storage.writing import new_files
from packtrain.version import __version__

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


def identity_of(policy: Policy) -> str:
    """Hashes all that decides the policy's log-probabilities before training. It does not load the model."""
    source, options = policy.pretrained, policy.options
    folder = source.fetch_weights()
    files = [folder / "config.json", *(sorted(folder.glob("*.py")) if source.runs_own_code else ())]
    parts: list[object] = [source.base_fingerprint, policy.dtype, options.load_in_4bit, source.vocabulary]
    if options.fp8:
        parts.append("fp8")
    if source.adapter is not None:
        parts.append(source.adapter.fingerprint())
        files.append(source.adapter.folder / ADAPTER_CONFIG)
    if source.added.new:
        parts += source.added.new, options.lora_r is None  # LoRA starts their biases otherwise
    return hashlib.sha256(repr([*parts, *(path.read_bytes() for path in files)]).encode()).hexdigest()


def _check_words(rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """[examples, 2] -> [examples]"""
    return rows[:, 0] * 0x2545F4914F6CDD1D + rows[:, 1] * 0x5851F42D4C957F2D + 1


class Reference:
    """Two log-probabilities for each example: of a pair's sides, or of a labelled row and its mismatched row."""

    def __init__(self, prepared: Sequence[Prepared]) -> None:
        self._fingerprints = {each.store: each.summary["fingerprint"] for each in prepared}
        self._tables = {name: np.full((len(store), 2), np.nan) for store, name in self._fingerprints.items()}
        self._cached: dict[str, NDArray[np.int64]] = {}  # each row's bits, and their check word
        self._others: dict[str, torch.Tensor] = {}  # a resumed run's, of data that it is not given this time
        self.identity: str | None = None

    def __getitem__(self, key: ExampleIndex) -> NDArray[np.float64]:
        """The example's two values, which are NaN until they are computed."""
        store, index = key
        return self._tables[self._fingerprints[store]][index, :]

    def __setitem__(self, key: ExampleIndex, values: Sequence[float]) -> None:
        store, index = key
        name = self._fingerprints[store]
        self._tables[name][index] = values
        bits = np.array([values], np.float64).view(np.int64)
        self._cached[name][index] = np.append(bits, _check_words(bits))

    @property
    def num_missing(self) -> int:
        return sum(int(np.isnan(table).any(1).sum()) for table in self._tables.values())

    def use_cache(self, folder: Path, settings: object) -> None:
        """Reads the cache, and from now on writes each new value to it at once, so a killed pass loses none.

        A cached row has a check word, which an empty, torn or damaged row does not match.
        """
        with using_cache(folder):
            folder.mkdir(parents=True, exist_ok=True)
            for name, table in self._tables.items():
                key = hashlib.sha256(
                    repr((__version__, code_identity(), self.identity, name, settings)).encode()
                ).hexdigest()[:32]
                with (folder / key).open("ab") as file:
                    os.posix_fallocate(file.fileno(), 0, 24 * len(table))  # a full disk would kill a mapping's writer
                cached = self._cached[name] = np.memmap(folder / key, np.int64, "r+", shape=(len(table), 3))
                is_sound = _check_words(cached[:, :2]) == cached[:, 2]
                np.copyto(table, cached[:, :2].view(np.float64), where=is_sound[:, None] & np.isnan(table))

    def load(self, folder: Path) -> None:
        """Reads a run folder's copy. If that is damaged, the examples are left to be scored again."""
        record: dict[str, Any] = {}
        files = None
        with suppress(UsageError):
            record = read_json(folder / "reference.json")
            files = TensorFiles(folder, "logprobs")
        if isinstance(version := record.get("format_version"), int) and version > FORMAT_VERSION:
            check_format(record, str(folder / "reference.json"), FORMAT_VERSION)
        self.identity = self.identity or record.get("identity")
        if files is None or files.fingerprint() != record.get("xxh3"):
            logger.warning("%s is damaged, so the reference model scores the examples again.", folder)
            return
        for name, stored in files.items():
            if name not in self._tables:
                self._others[name] = stored.clone()
            elif stored.shape == self._tables[name].shape and stored.dtype == torch.float64:
                self._tables[name][:] = stored.numpy()
            else:
                raise UsageError(f"{folder} does not fit the run's data. Restore it from a copy.")

    def save(self, folder: Path) -> None:
        tensors = {name: torch.from_numpy(table) for name, table in self._tables.items()}
        with new_files(folder) as staging:
            write_tensors(staging, "logprobs", self._others | tensors, shard=False)
            record = {"identity": self.identity, "xxh3": TensorFiles(staging, "logprobs").fingerprint()}
            write_json(staging / "reference.json", {"format_version": FORMAT_VERSION, **record})
