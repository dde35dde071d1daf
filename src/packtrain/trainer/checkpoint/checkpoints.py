"""`checkpoint-N/`: a model folder, the optimizer's state in safetensors, and `state.json`, which has their checksums.

The batches, the learning rate, dropout and the rounding noise all follow from the seed and the step's number, so the
only other state is what a method adds.
"""

import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from torch import Tensor

from packtrain.distributed.mesh import Ranks
from packtrain.engine.saving import ModelFiles, Snapshot
from packtrain.errors import TrainingError, UsageError
from packtrain.models.peft.files import ADAPTER_CONFIG
from packtrain.storage.checkpoint_state import STATE, Position, State, model_files, read_state, state_text
from packtrain.storage.checksums import checksums_under, first_fault
from packtrain.storage.files import has_json_key, partial_path, unused_name
from packtrain.storage.run_layout import COMPLETIONS, EVENTS, METRICS
from packtrain.trainer.run_dir.outputs.output import Output

logger = logging.getLogger(__name__)


def write_checkpoint(
    output: Output, position: Position, snapshot: Snapshot, tensors: Sequence[Tensor], ranks: Ranks
) -> None:
    """Writes and commits a checkpoint. All ranks call it, with the snapshot's tensors or copies of them."""
    name = position.checkpoint
    folder = partial_path(output.path / f"{name}.{ranks.rank}")
    try:
        with ranks.together():
            folder.mkdir()
        snapshot.write(folder, tensors, ranks)
        with ranks.together():
            own = checksums_under(folder)
            if ranks.is_first:
                for log in (METRICS, EVENTS, COMPLETIONS):
                    output.publish(log)
        with ranks.together():  # apart, since publishing also shows that no other job has taken over
            output.deliver(folder, name)
        files = dict(sorted(each for theirs in ranks.gather(own) for each in theirs.items()))
        with ranks.together():
            if ranks.is_first:
                output.commit(name, state_text(position, files))
    except OSError:
        if ranks.is_first:
            with suppress(OSError):  # the next job does it too
                output.tidy()
        raise


def newest_good(output: Output, ranks: Ranks) -> tuple[Position, list[str]]:
    """The position of the newest good checkpoint, or the start if there are none, and the newer ones that are damaged.

    The ranks that share a folder share the fetching and checking.
    """
    with ranks.together():
        names = output.checkpoints()
    faults: dict[str, str] = {}
    for name in reversed(ranks.gather(names)[0]):
        with ranks.together():
            outcome = _verified(output, name)
        if fault := next((each for each in ranks.gather(outcome) if isinstance(each, str)), None):
            faults[name] = f"{output.name}/{name} is damaged: {fault}."
            if output.sharers.rank == 0:
                output.forget(name)
            continue
        assert isinstance(outcome, Position)
        for fault in faults.values():
            logger.warning("%s Using %s instead.", fault, name)
        return outcome, list(faults)
    if faults:
        raise UsageError(
            f"{next(iter(faults.values()))} No other checkpoint there is whole. Restore one from a copy, or start "
            "again in another --output-dir; if only its optimizer is damaged, with that checkpoint as --model."
        )
    return Position(), []


def set_aside(output: Output, checkpoint: str) -> None:
    """Renames a damaged checkpoint: its name is needed again, but part of it may be worth saving."""
    name = unused_name(f"damaged-{checkpoint}", output.entries())
    output.rename(checkpoint, name)
    logger.warning("%s is kept as %s. Remove it when you no longer need it.", checkpoint, name)


def state_of(output: Output, name: str) -> State | str:
    return read_state(partial(output.read, f"{name}/{STATE}"), f"{output.name}/{name}", name)


class CheckpointModel(ModelFiles):
    """A checkpoint's model, to be copied into the run folder. The engine's weights stay those of the last step."""

    def __init__(self, output: Output, name: str, ranks: Ranks) -> None:
        self._output, self._name = output, name
        self._files = ranks.on_first(self._fetch_and_check)

    @property
    def tensors(self) -> list[Tensor]:
        return []

    def write(self, folder: Path, tensors: Sequence[Tensor], ranks: Ranks) -> None:
        with ranks.together():
            if ranks.is_first:
                for file in self._files:
                    (folder / file).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(self._output.path / self._name / file, folder / file)
                self._output.forget(self._name)

    def _fetch_and_check(self) -> list[str]:
        output, name = self._output, self._name
        state = state_of(output, name)
        files = [] if isinstance(state, str) else list(model_files(state.files))
        if fault := state if isinstance(state, str) else _fault_among(output, name, state, files):
            raise TrainingError(
                f"{output.name}/{name} has the best model, and is damaged: {fault}. Restore it from a copy, or remove "
                "it to take the best of the others, and then --resume."
            )
        return files


def _verified(output: Output, name: str) -> Position | str:
    """The checkpoint's position, or what is wrong with this rank's share of it."""
    state = state_of(output, name)
    if isinstance(state, str):
        return state
    largest_first = sorted(state.files, key=lambda file: -state.files[file].size)
    share = largest_first[output.sharers.rank :: output.sharers.size]
    return _fault_among(output, name, state, share) or state.position


def _fault_among(output: Output, name: str, state: State, files: Sequence[str]) -> str | None:
    """Fetches these files of a checkpoint, up to the first that is damaged."""
    folder = output.path / name
    for file in files:
        output.fetch(f"{name}/{file}")
        # The user may correct an adapter's config when its base model has moved.
        may_be_edited = file == ADAPTER_CONFIG and has_json_key(folder / file, "base_model_name_or_path")
        if not may_be_edited and (fault := first_fault(folder, state.files, [file])):
            return fault
    return None
