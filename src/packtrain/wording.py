"""The words of messages: counts, and the options in an error as its reader gives them.

Every message is written once, with flags. Outside a command, `--train-on last` in it becomes `train_on="last"`. Only
the flags of known options change, and only in the message's own words: not in quotes, in a command to paste, in a path,
or in another library's error.
"""

import json
import re
import shlex
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args, get_origin

_NOT_OUR_WORDS = (
    r"`[^`\n]*`",
    r"(?<!\w)'(?:[^'\\\n]|\\.)*'",  # after a letter, it is an apostrophe
    r'(?<!\w)"(?:[^"\\\n]|\\.)*"',
    r"(?<=: )(?:packtrain|hf|pip|torchrun) (?s:.*)",  # a command ends its message, and its words may have line ends
    r"(?m:^  .*)",  # commands and other programs' output are indented
)
_FLAG = r"(?<![^\s(])--(?P<name>[a-z][a-z\d]*(?:-[a-z\d]+)*)(?![\w/-]|\.\w)"
_VALUE = re.compile(r"([ =])('[^'\n]*'|\S*[^\s.,;:?)])")
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e-?\d+)?")

_takes: defaultdict[str, set[object]] = defaultdict(set)  # for each option, the types and the literals of its values
_verbatim: deque[str] = deque(maxlen=256)
_names_flags = False  # for the whole process, since a command's threads raise errors too


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """As in "1 row" and "1,024 rows"."""
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def declare_option(name: str, annotation: object) -> None:
    if get_origin(annotation) is Literal:
        _takes[name].update(get_args(annotation))
    elif inner := get_args(annotation):
        for each in inner:
            declare_option(name, each)
    elif isinstance(annotation, type):
        _takes[name].add(annotation)


@contextmanager
def naming_flags(names_flags: bool = True) -> Iterator[None]:
    global _names_flags
    before, _names_flags = _names_flags, names_flags
    try:
        yield
    finally:
        _names_flags = before


def names_flags() -> bool:
    return _names_flags


def verbatim(text: str) -> str:
    """Notes a text that may come to stand in a message without quotes, and that is not packtrain's own."""
    if "--" in text and not _names_flags and text not in _verbatim:
        _verbatim.append(text)
    return text


def for_reader(message: str) -> str:
    if _names_flags or "--" not in message:
        return message
    foreign = sorted((text for text in tuple(_verbatim) if text in message), key=len, reverse=True)
    pattern = re.compile("|".join([*map(re.escape, foreign), *_NOT_OUR_WORDS, _FLAG]))
    pieces, done = [], 0
    while found := pattern.search(message, done):
        spelt, used = _argument(found["name"], message[found.end() :]) if found["name"] else (found[0], 0)
        pieces += [message[done : found.start()], spelt]
        done = found.end() + used
    return "".join([*pieces, message[done:]])


def _argument(flag: str, rest: str) -> tuple[str, int]:
    """The flag as an argument, and how many characters of the `rest` of the message were its value."""
    name = flag.replace("-", "_")
    if name not in _takes:
        positive = name.removeprefix("no_")
        return f"`{positive}=False`" if bool in _takes.get(positive, ()) else f"--{flag}", 0
    following = _VALUE.match(rest)
    if following and (value := _value(name, following[2], is_joined=following[1] == "=")):
        return f"`{name}={value}`", following.end()
    is_switched_on = bool in _takes[name] and not rest.startswith((" cannot be", "?"))
    return f"`{name}=True`" if is_switched_on else f"`{name}`", 0


def _value(name: str, word: str, *, is_joined: bool) -> str | None:
    """The word in Python, if it is a value of the option and not the next word of the sentence."""
    takes = _takes[name]
    if bool in takes and word.lower() in ("true", "false"):
        return word.capitalize()
    if takes & {int, float} and _NUMBER.fullmatch(word):
        return word
    if is_joined or all(part in takes for part in word.split(",")) or (name == "columns" and "=" in word):
        try:
            return json.dumps("".join(shlex.split(word)), ensure_ascii=False)
        except ValueError:  # its quotes do not close
            return None
    return None
