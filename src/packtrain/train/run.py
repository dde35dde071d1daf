"""The run folder: whose it is, what was asked for, and where a resumed run stands."""

import os
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from packtrain.config import LoopOptions, LoraOptions, ParallelOptions, TrainingOptions, flag
from packtrain.credentials import HIDDEN
from packtrain.data.reading.inputs import recorded
from packtrain.errors import UsageError
from packtrain.models.card import write_card
from packtrain.parallel.ranks import Ranks
from packtrain.parsing import override
from packtrain.storage import read_json, write_json
from packtrain.train.checkpoints import Position, checkpoints_in, naming_the_checkpoint_before, read_position
from packtrain.train.schedule import learning_rate
from packtrain.version import __version__

FORMAT_VERSION = 1

# What a run writes. A folder with other things in it, such as a log or a config file, may be used.
_OUR_FILES = (
    *("metrics.jsonl", "checkpoint-*", "config.json", "generation_config.json", "*.safetensors*", "*model*.bin"),
    *("tokenizer*.json", "chat_template.jinja", "adapter_config.json"),
)
# Options that a resumed run may change. The data and the run's length are compared by their effect instead.
_FREE_ON_RESUME = {
    *("output_dir", "save_steps", "save_minutes", "save_total_limit", "eval_data", "eval_steps"),
    *("micro_batch_tokens", "gradient_checkpointing", "data", "chat_template", "max_steps", "num_train_epochs"),
    *("full_determinism", "columns", "encoding", "skip_bad_rows", "cache_dir", "dataset_num_proc"),
    *("trust_remote_code", "recompute", "head_scratch_mib", "cuda_graphs"),
    *ParallelOptions.model_fields,
}
_PATHS = ("model", "ref_model", "chat_template", "add_tokens", "output_dir", "cache_dir")
_DATA = ("data", "eval_data")


