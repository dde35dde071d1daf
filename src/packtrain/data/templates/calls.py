"""Learns how a template writes tool calls, and reads generated calls by that syntax.

A probe call is rendered once alone and once twice over. Its arguments are in one of three forms: a JSON object that
also holds the name, a literal after the name, or tagged keys and values. The text before, between and after them is
then the rest of the syntax:

    <tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>
    [TOOL_CALLS]f[ARGS]{"a": 1}        <|tool_call>call:f{a:1}<tool_call|>        [f(a=1), g(b=2)]
    <tool_call><function=f><parameter=a>1</parameter></function></tool_call>
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from packtrain.data.formats.documents import Call
from packtrain.data.templates.template import ARGUMENTS, CALL, TOOL

Tools = Sequence[Mapping[str, Any]]
# Takes the text, the position of the arguments, the name if it came before them, and the tools.
ReadCall = Callable[[str, int, str, Tools], tuple[Call, int]]

_PROBE = CALL.calls[0]
_NAME = r"[\w.\-/]{1,128}"
_CAPTURED_NAME = f"(?P<name>{_NAME})"
MALFORMED = (ValueError, RecursionError)

_JSON = json.JSONDecoder(strict=False)  # models write raw line ends into strings
_SPACE = re.compile(r"\s*")
_KEY = re.compile(r"""[^\s:=,()\[\]{}"'][^:=,()\[\]{}]*""")
_SCALAR = re.compile(r"-?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?|[A-Za-z]+")
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
# Some templates escape nothing, so a quote ends a string only before the punctuation that may follow one.
_STRING = re.compile(r"""(["'])((?:[^\\]|\\.)*?)\1(?=\s*(?:[,:)\]}]|\Z))""", re.DOTALL)
_RAW_STRING = re.compile(r"""(["'])(.*?)\1(?=\s*(?:,\s*[\w-]+\s*[=:]|[)}]))""", re.DOTALL)
_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}
_CLOSERS = {"{": "}", "(": ")", "[": "]"}


@dataclass(frozen=True)
class CallSyntax:
    opening: str  # the text before the probe's arguments
    first: re.Pattern[str]  # up to the first call's arguments
    next: re.Pattern[str] | None  # from one call's arguments to the next one's
    tail: re.Pattern[str]
    read: ReadCall

    def split(self, text: str, tools: Tools) -> Iterator[str | Call]:
        """The calls in `text`, and the text around them. A malformed or unfinished call stays text."""
        done = search_from = 0
        while search_from <= len(text) and (head := self.first.search(text, search_from)):
            calls, end = self._block(text, head, tools)
            if calls:
                yield text[done : head.start()]
                yield from calls
                done = end
            search_from = max(end, head.start() + 1)
        yield text[done:]

    def _block(self, text: str, head: re.Match[str] | None, tools: Tools) -> tuple[list[Call], int]:
        """The most consecutive calls from `head` that are properly closed, and where they end."""
        calls: list[Call] = []
        closed = end = 0
        with suppress(*MALFORMED):
            while head:
                call, at = self.read(text, head.end(), head.groupdict().get("name") or "", tools)
                check_call(call)
                calls.append(call)
                if tail := self.tail.match(text, _skip_space(text, at)):
                    closed, end = len(calls), tail.end()
                head = self.next and self.next.match(text, _skip_space(text, at))
        return calls[:closed], end


def find_call_syntax(one: str, two: str, with_backslash: str) -> CallSyntax | None:
    """Learns the syntax from replies that make the probe's call: once, twice (or empty), and with a backslash.

    The backslash shows whether strings are escaped.
    """
    for start, read in _readers(one, is_raw=with_backslash.count("\\") == 1):
        with suppress(*MALFORMED):
            _, end = read(one, start, _PROBE.name, [TOOL])
            opening = one[:start]
            first = _pattern(opening) or r"\A"
            gap = two[end : len(two) - len(one) + start] if len(two) > len(one) else None
            following = None if gap is None else re.compile(_pattern(gap))
            syntax = CallSyntax(opening, re.compile(first), following, re.compile(_pattern(one[end:])), read)
            if _PROBE in syntax.split(one, [TOOL]):
                return syntax
    return None


