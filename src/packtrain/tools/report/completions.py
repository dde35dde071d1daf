"""A few steps of `completions.jsonl`. The file may be huge, so only some windows of it are read."""

import json
import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO

from packtrain.credentials import redacted
from packtrain.tools.report.records import Completion, opened, parsed
from packtrain.wording import counted

MOST_STEPS = 6
MOST_IN_A_STEP = 8
MOST_CHARACTERS = 4000
MOST_PARTS = 200  # of an episode
WINDOW_BYTES = 2**21
_MOST_WINDOWS_IN_A_STEP = 8
_MOST_CHARACTERS_IN_A_GIST = 160
_REASONING = ("reasoning_content", "thinking", "reasoning")
_MOST_EXTRAS = 20
_MOST_CHARACTERS_IN_AN_EXTRA = 200


def read_completions(path: Path, notices: list[str]) -> dict[int, list[Completion]]:
    """Training's completions of the first step, the last, and a few that are evenly spread over the file."""
    found: dict[int, list[Completion]] = {}
    problems: set[str] = set()
    with opened(path) as file:
        size = file.seek(0, os.SEEK_END)
        for part in range(MOST_STEPS):
            is_last = part == MOST_STEPS - 1
            start = max(size - WINDOW_BYTES, 0) if is_last else size * part // (MOST_STEPS - 1)
            lines = (each for each in _window(file, start, size, problems) if not each.eval)
            steps = [list(group) for _, group in groupby(lines, attrgetter("step"))]
            # A window starts inside a step, so it takes the next.
            for step in steps[-1:] if is_last else steps[:2][-1:] if start else steps[:1]:
                found[step[0].step] = max(step, found.get(step[0].step, []), key=len)
    notices += (f"{path.name} {problem}" for problem in sorted(problems))
    return {step: found[step][:MOST_IN_A_STEP] for step in sorted(found)}


def read_replies(path: Path, steps: Iterable[int]) -> list[Completion]:
    """The evaluations' replies at these steps, one for each prompt."""
    found: dict[tuple[int, str], Completion] = {}
    with opened(path) as file:
        size = file.seek(0, os.SEEK_END)
        for step in sorted(steps):
            for each in _lines_of(step, file, size):
                if each.eval:
                    found.setdefault((step, each.prompt_id), each)
    return list(found.values())


def _lines_of(step: int, file: BinaryIO, size: int) -> Iterator[Completion]:
    """The file is in the order of the steps, so a bisection finds one. Windows overlap, so lines may come twice."""

    def first_step(start: int) -> int:
        return next((each.step for each in _window(file, start, size, set())), step)

    starts = range(0, size, WINDOW_BYTES // 2)
    first = max(bisect_left(starts, step, key=first_step) - 1, 0)
    for start in starts[first : first + 2 * _MOST_WINDOWS_IN_A_STEP]:
        for each in _window(file, start, size, set()):
            if each.step > step:
                return
            if each.step == step:
                yield each


def _window(file: BinaryIO, start: int, size: int, problems: set[str]) -> Iterator[Completion]:
    file.seek(start)
    *lines, rest = file.read(min(WINDOW_BYTES, size - start)).split(b"\n")
    is_at_the_end = start + WINDOW_BYTES >= size
    if len(lines) <= bool(start) and size - start >= WINDOW_BYTES:
        problems.add("has lines that are too long to show.")
    for line in filter(bytes.strip, [*lines, *[rest] * is_at_the_end][bool(start) :]):
        try:
            yield Completion.model_validate(parsed(line))
        except (ValueError, RecursionError):
            if line is rest:
                problems.add("ends inside a line. Report again once it is written.")
            else:
                problems.add("has damaged lines, which are left out.")


def by_prompt(completions: list[Completion]) -> list[tuple[str, list[Completion]]]:
    return [(prompt, list(group)) for prompt, group in groupby(completions, prompt_of)]


def gist_of(completion: Completion) -> str:
    """The prompt's last turn, on one short line."""
    prompt = completion.prompt
    text = prompt if isinstance(prompt, str) else _text(prompt[-1].get("content") or "") if prompt else ""
    text = " ".join(redacted(text).split())
    return text if len(text) <= _MOST_CHARACTERS_IN_A_GIST else f"{text[:_MOST_CHARACTERS_IN_A_GIST]}..."


def is_its_gist(completion: Completion) -> bool:
    return prompt_of(completion).removeprefix("user: ") == gist_of(completion)


def prompt_of(completion: Completion) -> str:
    if isinstance(completion.prompt, str):
        return completion.prompt
    return "\n".join(f"{label}: {text}" for turn in completion.prompt for label, text in _parts_of(turn))


def turns_of(completion: Completion) -> list[tuple[str, str]]:
    """An episode's turns as (label, text), with reasoning and calls apart. A long one loses its middle."""
    parts = [part for turn in completion.turns for part in _parts_of(turn)]
    if (spare := len(parts) - MOST_PARTS) > 0:
        parts[MOST_PARTS // 2 : -MOST_PARTS // 2] = [("left out", counted(spare, "part"))]
    return [(shortened(label, _MOST_CHARACTERS_IN_AN_EXTRA), shortened(text)) for label, text in parts]


def _parts_of(turn: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield from (("reasoning", _text(turn[key])) for key in _REASONING if turn.get(key))
    calls = turn.get("tool_calls") or []
    if turn.get("content") or not calls:
        yield " ".join(_text(turn[key]) for key in ("role", "name") if turn.get(key)), _text(turn.get("content") or "")
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict):
            yield f"call {_text(function.get('name'))}", _text(function.get("arguments"))
        else:
            yield "call", _text(call)


def extras_of(completion: Completion) -> list[tuple[str, str]]:
    extras = list(completion.extra.items())[:_MOST_EXTRAS]
    return [(name, shortened(_text(value), _MOST_CHARACTERS_IN_AN_EXTRA)) for name, value in extras]


def shortened(text: str, most: int = MOST_CHARACTERS) -> str:
    """Cuts out a long text's middle. Secrets are hidden first, since half of one would not be recognised."""
    if len(text := redacted(text)) <= most:
        return text
    return f"{text[: most // 2]} [{counted(len(text) - most, 'character')} left out] {text[-most // 2 :]}"


def _text(value: object) -> str:
    match value:
        case [{"type": "image" | "text"}, *_]:
            return " ".join(map(_text, value))
        case {"type": "image"}:
            return "[image]"
        case {"type": "text", "text": str(text)}:
            return text
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
