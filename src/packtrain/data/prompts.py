"""Prompts to sample from, out of any data that can be trained on, with the columns that rewards are given."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date, time, timedelta
from functools import partial
from itertools import chain, islice
from numbers import Number
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from packtrain.batch import Example, ImageSpan, TokenSequence
from packtrain.config.data import DataOptions
from packtrain.data.formats.columns import Column
from packtrain.data.formats.detection import UnclearFormat, format_of
from packtrain.data.formats.documents import Chat, Document, ImageAccess, Text, Tokens, Turn, as_context
from packtrain.data.formats.fields import Fields, Scope
from packtrain.data.formats.images import with_images
from packtrain.data.formats.turns import read_turns
from packtrain.data.images.processing import Pixels
from packtrain.data.preparation import TASK_ROWS, Prepared, Task, encode_rows, store_chunks, tasks_of
from packtrain.data.rows import Row, RowError
from packtrain.data.sources import Source, TaskSource, read_document
from packtrain.data.statistics import MOST_BAD_ROWS, DataStatistics
from packtrain.data.store import Chunk, chunk_of
from packtrain.data.templates.replies import message_of
from packtrain.data.tokenize.encoding import Encoded, Encoder
from packtrain.data.tokenize.tokenizer import Rendering
from packtrain.errors import UsageError, quoted

logger = logging.getLogger(__name__)

Messages = list[dict[str, Any]]
Select = Callable[[Document], Document]  # may change a row, or drop it

_END = "end4be0a91c"  # marks where a turn's words end, however the template trims and closes it
_IN_THE_ROW = ImageAccess()


class Prompt(NamedTuple):
    tokens: NDArray[np.int32]  # with the generation prompt; empty if it is dropped
    given: Messages | str  # as TRL passes it to rewards
    columns: dict[str, Any]
    place: str
    dropped: str | None = None
    tools: tuple[dict[str, Any], ...] = ()  # their schemas give a generated call's arguments their types
    cut: bool = False  # only an encoder-decoder model's source is ever cut
    begun: int = 0  # how many of the last tokens are the reply's own beginning
    chat: Chat | None = None  # what the tokens were rendered from, for an episode to go on
    answer: Callable[[], Turn | None] = lambda: None  # reads the row's own answer, which few rewards need
    images: tuple[ImageSpan, ...] = ()  # within `tokens`

    @property
    def pixels(self) -> list[Pixels]:
        return [cast(Pixels, image.inputs) for image in self.images]

    def continued(self, tokens: NDArray[np.int32]) -> "Prompt":
        """A later context of its episode. That has the same images, which a chat template may have moved."""
        if not self.images:
            return self._replace(tokens=tokens)
        placeholder = self.tokens[self.images[0].start]
        before, after = (np.flatnonzero(each == placeholder) for each in (self.tokens, tokens))
        starts = after[np.searchsorted(before, [image.start for image in self.images])].tolist()
        moved = zip(self.images, starts, strict=True)
        images = tuple(replace(image, start=start, stop=start + image.stop - image.start) for image, start in moved)
        return self._replace(tokens=tokens, images=images)

    def sequence(self, tokens: NDArray[np.int32], weights: ArrayLike) -> TokenSequence:
        """Tokens that were sampled from it, with their context, as a sequence that has its images."""
        return Example.of((tokens, weights)).sequences[0].with_images(self.continued(tokens).images)

    def with_pictures(self) -> "Prompt":
        """For the user's code, as in TRL: PIL images in the turns' image parts, and as `image` and `images`."""
        if not self.images or isinstance(self.given, str):
            return self
        pictures = [each.picture() for each in self.pixels]
        rest = iter(pictures)

        def filled(content: Any) -> Any:
            if not isinstance(content, list):
                return content
            return [part | {"image": next(rest)} if part["type"] == "image" else part for part in content]

        given = [message | {"content": filled(message["content"])} for message in self.given]
        return self._replace(given=given, columns=self.columns | {"image": pictures[0], "images": pictures})


def columns_of(prompts: Sequence[Prompt]) -> dict[str, None]:
    """All the columns that the user's code is given, in order. A row that lacks one has None."""
    of_images = ("image", "images") if any(row.images for row in prompts) else ()
    return dict.fromkeys(chain((name for row in prompts for name in row.columns), of_images))


def read_prompts(source: Source, encoder: Encoder, options: DataOptions) -> Iterator[Prompt]:
    """Yields a prompt for each row, in order. Open the source with `open_sources(..., prompts=True)`."""
    skipped = 0
    for prompts, _, statistics in _batches(source, encoder, options, unless_empty):
        for problem in statistics.bad_rows[: max(MOST_BAD_ROWS - skipped, 0)]:
            logger.warning("Skipped %s", problem)
        skipped += len(statistics.bad_rows)
        yield from prompts


