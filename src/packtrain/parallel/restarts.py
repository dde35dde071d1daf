"""Starting all ranks again, when one cannot go on and the others wait for it inside a collective.

The rank leaves a note for the next attempt. torchrun's store outlives its ranks and keeps the notes. Under `--nproc`
the launcher keeps them instead, and starts torchrun again, so that no other failure is ever repeated.
"""

import json
import os
from typing import Any

from torch import distributed
from torch.distributed.rendezvous import rendezvous

from packtrain.errors import TrainingError

Note = dict[str, Any]

LAUNCHERS_NOTES = "PACKTRAIN_RESTARTS"
_KEY = "packtrain/restarts"


class Restart(TrainingError):
    """Ends this attempt."""

    note: Note


def attempt() -> int:
    """How often torchrun has started its ranks before."""
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def store_of_this_attempt() -> Any:
    """torch would read the addresses that an earlier attempt's ranks left."""
    return distributed.PrefixStore(f"packtrain/{attempt()}", _store())  # type: ignore[attr-defined]


def can_restart() -> bool:
    has_some_left = attempt() < int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
    return LAUNCHERS_NOTES in os.environ or (has_some_left and _store_outlives_ranks())


def restart(message: str, note: Note) -> Restart:
    """Returns the error to raise."""
    if LAUNCHERS_NOTES not in os.environ:
        _store().append(_KEY, json.dumps(note) + "\n")
    error = Restart(message)
    error.note = note
    return error


def notes() -> list[Note]:
    """Those of the earlier attempts, in order."""
    if LAUNCHERS_NOTES in os.environ:
        return list(json.loads(os.environ[LAUNCHERS_NOTES]))
    if not (attempt() and _store_outlives_ranks() and (store := _store()).check([_KEY])):
        return []
    return [json.loads(line) for line in store.get(_KEY).splitlines()]


def _store_outlives_ranks() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _store() -> Any:
    return next(rendezvous("env://"))[0]
