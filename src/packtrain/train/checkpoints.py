"""`checkpoint-N/`: a model folder, the optimizer's state in safetensors, and the run's position in JSON.

The batches, the learning rate and the rounding noise all follow from the step's number, so there is no other state.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from packtrain.errors import UsageError
from packtrain.storage import new_folder, partial_path, read_json, remove_folder, write_json
from packtrain.tensor_files import TensorFiles
from packtrain.train.engine import Engine

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Position:
    step: int = 0
    updates: int = 0  # the steps that were not skipped
    skips_in_a_row: int = 0
    num_tokens: int = 0


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first. A checkpoint only gets its name once it is whole."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", path.name)]
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))


def save_checkpoint(folder: Path, engine: Engine, position: Position, keep: int | None) -> None:
    ranks, checkpoint = engine.ranks, folder / f"checkpoint-{position.step}"
    with ranks.together(), ExitStack() as stack:
        with ranks.together():
            staging = stack.enter_context(new_folder(checkpoint)) if ranks.is_first else partial_path(checkpoint)
        snapshot = engine.snapshot(with_optimizer=True)
        snapshot.write(staging, snapshot.tensors, ranks)
        if ranks.is_first:
            write_json(staging / "state.json", {"format_version": FORMAT_VERSION, **asdict(position)})
    for old in checkpoints_in(folder)[:-keep] if keep and ranks.is_first else ():
        remove_folder(old)


def read_position(checkpoint: Path) -> Position:
    state = read_json(checkpoint / "state.json", newest_format=FORMAT_VERSION)
    try:
        position = TypeAdapter(Position).validate_python({key: state.get(key) for key in asdict(Position())})
    except ValidationError:
        position = Position()
    if checkpoint.name != f"checkpoint-{position.step}":
        raise UsageError(f"{checkpoint / 'state.json'} does not describe this checkpoint. Restore it from a copy.")
    return position


@contextmanager
def naming_the_checkpoint_before(checkpoint: Path | None) -> Iterator[None]:
    """Adds a second remedy to the error about a damaged checkpoint."""
    try:
        yield
    except UsageError as error:
        if checkpoint is None or len(found := checkpoints_in(checkpoint.parent)) < 2:
            raise
        raise UsageError(f"{error} Or remove {checkpoint.name} to resume from {found[-2].name}.") from error


def restore_optimizer(checkpoint: Path, engine: Engine, position: Position) -> None:
    engine.optimizer.load(TensorFiles(checkpoint, "optimizer"), position.updates, str(checkpoint))
