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
    """Ends this attempt, so that all ranks start again. The next attempt reads `note`."""

    note: Note


def attempt() -> int:
    """How often torchrun has started its ranks before."""
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def store_of_this_attempt() -> Any:
    """torchrun's store under a prefix of this attempt, which hides the addresses that earlier ranks left there."""
    return distributed.PrefixStore(f"packtrain/{attempt()}", _store())  # type: ignore[attr-defined]


def can_restart() -> bool:
    has_some_left = attempt() < int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
    return LAUNCHERS_NOTES in os.environ or (has_some_left and _store_outlives_ranks())


def restart(message: str, note: Note) -> Restart:
    """Leaves the note for the next attempt, and returns the error to raise."""
    _leave_in_store(note)
    error = Restart(message)
    error.note = note
    return error


def give_up(message: str) -> None:
    """Makes any later attempt fail at once with `message`, since a user's torchrun restarts after every failure."""
    if can_restart():
        _leave_in_store({"gave_up": message})


def notes() -> list[Note]:
    """The notes of the earlier attempts, in order. Raises if one of those gave up."""
    if LAUNCHERS_NOTES in os.environ:
        return list(json.loads(os.environ[LAUNCHERS_NOTES]))
    if not (attempt() and _store_outlives_ranks() and (store := _store()).check([_KEY])):
        return []
    found = [json.loads(line) for line in store.get(_KEY).splitlines()]
    if reason := next((note["gave_up"] for note in found if "gave_up" in note), None):
        raise TrainingError(f"A restart cannot help. {reason}")
    return found


def _leave_in_store(note: Note) -> None:
    if LAUNCHERS_NOTES not in os.environ:
        _store().append(_KEY, json.dumps(note) + "\n")


def _store_outlives_ranks() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _store() -> Any:
    return next(rendezvous("env://"))[0]
