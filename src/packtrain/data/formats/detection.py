"""Recognises a file's format from its first rows."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from packtrain.data.formats import names
from packtrain.data.formats.columns import Column, ignored_within, mapped, providers_of
from packtrain.data.formats.documents import Turn
from packtrain.data.formats.fields import Fields, Scope, as_flag, decoded, keys_of, role_in
from packtrain.data.formats.format import VERDICTS, Format
from packtrain.data.formats.turns import holds_turns, read_turns
from packtrain.data.rows import Row, RowError, column_key
from packtrain.errors import UsageError

# Where a mapping gives one of these, the columns that it leaves out cannot make the rows another format.
_DECIDING = {*names.PROMPTS, *names.ANSWERS, *names.SIDES}

_AnyFormat = TypeVar("_AnyFormat", bound=Format)


class UnclearFormat(Exception):
    """The rows' format is ambiguous or unknown. With `pairs`, only the prompt is in doubt."""

    def __init__(self, reason: str, *, pairs: bool = False) -> None:
        super().__init__(reason)
        self.pairs = pairs


def format_of(rows: Sequence[Row], columns: Sequence[Column], name: str) -> Format:
    sample = Sample(rows, columns, name)
    format = sample.applied_to(sample.format())
    if format.kind == "answers":
        labels = tuple(each for each in names.LABELS if sample.holds_verdicts(each, format))
        is_labelled = any(map(sample.values.get, labels))
        format = replace(format, name=format.name + " with labels" * is_labelled, is_labelled=is_labelled)
        format = replace(format, labels=labels, is_label_clear=sample.states_verdicts("label"))
    if not sample.deciding:  # a later row with such a column is of another format, and must not be read as half of one
        unseen = {"answers": names.SIDES, "prompts": names.SIDES + names.ANSWERS, "pairs": ()}[format.kind]
        if format.prompt == "text":
            unseen += (*names.CHATS, *names.ANSWERS)
        elif format.prompt == "image":
            unseen += names.PROMPTS
        elif format.prompt in names.QUESTIONS and not format.raw and not format.with_turns:
            unseen += _rivals(format.prompt)
        format = replace(format, passed_over=tuple(each for each in unseen if each not in sample.values))
    if sample.given:
        sample.refuse_unused(sample.given & _unread_columns(rows, format), format)
    return format


def _unread_columns(rows: Sequence[Row], format: Format) -> set[str]:
    """The filled columns that the format leaves unread, in the first row that it keeps."""
    for row in rows:
        with suppress(RowError):
            if not (document := format.read(row)).dropped:
                return {key for key, value in document.columns.items() if value is not None}
    return set()


def _rivals(prompt: str) -> tuple[str, ...]:
    """The other columns that could be part of the prompt in the column `prompt`."""
    harmless = (prompt, "prompt", *names.ALPACA_INPUTS) if prompt == "instruction" else (prompt,)
    return tuple(each for each in (*names.QUESTIONS, *names.BACKGROUND) if each not in harmless)


