"""The ways in which a job ends early. The command line prints each as one message, without a traceback."""

import traceback

from packtrain.credentials import redacted
from packtrain.wording import for_reader, verbatim


class _Redacted(Exception):
    """The message holds no secret, wherever a caller prints or stores it. It names options as its reader does."""

    def __init__(self, message: str = "") -> None:
        super().__init__(for_reader(redacted(message)))


class UsageError(_Redacted, ValueError):
    """A mistake in the options, the data or the model. The message names the place and the remedy."""


class TrainingError(_Redacted, RuntimeError):
    """A job that started cannot go on. The message says what was saved."""


class OutOfRoom(TrainingError):
    """Out of memory, and this process cannot retry with smaller settings."""


class UserCodeFailed(TrainingError):
    """A reward function or an environment failed. The run can be resumed once that is fixed."""


class TimedOut(BaseException):
    """The user's code ran out of time. It is no `Exception`, so that the code which it interrupts does not catch it."""

    has_happened = False  # in this process

    def __init__(self, seconds: float) -> None:
        super().__init__(f"No answer within {seconds:g} seconds.")
        TimedOut.has_happened = True


class HalfUpdated(TrainingError):
    """An optimizer step failed part-way, so the weights must not be saved."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run after it had saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return Interrupted, (str(self), self.signal_number)


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote. It is redacted first, since a cut secret is not found."""
    return verbatim((redacted(str(error)).strip().splitlines() or [type(error).__name__])[0][:300].rstrip(". :"))


def fit_to_show(error: BaseException) -> BaseException:
    """The error, or a redacted stand-in if its traceback holds a secret. Python prints it as the cause of ours."""
    frames = "".join(traceback.format_exception(error)).rstrip()
    return error if redacted(frames) == frames else RuntimeError(redacted(frames))


def quoted(value: object, most: int = 80) -> str:
    """A user's value for a message. A long one loses its middle, so that its quotes still close."""
    text = redacted(repr(value))
    return text if len(text) <= most else f"{text[: most - 13]}...{text[-10:]}"
