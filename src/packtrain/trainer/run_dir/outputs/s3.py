"""A run under a prefix on S3, which has no rename: a checkpoint is committed by its `state.json`, which goes last.

Each machine has a working folder in the cache, for the files that are on their way up or down.
"""

import hashlib
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from filelock import FileLock

from packtrain.config.env_file import load_env_file
from packtrain.distributed.mesh import MeshDim, Ranks
from packtrain.engine.saving import ModelFiles
from packtrain.rank_info import this_machine
from packtrain.storage.bucket import Bucket
from packtrain.storage.checkpoint_state import STATE, checkpoints_among
from packtrain.storage.checksums import Checksums, checksum_of
from packtrain.storage.files import files_under
from packtrain.storage.manifest import WEIGHT_FILES, is_weights
from packtrain.storage.run_layout import UNFINISHED
from packtrain.storage.writing import shelter_for
from packtrain.trainer.run_dir.outputs.lease import Lease
from packtrain.trainer.run_dir.outputs.output import Output

_LARGE_FILES = ("checkpoint-*", "reference/*", "adapter_model.safetensors", *WEIGHT_FILES)


class S3Output(Output):
    advice = "Check the connection, the bucket and the credentials, and that the disk of --cache-dir is not full."

    def __init__(self, url: str) -> None:
        load_env_file()
        self.name = url.rstrip("/")
        self._bucket = Bucket(self.name)

    def entries(self) -> list[str]:
        return self._bucket.entries()

    def checkpoints(self) -> list[str]:
        marks = self._bucket.files(UNFINISHED)
        files = set(self._bucket.files("checkpoint-"))
        folders = checkpoints_among(file.partition("/")[0] for file in files if "/" in file)
        return [each for each in folders if f"{each}/{STATE}" in files or UNFINISHED + each not in marks]

    def read(self, file: str) -> bytes:
        return self._bucket.read(file).content

    @contextmanager
    def shared_by(self, ranks: Ranks, cache: Path) -> Iterator[None]:
        place = f"{this_machine()} {cache.resolve()}"
        job = ranks.gather(uuid.uuid4().hex)[0]
        places = ranks.gather(place)
        self.sharers = MeshDim(places[: ranks.rank].count(place), places.count(place))
        self.path = cache.resolve() / "outputs" / hashlib.sha256(f"{job} {place!r}".encode()).hexdigest()[:32]
        with ExitStack() as stack:
            with ranks.together():
                if self.sharers.rank == 0:
                    stack.enter_context(_working_folder(self.path))
            yield

    def fetch(self, name: str) -> None:
        for file in self._bucket.files(name):
            if Path(file).is_relative_to(name) and ".." not in Path(file).parts:
                self._bucket.download(file, self.path / file)

    def forget(self, checkpoint: str) -> None:
        for file in (self.path / checkpoint).glob("*.safetensors"):
            file.unlink()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        self._lease = Lease(self.name)
        if not self._lease.acquire():
            raise self.taken()
        with self._lease.kept():
            yield

    def check_claim(self) -> None:
        self._lease.check()

    def publish(self, name: str) -> None:
        self._lease.renew()
        for file in files_under(self.path / name):
            self._bucket.upload(file, file.relative_to(self.path).as_posix())

    def keep(self, file: str, content: bytes) -> None:
        (self.path / file).write_bytes(content)
        self._bucket.upload(self.path / file, file)

    def deliver(self, folder: Path, checkpoint: str) -> None:
        self._bucket.write(UNFINISHED + checkpoint, "")
        self._upload_and_remove(folder, f"{checkpoint}/")

    def commit(self, checkpoint: str, state: str) -> None:
        self._lease.renew()
        self._bucket.write(f"{checkpoint}/{STATE}", state)
        with suppress(OSError):  # beside state.json it means nothing, and `tidy` removes it
            self._bucket.delete(UNFINISHED + checkpoint)

    def remove(self, checkpoint: str) -> None:
        self._lease.renew()
        self._bucket.write(UNFINISHED + checkpoint, "")
        self._bucket.delete(f"{checkpoint}/{STATE}")
        for file in self._bucket.files(f"{checkpoint}/"):
            self._bucket.delete(file)
        self._bucket.delete(UNFINISHED + checkpoint)

    def rename(self, checkpoint: str, name: str) -> None:
        for file in self._bucket.files(f"{checkpoint}/"):
            self._bucket.copy(file, name + file.removeprefix(checkpoint))
        self.remove(checkpoint)

    def tidy(self) -> None:
        self._lease.renew()
        for unfinished in set(checkpoints_among(self.entries())) - set(self.checkpoints()):
            self.remove(unfinished)
        for mark in self._bucket.files(UNFINISHED):
            self._bucket.delete(mark)
        self._bucket.abort_uploads(_LARGE_FILES)

    def save_model(self, snapshot: ModelFiles, earlier: Checksums, ranks: Ranks) -> None:
        folder = self.path / f"model-{ranks.rank}"
        with ranks.together():
            folder.mkdir()
            if ranks.is_first:
                self._keep_edits(earlier)
        snapshot.write(folder, snapshot.tensors, ranks)
        written = {name for names in ranks.gather([file.name for file in folder.iterdir()]) for name in names}
        with ranks.together():
            if ranks.is_first:
                self._lease.renew()
        with ranks.together():
            self._upload_and_remove(folder, "")
            if ranks.is_first:
                for old in set(self.entries()) - written:
                    if any(fnmatch(old, pattern) for pattern in WEIGHT_FILES):  # two sets of shards must not mix
                        self._bucket.delete(old)

    def _keep_edits(self, earlier: Checksums) -> None:
        """Copies the final model's files that the user has edited into a subfolder."""
        names = [name for name in earlier if not is_weights(name)]
        for name in names:
            self.fetch(name)
        fetched = (name for name in names if (self.path / name).is_file())
        if edited := [name for name in fetched if checksum_of(self.path / name) != earlier[name]]:
            shelter = shelter_for(edited, self.name, self.entries())
            for name in edited:
                self._bucket.upload(self.path / name, f"{shelter}/{name}")

    def _upload_and_remove(self, folder: Path, prefix: str) -> None:
        for file in files_under(folder):
            self._bucket.upload(file, prefix + file.relative_to(folder).as_posix())
        shutil.rmtree(folder)


@contextmanager
def _working_folder(path: Path) -> Iterator[None]:
    """Makes and locks a folder for the body. Any other that is not locked was left by a killed job, and is removed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for other in [each for each in path.parent.iterdir() if each.is_dir()]:
        with suppress(OSError), FileLock(other.with_suffix(".lock"), timeout=0):  # a timeout is an OSError
            _discard(other)
    with FileLock(path.with_suffix(".lock")):
        path.mkdir()
        try:
            yield
        finally:
            _discard(path)


def _discard(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.with_suffix(".lock").unlink(missing_ok=True)
