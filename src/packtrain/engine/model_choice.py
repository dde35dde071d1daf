"""Resolves the user's `--model`: finds the latest model of a run folder, and refuses a damaged one."""

import logging
import re
from pathlib import Path

from packtrain.config.engine import EngineOptions
from packtrain.engine.chat_defaults import set_chat_defaults
from packtrain.errors import UsageError
from packtrain.models.hf.mirror import entries_of, local_folder, look_again
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.hf.processor import cap_image_tokens, take_processors_template
from packtrain.models.peft.files import ADAPTER_CONFIG
from packtrain.storage.checkpoint_state import STATE, checkpoints_among, model_files, read_state
from packtrain.storage.checksums import Checksums, first_fault
from packtrain.storage.files import has_json_key, read_json, refusing_os_errors
from packtrain.storage.manifest import MANIFEST, is_weights, read_manifest
from packtrain.storage.s3_settings import is_on_s3

logger = logging.getLogger(__name__)

_OPTIONAL = "generation_config.json"  # people delete it to get transformers' defaults


def open_model(name: str, options: EngineOptions, *, is_checked: bool = False) -> Pretrained:
    """Opens the model that `model_in` chooses. A checkpoint that is being resumed `is_checked` already."""
    look_again()
    source = Pretrained.open(
        name if is_checked else model_in(name),
        chat_template=options.chat_template,
        add_tokens=options.add_tokens,
        trust_remote_code=options.trust_remote_code,
        for_adapter=options.lora_r is not None,
    )
    if options.chat_template is None:
        take_processors_template(source)
    set_chat_defaults(source, options)
    if options.max_image_tokens is not None:
        cap_image_tokens(source, options.max_image_tokens)
    if source.adapter is not None and not is_checked:
        _check_checkpoint(source.base)
    return source


def model_in(name: str, *, read_weights: bool = True) -> str:
    """Returns `name`, or for a run the folder of its latest model: the final one, or a later checkpoint.

    A checkpoint or a saved model that does not match its checksums is refused.
    """
    look_again()
    name = name.rstrip("/") if is_on_s3(name) else name
    folder = Path(local_folder(name))
    with refusing_os_errors(f"{name} cannot be read", "Check the path and its permissions."):
        if not folder.is_dir():
            return name
        if _is_checkpoint(folder):
            _check_checkpoint(name, read_weights=read_weights)
        elif _is_run(folder):
            return _latest_in(name, read_weights)
        elif _is_half_written(folder):
            raise UsageError(f"{name} holds only part of a model, since its save was cut short. Save it again.")
        elif fault := _saved_model_fault(name, read_weights):
            raise UsageError(
                f"The model in {name} is damaged: {fault}. Save it again, or restore it from a copy. If you changed "
                f"it on purpose, remove {_within(name, MANIFEST)}."
            )
    return name


def _check_checkpoint(name: str, *, read_weights: bool = True) -> None:
    """Refuses a checkpoint whose model is damaged. Any other folder passes."""
    if _is_checkpoint(Path(local_folder(name))) and (fault := _checkpoint_fault(name, read_weights)):
        raise UsageError(
            f"{name} is damaged: {fault}. Restore it from a copy, or use another checkpoint. If you changed it on "
            f"purpose, use a copy of it without {STATE}."
        )


def has_final_model(run: Path) -> bool:
    """False if the final model was left half written, or has lost a file. Refuses one whose weights are damaged."""
    if _is_half_written(run) or not all((run / name).exists() for name in _written_to(run)):
        return False
    _check_final_model(str(run), read_weights=True)
    return True


def _check_final_model(run: str, *, read_weights: bool) -> None:
    """Refuses a final model that lacks a file, or has other weights than were written."""
    if fault := _saved_model_fault(run, read_weights):
        raise UsageError(
            f"The model in {run} is damaged: {fault}. Without that file, --resume writes it again from the run's "
            f"checkpoint. If you changed the model on purpose, use a copy of it without run.json and {MANIFEST}."
        )


def _saved_model_fault(name: str, read_weights: bool) -> str | None:
    """What is wrong with a saved model. Only the weights must match their checksums: users edit the other files."""
    folder = Path(local_folder(name, weights=read_weights))
    written = _written_to(folder)
    unfetched = entries_of(name) if is_on_s3(name) else ()
    if lost := next((file for file in written if not ((folder / file).exists() or file in unfetched)), None):
        return f"{lost} is missing"
    return first_fault(folder, written, filter(is_weights, written)) if read_weights else None


