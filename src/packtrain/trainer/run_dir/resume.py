"""Resuming a run: its stored options, the command that continues it, and the checks that it is still the same run."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from packtrain.config.base import CODE_OPTIONS, REWARD_OPTIONS, flag, is_code, is_model_option, is_path_option, listed
from packtrain.config.command_line import command_line, fits_a_command, flags_for
from packtrain.config.engine import LoraOptions
from packtrain.config.parsing import override
from packtrain.config.training import ParallelOptions, TrainingOptions
from packtrain.credentials import HIDDEN
from packtrain.engine.origin import config_fingerprint, how_to_restore
from packtrain.errors import UsageError, quoted
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.peft.files import StoredAdapter
from packtrain.rank_info import is_under_torchrun, rank_info
from packtrain.storage.checkpoint_state import checkpoints_among
from packtrain.storage.s3_settings import is_on_s3
from packtrain.trainer.callback import Callback, asks_to_end
from packtrain.trainer.logging.events import event
from packtrain.trainer.logging.metrics import last_metrics
from packtrain.trainer.run_dir.data_changes import DataChange
from packtrain.trainer.run_dir.run import (
    DATA_OPTIONS,
    RunFolder,
    comparable_rewards,
    redacted_settings,
    settings_to_store,
)
from packtrain.trainer.schedule import learning_rate
from packtrain.version import __version__
from packtrain.wording import counted, names_flags

logger = logging.getLogger(__name__)

_LAYOUT = ParallelOptions.model_fields.keys() - {"nproc", "ddp_timeout"}


def how_to_resume(run: RunFolder) -> str:
    code = _options_with_code(run)  # None stands for a function that was given in Python
    if not names_flags() or run.record.get("given_in_python") or any(None in each for each in code.values()):
        return f"Continue by calling packtrain.{run.method} again, with resume=True."
    options: dict[str, Any] = {"output_dir": run.location, "resume": True}
    if run.settings.get("trust_remote_code"):
        options["trust_remote_code"] = True
    options |= code
    options |= {key: "URL" if key in DATA_OPTIONS else "VALUE" for key in _redacted_options(run)}
    return f"Continue with: {command_line(run.method, options)}"


def with_stored(run: RunFolder, given: Mapping[str, Any]) -> dict[str, Any]:
    """The run's stored options, overridden by the `given` ones. Refuses if one that cannot be stored is missing."""
    if not run.record and not given.keys() & {"model", "data"}:
        raise UsageError(f"{run.name} holds no run to resume. Check --output-dir, or add --model and --data.")
    for key in run.record.get("given_in_python", ()):
        if key not in given:
            raise UsageError(f"{run.name} was started with rows from Python as {key}. Pass {key} again.")
    for key in _redacted_options(run):
        if key not in given:
            raise UsageError(f"{run.name} does not store the secret in its {flag(key)}. Give {flag(key)} again.")
    if missing := [flag(key) for key in _options_with_code(run) if key not in given]:
        raise UsageError(
            f"A run folder cannot name code to run, so give {' and '.join(missing)} again. {how_to_resume(run)}"
        )
    stored = {key: value for key, value in run.settings.items() if value is not None}
    stored.pop("trust_remote_code", None)  # a folder must not be able to vouch for its own code
    stored.pop("accept_changed_data", None)  # nor give a standing permission
    paths = (
        key
        for key in filter(is_path_option, given.keys() - {"output_dir"})
        if isinstance(given[key], str | os.PathLike)
    )
    repeated = {key for key in paths if os.path.realpath(given[key]) == stored.get(key)}  # the file may be gone by now
    repeated |= {key for key in given if is_model_option(key) and _started_from_checkpoint_of(run, key, given[key])}
    if not _keeps_layout(run, given):
        stored = {key: value for key, value in stored.items() if key not in _LAYOUT}
    elif run.record.get("format_version") == 1 and stored.get("sharding") == "auto" and stored.get("nproc") != 1:
        stored["sharding"] = "replicated" if stored.get("load_in_4bit") else "full"  # which is what it meant
    return override(stored, {key: value for key, value in given.items() if key not in repeated})


def _keeps_layout(run: RunFolder, given: Mapping[str, Any]) -> bool:
    """Whether the ranks are the same as before, and no option changes their layout. Other ranks may not suit it."""
    stored, here = run.settings, rank_info()
    now = {key: given[key] for key in (*_LAYOUT, "nproc") if key in given}
    now |= {"nproc": here.node_size} if is_under_torchrun() else {}
    ranks = here.size if is_under_torchrun() else stored.get("nproc")
    is_repeated = all(str(value) == str(stored.get(key)) for key, value in now.items())  # a flag's value is text
    return is_repeated and run.record.get("ranks", ranks) == ranks


