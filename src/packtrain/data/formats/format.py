"""A format says which columns hold the prompt and which the answers, and reads a row into a document."""

import os
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from packtrain.data.formats import extras, names
from packtrain.data.formats.calls import read_calls
from packtrain.data.formats.columns import Column, mapped
from packtrain.data.formats.documents import Chat, Content, Document, ImageAccess, Text, Turn, as_context
from packtrain.data.formats.fields import Fields, Scope, as_flag, decoded
from packtrain.data.formats.images import with_images
from packtrain.data.formats.parts import Message, turns_of
from packtrain.data.formats.providers import Provider
from packtrain.data.formats.tokenised import read_tokens
from packtrain.data.formats.turns import holds_turns, read_turns, with_system, wrapper_in
from packtrain.data.formats.unknown import refuse_set
from packtrain.data.rows import Row

_SHORTEST_QUOTE = 8  # characters; a shorter turn may stand in a prompt by chance

Kind = Literal["answers", "pairs", "prompts", "texts"]

VERDICTS = ("true", "false", "good", "bad")  # the other flags, such as 0 and "no", may name classes
_IMAGE_COLUMNS = (*names.IMAGES, names.REJECTED_IMAGES)
_SYSTEM_OR_REASONING = frozenset((*names.SYSTEMS, *names.REASONING, *names.LIKE_REASONING))
_MARKS = frozenset((*names.LABELS, *names.WEIGHTS))


class _Incomplete(Exception):
    """The row has a blank cell where it needs text, and is dropped for this reason."""


