"""Picks the command, and turns every expected failure into one message and an exit status."""

import difflib
import logging
import sys
from collections.abc import Sequence

from packtrain.cli import bench, data, dpo, export, fetch, profile, score, sft
from packtrain.cli.arguments import read_arguments
from packtrain.credentials import load_env_file, redacted
from packtrain.errors import Interrupted, TrainingError, UsageError, first_line
from packtrain.terminal import say, silence
from packtrain.version import __version__

_COMMANDS = {
    "sft": sft,
    "dpo": dpo,
    "data": data,
    "score": score,
    "export": export,
    "fetch": fetch,
    "bench": bench,
    "profile": profile,
}


def main(arguments: Sequence[str] | None = None) -> int:
    logger, handler = logging.getLogger("packtrain"), _Messages()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        sys.stdout.flush()
    except UsageError as error:
        say(redacted(f"error: {error}"))
        return 2
    except TrainingError as error:
        say(f"error: {error}")
        return 1
    except Interrupted as stop:
        say(f"Stopped. {stop}")
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        say("Stopped.")
        return 130
    except BrokenPipeError:  # as after `| head`
        silence(1)
        return 141
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # by name, since this module must not import torch
            raise
        say(f"error: {first_line(error)[:150]}. Choose a smaller model or --micro-batch-tokens, or a larger card.")
        return 1
    finally:
        logger.removeHandler(handler)
    return 0


def _dispatch(arguments: list[str]) -> None:
    listing = "".join(f"\n  {name:<9}{module.__doc__}" for name, module in _COMMANDS.items())
    name = arguments[0] if arguments else ""
    if name in ("-h", "--help"):
        print(
            f"usage: packtrain COMMAND [options]\n\ncommands:{listing}\n\n`packtrain COMMAND --help` has the options."
        )
    elif name == "--version":
        print(f"packtrain {__version__}")
    elif command := _COMMANDS.get(name):
        load_env_file()  # before Hugging Face's libraries read their variables
        command.run(read_arguments(name, command.__doc__ or "", command.OPTIONS, arguments[1:]))
    elif nearest := difflib.get_close_matches(name, _COMMANDS, n=1):
        raise UsageError(f"Unknown command {name!r}. Did you mean {nearest[0]}?")
    else:
        raise UsageError(f"{f'Unknown command {name!r}. ' if name else ''}Start with one of these commands:{listing}")


class _Messages(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()  # a file is opened once for its shape, and again for its rows

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._said:
            self._said.add(message)
            say(f"{'warning: ' if record.levelno >= logging.WARNING else ''}{message}")
