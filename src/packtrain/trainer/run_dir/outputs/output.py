"""What a run needs from the place that keeps its files. Names are relative to that place, and failures are OSError."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path

from packtrain.distributed.mesh import MeshDim, Ranks
from packtrain.engine.saving import ModelFiles
from packtrain.errors import TrainingError, UsageError
from packtrain.storage.checksums import Checksums


class ClaimLost(TrainingError):
    """Another job has the output now, so this one must write nothing more."""


class Output(ABC):
    """Every rank may read, `keep` and `deliver`. Only rank 0 claims the output, and makes any other change."""

    name: str  # for the user
    path: Path  # where this machine reads and writes the run's files
    sharers: MeshDim  # the ranks that see this very folder
    advice: str  # for when a write fails

    @abstractmethod
    def entries(self) -> list[str]:
        """The files and folders at the top."""

    @abstractmethod
    def checkpoints(self) -> list[str]:
        """The committed checkpoints, oldest first."""

    @abstractmethod
    def read(self, file: str) -> bytes: ...

    @abstractmethod
    def shared_by(self, ranks: Ranks, cache: Path) -> AbstractContextManager[None]:
        """Sets `path` and `sharers`. All ranks enter it before they call any method below."""

    def fetch(self, name: str) -> None:  # noqa: B027 (only for a remote store)
        """Downloads a file or a folder into `path`, if there is one."""

    def forget(self, checkpoint: str) -> None:  # noqa: B027 (only for a remote store)
        """Frees the space of the tensors that `fetch` brought."""

    @abstractmethod
    def claimed(self) -> AbstractContextManager[object]:
        """Keeps other jobs out, or refuses this one."""

    def check_claim(self) -> None:  # noqa: B027 (only for a claim that can expire)
        """Raises `ClaimLost` if that is known. It is fast enough for every step."""

    @abstractmethod
    def publish(self, name: str) -> None:
        """Makes a file or a folder under `path` durable, if there is one."""

    @abstractmethod
    def keep(self, file: str, content: bytes) -> None:
        """Adds a file that nothing depends on."""

    @abstractmethod
    def deliver(self, folder: Path, checkpoint: str) -> None:
        """Moves a folder's files into a checkpoint that is not yet committed."""

    @abstractmethod
    def commit(self, checkpoint: str, state: str) -> None:
        """Adds `state.json`, which atomically makes the folder a checkpoint."""

    @abstractmethod
    def remove(self, checkpoint: str) -> None: ...

    @abstractmethod
    def rename(self, checkpoint: str, name: str) -> None: ...

    @abstractmethod
    def tidy(self) -> None:
        """Removes what is left of saves that were interrupted."""

    @abstractmethod
    def save_model(self, snapshot: ModelFiles, earlier: Checksums, ranks: Ranks) -> None:
        """Replaces the final model, and keeps what the user has edited of its `earlier` files. All ranks call it."""

    def taken(self) -> UsageError:
        return UsageError(f"Another job is training in {self.name}. Wait, or choose another --output-dir.")