@dataclass(frozen=True)
class Format:
    name: str
    kind: Kind
    prompt: str | None  # None if a pair's sides hold it
    answers: tuple[str, ...] = ()
    raw: bool = False  # strings are joined as they are, with no chat template
    with_turns: tuple[str, ...] = ()  # columns whose text spells out turns, as in a table's cells
    labels: tuple[str, ...] = ()  # columns that may say whether the answer is good
    columns: tuple[Column, ...] = ()
    passed_over: tuple[str, ...] = ()  # columns that would mean another format; a later row must not have them
    is_labelled: bool = False  # whether its first rows have any of `labels`
    is_label_clear: bool = False  # whether `label` is known to hold verdicts, however a row spells them
    providers: tuple[Provider, ...] = ()  # the providers' formats that its rows are in
    ignored: frozenset[str] = frozenset()  # the inner fields that `columns` hide
    has_images: bool = False  # whether its first rows have a column of them
    images: ImageAccess = ImageAccess()  # noqa: RUF009

    def read(self, row: Row) -> Document:
        fields = self._fields(row, Scope(self.ignored, images=self.images))
        refuse_set(fields, self.passed_over, "The file's first rows are of a format without it")
        if dropped := self._dropped_before(fields):
            return dropped
        sides: tuple[Content, ...] = ()
        reason = None
        try:
            sides = self._contents(fields)
        except _Incomplete as incomplete:
            reason = str(incomplete)
        is_prompt = self.kind == "prompts"
        document = Document(sides, row.place, fields.unread, None, is_prompt, fields.scope.unread, dropped=reason)
        return document if fields.has_none(_MARKS) else self._with_marks(document, fields)

    def _with_marks(self, document: Document, fields: Fields) -> Document:
        """Adds what the row's labels and weights say about its answer."""
        flags = {name: fields.flag(name) for name in fields.all_set(self.labels)}
        is_bad_by_label_alone = [name for name, flag in flags.items() if not flag] == ["label"]
        is_unclear = is_bad_by_label_alone and str(fields.get("label")).strip().lower() not in VERDICTS
        is_excluded = self._is_excluded(fields)
        return document._replace(
            columns=fields.unread,
            label=all(flags.values()) if flags else None,
            is_label_unclear=is_unclear and not self.is_label_clear,
            is_excluded=is_excluded,
        )

    def _fields(self, row: Row, scope: Scope) -> Fields:
        return Fields(mapped(row, self.columns, self.providers, scope), row.place, scope=scope)

    def _is_excluded(self, fields: Fields) -> bool:
        weights = fields.all_set(names.WEIGHTS)
        if self.prompt == "text" and not self.with_turns:  # a document's weight may be a score, unless it is 0
            return any(as_flag(fields.get(name)) is False for name in weights)
        return False in [fields.flag(name) for name in weights]

    def _dropped_before(self, fields: Fields) -> Document | None:
        """Recognises the line that `generate` writes for a row that it dropped."""
        if self.prompt in ("input_ids", "text") and self.prompt not in fields and "dropped" in fields:
            return Document((), fields.place, {}, dropped="marked as dropped")
        return None

    def _contents(self, fields: Fields) -> tuple[Content, ...]:
        if self.prompt == "input_ids":
            return read_tokens(fields, paired=self._is_pair)
        if self.prompt == "text" and not self.with_turns:
            return (Text(fields.text(_cell(fields, "text"))),)
        refuse_set(fields, names.OTHER_MEDIA, "packtrain trains on text and images")
        return self._texts(fields) if self.raw else self._chats(fields)

    @property
    def _is_pair(self) -> bool:
        return self.kind == "pairs" or len(self.answers) == 2

    @property
    def _has_one_answer(self) -> bool:
        return self.kind == "answers"

    def _texts(self, fields: Fields) -> tuple[Text, ...]:
        as_chats = "--columns question=prompt reads the rows as chats" if self.prompt else "Give the sides as turns"
        refuse_set(fields, (*names.ONLY_IN_CHATS, *names.IMAGES), as_chats)
        answers = [fields.text(_cell(fields, column)) for column in self.answers]
        if self.prompt is None:
            shared = os.path.commonprefix(answers).removesuffix(" ")  # a word's space is part of its token
            return tuple(Text(answer, len(shared)) for answer in answers)
        prompt = fields.text(fields.first_of(self.prompt))
        if self._has_one_answer:
            self._refuse_calls_beside(fields, self.answers[0])
            if not answers[0].strip():
                raise _Incomplete("the answer is blank")
            column = extras.reasoning_column(fields, Turn("assistant", prompt + answers[0]))
            if column and not self._maps(*self.answers, "reasoning"):
                raise extras.unclear_reasoning(fields, column, is_raw=True)
        return tuple(Text(prompt + answer, len(prompt)) for answer in answers or [""])

    def _chats(self, fields: Fields) -> tuple[Chat, ...]:
        holder = fields.inner("input") if self.prompt == "input.messages" else fields
        sides = self._sides(fields, holder)
        if self.columns or not fields.has_none(_SYSTEM_OR_REASONING):
            sides = [with_system(fields, self._with_reasoning(fields, side)) for side in sides]
        has_column = self.has_images or not fields.has_none(_IMAGE_COLUMNS)
        if has_column or any(turn.images for side in sides for turn in side):
            sides = with_images(fields, sides, expects_images=self.has_images)
        chats = extras.chats_of(sides, self._rows_within(fields, holder))
        if self.name.startswith("question/answer") and not chats[0].tools and len(turns := chats[0].turns) == 2:
            question, answer = turns[0].content, turns[1].content
            if turns == (Turn("user", question), Turn("assistant", answer, trained=True)):
                return (chats[0]._replace(without_template=Text(f"{question}\n{answer}", len(question) + 1)),)
        return tuple(chats)

    def _rows_within(self, fields: Fields, holder: Fields) -> list[Fields]:
        """The row, and any object in it that wraps a chat and so may have tools and settings of its own."""
        if holder is not fields:
            holder.skip("messages")
            return [fields, holder]
        rows = [fields]
        for column in filter(None, (self.prompt, *self.answers)):
            holds_a_chat = column in names.CHATS or column in self.with_turns
            if holds_a_chat and (wrapper := wrapper_in(fields, column)):
                wrapper.skip(*names.WRAPPED, *names.SYSTEMS)
                rows.append(wrapper)
        return rows

    def _maps(self, *targets: str) -> bool:
        return any(column.target in targets for column in self.columns)

    def _with_reasoning(self, fields: Fields, turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
        """Gives the last turn the reasoning in the row's column, or with `reasoning=` takes that of every turn away."""
        if not turns:
            return turns
        column: str | None = "reasoning"
        if self._maps("reasoning"):
            if not any(each.path for each in self.columns if each.target == "reasoning"):
                return tuple(turn._replace(reasoning=None, masked_reasoning=()) for turn in turns)
        elif not self._has_one_answer or self._maps(*self.answers):
            return turns
        elif column := extras.reasoning_column(fields, turns[-1]):
            is_beside_text = bool(self.answers) and self.prompt not in names.CHATS and not self.with_turns
            if column not in names.REASONING or not is_beside_text or self.is_labelled:  # it may be a judge's
                raise extras.unclear_reasoning(fields, column, is_raw=False)
        reasoning = fields.text(column) if column else ""
        return (*turns[:-1], turns[-1]._replace(reasoning=reasoning, masked_reasoning=())) if reasoning else turns

    def _sides(self, fields: Fields, holder: Fields) -> list[tuple[Turn, ...]]:
        if self.prompt == "image":  # it is all of the question, as for a caption
            if not fields.all_set(names.IMAGES) and self._has_one_answer:
                raise _Incomplete("it has neither an image nor a question")
            return [(Turn("user", ""), *(turn for each in self.answers for turn in self._answer(fields, each)))]
        if self.prompt is None:
            return _forked(*(self._answer(fields, column) for column in self.answers))
        column = holder.first_of(self.prompt.removeprefix("input."))
        is_chat = column in (*names.CHATS, "text")
        if has_turns := is_chat or self._is_turns(holder, column):
            refuse_set(fields, ("history",), "Put the earlier turns into the chat")
            if column == "instruction":
                refuse_set(fields, names.ALPACA_INPUTS, "Put it into the user's turn")
            prompt = read_turns(holder, column)
        else:
            prompt = self._question(fields, column)
        is_answered = is_chat and prompt and prompt[-1].role == "assistant"
        is_mapped = self._maps(*self.answers)
        if not self.answers or (is_answered and self.kind != "pairs" and not is_mapped):
            return [prompt]  # any answer column repeats the last turn, or is for checking it

        answers = [self._answer(fields, each) for each in self.answers]
        if is_answered and (is_mapped or any(prompt[-1].content == answer[-1].content for answer in answers)):
            prompt = prompt[:-1]
        prompt = as_context(prompt) if has_turns else prompt
        if not has_turns:
            mapping = f"{column}=" if self._is_pair else f"{column}=,messages={self.answers[0]}"
            _check_repeated(fields, column, prompt[-1].content, answers[0], mapping)
        sides = [_continued(prompt, answer, has_turns=has_turns) for answer in answers]
        return _forked(*sides) if self._is_pair else sides

    def _question(self, fields: Fields, column: str) -> tuple[Turn, ...]:
        """The user's turn from a plain column, after any `history`."""
        parts = (column, *names.ALPACA_INPUTS) if column == "instruction" else (column,)
        question = "\n\n".join(filter(None, map(fields.text, parts)))
        history = self._history(fields) if "history" in fields else []
        is_alone = not history and not fields.all_set((*names.SYSTEMS, *names.IMAGES))
        if not question.strip() and self._has_one_answer and is_alone:
            raise _Incomplete("the question is blank")
        return *history, Turn("user", question)

    def _history(self, fields: Fields) -> list[Turn]:
        if holds_turns(fields.get("history")):
            return list(read_turns(fields, "history"))
        turns: list[Turn] = []
        for pair in fields.items("history"):
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise fields.error("history", "must be a list of [question, answer] pairs")
            past = Fields(dict(zip(("question", "answer"), pair, strict=True)), fields.place, "history's ")
            question = past.text("question")
            answer = past.text("answer")
            if not question.strip() and not answer.strip():  # a table's way to write no history
                continue
            if not answer.strip() and self._has_one_answer:
                raise _Incomplete("an answer in its history is blank")
            turns += Turn("user", question), Turn("assistant", answer, trained=True)
        return turns

    def _is_turns(self, fields: Fields, column: str) -> bool:
        value = fields.get(column)
        if not isinstance(value, str):
            return holds_turns(value)
        if column not in self.with_turns:
            return False
        # A cell that was cut short must be refused as turns, and not trained as text.
        return holds_turns(value) or (value.lstrip().startswith(('[{"', '{"')) and isinstance(decoded(value), str))

    def _answer(self, fields: Fields, column: str) -> tuple[Turn, ...]:
        if self._is_turns(fields, _cell(fields, column)):
            return read_turns(fields, column)
        if column == "tool_calls" and (calls := read_calls(fields, column)):
            return tuple(turns_of(Message("assistant", calls), fields))
        if self._has_one_answer and "tool_calls" in fields:
            self._refuse_calls_beside(fields, column)
        value = fields.get(column)
        is_list = isinstance(value, list) or column in self.with_turns or column == "tool_calls"
        text = "" if is_list and not fields.is_set(column) else fields.text(column)
        if self._has_one_answer and not text.strip():
            raise _Incomplete("the answer is blank")
        return (Turn("assistant", text, trained=True),)

    def _refuse_calls_beside(self, fields: Fields, answer: str) -> None:
        """Refuses a `tool_calls` column beside a text answer, since their order is unknown."""
        if not self._maps(answer):
            refuse_set(fields, ("tool_calls",), "Give the words and the calls as turns")


def _cell(fields: Fields, column: str) -> str:
    """Returns `column`, after checking that the row has it. It may be null."""
    return column if fields.has_column(column) else fields.first_of(column)


def _check_repeated(fields: Fields, column: str, prompt: str, answer: tuple[Turn, ...], mapping: str) -> None:
    """Checks that an answer with user turns of its own contains the plain prompt, which it replaces."""
    if answer[0].role in ("assistant", "tool") or not (prompt := prompt.strip()):
        return
    asked = (turn.content.strip() for turn in answer if turn.role in ("system", "user"))
    if not any(prompt in words or (len(words) > _SHORTEST_QUOTE and words in prompt) for words in asked):
        raise fields.error(
            column,
            "is not among the turns that the answer has, and would be left out",
            f"If those turns are the whole chat, add --columns {mapping}. If they are text for the model to write, "
            "give them as the content of an assistant's turn",
        )


def _continued(prompt: tuple[Turn, ...], answer: tuple[Turn, ...], *, has_turns: bool) -> tuple[Turn, ...]:
    """Joins a prompt and an answer, without the prompt's turns that many datasets repeat in the answer."""
    if answer[0].role in ("assistant", "tool"):
        return prompt + answer
    before, after = ([(t.role, t.content.strip(), t.images) for t in turns] for turns in (prompt, answer[:-1]))
    for count in range(min(len(before), len(after)), 0, -1):
        if before[-count:] == after[:count]:
            return prompt + answer[count:]
    # A prompt in plain text is then only a summary of the turns that the answer has.
    return answer if answer[0].role == "system" or not has_turns else prompt + answer


def _forked(chosen: tuple[Turn, ...], rejected: tuple[Turn, ...]) -> list[tuple[Turn, ...]]:
    """Marks the turns that both sides of a pair share as context."""
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(chosen[:-1], rejected[:-1], strict=False))))
    return [as_context(side[:shared]) + side[shared:] for side in (chosen, rejected)]
