"""Guesses a `--columns` mapping, for a message to suggest."""

import shlex
from collections.abc import Iterator, Sequence
from statistics import median

from packtrain.data.rows import Row, column_key
from packtrain.data.shapes import names
from packtrain.data.shapes.turns import holds_turns
from packtrain.errors import quoted

_ASKING = (*names.QUESTIONS, "user", "human", "q")
_ANSWERING = (*names.ANSWERS, "answers", "assistant", "gpt", "reply", "target", "summary", "a", "chosen")
_UNSUITED = (*names.SYSTEMS, "id", "url", "rejected", "tools")
_MOST_LISTED = 20


def advice(rows: Sequence[Row], *, pairs: bool = False) -> str:
    """The columns seen, and a mapping to start from. With `pairs`, only the prompt is in doubt."""
    seen = list(dict.fromkeys(str(key) for row in rows for key in row.fields))
    listed = ", ".join(f"{quoted(each)}" for each in seen[:_MOST_LISTED]) + ", ..." * (len(seen) > _MOST_LISTED)
    options = " or ".join(
        f"--columns {shlex.quote(mapping)} for {use}" for use, mapping in _guesses(rows[:50], seen, pairs)
    )
    return f"The columns are {listed}. Say which to use, as in {options}"


def _guesses(rows: Sequence[Row], seen: list[str], pairs: bool) -> Iterator[tuple[str, str]]:
    def values(name: str) -> list[object]:
        return [row.fields[name] for row in rows if row.fields.get(name) is not None] or [""]

    def path(name: str) -> str:
        """A first line that is data has cells too long to be names."""
        return name if len(name) <= 30 else str(seen.index(name) + 1)

    def named(usual: Sequence[str], among: list[str]) -> list[str]:
        return [name for each in usual for name in among if column_key(name) == each]

    usable = [name for name in seen if column_key(name) not in (*_UNSUITED, *names.SIDES * pairs)] or seen or ["NAME"]
    for name in filter(lambda name: holds_turns(values(name)[0]), usable):
        yield "chats", f"{'prompt' if pairs else 'messages'}={path(name)}"
        return
    sizes = {name: median(len(each) if isinstance(each, str) else 0 for each in values(name)) for name in usable}
    longest = sorted(usable, key=lambda name: -sizes[name])
    answers, questions = named(_ANSWERING, usable), named(_ASKING, usable)
    unnamed = sorted([name for name in longest if name not in answers + questions and sizes[name]][:2], key=seen.index)
    question = next(iter(questions + unnamed), None)
    answer = max(answers, key=sizes.__getitem__, default=None) or next(
        (n for n in unnamed[::-1] if n != question), None
    )
    if question and (answer or pairs):
        # Where the question already holds its background, as SVAMP's does, joining would repeat it.
        extra = [name for name in named(names.BACKGROUND + names.QUESTIONS, usable) if name not in (question, answer)]
        extra = [name for name in extra if str(values(name)[0]) not in str(values(question)[0])]
        parts = sorted([*extra, question], key=lambda name: column_key(name) in ("choices", "options"))
        answering = "" if pairs or not answer else f",answer={path(answer)}{_way_to_text(values(answer)[0])}"
        yield "chats", f"question={'+'.join(map(path, parts))}{answering}"
    if not pairs:
        yield "plain text", f"text={path(longest[0])}"


def _way_to_text(value: object) -> str:
    if isinstance(value, list) and value:
        return f"[0]{_way_to_text(value[0])}"
    if isinstance(value, dict) and value:
        key = "text" if "text" in value else next(iter(value))
        return f".{key}{_way_to_text(value[key])}"
    return ""
