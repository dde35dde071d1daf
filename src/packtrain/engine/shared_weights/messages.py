"""What passes over the socket: JSON behind its length, checked against these models. Nothing is unpickled.

A connection begins with a `Request`. One without a `hold` is answered with a description of the model, and ends. One
with it is answered by a `Grant`, and is the hold from then on: each `StillHolding` is echoed, and hanging up releases
it. A reader that dies or is interrupted thus leaves nothing behind. Any answer may be a `Refusal` instead.
"""

import json
import os
import socket
import struct
from collections.abc import Sequence
from typing import Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from packtrain.errors import TrainingError, UsageError

PROTOCOL = 2
REQUEST_BYTES, ANSWER_BYTES = 1 << 12, 1 << 28  # the most; a description holds a tokenizer

_LENGTH = struct.Struct("<I")


class TrainerGone(TrainingError, ConnectionError):
    """The trainer has finished or died, so there are no weights to hold."""


class HoldLost(TrainingError, TimeoutError):
    """The trainer went on during a hold."""


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Terms(Message):
    trainer: str  # another may have taken over the path since the reader attached
    after: int
    seconds: float = Field(gt=0)  # for which the trainer waits at most


class Request(Message):
    protocol: int
    hold: Terms | None = None


class Grant(Message):
    updates: int
    stops: list[int | str]


class StillHolding(Message):
    holding: Literal[True]


class Refusal(Message):
    refused: Literal["usage", "gone", "lost"]
    reason: str

    def error(self) -> Exception:
        return {"usage": UsageError, "gone": TrainerGone, "lost": HoldLost}[self.refused](self.reason)


Expected = TypeVar("Expected", bound=Message)


def send(connection: socket.socket, message: Message, descriptors: Sequence[int] = ()) -> None:
    body = message.model_dump_json().encode()
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", each)) for each in descriptors]
    connection.sendmsg([_LENGTH.pack(len(body))], rights, socket.MSG_NOSIGNAL)
    connection.sendall(body, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket, kind: type[Expected]) -> Expected:
    """Reads a reader's message. Raises `OSError` if the reader hung up, and `ValueError` for rubbish."""
    return kind.model_validate_json(_body(connection, b"", REQUEST_BYTES))


def ask(
    connection: socket.socket, message: Message, kind: type[Expected], descriptors: list[int] | None = None
) -> Expected:
    """Returns the trainer's answer, or raises its refusal. A file descriptor in the answer goes into `descriptors`."""
    try:
        send(connection, message)
        start, received, _, _ = socket.recv_fds(connection, _LENGTH.size, int(descriptors is not None))
        for each in received:
            os.set_inheritable(each, False)
        if descriptors is not None:
            descriptors += received
        answer = json.loads(_body(connection, start, ANSWER_BYTES))
        if not (isinstance(answer, dict) and "refused" in answer):
            return kind.model_validate(answer)
        refusal = Refusal.model_validate(answer)
    except OSError as error:
        raise TrainerGone("The trainer has finished or died. Load what it saved, or attach to its next run.") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(
            "The answer on that socket is not a trainer's. Check the path, and use one release of packtrain for both."
        ) from error
    raise refusal.error()


def _body(connection: socket.socket, start: bytes, most: int) -> bytes:
    (length,) = _LENGTH.unpack(start + _exactly(connection, _LENGTH.size - len(start)))
    if length > most:
        raise ValueError(f"a message of {length} bytes")
    return _exactly(connection, length)


def _exactly(connection: socket.socket, count: int) -> bytes:
    received = bytearray()
    while len(received) < count:
        if not (part := connection.recv(min(count - len(received), 1 << 20))):
            raise ConnectionResetError("The other side hung up.")
        received += part
    return bytes(received)
