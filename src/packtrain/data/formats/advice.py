"""Guesses `--columns` mappings for a message to suggest. Each is tried on the rows first, and only kept if it works."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from statistics import median

from packtrain.data.formats import names
from packtrain.data.formats.columns import Column, parse_columns
from packtrain.data.formats.detection import UnclearFormat, format_of
from packtrain.data.formats.fields import columns_flag, decoded, keys_of, role_in
from packtrain.data.formats.format import Format
from packtrain.data.formats.images import caption_mapping, holds_images
from packtrain.data.formats.turns import holds_turns
from packtrain.data.rows import Row, RowError, column_key
from packtrain.errors import UsageError, quoted

Detect = Callable[[Sequence[Row], Sequence[Column], str], Format]

_ASKING = (*names.QUESTIONS, "user", "human", "q")
_ANSWERING = (*names.ANSWERS, "answers", "assistant", "gpt", "reply", "target", "summary", "a", "chosen")
_REASONING = (*names.REASONING, *names.LIKE_REASONING)
_UNSUITED = (*names.SYSTEMS, *names.TOOLS, *names.LABELS[1:], *_REASONING, "url", "rejected", "role", "schemaversion")
_MOST_LISTED = 20
_MOST_TRIED_ROWS = 50
_MOST_DEPTH = 5
_IDENTIFIER = re.compile(r"(^|_)(id|uuid|idx|index|hash|timestamp)$|^model$")
_NOT_A_TABLE = re.compile(r"\.(jsonl?|ndjson|parquet|arrow)\b")


def refusal(unclear: UnclearFormat, rows: Sequence[Row], name: str, detect: Detect) -> UsageError:
    message = f"{name}: {unclear}. {advice(rows, pairs=unclear.pairs, detect=detect)}."
    first = rows[0].fields
    has_a_known_name = any(key in names.NAMES or _IDENTIFIER.search(key) for key in map(column_key, first))
    is_plain = all(isinstance(value, str) and isinstance(decoded(value), str) for value in first.values())
    if is_plain and not has_a_known_name and not _NOT_A_TABLE.search(name):
        positions = "text=1" if len(first) == 1 else "question=1,answer=2"
        message += f" If a table's first line is not its header, count columns instead: --columns {positions}"
    return UsageError(message)


def advice(rows: Sequence[Row], *, pairs: bool = False, detect: Detect = format_of) -> str:
    """Lists the columns, and mappings that `detect` can read them with. With `pairs`, it maps only the prompt."""
    seen = list(dict.fromkeys(str(key) for row in rows for key in row.fields))
    listed = ", ".join(f"{quoted(each)}" for each in seen[:_MOST_LISTED]) + ", ..." * (len(seen) > _MOST_LISTED)
    tried = rows[:_MOST_TRIED_ROWS]
    working: dict[str, str] = {}
    for use, mapping in _Guesses(tried, seen).all(pairs=pairs):
        if use not in working and _works(mapping, tried, detect):
            working[use] = mapping
    if not working:
        return (
            f"The columns are {listed}, and no mapping of them was found that works. Convert the rows to a known "
            'format, such as {"messages": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}]}'
        )
    options = " or ".join(f"{columns_flag(mapping)} for {use}" for use, mapping in working.items())
    return f"The columns are {listed}. Say which to use, as in {options}"


def _works(mapping: str, rows: Sequence[Row], detect: Detect) -> bool:
    """Whether most of the rows can be read so, with answers unless only prompts are wanted."""
    try:
        format = detect(rows, parse_columns([mapping]), "")
    except (UnclearFormat, UsageError):
        return False
    if format.kind == "prompts" and detect is format_of:
        return False
    read = 0
    for row in rows:
        with suppress(RowError):
            read += not format.read(row).dropped
    return 2 * read >= len(rows)


class _Guesses:
    def __init__(self, rows: Sequence[Row], seen: list[str]) -> None:
        self._rows = rows
        self._seen = seen

    def all(self, *, pairs: bool) -> Iterator[tuple[str, str]]:
        """Yields (what the mapping is for, the mapping), the likeliest first."""
        unsuited = (*_UNSUITED, *names.SIDES) if pairs else _UNSUITED
        usable = [name for name in self._seen if column_key(name) not in unsuited]
        usable = [name for name in usable if not _IDENTIFIER.search(column_key(name))]
        chats = [found for name in usable for found in _chats_in(self._first(name), self._path(name))]
        if chats:  # any other column would leave them out
            yield from (("chats", mapping) for mapping in _chat_mappings(chats, pairs=pairs))
            return
        images = [name for name in usable if all(map(holds_images, self._values(name)))]
        usable = [name for name in usable if name not in images]  # as text, they would teach the files' names
        sizes = {name: self._size(name) for name in usable}
        nested = [name for name in usable if isinstance(decoded(self._first(name)), list | dict)]
        texts = sorted((name for name in usable if sizes[name] and name not in nested), key=lambda name: -sizes[name])
        question, answer = self._question_and_answer(usable, texts)
        # Where most of a row's words lie in a structure that is not understood, no guess would be about them.
        unknown = [name for name in nested if column_key(name) not in (*_ANSWERING, *names.BACKGROUND, *names.SIDES)]
        hidden = max((_words_in(decoded(self._first(name))) for name in unknown), default=0)
        is_named = column_key(question) in _ASKING
        if question and (answer or pairs) and (is_named or hidden <= sum(sizes[name] for name in texts)):
            yield from self._question_mappings(question, None if pairs else answer, usable)
        elif images and texts and not pairs and not is_named:
            yield "captions", caption_mapping(self._path(images[0]), self._path(texts[0]))
        if texts and not pairs and hidden <= sizes[texts[0]]:
            yield "plain text", f"text={self._path(texts[0])}"

    def _question_and_answer(self, usable: list[str], texts: list[str]) -> tuple[str | None, str | None]:
        questions = _named(_ASKING, usable)
        answers = _named(_ANSWERING, usable)
        unnamed = sorted([name for name in texts if name not in answers + questions][:2], key=self._seen.index)
        question = next(iter(questions + unnamed), None)
        if answers:
            return question, max(answers, key=self._size)
        return question, next((name for name in reversed(unnamed) if name != question), None)

    def _question_mappings(self, question: str, answer: str | None, usable: list[str]) -> Iterator[tuple[str, str]]:
        extra = [name for name in _named(names.BACKGROUND + names.QUESTIONS, usable) if name not in (question, answer)]
        # Where the question already holds its background, as SVAMP's does, joining would repeat it.
        extra = [name for name in extra if str(self._first(name)) not in str(self._first(question))]
        parts = sorted([*extra, question], key=lambda name: column_key(name) in ("choices", "options"))
        paths = [self._path(name) + _way_to_texts(self._first(name)) for name in parts]
        mapping = f"question={'+'.join(paths)}"
        if answer:
            mapping += f",{self._answer_entry(answer)}"
            for name in _named(_REASONING, self._seen)[:1]:
                mapping += f",reasoning={name}" if self._size(name) > len("disabled") else ""
        yield "chats", mapping

    def _answer_entry(self, answer: str) -> str:
        """The mapping for the answer. Beside tools, names with arguments are tool calls, as in xLAM."""
        value = decoded(self._first(answer))
        is_call = isinstance(value, list) and bool(value) and {"name", "arguments"} <= keys_of(value[0]).keys()
        if is_call and _named(names.TOOLS, self._seen):
            return f"tool_calls={self._path(answer)}"
        return f"answer={self._path(answer)}{_way_to_text(self._first(answer))}"

    def _values(self, name: str) -> list[object]:
        return [row.fields[name] for row in self._rows if _is_filled(row.fields.get(name))] or [""]

    def _first(self, name: str) -> object:
        return self._values(name)[0]

    def _size(self, name: str) -> float:
        return median(len(each) if isinstance(each, str) else 0 for each in self._values(name))

    def _path(self, name: str) -> str:
        """The column's name, or its position if the name is so long that the first line must be data."""
        return name if len(name) <= 30 else str(self._seen.index(name) + 1)