def _readers(text: str, *, is_raw: bool) -> Iterator[tuple[int, ReadCall]]:
    """Each form that the probe's arguments may have in `text`, with where they would start."""
    key, value = next(iter(ARGUMENTS.items()))
    before, found, rest = text.partition(key)
    if not found:
        return
    braces = [at for at, each in enumerate(before) if each == "{"]
    for start in braces:
        with suppress(ValueError):
            whole = read_json(text, start)[0]
            if whole == ARGUMENTS:
                yield start, partial(_read_after_name, read_json)
            elif (name := _path_to(_PROBE.name, whole)) and (arguments := _path_to(ARGUMENTS, whole)):
                yield start, partial(_read_with_name, name, arguments)
    if before.rstrip().endswith(("{", "(")):
        quote = rest.partition(str(value))[0].strip(" :=")
        read = partial(_read_arguments, quote=quote.strip("\"'"), is_raw=is_raw)
        yield len(before.rstrip()) - 1, partial(_read_after_name, read)
    if tagged := _tagged_reader(text):
        yield tagged


def _read_after_name(
    read: Callable[[str, int], tuple[Any, int]], text: str, at: int, name: str, tools: Tools
) -> tuple[Call, int]:
    arguments, end = read(text, at)
    return Call(name, arguments), end


def _read_with_name(
    name_path: Sequence[str], arguments_path: Sequence[str], text: str, at: int, name: str, tools: Tools
) -> tuple[Call, int]:
    whole, end = read_json(text, at)
    return Call(_value_at(name_path, whole), _value_at(arguments_path, whole)), end


def _path_to(wanted: object, holder: object) -> tuple[str, ...]:
    if not isinstance(holder, dict):
        return ()
    for key, value in holder.items():
        if value == wanted:
            return (key,)
        if path := _path_to(wanted, value):
            return key, *path
    return ()


def _value_at(path: Sequence[str], holder: Any) -> Any:
    for key in path:
        holder = holder.get(key) if isinstance(holder, dict) else None
    return holder


def _tagged_reader(text: str) -> tuple[int, ReadCall] | None:
    """Where the probe's arguments start and how to read them, if `text` writes them as tags."""
    words = (re.escape(str(word)) for pair in ARGUMENTS.items() for word in pair)
    if not (found := re.match("(?s)(.*?)" + "(.*?)".join(words), text)):
        return None
    head, before_string, gap, before_number = found.groups()
    shared = os.path.commonprefix([head[::-1], gap[::-1]])[::-1]
    key_opener = shared[max(shared.rfind("<"), 0) :]
    value_closer = gap.removesuffix(key_opener)
    if not value_closer.strip():
        return None
    # A line end next to a value is the syntax's only if the template writes one there.
    pattern = (
        rf"\s*{_pattern(key_opener)}(?P<key>[^\n<>]+?)"
        rf"(?:(?P<string>{_pattern(before_string)})|{_pattern(before_number)})"
        + (r"\n?" if before_string.endswith("\n") else "")
        + f"(?P<value>(?:(?!{re.escape(key_opener)}).)*?)"  # an unclosed value must not swallow the next
        + (r"\n?" if value_closer.startswith("\n") else "")
        + _pattern(value_closer)
    )
    tag_gives_type = before_string != before_number
    return len(head) - len(key_opener), partial(_read_tagged, re.compile(pattern, re.DOTALL), tag_gives_type)


def _read_tagged(
    argument: re.Pattern[str], tag_gives_type: bool, text: str, at: int, name: str, tools: Tools
) -> tuple[Call, int]:
    """Reads arguments written as tags. Strings are raw, so the tag or the tool's schema tells "7" from 7."""
    arguments = {}
    while found := argument.match(text, at):
        key, at = found["key"].strip(), found.end()
        if tag_gives_type:
            types = set() if found["string"] is None else {"string"}
        else:
            types = _declared_types(tools, name, key)
        arguments[key] = _typed(found["value"], types)
    return Call(name, arguments), at


def _declared_types(tools: Tools, name: str, key: str) -> set[str]:
    tool = next((each for each in tools if _value_at(("function", "name"), each) == name), None)
    schema = _value_at(("function", "parameters", "properties", key), tool)
    choices = _value_at(("anyOf",), schema)
    types = {"null"} if _value_at(("nullable",), schema) else set()
    for choice in choices if isinstance(choices, list) else [schema]:
        declared = _value_at(("type",), choice) or []
        types.update(map(str, declared if isinstance(declared, list) else [declared]))
    return types


