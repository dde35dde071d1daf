"""The run folder and its record, run.json: claiming it, finding its newest checkpoint, and writing its final model."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import datetime
from fnmatch import fnmatch
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from packtrain.config.base import CODE_OPTIONS, flag, is_built_in, is_code, is_path_option, is_reward_model
from packtrain.config.training import TrainingOptions
from packtrain.credentials import keep_visible, public_name, redacted_json, without_secrets
from packtrain.data.corpus import HELD_OUT_SEED
from packtrain.data.readers.inputs import inputs_in, recorded, would_read
from packtrain.data.readers.locations import is_url
from packtrain.distributed.mesh import Ranks
from packtrain.engine.model_choice import has_final_model
from packtrain.engine.origin import card_settings
from packtrain.engine.saving import ModelFiles
from packtrain.errors import UsageError
from packtrain.models.hf.model_card import write_card
from packtrain.models.kinds import Kind
from packtrain.storage.checkpoint_state import Position, State, model_files
from packtrain.storage.checksums import Checksums, checksum_of
from packtrain.storage.files import load_json, refusing_os_errors, write_json
from packtrain.storage.manifest import is_weights
from packtrain.storage.run_layout import COMPLETIONS, EVENTS, FORMAT_VERSION, METRICS, REFERENCE, WANDB_RUN
from packtrain.storage.s3_settings import is_on_s3
from packtrain.trainer.best import Best
from packtrain.trainer.checkpoint.checkpoints import newest_good, set_aside, state_of
from packtrain.trainer.logging.events import Event, Events
from packtrain.trainer.run_dir.data_changes import DataChange
from packtrain.trainer.run_dir.outputs.folder import FolderOutput
from packtrain.trainer.run_dir.outputs.output import Output
from packtrain.version import __version__, installed_versions

# What a run writes. A folder with other things in it, such as a log or a config file, may be used.
_OUR_FILES = (
    *(METRICS, EVENTS, "checkpoint-*", "config.json", "generation_config.json", "*.safetensors*", "*model*.bin"),
    *("tokenizer*.json", "chat_template.jinja", "adapter_config.json", COMPLETIONS),
    *("tokenizer.model", "special_tokens_map.json", "added_tokens.json", "*processor_config.json"),
)
DATA_OPTIONS = ("data", "eval_data")


class EarlyStop(NamedTuple):
    step: int
    cause: str  # "early_stopping" or "callback"


class RunFolder:
    def __init__(self, location: str, method: str, *, resume: bool) -> None:
        """Reads the folder's run.json, if it has one. Nothing is written before `begin`."""
        keep_visible(location)
        self.location = location  # as it was given, for commands that are printed
        self.method = method
        self.output = _output_at(location)
        self.name = self.output.name
        self.events = Events()
        with self.refusing_on_failure():
            self.record = self._read_record(resume)  # empty for a new run
        self.resumed_record: dict[str, Any] = {}  # the one that `begin` has replaced
        self.position = Position()
        self.model_step = 0  # that of the final model in the folder, whole or not
        self.finished_step = 0  # the last that was taken before that model was written; later if that is the best
        self.early_stop: EarlyStop | None = None  # where the run ends, if that is before its planned steps
        self.compared_after = 0  # only later evaluations compete for the best step; earlier ones had other rows
        self.earlier_bests: list[int] = []  # the best steps among those, whose checkpoints stay
        self.other_weights: dict[str, str | None] = {}  # for the record: what identifies a base or a reference model
        self.data_changes: list[DataChange] = []  # those before the checkpoint, and one that is accepted now
        self._damaged: list[str] = []
        self._model_files: Checksums = {}  # the final model's as they were written, going by a checkpoint
        self.started = datetime.now().replace(microsecond=0)
        if self.record and resume:
            with suppress(ValueError):  # if it was edited, the data's fingerprint still guards the run
                self.started = datetime.fromisoformat(self.record["started"])

    @contextmanager
    def opened(self, ranks: Ranks, cache: Path) -> Iterator[None]:
        """All ranks find the checkpoint to resume from. An existing run is first claimed against other jobs."""
        self._ranks = ranks
        with ExitStack() as self._held:
            with self.refusing_on_failure():
                self._held.enter_context(self.output.shared_by(ranks, cache))
                self.record, self.started = ranks.gather((self.record, self.started))[0]
                if self.record:
                    self._claim()
                    self.position, self._damaged = newest_good(self.output, ranks)
                    if self.position.step and (step := _step_in(self.record, "stopped_step")):
                        self.early_stop = EarlyStop(step, str(self.record.get("stopped_by")))
                    with ranks.together():
                        self._find_final_model()
                        if self.output.sharers.rank == 0:
                            for name in (METRICS, EVENTS, COMPLETIONS, WANDB_RUN, REFERENCE):
                                self.output.fetch(name)
            yield

    def _find_final_model(self) -> None:
        step = self.record.get("model_step")
        if isinstance(step, int) and any(map(is_weights, self.output.entries())):
            self.model_step = step
            self.finished_step = _step_in(self.record, "finished_step") or step
            states = (state_of(self.output, each.checkpoint) for each in (Position(step), self.position))
            self._model_files = next((model_files(each.files) for each in states if isinstance(each, State)), {})

    def has_finished_at(self, step: int) -> bool:
        """Whether the folder holds the whole final model of a run that ended after that step. All ranks call it."""
        with self.refusing_on_failure():
            return self._ranks.on_first(lambda: self.finished_step == step and has_final_model(self.path))

    def has_model_of(self, step: int) -> bool:
        """Whether the folder's final model is whole, and of that step."""
        return 0 < step == self.model_step and has_final_model(self.path)

    def last_step(self, total_steps: int) -> int:
        return self.early_stop.step if self.early_stop else total_steps

    @property
    def held_out_seed(self) -> int:
        return held_out_seed_in(self.record) if self.checkpoint else HELD_OUT_SEED

    @property
    def path(self) -> Path:
        return self.output.path

    @property
    def settings(self) -> dict[str, Any]:
        """The stored options, which hold no secret."""
        return dict(self.record.get("settings", {}))

    @property
    def checkpoint(self) -> Path | None:
        return self.path / self.position.checkpoint if self.position.step else None

    def refusing_on_failure(self) -> AbstractContextManager[None]:
        advice = self.output.advice if is_url(self.name) else "Mend that, or choose another --output-dir."
        return refusing_os_errors(f"{self.name} cannot be used", advice)

    def _read_record(self, resume: bool) -> dict[str, Any]:
        name, entries = self.name, self.output.entries()
        elsewhere = "choose another --output-dir"
        if "run.json" not in entries:
            if taken := next((entry for pattern in _OUR_FILES for entry in entries if fnmatch(entry, pattern)), None):
                raise UsageError(f"{name} already holds {taken}, and no packtrain run to resume; {elsewhere}.")
            return {}
        record = load_json(partial(self.output.read, "run.json"), f"{name}/run.json", newest_format=FORMAT_VERSION)
        kinds = {"settings": dict, "data": dict, "total_steps": int, "started": str}
        if not all(isinstance(record.get(key), kind) for key, kind in kinds.items()):
            raise UsageError(f"{name}/run.json is incomplete. Restore it from a copy.")
        if record.get("method") != self.method:
            raise UsageError(f"{name} holds a run of {record.get('method')!r}, not {self.method}; {elsewhere}.")
        has_model = any(entry.endswith(".safetensors") for entry in entries)
        if not resume and (has_model or record.get("model_step") or self.output.checkpoints()):
            raise UsageError(f"{name} already holds a run. Add --resume to continue it, or {elsewhere}.")
        if has_model and not self.output.checkpoints():
            raise UsageError(
                f"{name} holds a finished model, and no checkpoint to resume from. To train it further, {elsewhere} "
                "and give that model's folder as --model."
            )
        return record

    def check_apart_from_data(self, options: TrainingOptions) -> None:
        for key in DATA_OPTIONS:
            for data in inputs_in(getattr(options, key)):
                if would_read(data, [f"{self.name}/{each}" for each in ("run.json", METRICS)]):
                    raise UsageError(
                        f"{flag(key)} {public_name(str(data))} would take the files in {self.name} for data, so the "
                        f"run could not resume. Choose another --output-dir, or give {flag(key)} only its own files."
                    )

    def begin(self, options: TrainingOptions, data: Mapping[str, Any], total_steps: int, **facts: Any) -> None:
        """Writes run.json. This is the first change, made once every check has passed and the checkpoint is loaded."""
        with self.refusing_on_failure():
            if not self.record:
                self._claim()
            settings = settings_to_store(options)
            stored = redacted_settings(settings)
            record = {
                "format_version": FORMAT_VERSION,
                "method": self.method,
                "started": self.started.isoformat(),
                "settings": settings,
                "redacted": [key for key, value in settings.items() if stored[key] != value],
                "given_in_python": [
                    key for key, value in options if key in DATA_OPTIONS and value is not None and settings[key] is None
                ],
                "data": data,
                **({"data_changes": [each.model_dump() for each in self.data_changes]} if self.data_changes else {}),
                **self.other_weights,
                "total_steps": total_steps,
                "ranks": self._ranks.size,
                "model_step": self.record.get("model_step"),
                "finished_step": self.record.get("finished_step"),
                **_stop_entries(self.early_stop),
                **({"best": self.record["best"]} if self.checkpoint and "best" in self.record else {}),
                "held_out_seed": self.held_out_seed,
                "card_checksum": self.record.get("card_checksum"),
                **facts,
                "versions": {"packtrain": __version__, **installed_versions("torch", "transformers", "triton")},
            }
            self.resumed_record = self.record
            self.record = redacted_json(record) | {"settings": stored}
            with self._ranks.together():
                if self.output.sharers.rank == 0:
                    self.output.forget(self.position.checkpoint)
                if self._ranks.is_first:
                    self.output.tidy()
                    for checkpoint in self._damaged:
                        set_aside(self.output, checkpoint)
                    self._write_record()

    def note_best(self, best: Best | None) -> None:
        """Only the first rank calls it, once the best step's checkpoint is committed."""
        if (entry := best and redacted_json(best._asdict())) != self.record.get("best"):
            self.record["best"] = entry
            self._write_record()

    def note_early_stop(self, stop: EarlyStop) -> None:
        """All ranks call it, before that step's checkpoint, so that a kill cannot undo a loss of patience."""
        self.early_stop = stop
        self.record |= _stop_entries(stop)
        with self._ranks.together():
            if self._ranks.is_first:
                self._write_record()

    def _write_record(self) -> None:
        write_json(self.path / "run.json", self.record)
        self.output.publish("run.json")

    def _claim(self) -> None:
        with self._ranks.together():
            if self._ranks.is_first:
                self._held.enter_context(self.output.claimed())
                if self._read_record(resume=True) != self.record:
                    raise UsageError(f"Another job changed {self.name} while this one was starting. Run it again.")

    def note_alone(self, happened: Event) -> None:
        """Writes an event from any rank, without the others. A folder that holds no run yet is left untouched."""
        if self.record:
            events = Events()
            events.add(happened)
            events.open(self.path)

    def check_is_free_for(self, names: Iterable[str]) -> None:
        """Refuses a new run that would write one of these files or folders where the user has one."""
        with self.refusing_on_failure(), self._ranks.together():
            if not self.record and (taken := sorted({*names} & {*self.output.entries()})):
                raise UsageError(
                    f"{self.name} already holds {taken[0]}, which the run would write. Move it away, or choose another "
                    "--output-dir."
                )

    def add_reference(self, save: Callable[[Path], None]) -> None:
        with self._ranks.together():
            if self._ranks.is_first:
                save(self.path / REFERENCE)
                self.output.publish(REFERENCE)

    def save_model(self, files: ModelFiles | None, step: int, kind: Kind, *, is_adapter: bool) -> None:
        """Writes the final model, which is of that step, and its card. The record names it when both are whole.

        Without `files`, the folder holds that model already.
        """
        if files is not None:
            self.output.save_model(files, self._model_files, self._ranks)
        self.record |= {"model_step": step, "finished_step": self.last_step(self.record["total_steps"])}
        with self._ranks.together():
            if self._ranks.is_first:
                self._write_card(kind, is_adapter=is_adapter)
                self._write_record()

    def _write_card(self, kind: Kind, *, is_adapter: bool) -> None:
        """Writes the model card, unless the user wrote or edited README.md."""
        card = self.path / "README.md"
        self.output.fetch(card.name)
        if os.path.lexists(card) and not (card.is_file() and checksum_of(card).xxh3 == self.record["card_checksum"]):
            return
        write_card(self.path, self.settings["model"], card_settings(self.settings), kind, is_adapter=is_adapter)
        self.output.publish(card.name)
        self.record["card_checksum"] = checksum_of(card).xxh3