class RunFolder:
    def __init__(self, path: str, method: str, *, resume: bool) -> None:
        """Only looks: nothing is written before `claim`."""
        self.path, self._method = Path(path), method
        self._record = self._read_record(resume)
        self._base: dict[str, str] = {}
        self.checkpoint = next(reversed(checkpoints_in(self.path)), None) if self._record else None
        with naming_the_checkpoint_before(self.checkpoint):
            self.position = read_position(self.checkpoint) if self.checkpoint else Position()
        self.started = datetime.now().replace(microsecond=0)
        if self._record:
            with suppress(ValueError):  # if it was edited, the data's fingerprint still guards the run
                self.started = datetime.fromisoformat(self._record["started"])

    def join(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.checkpoint, self.position, self.started = ranks.gather((self.checkpoint, self.position, self.started))[0]

    @property
    def how_to_resume(self) -> str:
        if self._record.get("given_in_python"):
            return f"Continue by calling packtrain.{self._method} again, with resume=True."
        again = "".join(f" {flag(key)} URL" for key in self._with_secrets)
        again += " --trust-remote-code" if self._record.get("settings", {}).get("trust_remote_code") else ""
        return f"Continue with: packtrain {self._method} --output-dir {shlex.quote(str(self.path))} --resume{again}"

    @property
    def _with_secrets(self) -> list[str]:
        return [key for key in _DATA if HIDDEN in str(self._record.get("settings", {}).get(key))]

    def _read_record(self, resume: bool) -> dict[str, Any]:
        path, elsewhere = self.path, "choose another --output-dir"
        try:
            nearest = next(folder for folder in (path, *path.parents) if folder.exists())
        except OSError as error:
            raise UsageError(f"{path}: {error.strerror}; {elsewhere}.") from error
        if path.parts[:1] and path.parts[0].endswith(":"):
            raise UsageError(f"{path} looks like a URL. Give --output-dir a local folder.")
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UsageError(f"{nearest} is not a folder that can be written to; {elsewhere}.")
        if not (path / "run.json").exists():
            if taken := next((file for pattern in _OUR_FILES for file in path.glob(pattern)), None):
                raise UsageError(f"{path} already holds {taken.name}, and no packtrain run to resume; {elsewhere}.")
            return {}
        if not resume:
            raise UsageError(f"{path} already holds a run. Add --resume to continue it, or {elsewhere}.")
        record = read_json(path / "run.json", newest_format=FORMAT_VERSION)
        kinds = {"settings": dict, "data": dict, "total_steps": int, "started": str}
        if not all(isinstance(record.get(key), kind) for key, kind in kinds.items()):
            raise UsageError(f"{path / 'run.json'} is incomplete. Restore it from a copy.")
        if record.get("method") != self._method:
            raise UsageError(f"{path} holds a run of {record.get('method')!r}, not {self._method}; {elsewhere}.")
        if not checkpoints_in(path) and any(path.glob("*.safetensors")):
            raise UsageError(
                f"{path} holds a finished model, and no checkpoint to resume from. To train it further, {elsewhere} "
                f"and give --model {path}."
            )
        return record

    def with_stored(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """`given` over the options of the run being resumed."""
        if given.get("resume") and not self._record and not given.keys() & {"model", "data"}:
            raise UsageError(f"{self.path} holds no run to resume. Check --output-dir, or add --model and --data.")
        for key in self._record.get("given_in_python", ()):
            if key not in given:
                raise UsageError(f"{self.path} was started with rows from Python as {key}. Pass {key} again.")
        for key in self._with_secrets:
            if key not in given:
                raise UsageError(f"{self.path} does not store the secret in its {flag(key)}. Give {flag(key)} again.")
        stored = {key: value for key, value in self._record.get("settings", {}).items() if value is not None}
        stored.pop("trust_remote_code", None)  # a folder must not be able to vouch for its own code
        paths = (key for key in _PATHS if isinstance(given.get(key), str | os.PathLike) and key != "output_dir")
        repeated = {key for key in paths if os.path.realpath(given[key]) == stored.get(key)}  # it may be gone by now
        return override(stored, {key: value for key, value in given.items() if key not in repeated})

    def for_loading(self, options: TrainingOptions) -> TrainingOptions:
        """A checkpoint has the model, the template, the added tokens and the adapter, so their sources may be gone."""
        if self.checkpoint is None:
            return options
        same = _settings(options)["chat_template"] == self._record["settings"].get("chat_template")
        held = {"model": str(self.checkpoint), "chat_template": None if same else options.chat_template}
        held |= {"add_tokens": None} | {key: value for key, value in LoraOptions() if key != "seed"}
        return options.model_copy(update=held)

    def check_continues(self, options: LoopOptions, data: Mapping[str, Any], total_steps: int) -> None:
        """Refuses a change after which the run would not be the one that was started."""
        if not self.checkpoint:
            return
        stored = self._record["settings"]
        remedy = f"To train on with changes, start a run with --model {self.checkpoint}."
        for key, value in _settings(options).items():
            before = stored.get(key, type(options).model_fields[key].default)  # an older run lacks newer options
            if key not in _FREE_ON_RESUME and value != before:
                raise UsageError(f"{self.path} was started with {flag(key)} {before}, not {value}. {remedy}")
        if data["fingerprint"] != self._record["data"].get("fingerprint"):
            raise UsageError(f"The data or its chat template has changed since {self.path} was started. {remedy}")
        done, planned = self.position.step, self._record["total_steps"]
        old, new = (
            [learning_rate(options, step, total) for step in range(1, min(done, total) + 1)]
            for total in (planned, total_steps)
        )
        if old != new:
            raise UsageError(
                f"{self.path} has taken {done} steps of a schedule for {planned}, which is not how one for "
                f"{total_steps} begins (--max-steps, --num-train-epochs). {remedy}"
            )

    def check_base(self, name: str, fingerprint: str) -> None:
        """An adapter's checkpoints do not hold the weights that it was trained on."""
        if self.checkpoint and self._record.get("base_fingerprint", fingerprint) != fingerprint:
            raise UsageError(
                f"The weights of {name} have changed since {self.path} was started. Restore them, or to train on "
                f"the new ones, start a run with --model {self.checkpoint}."
            )
        self._base = {"base_fingerprint": fingerprint}

    @contextmanager
    def claim(self, options: LoopOptions, data: Mapping[str, Any], total_steps: int, device: str) -> Iterator[None]:
        """Creates the folder and `run.json`, and keeps other jobs out meanwhile."""
        with ExitStack() as stack:
            with self._ranks.together():
                if self._ranks.is_first:
                    self._lock(stack)
            self._record = {
                "format_version": FORMAT_VERSION,
                "method": self._method,
                "started": self.started.isoformat(),
                "settings": (settings := _settings(options)),
                "given_in_python": [
                    key for key, value in options if key in _DATA and value is not None and settings[key] is None
                ],
                "data": data,
                **self._base,
                "total_steps": total_steps,
                "device": device,
                "versions": _versions(),
            }
            with self._ranks.together():
                if self._ranks.is_first:
                    write_json(self.path / "run.json", self._record)
            yield

    def _lock(self, stack: ExitStack) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(self.path / ".lock", timeout=0))
        except Timeout:
            raise UsageError(f"Another job is training in {self.path}. Wait, or choose another folder.") from None
        except OSError as error:
            raise UsageError(f"{self.path}: {error.strerror}; choose another --output-dir.") from error
        if RunFolder(str(self.path), self._method, resume=bool(self._record)).position != self.position:
            raise UsageError(f"Another job moved {self.path} on while this one was starting. Run it again.")
        for unfinished in self.path.glob(".checkpoint-*.partial"):  # left by a kill during a save
            shutil.rmtree(unfinished)

    def add_card(self, *, is_adapter: bool) -> None:
        """A README that is already there may be the user's."""
        if self._ranks.is_first and not (self.path / "README.md").exists():
            settings = self._record["settings"]
            write_card(self.path, settings["model"], card_settings(settings), is_adapter=is_adapter)


def settings_beside(model: Path) -> dict[str, Any]:
    """Those of the run whose final model or checkpoint this is, if it is one."""
    for folder in (model, model.resolve().parent) if (model / "state.json").exists() else (model,):
        if (folder / "run.json").exists():
            settings = read_json(folder / "run.json", newest_format=FORMAT_VERSION).get("settings")
            return settings if isinstance(settings, dict) else {}
    return {}


def card_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those that shaped the model."""
    idle = {"model", "output_dir", "cache_dir", "dataset_num_proc", "save_steps", "save_minutes", "save_total_limit"}
    return {key: value for key, value in settings.items() if key not in idle and value is not None and value != []}


def _settings(options: LoopOptions) -> dict[str, Any]:
    """Paths become absolute, so that a run resumes from any working folder. Rows given in Python become null."""
    settings = {key: value for key, value in options if key != "resume"}
    for key in _PATHS:
        if (value := settings.get(key)) and (key.endswith("_dir") or Path(value).exists()):
            settings[key] = str(Path(value).resolve())
    for key in _DATA:
        if isinstance(value := settings.get(key), list) and all(isinstance(each, str) for each in value):
            settings[key] = [recorded(each) for each in value]
        else:
            settings[key] = recorded(value) if isinstance(value, str) else None
    return settings


def _versions() -> dict[str, str | None]:
    def installed(name: str) -> str | None:
        try:
            return version(name)
        except PackageNotFoundError:
            return None

    return {"packtrain": __version__} | {name: installed(name) for name in ("torch", "transformers", "triton")}