def _named(usual: Sequence[str], among: list[str]) -> list[str]:
    return [name for each in usual for name in among if column_key(name) == each]


def _chats_in(value: object, path: str, depth: int = 0) -> Iterator[tuple[str, bool]]:
    """The paths that lead to turns, and whether those are nothing but an answer."""
    value = decoded(value)
    if holds_turns(value):
        turns = value if isinstance(value, list) else [value]
        yield path, role_in(decoded(turns[0])) == "assistant" and "user" not in map(role_in, turns)
    elif isinstance(value, dict) and depth < _MOST_DEPTH:
        for key, each in islice(value.items(), _MOST_LISTED):
            yield from _chats_in(each, f"{path}.{key}", depth + 1)
    elif isinstance(value, list) and len(value) == 1 and depth < _MOST_DEPTH:
        yield from _chats_in(value[0], f"{path}[0]", depth + 1)


def _chat_mappings(chats: list[tuple[str, bool]], *, pairs: bool) -> Iterator[str]:
    """Mappings for the chats found. An API's log has the request in one path and the answer in another."""
    answers = [path for path, is_answer in chats if is_answer]
    for path in [path for path, is_answer in chats if not is_answer][:3]:
        if answers and not pairs:
            yield f"messages={path},completion={answers[0]}"
        yield f"{'prompt' if pairs else 'messages'}={path}"


def _words_in(value: object, depth: int = 0) -> int:
    """How many characters of text a structure holds."""
    if isinstance(value, list | dict) and depth < _MOST_DEPTH:
        return sum(_words_in(each, depth + 1) for each in (value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0


def _way_to_texts(value: object) -> str:
    """The path to a list of texts, as in ARC's choices: {"text": [...], "label": [...]}."""
    return ".text" if isinstance(value, dict) and "text" in value else ""


def _way_to_text(value: object) -> str:
    if isinstance(value, list) and value:
        return f"[0]{_way_to_text(value[0])}"
    if isinstance(value, dict) and value:
        key = "text" if "text" in value else max(value, key=lambda key: _words_in(value[key]))
        return f".{key}{_way_to_text(value[key])}"
    return ""


def _is_filled(value: object) -> bool:
    return value != "" if isinstance(value, str) else value is not None
