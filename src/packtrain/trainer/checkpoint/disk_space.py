"""Finds before the first step whether the disk has room for what the run must write."""

import logging
import math
import shutil
from collections.abc import Iterable
from pathlib import Path

from packtrain.config.training import TrainingOptions
from packtrain.engine.engine import Engine
from packtrain.errors import UsageError
from packtrain.storage.files import files_under
from packtrain.trainer.run_dir.outputs.folder import FolderOutput
from packtrain.trainer.run_dir.run import RunFolder
from packtrain.trainer.schedule import in_steps
from packtrain.wording import counted

logger = logging.getLogger(__name__)

_BYTES_FOR_EACH_TOKEN = 160  # in all of a tokenizer's files
_OTHER_BYTES = 2**16  # configs, code, headers and logs


def check_disk_space(engine: Engine, run: RunFolder, options: TrainingOptions, total_steps: int) -> None:
    """Refuses a disk without room for a checkpoint and the final model. All ranks call it."""
    output = run.output
    steps_left = total_steps - run.position.step
    if steps_left <= 0:
        return
    model, checkpoint = _sizes(engine, output.path)
    with engine.ranks.together():
        if output.sharers.rank != 0:
            return
        usage = shutil.disk_usage(next(each for each in (output.path, *output.path.parents) if each.exists()))
        if usage.total == 0:  # a mounted bucket may not know its size
            return
        if not isinstance(output, FolderOutput):  # one save at a time passes through, after the fetched one has gone
            fetched = _bytes_in(output.path.glob("checkpoint-*"))
            _require(checkpoint, usage.free + fetched, output.path, "a checkpoint on its way up", "--cache-dir")
            return
        free = usage.free + _bytes_in(output.path.glob(".*.partial"))
        stored = len(output.checkpoints())
        bests = bool(options.criterion) + len(run.earlier_bests)  # which stay too
        limit = options.save_total_limit and options.save_total_limit + bests
        pruned = max(stored + 1 - limit, 0) * checkpoint if limit else 0
        needed = checkpoint + max(model - pruned, 0)
        _require(needed, free, output.path, "a checkpoint and the final model", "--output-dir")
        saves = math.ceil(steps_left / in_steps(options.save_steps, total_steps))
        held = min(saves, max(limit + 1 - stored, 1)) if limit else saves
        if held * checkpoint > free:
            logger.warning(
                "The disk of %s has room for %s, and the run will hold %d more. It stops when the disk is "
                "full, unless you free some space or lower --save-total-limit.",
                *(output.name, counted(free // checkpoint, "more checkpoint"), held),
            )


def _sizes(engine: Engine, folder: Path) -> tuple[int, int]:
    """The bytes of a model and of a checkpoint, as far as they are written by the ranks that share `folder`."""
    weights, everything = (engine.snapshot(with_optimizer=each).tensors for each in (False, True))
    own = sum(each.nbytes for each in weights), sum(each.nbytes for each in everything)
    gathered = engine.ranks.gather((folder, *own, sum(each.numel() for each in weights)))
    beside = _OTHER_BYTES + _BYTES_FOR_EACH_TOKEN * len(engine.pretrained.tokenizer)
    if engine.loaded.adapter is None:  # tensors that are not trained, such as a vision tower's, are carried over
        stored = engine.pretrained.weight_files().places.values()
        untrained = sum(math.prod(place.shape) for place in stored) - sum(count for *_, count in gathered)
        beside += max(untrained, 0) * max(stored, key=lambda place: math.prod(place.shape)).dtype.itemsize
    here = [(model, checkpoint) for path, model, checkpoint, _ in gathered if path == folder]
    return sum(model for model, _ in here) + beside, sum(checkpoint for _, checkpoint in here) + beside


def _require(needed: int, free: int, folder: Path, purpose: str, option: str) -> None:
    if needed > free:
        raise UsageError(
            f"The disk of {folder} has {free / 2**20:,.1f} MiB free, and the run needs about {needed / 2**20:,.1f} MiB "
            f"for {purpose}. Free some space, or choose another {option}."
        )


def _bytes_in(folders: Iterable[Path]) -> int:
    return sum(file.stat().st_size for folder in folders for file in files_under(folder))