class Sample:
    def __init__(self, rows: Sequence[Row], columns: Sequence[Column], name: str) -> None:
        """Collects the values of a file's first rows. For each target, the first mapping that fits applies."""
        applying = (column for column in reversed(columns) if not column.path or column.is_in(rows))
        self.columns = tuple({column.target: column for column in applying}.values())
        self._rows = rows
        self._name = name
        self._providers = providers_of(rows, self.columns)
        written = {column_key(key) for row in rows for key in row.fields} if self.columns else set()
        self._ignored = ignored_within(self.columns, written)
        self.given = {column.target for column in self.columns if column.path}  # what --columns sets
        self.deciding = self.given & _DECIDING
        self.values: dict[str, list[Any]] = {}  # each column's values, without absent or blank ones
        self._names: set[str] = set()  # all columns, also the blank ones
        errors = []
        for row in rows:
            try:
                fields = mapped(row, self.columns, self._providers, Scope(self._ignored))
            except RowError as error:  # it is reported when the row is read
                errors.append(error)
                fields = dict.fromkeys(self.given, "")
            for key, value in fields.items():
                if value is not None or len(fields) == 1:
                    self._names.add(column_key(key))
                if value is not None and not (isinstance(value, str) and not value.strip()):
                    self.values.setdefault(column_key(key), []).append(value)
        if errors and not self._names:
            raise UsageError(str(errors[0]))

    def applied_to(self, format: _AnyFormat) -> _AnyFormat:
        """Adds to the format the mappings and providers that these rows are read through."""
        format = replace(format, has_images=self.has_images)
        return replace(format, columns=self.columns, providers=self._providers, ignored=self._ignored)

    @property
    def has_images(self) -> bool:
        values = (value for name in names.IMAGES for value in self.values.get(name, ()))
        return any(Fields({"image": value}, self._name).is_set("image") for value in values)

    def format(self) -> Format:
        maps_only_answers = self.given & {*names.ANSWERS, *names.SIDES} and not self.given & {*names.PROMPTS}
        prompt = self.prompt(names.PROMPTS[1:-1] if maps_only_answers else names.PROMPTS)
        answers = self.present(names.ANSWERS)
        if prompt == "input_ids":
            paired = "rejected_documents" in self.values
            return Format("tokenised pairs" if paired else "tokenised", "pairs" if paired else "answers", prompt)
        if prompt == "text" and self.deciding:
            return Format("text", "answers", prompt)
        self.refuse_single_turns(prompt)
        if pair := self._pair(prompt):
            return self._with_answers(None if prompt == "text" else prompt, pair)
        if prompt is None and answers and self.has_images:
            return Format("image/answer", "answers", "image", self._only(answers))
        if prompt is None:
            raise UnclearFormat("its format is unknown")
        if prompt == "text":
            return self._text(answers)
        if prompt in names.CHATS:
            return self._chat(prompt, answers)
        if not answers and "text" in self.values and not self.deciding:
            raise UnclearFormat(f"{prompt!r} could be a prompt, or 'text' a document")
        usual = {"instruction": "output", "prompt": "completion"}.get(prompt)
        return self._with_answers(prompt, (usual,) if usual in answers else self._only(answers))

    def holds_verdicts(self, column: str, format: Format) -> bool:
        """Whether a column labels answers good or bad, and not with classes or scores.

        Beside a plain document, 0 and 1 count as classes.
        """
        if self.states_verdicts(column):
            return True
        is_document = format.prompt in ("text", "input_ids") and not format.with_turns
        return not is_document and None not in map(as_flag, self.values.get(column, []))

    def states_verdicts(self, column: str) -> bool:
        """Whether a mapping, or a true or false among its values, says that the column holds verdicts."""
        return column in self.given or any(str(value).lower() in VERDICTS[:2] for value in self.values.get(column, []))

    def present(self, candidates: Sequence[str]) -> list[str]:
        """The candidates that `--columns` sets, or else those with a value, or else those that are blank."""
        for found in (self.given, self.values, self._names):
            if present := [each for each in candidates if each in found]:
                return present
        return []

    def refuse_single_turns(self, prompt: str | None) -> None:
        """Refuses a table with a row for each turn, as OpenAssistant's messages are. No mapping can join its rows."""
        has_words = any(name in self.values for name in ("text", "content", "value", "message"))
        if prompt not in (None, "text") or not has_words or self.deciding:
            return
        roles = {role_in(row.fields) for row in self._rows}
        is_threaded = "parent_id" in self.values or "message_id" in self.values
        has_roles = None not in roles and not self.values.keys().isdisjoint(names.ROLE_FIELDS)
        if has_roles and ("assistant" in roles or is_threaded):
            raise UsageError(
                f"{self._name}: each row is a single turn, and an answer needs its question in the same row. Join each "
                'thread into a row such as {"messages": [{"role": "user", "content": ...}, ...]}, or give '
                "OpenAssistant's file of trees, whose messages hold their replies."
            )

    def refuse_unused(self, targets: set[str], format: Format) -> None:
        if targets:
            raise UsageError(
                f"{self._name}: --columns sets {min(targets)}, which rows of the format {format.name} do not use. "
                "Remove it, or join that column to another with +, as in question=context+question."
            )

    def refuse_rivals(self, prompt: str, *, pairs: bool) -> None:
        for rival in _rivals(prompt):
            if rival in self.values:
                raise UnclearFormat(f"{rival!r} may be part of the prompt, beside {prompt!r}", pairs=pairs)

    @property
    def has_parts_of_a_chat(self) -> bool:
        return self.has_images or any(each in self.values for each in names.ONLY_IN_CHATS)

    def prompt(self, candidates: Sequence[str]) -> str | None:
        prompt = next(iter(self.present(candidates)), None)
        first = decoded(self.values["input"][0]) if prompt == "input" and "input" in self.values else None
        return "input.messages" if "messages" in keys_of(first) else prompt

    def _only(self, answers: list[str]) -> tuple[str, ...]:
        if len(answers) > 1:
            raise UnclearFormat(f"{answers[0]!r} and {answers[1]!r} could both be the answer")
        return tuple(answers)

    def _pair(self, prompt: str | None) -> tuple[str, ...]:
        sides = [side for side in names.SIDES if side in self.values]
        is_whole_chat = prompt in self.given and prompt in names.CHATS and self._ends_with_answers(prompt)
        if not sides or ((self.given & {*names.ANSWERS} or is_whole_chat) and not self.given & {*names.SIDES}):
            return ()
        pair = next((pair for pair in names.PAIRS if set(pair) <= self._names), ())
        if not pair and not self.deciding - {*names.SIDES}:
            raise UnclearFormat(f"it has {sides[0]!r}, and not the other side of the pair")
        return pair

    def _text(self, answers: list[str]) -> Format:
        if self.holds_turns("text"):
            return replace(self._chat("text", answers), with_turns=("text",))
        for row in self._rows:
            fields = {column_key(key): value for key, value in row.fields.items()}
            for column in answers:
                if isinstance(answer := fields.get(column), str) and answer.strip() not in str(fields.get("text")):
                    raise UnclearFormat(f"'text' could be a document, or the prompt for {column!r}")
        return Format("text", "answers", "text")

    def chats_in(self, column: str) -> Iterator[tuple[Turn, ...]]:
        """The turns of each row. Masks and unknown fields are left for when the row is read."""
        for row in self._rows:
            scope = Scope(self._ignored, reads_masks=False, refuses_unknown=False)
            with suppress(RowError):
                fields = Fields(mapped(row, self.columns, self._providers, scope), row.place, scope=scope)
                yield read_turns(fields, fields.first_of(column))

    def _ends_with_answers(self, column: str) -> bool:
        return any(turns and turns[-1].role == "assistant" for turns in self.chats_in(column))

    def _chat(self, column: str, answers: list[str]) -> Format:
        format = Format("sharegpt" if column in names.CHATS[1:] else "messages", "answers", column)
        with_turns = tuple(each for each in answers if self.holds_turns(each, beside_turns=True))
        if self._ends_with_answers(column) and not self.given & {*answers}:
            return replace(format, answers=tuple(answers[:1]))  # for any rows that end without one
        chats = list(self.chats_in(column))
        if chats and not answers and not any(turn.trained for turns in chats for turn in turns):
            return Format("prompts", "prompts", column)
        return replace(format, answers=self._only(answers), with_turns=with_turns)

    def _with_answers(self, prompt: str | None, answers: tuple[str, ...]) -> Format:
        is_pair = len(answers) == 2
        is_trl_format = prompt in (None, "prompt") and answers in ((), ("completion",), names.PAIRS[0])
        if prompt in names.QUESTIONS and not self.deciding and not (is_trl_format and answers):
            self.refuse_rivals(prompt, pairs=is_pair)
        columns = [each for each in (prompt, *answers) if each]
        is_beside_turns = prompt is not None and self.holds_turns(prompt)
        with_turns = tuple(each for each in columns if self.holds_turns(each, beside_turns=is_beside_turns))
        is_chat = with_turns or self.has_parts_of_a_chat
        format = Format("prompts", "prompts", prompt, answers, is_trl_format and not is_chat, with_turns)
        if is_pair:
            if prompt is None and not with_turns:
                self.check_sides_hold_the_prompt(answers)
            form = {None: "implicit ", "instruction": "alpaca ", "input.messages": "openai "}.get(prompt, "")
            return replace(format, name=f"{'sharegpt ' if prompt in names.CHATS[1:] else form}pairs", kind="pairs")
        name = "alpaca" if prompt == "instruction" else "prompt/completion" if is_trl_format else "question/answer"
        return replace(format, name=name, kind="answers") if answers else format

    def holds_turns(self, column: str, *, beside_turns: bool = False) -> bool:
        """Whether a column holds turns. Text that spells them counts only if most of the column does.

        The task may be to write a chat as JSON, or to judge one. So an answer's text counts only `beside_turns`, and
        a question's not if it is a finished chat with an answer beside it.
        """
        values = self.values.get(column, [])
        texts = [value for value in values if isinstance(value, str)]
        if len(texts) < len(values):
            return any(holds_turns(value) for value in values if not isinstance(value, str))
        if 2 * sum(map(holds_turns, texts)) <= len(texts):
            return False
        if column in ("prompt", "completion", "text", *names.SIDES):
            return True
        if column in names.ANSWERS:
            return beside_turns
        is_judged = bool(self.present(names.ANSWERS + names.SIDES))
        last_roles = {turns[-1].role for turns in self.chats_in(column) if turns}
        return not is_judged or last_roles != {"assistant"}

    def check_sides_hold_the_prompt(self, pair: tuple[str, ...]) -> None:
        sides = zip(*(self.values.get(side, ()) for side in pair), strict=False)
        shared = [len(os.path.commonprefix([str(chosen), str(rejected)])) for chosen, rejected in sides]
        has_text = any(isinstance(values[0], str) for column, values in self.values.items() if column not in pair)
        if has_text and 2 * sum(size < 5 for size in shared) > len(shared):
            raise UnclearFormat(
                "the pair's sides do not begin with a prompt, and no column is known as one", pairs=True
            )
