"""Text for the terminal."""

import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from packtrain.credentials import redacted
from packtrain.errors import TrainingError
from packtrain.rank_info import rank_info


def printable(text: str) -> str:
    """Escapes control characters, so that a file's name or content cannot drive the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"


def say(message: str) -> None:
    """Prints on standard error, and never fails: a closed terminal or pipe must not stop a run from saving."""
    try:
        print(printable(redacted(message)), file=sys.stderr, flush=True)
    except OSError:
        silence(2)


def emit(result: object, end: str = "\n") -> None:
    """Prints a command's result on standard output, a dict as JSON. A reader that has gone raises `BrokenPipeError`."""
    try:
        print(json.dumps(result) if isinstance(result, dict) else result, end=end, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        silence(1)
        raise TrainingError(
            f"Standard output cannot be written: {error.strerror}. Free some space, or send it elsewhere."
        ) from None


def silence(descriptor: int) -> None:
    """Points a broken stream at /dev/null, since Python would flush it and fail again at exit."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, descriptor)
    os.close(nowhere)


def restore_cursor() -> None:
    """Shows the cursor, which a process that was killed with its progress bar on the screen has left hidden."""
    with suppress(OSError):
        if os.isatty(2):
            os.write(2, b"\x1b[?25h")


def quiet_libraries() -> None:
    """Silences warnings and bars on all ranks but 0. Call it before Hugging Face's libraries are imported."""
    if rank_info().rank > 0:
        warnings.simplefilter("ignore")
        os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_VERBOSITY="error", TQDM_DISABLE="1")
        os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")


@contextmanager
def logging_to_terminal(level: int) -> Iterator[None]:
    logger, handler = logging.getLogger("packtrain"), _Messages()
    logger.addHandler(handler)
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class _Messages(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()  # a file is opened once for its format, and again for its rows

    def emit(self, record: logging.LogRecord) -> None:
        if rank_info().rank == 0 and (message := record.getMessage()) not in self._said:
            self._said.add(message)
            say(f"{'warning: ' if record.levelno >= logging.WARNING else ''}{message}")