def for_loading(run: RunFolder, options: TrainingOptions) -> TrainingOptions:
    """The options that load a checkpoint, which has its own template, added tokens and adapter."""
    if not run.checkpoint:
        return options
    is_same_template = settings_to_store(options)["chat_template"] == run.settings.get("chat_template")
    held = {"model": str(run.checkpoint), "chat_template": None if is_same_template else options.chat_template}
    held |= {"add_tokens": None} | {key: value for key, value in LoraOptions() if key != "seed"}
    return options.model_copy(update=held)


def note_data_change(run: RunFolder, options: TrainingOptions, data: Mapping[str, Any]) -> None:
    """Reads `run.data_changes`, and adds one if the user accepts it. `check_continues` refuses any other."""
    if not run.checkpoint:
        return
    try:
        run.data_changes = TypeAdapter(list[DataChange]).validate_python(run.record.get("data_changes", []))
    except ValidationError as error:
        raise UsageError(f"{run.name}/run.json is incomplete. Restore it from a copy.") from error
    before, step = run.record["data"], run.position.step
    if options.accept_changed_data and data["fingerprint"] != before.get("fingerprint"):
        rows = [(each.get("rows_read", 0), each.get("rows_kept", 0)) for each in before.get("sources", [before])]
        run.data_changes.append(DataChange(step=step, fingerprint=before.get("fingerprint"), rows=rows))
        message = (
            f"The data has changed after step {step}, from {counted(before.get('examples', 0), 'example')} to "
            f"{data['examples']:,}. The run keeps its weights, its optimizer state and its schedule."
        )
        logger.warning("%s", message)
        fingerprints = {"old_fingerprint": before.get("fingerprint"), "fingerprint": data["fingerprint"]}
        run.events.add(event("data_change", step, message, **fingerprints))


def kept_length(run: RunFolder, options: TrainingOptions) -> int | None:
    """The total steps that a run keeps after its data has changed. None if it has not, or if a new length is given."""
    is_same = all(getattr(options, key) == run.settings.get(key) for key in ("max_steps", "num_train_epochs"))
    return run.record["total_steps"] if run.data_changes and is_same else None


def check_continues(
    run: RunFolder, options: TrainingOptions, given: Mapping[str, Any], data: Mapping[str, Any], total_steps: int
) -> None:
    """Refuses a change of the options, the data or the schedule that would make this another run."""
    if not run.checkpoint:
        return
    remedy = f"To train on with changes, start a run with {_as_model(run)}."
    free = options.free_on_resume()
    if run.data_changes:  # a copy of the reference may have to score the new data, and held-out rows may be spoilt
        free |= {"ref_model"} if options.eval_fraction else {"ref_model", "eval_fraction"}
    settings = redacted_settings(settings_to_store(options))
    for key, value in settings.items():
        before = run.settings.get(key, type(options).model_fields[key].default)  # an older run lacks newer options
        if key not in free and before not in (value, getattr(options, key)):  # a Hub name may have become a folder's
            if key == "system":  # free text, of any length
                before, value = quoted(before), quoted(value)
            raise UsageError(f"{run.name} was started with {flag(key)} {before}, not {value}. {remedy}")
    before, now = (comparable_rewards(each.get("reward") or ()) for each in (redacted_settings(run.settings), settings))
    if before != now:
        raise UsageError(f"{run.name} was started with --reward {', '.join(before)}, not {', '.join(now)}. {remedy}")
    had, has = (len(each.get("environment_factory") or ()) for each in (run.settings, settings))
    if had != has:  # other tools show as other data, since the prompts describe them
        raise UsageError(f"{run.name} was started with {had} of --environment-factory, not {has}. {remedy}")
    if data["fingerprint"] != run.record["data"].get("fingerprint") and not options.accept_changed_data:
        raise _changed_data(run, given)
    done, planned = run.position.step, run.record["total_steps"]
    old, new = (
        [learning_rate(options, step, total) for step in range(1, min(done, total) + 1)]
        for total in (planned, total_steps)
    )
    if old != new:
        raise UsageError(
            f"{run.name} has taken {counted(done, 'step')} of a schedule for {planned}, which is not how one for "
            f"{total_steps} begins (--max-steps, --num-train-epochs). {remedy}"
        )
    if total_steps < run.finished_step:
        raise UsageError(
            f"{run.name} holds the model of step {run.model_step}, which that of step {total_steps} would replace "
            "(--max-steps, --num-train-epochs). For a shorter run, choose another --output-dir."
        )


def early_stop_stands(run: RunFolder, options: TrainingOptions, total_steps: int, callback: Callback | None) -> bool:
    """Whether a run that stopped early still has a reason to. If so, repeating its call changes nothing."""
    if run.early_stop is None or total_steps != run.record["total_steps"]:
        return False
    if run.early_stop.cause == "callback":
        metrics = last_metrics(run.path, run.position.step)
        return callback is not None and metrics.get("step") == run.early_stop.step and asks_to_end(callback, metrics)
    return (options.early_stopping_patience or math.inf) <= (run.settings.get("early_stopping_patience") or 0)


