"""A run in a folder that all ranks share. A rename commits a checkpoint, and a file lock keeps other jobs out."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from packtrain.distributed.mesh import MeshDim, Ranks
from packtrain.engine.saving import ModelFiles
from packtrain.errors import UsageError
from packtrain.storage.checkpoint_state import STATE, checkpoints_among, read_state
from packtrain.storage.checksums import Checksums
from packtrain.storage.files import partial_path, remove_folder, sync, sync_tree, write_text
from packtrain.storage.writing import locked, move_into, replacing, shelter_for
from packtrain.trainer.run_dir.outputs.output import Output


class FolderOutput(Output):
    advice = "Is the disk full?"

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.path = path
        self.sharers = MeshDim()

    def entries(self) -> list[str]:
        return sorted(entry.name for entry in self.path.iterdir()) if self.path.is_dir() else []

    def checkpoints(self) -> list[str]:
        return checkpoints_among(self.entries())

    def read(self, file: str) -> bytes:
        return (self.path / file).read_bytes()

    @contextmanager
    def shared_by(self, ranks: Ranks, cache: Path) -> Iterator[None]:
        self.sharers = MeshDim(ranks.rank, ranks.size)
        with ranks.together():
            nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
            if not nearest.is_dir() or not os.access(nearest, os.W_OK):
                raise UsageError(f"{nearest} is not a folder that can be written to; choose another --output-dir.")
        if ranks.size > 1:
            self._check_is_shared(ranks.gather(nearest / f".packtrain-{uuid.uuid4().hex}")[0], ranks)
        yield

    def _check_is_shared(self, probe: Path, ranks: Ranks) -> None:
        with ExitStack() as stack:
            with ranks.together():
                if ranks.is_first:
                    probe.touch()
                    stack.callback(probe.unlink)
            seen = ranks.gather(probe.exists())
        if not all(seen):
            raise UsageError(
                f"{self.name} is not the same folder for rank {seen.index(False)} as for rank 0. Give --output-dir "
                "a folder that all nodes share, or an s3:// address."
            )

    def claimed(self) -> AbstractContextManager[object]:
        return locked(self.path, self.taken())

    def publish(self, name: str) -> None:
        if (self.path / name).exists():
            sync_tree(self.path / name)

    def keep(self, file: str, content: bytes) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / file).write_bytes(content)

    def deliver(self, folder: Path, checkpoint: str) -> None:
        sync_tree(folder)
        move_into(partial_path(self.path / checkpoint), folder, [entry.name for entry in folder.iterdir()])
        folder.rmdir()

    def commit(self, checkpoint: str, state: str) -> None:
        staging = partial_path(self.path / checkpoint)
        write_text(staging / STATE, state)
        staging.rename(self.path / checkpoint)
        sync(self.path)

    def remove(self, checkpoint: str) -> None:
        """What the user has put into the checkpoint, such as results or an export, moves to a subfolder of the run."""
        folder = self.path / checkpoint
        state = read_state((folder / STATE).read_bytes, str(folder))
        if not isinstance(state, str) and not folder.is_symlink():
            ours = {STATE, *(name.partition("/")[0] for name in state.files)}
            if added := sorted({entry.name for entry in folder.iterdir()} - ours):
                names = [f"{checkpoint}/{name}" for name in added]
                move_into(self.path / shelter_for(names, self.name, self.entries()), self.path, names)
        remove_folder(folder)

    def rename(self, checkpoint: str, name: str) -> None:
        (self.path / checkpoint).rename(self.path / name)
        sync(self.path)

    def tidy(self) -> None:
        for unfinished in self.path.glob(".checkpoint-*.partial"):
            if unfinished.is_symlink():
                unfinished.unlink()
            else:
                shutil.rmtree(unfinished)

    def save_model(self, snapshot: ModelFiles, earlier: Checksums, ranks: Ranks) -> None:
        snapshot.write_over(replacing(self.path, known=earlier, set_aside=True), ranks)