def prompts_at(source: Source, numbers: Sequence[int], encoder: Encoder, options: DataOptions) -> list[Prompt]:
    """The prompts of the rows with these ascending numbers, in a source that was opened for its answers."""
    wanted = set(numbers)
    rows = (each for at, each in enumerate(islice(source.as_prompts().rows(), numbers[-1] + 1)) if at in wanted)
    prompts: list[Prompt] = []
    while task := list(islice(rows, TASK_ROWS)):
        documents, encoded, _ = encode_rows(task, encoder, options, unless_empty)
        prompts += _prompts_of(task, documents, encoded, encoder)
    if len(prompts) < len(numbers):
        raise UsageError(f"{source.name} changed while it was being read. Start again when it is complete.")
    return prompts


def stored_prompts(
    source: Source, encoder: Encoder, options: DataOptions, select: Select | None = None
) -> tuple[Prepared, list[Prompt]]:
    """A store with one example for each kept row, and those rows' prompts in the same order. Nothing is cached."""
    kept: list[Prompt] = []

    def chunks() -> Iterator[tuple[Chunk, DataStatistics]]:
        for prompts, rows, statistics in _batches(source, encoder, options, select or unless_empty):
            kept.extend(each for each in prompts if not each.dropped)
            if isinstance(source, TaskSource):  # an environment writes them
                statistics.counts["empty_prompts"] = 0
            yield chunk_of(rows), statistics

    prepared = store_chunks(source, chunks(), encoder, options)
    prepared.require_rows("has no prompt left", "Give rows with a prompt", encoder.max_length)
    digest = hashlib.sha256()
    for text in chain((_spelled(prompt.columns) for prompt in kept), [prepared.summary["fingerprint"]]):
        digest.update(text.encode())
    prepared.summary["fingerprint"] = digest.hexdigest()  # the rewards depend on the columns too
    return prepared, kept


def prompt_of(value: Any, place: str, encoder: Encoder, images: ImageAccess = _IN_THE_ROW) -> Prompt:
    """The prompt for a text, a list of messages, a row in any format, or a list of token ids.

    It may come from anyone, so no file is read and no URL fetched unless `images` allows it.
    """
    if isinstance(value, Prompt):
        return value
    is_ids = isinstance(value, list) and len(value) < encoder.max_length and set(map(type, value)) == {int}
    if is_ids and 0 <= min(value) <= max(value) < encoder.vocabulary:  # valid ids need not be read as a row
        return Prompt(np.array(value, np.int32), "", {}, place)
    document = unless_empty(_document_of(value, place, encoder, images))
    return _unless_dropped(_prompt(document, encoder.encode_document(document), encoder), encoder)


def text_prompt_of(text: str, place: str, encoder: Encoder) -> Prompt:
    """The prompt for a text to continue, with no chat template."""
    document = unless_empty(Document((Text(text, len(text)),), place, {}, is_prompt=True))
    return _unless_dropped(_prompt(document, encoder.encode_document(document), encoder), encoder)


def begun_prompt_of(value: Any, place: str, encoder: Encoder, images: ImageAccess = _IN_THE_ROW) -> Prompt:
    """The prompt that ends inside a chat's last turn, which is written as training writes it up to there."""
    row = value if isinstance(value, Mapping) else {"messages": value}
    refusal = UsageError(
        f"{place} has no turn to continue. With continue_final_message, give messages, or a row with 'messages', "
        "that end with the assistant's answer to an earlier turn, without a tool call."
    )
    if not (
        isinstance(messages := row.get("messages"), list | tuple) and all(isinstance(m, Mapping) for m in messages)
    ):
        raise refusal
    left_out = {"role": "assistant", "content": ""}  # as a row's last answer is
    document = read_document({**row, "messages": [*messages, left_out]}, place, prompts=True, images=images)
    chat = next(iter(document.sides), None)
    if not isinstance(chat, Chat) or len(chat.turns) < 2 or chat.turns[-1].role != "assistant" or chat.turns[-1].calls:
        raise refusal
    *earlier, last = chat.turns
    if last.reasoning and not last.content:
        marked = last._replace(trained=True, reasoning=last.reasoning + _END)
    else:
        marked = last._replace(trained=True, content=last.content + _END)
    *_, written = encoder.chats.render([chat._replace(turns=(*earlier, marked))], place, encoder.max_length, "last")[0]
    end = written.text.rindex(_END)
    spans, cuts = ((written.spans[-1][0], end),), tuple(cut for cut in written.cuts if cut < end)
    (encoded,) = encoder.tokenise(
        [document], [[[Rendering(written.text[:end], spans, cuts=cuts, images=written.images)]]]
    )
    prompt = _unless_dropped(_prompt(document, encoded, encoder), encoder)
    return prompt._replace(begun=encoded.examples[0].num_scored)


def _unless_dropped(prompt: Prompt, encoder: Encoder) -> Prompt:
    if prompt.cut and not encoder.is_told_to_cut:
        prompt = prompt._replace(dropped="longer than --max-length")
    if prompt.dropped:
        is_long = "--max-length" in prompt.dropped
        remedy = f"Shorten it, or raise that from {encoder.max_length}" if is_long else "Give some text"
        raise UsageError(f"{prompt.place}: {prompt.dropped}. {remedy}.")
    return prompt


