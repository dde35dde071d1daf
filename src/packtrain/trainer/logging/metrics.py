"""`metrics.jsonl`, with one line for each step and for a baseline at step 0, and `completions.jsonl`, with samples."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from packtrain.credentials import redacted, redacted_json, without_secrets
from packtrain.storage.files import write_text
from packtrain.storage.run_layout import COMPLETIONS, METRICS

_MODEL_TEXT = ("prompt", "completion", "expected", "reasoning_content", "thinking", "tool_calls")


class MetricsFile:
    def __init__(self, folder: Path, steps_kept: int) -> None:
        """Drops the steps after `steps_kept`, which a resumed run takes again, and any half-written line.

        A run with no step to keep starts anew, and so loses its baseline too.
        """
        self._folder = folder
        for path in (folder / METRICS, *folder.glob(COMPLETIONS)):
            _replace(path, _lines_up_to(path, steps_kept) if steps_kept else [])
        self.last = last_metrics(folder, steps_kept)

    def append(self, metrics: Mapping[str, float], completions: Sequence[Mapping[str, Any]]) -> None:
        self.last = for_json(metrics)
        self._append_completions(completions)
        _append(self._folder / METRICS, [self.last])

    def amend(self, metrics: Mapping[str, float], completions: Sequence[Mapping[str, Any]]) -> None:
        """Adds to the last step."""
        self.last = self.last | for_json(metrics)
        path = self._folder / METRICS
        _replace(path, [*path.read_text(encoding="utf-8").splitlines()[:-1], json.dumps(self.last)])
        self._append_completions(completions)

    def _append_completions(self, completions: Sequence[Mapping[str, Any]]) -> None:
        if shown := [redacted_completion(each) for each in completions]:
            _append(self._folder / COMPLETIONS, ({"step": self.last["step"], **each} for each in shown))


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The lines of a run whose `MetricsFile` is open, so that none is torn."""
    return [json.loads(line) for line in (folder / METRICS).read_text(encoding="utf-8").splitlines()]


def last_metrics(folder: Path, step: int) -> dict[str, float | None]:
    """The last line up to that step. Nothing is written."""
    lines = _lines_up_to(folder / METRICS, step)
    return json.loads(lines[-1]) if lines else {}


def redacted_completion(record: Mapping[str, Any]) -> dict[str, Any]:
    """Hides secrets. URLs keep their queries in the model's text, but not in what a reward function logged."""
    shown: dict[str, Any] = redacted_json(record)
    shown |= {key: redacted_json(record[key], without_secrets) for key in _MODEL_TEXT if key in record}
    if isinstance(extra := record.get("extra"), Mapping):  # it has the reasoning and the tool calls
        shown["extra"] = redacted_completion(extra)
    return shown


def for_json(metrics: Mapping[str, float]) -> dict[str, float | None]:
    return {redacted(name): value if math.isfinite(value) else None for name, value in metrics.items()}


def _lines_up_to(path: Path, step: int) -> list[str]:
    lines = path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else []
    return [line for line in lines if _step_of(line) <= step]


def _replace(path: Path, lines: Iterable[str]) -> None:
    write_text(path, "".join(f"{line}\n" for line in lines))


def _append(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(json.dumps(record) + "\n" for record in records))


def _step_of(line: str) -> float:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, TypeError, KeyError):
        return math.inf
