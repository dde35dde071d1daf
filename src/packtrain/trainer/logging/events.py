"""`events.jsonl`: what happened to a run besides its steps. It only grows, and a failure to write it stops nothing."""

import json
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from packtrain.credentials import redacted_json
from packtrain.storage.run_layout import EVENTS

Event = dict[str, Any]


def event(kind: str, step: int, message: str, **details: Any) -> Event:
    time = datetime.now().astimezone().isoformat(timespec="milliseconds")
    return {"kind": kind, "step": step, "time": time, "message": message, **details}


class Events:
    """Events wait in memory until `open` gives them a folder, which only rank 0 does."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._waiting: list[str] = []

    def open(self, folder: Path) -> None:
        self._path = folder / EVENTS
        with suppress(OSError), self._path.open("a+", encoding="utf-8", errors="replace") as file:
            file.seek(0)
            known = file.read()
            torn = "\n" if known and not known.endswith("\n") else ""
            file.write(torn + "".join(line for line in self._waiting if line not in known))

    def add(self, happened: Event) -> None:
        line = json.dumps(redacted_json(happened)) + "\n"
        if self._path is None:
            self._waiting.append(line)
            return
        with suppress(OSError), self._path.open("a", encoding="utf-8") as file:
            file.write(line)