def check_comparable(run: RunFolder, options: TrainingOptions, fingerprint: str) -> None:
    """Refuses another evaluation in a run that keeps its best step, or if that is accepted begins the contest anew."""
    if not (run.checkpoint and options.criterion):
        return
    before = run.record.get("evaluation")
    before = before if isinstance(before, dict) else {}
    step = run.position.step
    run.compared_after = min(before.get("compared_after", 0), step)
    run.earlier_bests = before.get("earlier_bests", [])
    old, new = (
        (comparable_rewards(each.get("eval_reward") or ()), each.get("eval_max_new_tokens"))
        for each in (run.settings, redacted_settings(settings_to_store(options)))
    )
    if before.get("fingerprint") == fingerprint and old == new:
        return
    what = "the evaluated rows have" if old == new else "--eval-reward or --eval-max-new-tokens has"
    if not options.accept_changed_data:
        raise UsageError(
            f"{run.name} compares its evaluations to keep the best step, and {what} changed. Undo that, or add "
            f"--accept-changed-data to compare only the evaluations after step {step}."
        )
    logger.warning("Only steps after %d can be the best, since %s changed.", step, what)
    run.compared_after = step
    match run.record.get("best"):
        case {"step": int(best)}:
            run.earlier_bests = sorted({*run.earlier_bests, best})


def check_unchanged(run: RunFolder, role: str, source: Pretrained, adapter: StoredAdapter | None = None) -> None:
    """Checks and records weights that checkpoints lack: an adapter's "base", a "reference", and so on."""
    stored = run.record if run.checkpoint else {}
    fingerprint = source.base_fingerprint + (adapter.fingerprint() if adapter else "")
    commit = stored.get(f"{role}_commit")
    if stored.get(f"{role}_fingerprint", fingerprint) != fingerprint:
        consent = " --accept-changed-base" if role == "base" else ""
        raise UsageError(
            f"The weights of {adapter.name if adapter else source.base} have changed since {run.name} was started. "
            f"Restore them, or to train on the new ones, start a run with {_as_model(run)}{consent}."
            + how_to_restore(source, commit)
        )
    config = config_fingerprint(source)
    if stored.get(f"{role}_config", config) != config:
        raise UsageError(
            f"The config.json of {source.base} has changed since {run.name} was started. Restore it, or to train "
            f"with the new one, start a run with {_as_model(run)}.{how_to_restore(source, commit)}"
        )
    run.other_weights[f"{role}_config"] = config
    run.other_weights |= {f"{role}_fingerprint": fingerprint, f"{role}_commit": source.commit or commit}


def _changed_data(run: RunFolder, given: Mapping[str, Any]) -> UsageError:
    versions = run.record.get("versions")
    written_by = versions.get("packtrain") if isinstance(versions, dict) else None
    images = ", one of its images" if "images" in run.record["data"] else ""
    problem = f"The data{images} or its chat template has changed since {run.name} was started."
    if written_by not in (None, __version__):
        problem = (
            f"The data gives other tokens than when {run.name} was started. That was with packtrain {written_by}, "
            f"and {__version__} may read the same data differently: see its changelog. Otherwise the data or its "
            "chat template has changed."
        )
    options = {key: value for key, value in given.items() if value is not None}
    options |= {"output_dir": run.location, "resume": True, "accept_changed_data": True}
    way = f"call packtrain.{run.method} again, with resume=True and accept_changed_data=True."
    if names_flags() and all(fits_a_command(key, value) for key, value in options.items()):
        way = f"run: {command_line(run.method, options)}"
    return UsageError(
        f"{problem} To go on after step {run.position.step} with the data as it is read now, keeping the weights, "
        f"the optimizer state and the schedule, {way}"
    )


def _options_with_code(run: RunFolder) -> dict[str, Sequence[object]]:
    """The stored options that name the user's code. It is imported only if the user names it again."""
    stored = {key: listed(run.settings.get(key) or ()) for key in CODE_OPTIONS}
    return {
        key: values
        for key, values in stored.items()
        if any(key not in REWARD_OPTIONS or is_code(each) for each in values)
    }


def _redacted_options(run: RunFolder) -> list[str]:
    """The options that must be given again, since their stored values lack a secret."""
    candidates = {*DATA_OPTIONS, *run.record.get("redacted", ())}
    return [key for key, value in run.settings.items() if key in candidates and HIDDEN in str(value)]


def _started_from_checkpoint_of(run: RunFolder, key: str, model: object) -> bool:
    """An unfinished run as a model is stored as the checkpoint that was chosen, and may be given again."""
    parent, _, last = str(run.settings.get(key)).rpartition("/")
    if not isinstance(model, str | os.PathLike):
        return False
    if (str(model).rstrip("/") if is_on_s3(str(model)) else os.path.realpath(model)) != parent:
        return False
    with run.refusing_on_failure():
        return bool(checkpoints_among([last]) and run.output.checkpoints())


def _as_model(run: RunFolder) -> str:
    return flags_for({"model": f"{run.name}/{run.position.checkpoint}"})