def stops_of(encoder: Encoder) -> set[int | str]:
    """What ends a completion: the EOS token, and the tokens or texts that end an assistant's turn."""
    end = encoder.tokenizer.eos_token_id
    return {*encoder.turn_ends, *([end] if isinstance(end, int) else [])}


def _batches(
    source: Source, encoder: Encoder, options: DataOptions, select: Select
) -> Iterator[tuple[list[Prompt], list[Encoded], DataStatistics]]:
    if source.format.raw and encoder.chats.has_template and source.format.prompt:
        logger.info(
            "%s: 'prompt' is plain text, and gets no chat template. --columns question=prompt makes it a user's turn.",
            source.name,
        )
    for task in tasks_of(source):
        documents, rows, statistics = encode_rows(task, encoder, options, select)
        # No column counts as ignored, since the rewards are given all of them.
        statistics.ignored = {name[:40] for document in documents for name in document.unread_within}
        if any(isinstance(encoder.supported(side), Chat) for document in documents for side in document.sides):
            statistics.stops |= encoder.turn_ends
        yield _prompts_of(task, documents, rows, encoder), rows, statistics


def _prompts_of(task: Task, documents: list[Document], encoded: list[Encoded], encoder: Encoder) -> list[Prompt]:
    return [
        _prompt(document, tokens, encoder)._replace(answer=partial(_answer_in, row, format.columns))
        for (row, format), document, tokens in zip(task, documents, encoded, strict=True)
    ]


def _answer_in(row: Row | RowError, columns: Sequence[Column]) -> Turn | None:
    """The last answer that `sft` would learn from the row, or a pair's chosen one. None if it would refuse the row."""
    if isinstance(row, RowError):
        return None
    try:
        document = format_of([row], columns, row.place).read(row)
    except (UnclearFormat, UsageError):
        return None
    match document.sides[:1] if document.desirable and not document.is_prompt else ():
        case (Text(text, int(start)),):
            return Turn("assistant", text[start:])
        case (Chat((*_, last)),) if last.role == "assistant" and not last.rejected:
            return last
    return None


def unless_empty(document: Document) -> Document:
    match document.sides:
        case (Text(text),):
            is_empty = not text.strip()
        case (Chat(turns),):
            is_empty = all(turn.is_empty for turn in turns)
        case (Tokens(ids),):
            is_empty = not len(ids)
        case _:
            is_empty = False
    return document._replace(sides=(), dropped="the prompt is empty") if is_empty else document


def _prompt(document: Document, row: Encoded, encoder: Encoder) -> Prompt:
    if row.dropped:
        return Prompt(np.zeros(0, np.int32), "", dict(document.columns), document.place, row.dropped)
    sequence = row.examples[0].sequences[0]
    tokens = sequence.tokens
    given: Messages | str
    tools: tuple[dict[str, Any], ...] = ()
    match side := encoder.supported(document.sides[0]):
        case Text(text):
            given = text
        case Chat(turns, tools):
            given = list(map(message_of, turns))
        case _:
            given = str(encoder.tokenizer.decode(tokens.tolist(), clean_up_tokenization_spaces=False))
    chat = side if isinstance(side, Chat) else None
    columns = dict(document.columns)
    return Prompt(tokens, given, columns, document.place, tools=tools, cut=row.cut, chat=chat, images=sequence.images)


def _document_of(value: Any, place: str, encoder: Encoder, images: ImageAccess) -> Document:
    value = value.tolist() if hasattr(value, "tolist") else value
    is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    if isinstance(value, str):
        text = Fields({"prompt": value}, place).text("prompt")
        side = Chat((Turn("user", text),)) if encoder.chats.has_template else Text(text, len(text))
        return Document((side,), place, {}, is_prompt=True)
    if is_list and all(isinstance(each, Mapping) for each in value):
        row = Fields({"messages": list(value)}, place, scope=Scope(images=images))
        (turns,) = with_images(row, [read_turns(row, "messages")], expects_images=False)
        return Document((Chat(as_context(turns)),), place, {}, is_prompt=True)
    if is_list and not any(isinstance(each, str | float) for each in value):
        value = {"input_ids": list(value)}
    if not isinstance(value, Mapping):
        raise UsageError(f"{place} is {quoted(value)}. Give a text, a list of messages, a row or a list of token ids.")
    return read_document(value, place, prompts=True, images=images)


def _spelled(value: object) -> str:
    """A repr that is the same in every process. An object whose repr may hold its address counts by its type."""
    if isinstance(value, Mapping):
        return f"{{{','.join(sorted(f'{_spelled(key)}:{_spelled(each)}' for key, each in value.items()))}}}"
    if isinstance(value, set | frozenset):
        return f"{{{','.join(sorted(map(_spelled, value)))}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_spelled, value))}]"
    if isinstance(value, np.ndarray | np.generic):
        return _spelled(value.tolist())
    is_plain = value is None or isinstance(value, str | bytes | Number | date | time | timedelta)
    return ascii(value) if is_plain else type(value).__name__
