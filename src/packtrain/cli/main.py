"""Picks the command, and turns every expected failure into one message and an exit status."""

import difflib
import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple, get_type_hints

from packtrain.cli import bench, data, doctor, export, fetch, generate, plan, profile, report, score, serve
from packtrain.cli import eval as evaluate
from packtrain.cli.arguments import read_arguments
from packtrain.config.base import Options
from packtrain.config.env_file import load_env_file
from packtrain.config.parsing import parse
from packtrain.console.terminal import emit, logging_to_terminal, quiet_libraries, say, silence
from packtrain.errors import Interrupted, TimedOut, TrainingError, UsageError, first_line
from packtrain.methods.registry import METHODS
from packtrain.rank_info import rank_info
from packtrain.version import __version__
from packtrain.wording import naming_flags

_HELP = {"-h", "--help"}
_SECONDS_TO_EXIT = 5


class Command(NamedTuple):
    summary: str
    options: type[Options]
    run: Callable[[dict[str, Any]], None]  # takes the options as the user gave them


def _command_in(module: ModuleType) -> Command:
    """The command of a module whose `run` takes checked options. Their annotation gives the flags."""
    schema = get_type_hints(module.run)["options"]
    return Command(module.__doc__ or "", schema, lambda given: module.run(parse(schema, given)))


def _train(method: str, given: dict[str, Any]) -> None:
    """The command of each registered training method."""
    # Mistakes are reported before torch is imported, unless the run folder must first fill in its options.
    parsed = None if "resume" in given else parse(METHODS[method].options, given)
    from packtrain.methods.training import train

    train(method, given, parsed)
    if rank_info().rank == 0:
        emit(given["output_dir"])


COMMANDS = {
    **{name: Command(each.summary, each.options, partial(_train, name)) for name, each in METHODS.items()},
    "eval": _command_in(evaluate),
    "generate": _command_in(generate),
    "serve": _command_in(serve),
    "plan": Command(plan.__doc__ or "", plan.PlanOptions, plan.run),  # --method decides how they are checked
    "data": _command_in(data),
    "score": _command_in(score),
    "export": _command_in(export),
    "report": _command_in(report),
    "doctor": _command_in(doctor),
    "fetch": _command_in(fetch),
    "bench": _command_in(bench),
    "profile": _command_in(profile),
}


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # the command is the whole process
        own_status = main(sys.argv[1:])
        _limit_the_exit(own_status)
        return own_status
    try:
        with logging_to_terminal(logging.INFO), naming_flags():
            _run_on_this_rank(list(arguments))
    except BaseException as error:
        if (status := _explain(error)) is None:
            sys.excepthook = lambda _, unexpected, __: _report(unexpected)  # Python's own would show secrets
            raise
        return status
    return 0


def _limit_the_exit(status: int) -> None:
    """A call that ran out of time may have left a thread pool hanging, for which Python's exit would wait for ever."""
    if TimedOut.has_happened:
        timer = threading.Timer(_SECONDS_TO_EXIT, os._exit, [status])
        timer.daemon = True
        timer.start()


def _explain(error: BaseException) -> int | None:
    """Prints an expected failure, and returns its exit status."""
    match error:
        case UsageError() | TrainingError():
            say(f"error: {error}")
            return 2 if isinstance(error, UsageError) else 1
        case Interrupted():
            say(f"Stopped. {error}")
            if rank_info().node_size < rank_info().size:
                say("That continues on one node. For several, add --resume to their torchrun command.")
            return 128 + error.signal_number
        case KeyboardInterrupt():
            say("Stopped.")
            return 130
        case BrokenPipeError():  # as after `| head`
            silence(1)
            return 141
        case RuntimeError() if type(error).__name__ == "OutOfMemoryError":  # this module must not import torch
            say(f"error: {first_line(error)[:150]}. Choose a smaller model or --micro-batch-tokens, or a larger GPU.")
            return 1
    return None


def _report(error: BaseException) -> int:
    if (status := _explain(error)) is None:
        say("".join(traceback.format_exception(error)).rstrip())
    return status or 1


def _run_on_this_rank(arguments: list[str]) -> None:
    """Under torchrun, training runs on every rank, `fetch` once on each node, and any other command once."""
    here = rank_info()
    name = arguments[0] if arguments and not _HELP & {*arguments} else None
    quiet_libraries()
    if here.size > 1 and name in METHODS:
        from packtrain.launch.failures import reported_once

        with reported_once(_report):
            _dispatch(arguments)
    elif (here.local_rank if name == "fetch" else here.rank) == 0:
        _dispatch(arguments)


def _dispatch(arguments: list[str]) -> None:
    name = arguments[0] if arguments else ""
    if name in _HELP:
        listing = "".join(f"\n  {name:<10}{each.summary}" for name, each in COMMANDS.items())
        emit(f"usage: packtrain COMMAND [options]\n\ncommands:{listing}\n\n`packtrain COMMAND --help` has the options.")
    elif name == "--version":
        emit(f"packtrain {__version__}")
    elif command := COMMANDS.get(name):
        load_env_file()  # before Hugging Face's libraries read their variables
        command.run(read_arguments(name, command.summary, command.options, arguments[1:]))
    elif nearest := difflib.get_close_matches(name, COMMANDS, n=1):
        raise UsageError(f"Unknown command {name!r}. Did you mean {nearest[0]}?")
    else:
        unknown = f"Unknown command {name!r}. " if name else ""
        raise UsageError(f"{unknown}Start with one of these commands: {', '.join(COMMANDS)}. --help describes them.")
