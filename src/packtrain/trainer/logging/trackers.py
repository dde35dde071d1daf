"""Sends the metrics to TensorBoard and wandb. A tracker that fails gets one warning and is dropped; the run goes on.

Neither waits for the network during a step: TensorBoard's events go to a file, and wandb's to its background service.
"""

import logging
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from packtrain.errors import UsageError, first_line
from packtrain.storage.run_layout import WANDB_RUN

logger = logging.getLogger(__name__)

_FINISH_SECONDS = 10  # for wandb's last uploads; its own default is to wait for ever


class TrackedRun(NamedTuple):
    folder: Path
    name: str
    settings: dict[str, Any]
    first_step: int


def check_trackers(names: Iterable[str]) -> None:
    for name in names:
        # A folder of logs with the package's name is found too, with no origin.
        if name != "none" and not getattr(find_spec(name), "origin", None):
            raise UsageError(f"--report-to {name} needs a package that is missing: pip install 'packtrain[{name}]'")


class Trackers(AbstractContextManager["Trackers"]):
    def __init__(self, names: Iterable[str], run: TrackedRun) -> None:
        self._trackers: dict[str, _TensorBoard | _Wandb] = {}
        self._failed: set[str] = set()
        for name in sorted(set(names) - {"none"}):
            with self._guarded(name):
                self._trackers[name] = _Wandb(run) if name == "wandb" else _TensorBoard(run)

    def log(self, metrics: Mapping[str, Any]) -> None:
        values = {key: value for key, value in metrics.items() if key != "step" and value is not None}
        for name in self._trackers.keys() - self._failed:
            with self._guarded(name):
                self._trackers[name].log(int(metrics["step"]), values)

    def __exit__(self, error_type: object, *_: object) -> None:
        for name, tracker in self._trackers.items():
            with self._guarded(name):
                tracker.close(succeeded=error_type is None)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if name not in self._failed:
                logger.warning("Nothing more is sent to %s: %s. metrics.jsonl has every step.", name, first_line(error))
            self._failed.add(name)


class _TensorBoard:
    """Writes the event records itself, since TensorBoard's writer has a thread whose errors cannot be caught."""

    def __init__(self, run: TrackedRun) -> None:
        folder = run.folder / "tensorboard"
        folder.mkdir(parents=True, exist_ok=True)
        self._file = (folder / f"events.out.tfevents.{time.time():.6f}").open("xb", buffering=0)  # read in name order
        self._write(file_version="brain.Event:2")
        # A start hides earlier events from its step on. The reader ignores the first, so a new run needs one too.
        self._write(step=run.first_step, session_log={"status": "START"})

    def log(self, step: int, values: dict[str, float]) -> None:
        self._write(step=step, summary={"value": [{"tag": tag, "simple_value": each} for tag, each in values.items()]})

    def close(self, *, succeeded: bool) -> None:
        self._file.close()

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        RecordWriter(self._file).write(Event(wall_time=time.time(), **fields).SerializeToString())


class _Wandb:
    """Logs to the wandb run that the user has open, or else to one of its own, which a resumed run continues."""

    def __init__(self, run: TrackedRun) -> None:
        import wandb

        self._is_ours = wandb.run is None
        self._run: Any = wandb.run or _new_wandb_run(run)
        self._run.config.update(run.settings if self._is_ours else {"packtrain": run.settings}, allow_val_change=True)
        self._charted: set[str] = set()

    def log(self, step: int, values: dict[str, float]) -> None:
        if self._is_ours:
            self._run.log(values, step=step, commit=True)  # a resumed run ignores the steps that it has
            return
        for name in values.keys() - self._charted:  # wandb's own step counter is the user's, and may be past ours
            self._run.define_metric(name, step_metric="step", step_sync=False)
            self._charted.add(name)
        self._run.log({"step": step, **values})

    def close(self, *, succeeded: bool) -> None:
        if self._is_ours:
            self._run.finish(exit_code=0 if succeeded else 1)


def _new_wandb_run(run: TrackedRun) -> Any:
    import wandb

    given = wandb.setup().settings  # from the WANDB_ variables and wandb's files, which win over our defaults
    is_online = given.mode not in ("offline", "dryrun", "disabled")
    if is_online and not wandb.login(prompt=False, verify=False):
        raise UsageError("it has no API key; run `wandb login`, or set WANDB_API_KEY")
    id_file = run.folder / WANDB_RUN
    is_resumed = run.first_step > 1 and id_file.exists()
    run_id = given.run_id or (id_file.read_text().strip() if is_resumed else secrets.token_hex(6))
    id_file.parent.mkdir(parents=True, exist_ok=True)
    id_file.write_text(run_id)
    settings = wandb.Settings(
        run_id=run_id,
        run_name=given.run_name or run.name,
        project=given.project or "packtrain",
        finish_timeout=given.finish_timeout or _FINISH_SECONDS,
        finish_timeout_raises=True,
        stop_fn=lambda: None,  # wandb's default interrupts the main thread when its server says so
        console="off",
        silent=True,
        x_disable_meta=True,  # the metadata has the command line, and so any secret in a URL
    )
    opened = wandb.init(dir=str(run.folder), resume="allow", settings=settings)
    if is_online:
        logger.info("The wandb run is at %s", opened.url)
    return opened
