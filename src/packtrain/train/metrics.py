"""`metrics.jsonl`: one line for each step, exactly once."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

from packtrain.storage import write_text
from packtrain.train.layout import METRICS


class MetricsFile:
    def __init__(self, folder: Path, steps_kept: int) -> None:
        """Forgets the steps after `steps_kept`, which a resumed run takes again, and a line that a kill tore."""
        self._path = path = folder / METRICS
        lines = path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else []
        kept = [line for line in lines if _step_of(line) <= steps_kept]
        write_text(path, "".join(f"{line}\n" for line in kept))
        self.last: dict[str, float | None] = json.loads(kept[-1]) if kept else {}

    def append(self, metrics: Mapping[str, float]) -> None:
        self.last = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(self.last) + "\n")


def _step_of(line: str) -> float:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, TypeError, KeyError):
        return math.inf
