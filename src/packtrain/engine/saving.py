"""The trained model or adapter as a folder, written by all ranks together."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import islice, starmap
from pathlib import Path

import torch
from torch import Tensor

from packtrain.distributed.gathered_save import Assembly
from packtrain.distributed.mesh import Ranks
from packtrain.distributed.pieces import held_by, rows_within
from packtrain.errors import UsageError
from packtrain.models.hf.config import SavedWeights
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.hf.reading import CONFIG, TOKENIZER_FILES
from packtrain.models.loading import Loaded
from packtrain.models.peft.adapter import Adapter
from packtrain.models.peft.experts import conversions_for_peft
from packtrain.models.peft.files import ADAPTER_CONFIG, ADAPTER_STEM
from packtrain.models.trainable import TrainableModel
from packtrain.storage.manifest import is_weights, read_manifest
from packtrain.storage.run_layout import METHOD_STATE
from packtrain.storage.tensor_files import Piece, write_tensors
from packtrain.storage.writing import claimed, foreign_file, replacing

_MODEL_FILES = (CONFIG, ADAPTER_CONFIG, *TOKENIZER_FILES)  # a loader would read them with the new weights
_OUR_HEADER = b'{"__metadata__": {"format": "pt"'  # the safetensors library writes no spaces


@contextmanager
def saving_into(folder: Path, loaded: Loaded) -> Iterator[Path]:
    """Claims a folder for `Engine.save`, and yields where to write. Only an earlier such save is replaced."""
    if folder.parts[:1] and folder.parts[0].endswith(":"):
        raise UsageError(f"{folder} looks like a URL. Save to a local folder.")
    other = ("a model", CONFIG) if loaded.adapter else ("an adapter", f"{ADAPTER_STEM}.safetensors")
    for content, file in (("a run", "run.json"), ("a checkpoint", "optimizer*.safetensors"), other):
        if any(folder.glob(file)):
            raise UsageError(f"{folder} holds {content}, which would be overwritten. Choose another folder.")
    with claimed(folder):
        is_recorded = read_manifest(folder) is not None
        is_unrecorded_save = not is_recorded and _may_be_unrecorded_save(folder)
        if not is_recorded and not is_unrecorded_save:
            for entry in sorted(folder.iterdir()):
                if entry.name in _MODEL_FILES or is_weights(entry.name):
                    raise foreign_file(folder, entry.name)
        with replacing(folder, set_aside=is_unrecorded_save) as staging:
            yield staging


def _may_be_unrecorded_save(folder: Path) -> bool:
    """Version 0.1 wrote no manifest. An export without its README looks the same, so such weights are set aside."""
    weights = [entry for entry in folder.iterdir() if is_weights(entry.name)]
    if not weights or (folder / "state.json").exists() or (folder / "README.md").exists():
        return False
    return all(each.suffix == ".json" or _has_our_header(each) for each in weights)


def _has_our_header(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(8 + len(_OUR_HEADER))[8:] == _OUR_HEADER


class ModelFiles(ABC):
    """What a save writes. All ranks call its methods together."""

    @property
    @abstractmethod
    def tensors(self) -> list[Tensor]: ...

    @abstractmethod
    def write(self, folder: Path, tensors: Sequence[Tensor], ranks: Ranks) -> None: ...

    def write_over(self, target: AbstractContextManager[Path], ranks: Ranks) -> None:
        """Replaces the model in a folder that all ranks share. Only the first enters `target`, to stage the files."""
        with ranks.together(), ExitStack() as stack:
            staging = ranks.on_first(lambda: stack.enter_context(target))
            self.write(staging, self.tensors, ranks)


class Snapshot(ModelFiles):
    """The tensors and files that a save writes. All ranks make the snapshot together, and all write it."""

    def __init__(
        self,
        loaded: Loaded,
        source: Pretrained,
        stops: Iterable[int | str],
        ranks: Ranks,
        optimizer: Sequence[Piece] | None = None,
    ) -> None:
        self._source = source
        self._stops = set(stops)
        self.method_state: Mapping[str, Tensor] = {}
        self._adapter = loaded.adapter
        self._saved_weights = None if loaded.adapter else _describe(loaded.model)
        self._assemblies = [_weights(loaded, ranks)]
        if optimizer is not None:
            self._assemblies.append(Assembly("optimizer", optimizer, ranks))

    @property
    def tensors(self) -> list[Tensor]:
        """This rank's tensors, mostly as views of what the next step will change."""
        return [tensor for assembly in self._assemblies for tensor in assembly.tensors]

    def write(self, folder: Path, tensors: Sequence[Tensor], ranks: Ranks) -> None:
        """Writes this rank's files, from `self.tensors` or copies of them. The folders need not be one and the same."""
        given = iter(tensors)
        for assembly in self._assemblies:
            with ranks.together():
                assembly.write(folder, list(islice(given, len(assembly.tensors))), ranks)
        with ranks.together():
            if ranks.is_first:
                if self._adapter is not None:
                    self._adapter.write_config(folder)
                self._source.write_files(folder, self._saved_weights, self._stops)
                if self.method_state:
                    write_tensors(folder, METHOD_STATE, self.method_state, shard=False)


def _describe(model: TrainableModel) -> SavedWeights:
    config = copy.deepcopy(model.config)  # a fallback model changes its own while a save is running
    return SavedWeights(config, max(model.parameters(), key=Tensor.numel).dtype)


def _weights(loaded: Loaded, ranks: Ranks) -> Assembly:
    model, adapter = loaded
    if adapter is not None:
        pieces = list(_adapter_pieces(model, adapter))
        conversions = conversions_for_peft(adapter.ranks)
        metadata = adapter.metadata
        return Assembly(ADAPTER_STEM, pieces, ranks, shard=False, conversions=conversions, metadata=metadata)
    pieces = [*(held.piece for held in held_by(model)), *starmap(Piece.whole, model.stored_buffers().items())]
    for name, parameter, rows in model.named_slices():
        if rows.start == rows.stop:  # no rank holds any of it, as with a shared expert of width 0
            pieces.append(Piece.whole(name, torch.empty(parameter.shape, dtype=parameter.dtype)))
    if model.file_layout is not None:
        model.file_layout.leave_files(keep=ranks.is_first)
    return Assembly("model", pieces, ranks, layout=model.file_layout)


def _adapter_pieces(model: TrainableModel, adapter: Adapter) -> Iterator[Piece]:
    for name, buffer in model.stored_buffers().items():
        if adapter.holds(name):
            yield Piece.whole(adapter.key_of(name), buffer)
    slices = {each.name: each for each in (*model.base_slices(), *model.named_slices())}
    wanted = (each for name, each in slices.items() if adapter.holds(name) or name in adapter.token_ids)
    for piece, _ in held_by(model, wanted):
        if adapter.holds(piece.name):
            yield piece._replace(name=adapter.key_of(piece.name))
        if ids := adapter.token_ids.get(piece.name):
            before, own = rows_within(piece, torch.tensor(ids, device=piece.values.device))
            if len(own):
                shape, corner = (len(ids), *piece.shape[1:]), (before, piece.corner[1])
                yield Piece(adapter.rows_key_of(piece.name), shape, corner, piece.values[own])