def held_out_seed_in(record: Mapping[str, Any]) -> int:
    """What chose a run's rows for --eval-fraction. One that does not record it chose them by its --seed."""
    seed: int = record.get("held_out_seed", record["settings"].get("seed", HELD_OUT_SEED))
    return seed


def _step_in(record: Mapping[str, Any], key: str) -> int:
    step = record.get(key)
    return step if isinstance(step, int) else 0


def _stop_entries(stop: EarlyStop | None) -> dict[str, Any]:
    return {"stopped_step": stop.step, "stopped_by": stop.cause} if stop else {}


def _output_at(location: str) -> Output:
    if is_on_s3(location):
        if not find_spec("boto3"):
            raise UsageError("--output-dir on S3 needs a package that is missing: pip install 'packtrain[s3]'")
        from packtrain.trainer.run_dir.outputs.s3 import S3Output

        return S3Output(location)
    if is_url(location) or location.partition("/")[0].endswith(":"):
        raise UsageError(
            f"{public_name(location)} looks like a URL. Give --output-dir a folder, or s3://bucket/prefix."
        )
    return FolderOutput(Path(location))


def settings_to_store(options: TrainingOptions) -> dict[str, Any]:
    """Paths become absolute, so that a run resumes from any working folder. Rows given in Python become null."""
    settings = {key: value for key, value in options if key not in ("resume", "accept_changed_data", *options.without)}
    for key in filter(is_path_option, settings):
        if (value := settings[key]) and not is_url(value) and (key.endswith("_dir") or Path(value).exists()):
            settings[key] = str(Path(value).resolve())
    for key in DATA_OPTIONS:
        if isinstance(value := settings.get(key), list) and all(isinstance(each, str) for each in value):
            settings[key] = [recorded(each) for each in value]
        else:
            settings[key] = recorded(value) if isinstance(value, str) else None
    for key in settings.keys() & CODE_OPTIONS:
        settings[key] = list(map(_stored_code, settings[key]))
    return settings


def _stored_code(named: Any) -> str | None:
    if is_reward_model(named) and Path(named).exists():
        return str(Path(named).resolve())
    return named if isinstance(named, str) else None


def redacted_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Hides secrets. Only a location is redacted as a URL: a reward's pattern may merely look like one."""
    locations = {key: value for key, value in settings.items() if is_path_option(key) or key in DATA_OPTIONS}
    return {**redacted_json(settings, without_secrets), **redacted_json(locations)}


def comparable_rewards(rewards: Iterable[Any]) -> list[str]:
    """Built-in rewards by name. The user's code may move or be mended, and a model is compared by its weights."""
    return [each if is_built_in(each) else "a function" if is_code(each) else "a reward model" for each in rewards]