def _written_to(folder: Path) -> Checksums:
    """The files that the model needs. A run without a manifest has them in the checkpoint of the same step."""
    if manifest := read_manifest(folder):
        is_replaced = any(map(_is_from_another_writer, folder.glob("*.safetensors")))
        files = {} if is_replaced else manifest.files
    else:
        files = _in_final_checkpoint(folder)
    return {name: checksum for name, checksum in files.items() if name != _OPTIONAL}


def _is_from_another_writer(weights: Path) -> bool:
    """Whether the safetensors library wrote the file, as `save_pretrained` does. Its header has no spaces."""
    with weights.open("rb") as file:
        return re.match(rb'\{"[\w.]+":\{', file.read(512)[8:]) is not None


def _in_final_checkpoint(folder: Path) -> Checksums:
    weights = {entry.name for entry in folder.glob("*") if is_weights(entry.name)}
    if not weights or not has_json_key(folder / "run.json", "model_step"):
        return {}
    checkpoint = folder / f"checkpoint-{_final_steps(folder)[0]}"
    state = read_state((checkpoint / STATE).read_bytes, str(checkpoint), checkpoint.name)
    if isinstance(state, str) or not weights & state.files.keys():  # another layout may have written other shards
        return {}
    return model_files(state.files)


def _final_steps(run: Path) -> tuple[int, int]:
    """The final model's step, and the last that was taken before it was written. They differ if it is the best."""
    record = read_json(run / "run.json") if (run / "run.json").exists() else {}
    own, last = (step if isinstance(step, int) else 0 for step in map(record.get, ("model_step", "finished_step")))
    return own, last or own


def _latest_in(name: str, read_weights: bool) -> str:
    run, entries = Path(local_folder(name)), entries_of(name)
    model_step, final_step = _final_steps(run)
    has_final = final_step > 0 and any(map(is_weights, entries)) and not _is_half_written(run)

    chosen = None
    faults = []
    for checkpoint in reversed(checkpoints_among(entries)):
        step = int(checkpoint.partition("-")[2])
        if step <= final_step if has_final else step < model_step:
            break
        if (fault := _checkpoint_fault(_within(name, checkpoint), read_weights, f"checkpoint-{step}")) is None:
            chosen = checkpoint
            break
        faults.append(f"{_within(name, checkpoint)} is damaged: {fault}.")

    if chosen is None and not has_final:
        if faults:
            raise UsageError(f"{faults[0]} Restore it from a copy, or give the folder of another model.")
        raise UsageError(f"{name} holds an unfinished run. Finish it with --resume, or give one of its checkpoints.")
    for fault in faults:
        logger.warning("%s Using %s instead.", fault, chosen or f"the model of step {model_step}")
    if chosen is None:
        _check_final_model(name, read_weights=read_weights)
        return name
    logger.warning("%s has not finished, so its newest checkpoint is used: %s.", name, chosen)
    return _within(name, chosen)


def _within(folder: str, entry: str) -> str:
    return f"{folder}/{entry}" if is_on_s3(folder) else str(Path(folder, entry))


def _checkpoint_fault(place: str, read_weights: bool, name: str | None = None) -> str | None:
    if is_on_s3(place) and STATE not in entries_of(place):  # its upload may be under way
        return f"{STATE} is missing"
    folder = Path(local_folder(place, weights=read_weights))
    state = read_state((folder / STATE).read_bytes, place, name)
    if isinstance(state, str):
        return state
    names = model_files(state.files).keys() - {ADAPTER_CONFIG}  # the user corrects its path when the base has moved
    return first_fault(folder, state.files, sorted(each for each in names if read_weights or not is_weights(each)))


def _is_checkpoint(folder: Path) -> bool:
    """Looks for more than a `state.json`, since other programs write one too."""
    if not (folder / STATE).is_file():
        return False
    if checkpoints_among([folder.resolve().name]) or any(folder.glob("optimizer*.safetensors")):
        return True
    return has_json_key(folder / STATE, "xxh3")


def _is_run(folder: Path) -> bool:
    """A run that has lost its `run.json` counts only while it has no final model."""
    has_checkpoints = any(folder.glob(f"checkpoint-*/{STATE}"))
    if (folder / "run.json").exists():
        return has_checkpoints or has_json_key(folder / "run.json", "model_step")
    return has_checkpoints and not any(is_weights(entry.name) for entry in folder.iterdir())


def _is_half_written(folder: Path) -> bool:
    manifest = read_manifest(folder)
    return manifest is not None and not manifest.is_whole