def _typed(written: str, types: set[str]) -> Any:
    """The value that `written` spells, or else the text itself."""
    if "string" in types:
        return None if "null" in types and written in ("null", "None") else written
    for read in (read_json, _read_literal):
        with suppress(*MALFORMED):
            value, end = read(written, 0)
            if not written[end:].strip() and not isinstance(value, str):
                return value
    return written


def _pattern(written: str) -> str:
    """Matches what the template wrote around the probe, with any name, any id and any spacing."""
    pieces: list[str] = []
    for word in re.findall(r"\w+|\S", written):
        if word == _PROBE.name:
            pieces.append(_NAME if _CAPTURED_NAME in pieces else _CAPTURED_NAME)
        elif re.fullmatch(r"call\d{5}|\d", word):
            pieces.append(r"[\w.:\-]+")
        else:
            pieces.append(re.escape(word))
    return r"\s*".join(pieces)


def check_call(call: Call) -> None:
    """Raises ValueError unless the call can be passed on as JSON."""
    if not (isinstance(call.name, str) and call.name and isinstance(call.arguments, dict)):
        raise ValueError("not a call")
    json.dumps(call, allow_nan=False, ensure_ascii=False).encode()


def _skip_space(text: str, at: int) -> int:
    found = _SPACE.match(text, at)
    return found.end() if found else at


def read_json(text: str, at: int) -> tuple[Any, int]:
    """Returns a value and where it ends, or raises ValueError, as do the readers below."""
    return _JSON.raw_decode(text, _skip_space(text, at))


def _read_literal(text: str, at: int, quote: str = "") -> tuple[Any, int]:
    """Reads JSON or Python, or a mix of them, in which keys may be bare and `(a=1)` is an object.

    `quote` is a marker that encloses raw strings, such as Gemma 4's `<|"|>`.
    """
    at = _skip_space(text, at)
    if quote and text.startswith(quote, at):
        end = text.index(quote, at + len(quote))
        return text[at + len(quote) : end], end + len(quote)
    if string := _STRING.match(text, at):
        return _ESCAPE.sub(_unescaped, string[2]), string.end()
    if text[at : at + 1] in _CLOSERS:
        return _read_container(text, at, quote)
    if scalar := _SCALAR.match(text, at):
        word = scalar.group()
        return _CONSTANTS[word] if word in _CONSTANTS else json.loads(word), scalar.end()
    raise ValueError("no value")


def _read_arguments(text: str, at: int, *, quote: str, is_raw: bool) -> tuple[Any, int]:
    """As `_read_literal`, for the object of a call's arguments. With `is_raw`, a string argument has no escapes."""
    at = _skip_space(text, at)
    if not text.startswith(("{", "("), at):
        raise ValueError("no arguments")
    return _read_container(text, at, quote, is_raw=is_raw)


def _read_container(text: str, at: int, quote: str, *, is_raw: bool = False) -> tuple[Any, int]:
    closer = _CLOSERS[text[at]]
    is_list = closer == "]"
    keys, values = [], []
    at = _skip_space(text, at + 1)
    while not text.startswith(closer, at):
        if not is_list:
            key, at = _read_key(text, at, quote)
            keys.append(key)
        raw = _RAW_STRING.match(text, _skip_space(text, at)) if is_raw else None
        value, at = (raw[2], raw.end()) if raw else _read_literal(text, at, quote)
        values.append(value)
        at = _skip_space(text, at)
        if text.startswith(",", at):
            at = _skip_space(text, at + 1)
        elif not text.startswith(closer, at):
            raise ValueError("no comma")
    return values if is_list else dict(zip(keys, values, strict=True)), at + 1


def _read_key(text: str, at: int, quote: str) -> tuple[str, int]:
    """Reads a key, and the colon or equals sign after it."""
    is_raw = bool(quote) and text.startswith(quote, at)
    if not is_raw and (bare := _KEY.match(text, at)):
        key, at = bare.group().strip(), bare.end()
    else:
        key, at = _read_literal(text, at, quote)
    at = _skip_space(text, at)
    if not isinstance(key, str) or not text.startswith((":", "="), at):
        raise ValueError("no key")
    return key, at + 1


def _unescaped(found: re.Match[str]) -> str:
    code = found.group()[1:]
    return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, found.group())
