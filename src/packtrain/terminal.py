"""Text for the terminal."""

import os
import sys


def printable(text: str) -> str:
    """Files and their names hold control characters, which must not drive the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def say(message: str) -> None:
    """Never fails: a closed terminal, or a pipe whose reader got the same Ctrl-C, must not stop a run from saving."""
    try:
        print(printable(message), file=sys.stderr, flush=True)
    except OSError:
        silence(2)


def silence(descriptor: int) -> None:
    """For a stream that nobody reads any more, which Python would try to flush again at exit."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, descriptor)
    os.close(nowhere)
