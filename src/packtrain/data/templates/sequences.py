"""Renders a chat, with its answers joined into as few sequences as the template allows.

Each answer is trained after the prompt that it has at inference. Where a later prompt still begins with an earlier
answer's whole text, the two share a sequence. Where the template rewrites history, as Qwen3's does with reasoning,
the answer keeps a sequence of its own.

Rendering every prompt in full takes quadratic time, or worse. So in a long chat an answer is rendered after only the
latest turns, which shows how it changes the end of the text before it. Each chain of such edits is compared with one
full rendering.
"""

import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import date
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from packtrain.data.formats.documents import Chat, Image, Turn, as_context
from packtrain.data.formats.fields import columns_flag
from packtrain.data.images.processing import ImageProcessor, PreparedImage
from packtrain.data.rows import RowError
from packtrain.data.templates.adapting import adapted
from packtrain.data.templates.answers import Misrendered, check_prompt, check_results, render_answer, thinks
from packtrain.data.templates.defaults import split_defaults
from packtrain.data.templates.literals import PLACEHOLDER
from packtrain.data.templates.profile import TemplateProfile
from packtrain.data.templates.template import REMEDY, Message, TemplateError, Variables
from packtrain.data.tokenize.tokenizer import Rendering, TextTokenizer
from packtrain.errors import UsageError
from packtrain.wording import counted

MOST_SEQUENCES = 256  # each is tokenised and stored whole
_SHORT_CHAT = 16  # answers


class ChatRenderer:
    """Renders a row's chats with the model's chat template, and decides which turns are scored."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        text_tokenizer: TextTokenizer,
        today: date,
        images: ImageProcessor | None = None,
    ) -> None:
        """`today` is for templates that write the date. Without `images`, a chat that has one is refused."""
        self._images = images
        self._name = tokenizer.name_or_path
        self._text_tokenizer = text_tokenizer
        given = tokenizer.chat_template or {}
        sources = given if isinstance(given, dict) else {"default": given}
        parts = {name: split_defaults(source) for name, source in sources.items()}
        self._defaults = {name: defaults for name, (defaults, _) in parts.items()}
        markers = images.markers if images else ()
        self._profiles = {name: TemplateProfile(text, tokenizer, today, markers) for name, (_, text) in parts.items()}
        self.has_template = "default" in self._profiles

    @property
    def stops(self) -> frozenset[str]:
        """Whatever ends an assistant's turn, be it a token or plain text."""
        return frozenset(stop for profile in self._profiles.values() for stop in profile.stops)

    def profile(self, *, has_tools: bool) -> TemplateProfile:
        return self._profiles[self._template_name(has_tools=has_tools)]

    def with_defaults(self, chat: Chat) -> Chat:
        """The chat with the model's default system prompt and variables, where it has none of its own."""
        return self._defaults[self._template_name(has_tools=bool(chat.tools))].applied_to(chat)

    def _template_name(self, *, has_tools: bool) -> str:
        """Some models have a second template for chats with tools."""
        if not self.has_template:
            raise UsageError(
                f"The data holds chats, and {self._name} has no chat template. Give one with --chat-template, which "
                "takes a Jinja file or a model's name, such as this model's instruct version."
            )
        return "tool_use" if has_tools and "tool_use" in self._profiles else "default"

    def render(self, sides: Sequence[Chat], place: str, max_length: int, train_on: str | None) -> list[list[Rendering]]:
        """The sequences of a chat, or of each side of a pair. With `train_on` None, the chat is a prompt."""
        if not any(side.images for side in sides):
            return self._render(sides, place, max_length, train_on)
        images = self.prepare_images(sides, place)
        assert self._images is not None
        rendered = zip(self._render(sides, place, max_length, train_on), images, strict=True)
        return [[self._images.expanded(each, own) for each in renderings] for renderings, own in rendered]

    def prepare_images(self, sides: Sequence[Chat], place: str) -> list[list[PreparedImage]]:
        """Each side's images, once the template is known to write them all. A pair's are read only once."""
        if self._images is None:
            raise _cannot_see(self._name, next(image for side in sides for image in side.images), place)
        prepared: list[tuple[Image, PreparedImage]] = []
        for side in sides:
            for image in side.images:
                if all(image != known for known, _ in prepared):
                    prepared.append((image, self._images.prepare(image, place)))
            with _faults_of(place):
                whole = self._sequences(side._replace(turns=as_context(side.turns))).whole(prompt=False)
                if (written := len(self._images.written_at(whole))) != len(side.images):
                    raise Misrendered(f"writes {written} of the chat's {counted(len(side.images), 'image')}")
        return [[next(own for known, own in prepared if known == image) for image in side.images] for side in sides]

    def _render(
        self, sides: Sequence[Chat], place: str, max_length: int, train_on: str | None
    ) -> list[list[Rendering]]:
        with _faults_of(place):
            if train_on is None:
                return [[self._sequences(side).whole(prompt=True)] if side.turns else [] for side in sides]
            if train_on == "last":
                sides = [side.trained_from_last("assistant") for side in sides]
            chats = [self._sequences(side) for side in sides]
            if len(chats) > 1 and any(chat.trains_thinking for chat in chats):  # both sides follow one prompt
                for chat in chats:
                    chat.think_throughout()
            renderings = [chat.trained(max_length) for chat in chats]
            if train_on == "all" and len(sides) == 1 and sides[0].turns:
                return [chats[0].with_trailing_turns(renderings[0], place)]
            return renderings

    def whole(self, chat: Chat, place: str) -> Rendering:
        """All of a chat as `apply_chat_template` renders it: with only the row's own variables, and nothing scored."""
        if not chat.turns:
            return Rendering("")
        if chat.images:
            raise _cannot_see("a classifier or a reward model", chat.images[0], place)
        with _faults_of(place):
            sequences = self._sequences(chat._replace(turns=as_context(chat.turns)))
            sequences.think_nowhere()
            return sequences.whole(prompt=False)

    def _sequences(self, chat: Chat) -> "_ChatSequences":
        return _ChatSequences(self.profile(has_tools=bool(chat.tools)), self.with_defaults(chat), self._text_tokenizer)


def _cannot_see(model: str, image: Image, place: str) -> UsageError:
    column = image.name.partition("[")[0]
    ignoring = "" if "." in image.name else f", or add {columns_flag(f'{column}=')} to ignore it"
    return UsageError(
        f"{place} has an image, and {model} takes only text. Choose a language model that sees, such as Qwen3.5, "
        f"Gemma 4 or SmolVLM{ignoring}."
    )


@contextmanager
def _faults_of(place: str) -> Iterator[None]:
    try:
        yield
    except TemplateError as error:
        raise RowError(f"{place}: the chat template refuses it: {error}. {REMEDY}") from None
    except Misrendered as error:
        raise RowError(f"{place}: the chat template {error}") from None


class _Edit(NamedTuple):
    """How the text through an answer follows from the text through the answer before it."""

    turn: int
    removed: str = ""  # from the end
    added: Rendering | None = None  # None if it must be rendered in full
    forks: bool = True  # whether it needs a new sequence


class _ChatSequences:
    def __init__(self, profile: TemplateProfile, chat: Chat, tokenizer: TextTokenizer) -> None:
        self._profile = profile
        self._tokenizer = tokenizer
        self._written = chat.turns
        self._chat = adapted(profile, chat)
        self._turns = self._chat.turns
        self._messages = profile.template.messages(self._turns)
        check_results(profile, self._turns)
        self._thinking = _thinking_by_exchange(profile, self._turns)

    @property
    def trains_thinking(self) -> bool:
        return any(turn.trained and on for turn, on in zip(self._turns, self._thinking, strict=True))

    def think_throughout(self) -> None:
        self._thinking = [True] * len(self._turns)

    def think_nowhere(self) -> None:
        self._thinking = [False] * len(self._turns)

    def whole(self, *, prompt: bool) -> Rendering:
        """Renders all the turns with nothing scored, and with `prompt` the generation prompt."""
        chat = self._chat._replace(variables=self._variables(len(self._turns) - 1))
        text = self._profile.template.render(self._messages, chat, prompt=prompt)
        check_prompt(text, self._turns, chat)
        return with_cuts(text)

    def trained(self, max_length: int) -> list[Rendering]:
        """Renders the sequences that hold the trained turns. A first turn has no prompt, so is not trained."""
        answers = [index for index, turn in enumerate(self._turns) if index and turn.trained]
        pieces: Iterable[Rendering] = map(self._piece, answers)
        if len(answers) > _SHORT_CHAT:
            edits = self._edits_within_reach(answers, max_length)
            answers, pieces = [edit.turn for edit in edits], self._replayed(edits)
        self._check_calls_in_context(answers[-1] if answers else 0)
        sequences: list[Rendering] = []
        for piece in pieces:
            if sequences and not sequences[-1].cuts and piece.text.startswith(sequences[-1].text):
                last = sequences.pop()
                piece = piece._replace(spans=last.spans + piece.spans, stops=last.stops + piece.stops)
            sequences.append(piece)
        return list(map(_finished, sequences))

    def with_trailing_turns(self, trained: list[Rendering], place: str) -> list[Rendering]:
        """Adds the turns after the last answer, which --train-on all scores too."""
        if any(turn.rejected or turn.masked or turn.masked_reasoning for turn in self._written):
            raise RowError(f"{place}: --train-on all would train a turn whose weight is 0. Leave it out.")
        if trained and self._written[-1].trained:
            return trained
        whole = self.whole(prompt=False)
        if trained and whole.text.startswith(trained[-1].text):
            return [*trained[:-1], whole._replace(stops=trained[-1].stops)]
        return [*trained, whole]

    def _variables(self, index: int) -> Variables | None:
        """The template variables for this turn's exchange, with thinking switched on if it has reasoning."""
        own = self._chat.variables
        if not self._thinking[index]:
            return own
        switch = self._profile.switch
        if own and (name := switch.turned_off_by(own)):
            if not self._turns[index].trained:
                return own
            raise Misrendered(
                f"is told not to think by {name} in chat_template_kwargs, and the answer has reasoning",
                "Remove that variable, or train without any reasoning by --columns reasoning=",
            )
        return {**switch.on, **(own or {})}

    def _through(self, index: int, start: int = 0) -> tuple[Chat, list[Message]]:
        """The chat up to and including a turn. The turns from the first answer to `start` are left out."""
        head = min(self._first_answer, start)
        turns = self._turns[:head] + self._turns[start : index + 1]
        messages = self._messages[:head] + self._messages[start : index + 1]
        return Chat(turns, self._chat.tools, self._variables(index)), messages

    @cached_property
    def _first_answer(self) -> int:
        return next(index for index, turn in enumerate(self._turns) if index and turn.role == "assistant")

    def _piece(self, index: int, start: int = 0) -> Rendering:
        chat, messages = self._through(index, start)
        answer = render_answer(self._profile, chat, messages, index + 1)
        offset = len(answer.prompt)
        scored = answer.scored_spans(self._written[index])
        spans = tuple((offset + first, offset + last) for first, last in scored)
        cuts = (offset,) if self._tokenizer.merges(answer.prompt, answer.text) else ()
        return Rendering(answer.prompt + answer.text, spans, (answer.stop,), cuts)

    def _check_calls_in_context(self, end: int) -> None:
        """Checks that the template writes the calls of untrained turns, by rendering each as an answer."""
        answers = [index for index, turn in enumerate(self._turns[:end]) if index and turn.role == "assistant"]
        for count, index in enumerate(answers):
            if (turn := self._turns[index]).calls and not turn.trained:
                chat, _ = self._through(index, answers[count - 1] if count > _SHORT_CHAT else 0)
                turns = (*chat.turns[:-1], turn._replace(reasoning=None))
                messages = self._profile.template.messages(turns)
                render_answer(self._profile, chat._replace(turns=turns), messages, index + 1)

    def _edits_within_reach(self, answers: list[int], max_length: int) -> list[_Edit]:
        """An edit for each answer, up to the first whose prompt fills `max_length`, which shows that the chat is cut.

        Prompts are measured without reasoning, since a template may drop it and so make a later prompt shorter.
        """
        template = self._profile.template
        closer = self._profile.tags.closer
        bare = template.messages([_without_reasoning(turn, closer) for turn in self._turns])

        def is_past(index: int) -> bool:
            prompt = template.render(bare[:index], self._chat, prompt=True)
            return self._tokenizer.fills(prompt.replace(PLACEHOLDER, ""), max_length)

        edits = [_Edit(answers[0])]
        sequences = 1
        checked = 0  # the prompts of the answers up to this one are known to fit
        for count, (before, index) in enumerate(pairwise(answers), 1):
            edits.append(self._edit(before, index))
            sequences += edits[-1].forks
            if count == max(2 * checked, _SHORT_CHAT) or index == answers[-1] or sequences > MOST_SEQUENCES:
                if is_past(index):
                    del edits[bisect_left(answers, True, checked, count, key=is_past) + 1 :]
                    break
                _check_count(sequences)
                checked = count
        return edits

    def _edit(self, before: int, index: int) -> _Edit:
        start = before
        if any(turn.role == "user" for turn in self._turns[before:index]):  # the exchange that ends may be rewritten
            while start > self._first_answer and self._turns[start - 1].role != "user":
                start -= 1
        if self._thinking[before] == self._thinking[index]:
            with suppress(TemplateError, Misrendered):  # a full rendering then finds the true cause, if there is one
                earlier, later = self._piece(before, start), self._piece(index, start)
                prompt = later.text[: later.spans[0][0]]
                kept = earlier.text if prompt.startswith(earlier.text) else os.path.commonprefix([earlier.text, prompt])
                added = _shifted(later, -len(kept))._replace(text=later.text[len(kept) :])
                removed = earlier.text[len(kept) :]
                return _Edit(index, removed, added, forks=bool(removed or earlier.cuts))
        return _Edit(index)

    def _replayed(self, edits: list[_Edit]) -> Iterator[Rendering]:
        """The sequences that the edits make. Where a chain of them goes wrong, its answers are rendered in full."""
        starts = [at for at, edit in enumerate(edits) if edit.added is None]
        count = sum(edit.forks for edit in edits)
        for start, end in pairwise([*starts, len(edits)]):
            first, *rest = edits[start:end]
            sequences = _applied(self._piece(first.turn), rest)
            if not rest or (sequences and sequences[-1].text == self._piece(rest[-1].turn).text):
                yield from sequences
            else:  # the template writes a turn by more than its neighbours, as one does that numbers them
                _check_count(count := count + sum(not edit.forks for edit in rest))
                yield from (self._piece(edit.turn) for edit in edits[start:end])


def _applied(first: Rendering, edits: Sequence[_Edit]) -> list[Rendering]:
    """The sequences that the edits make of `first`, or none if an edit does not fit the text before it."""
    sequences = []
    pieces = [first]
    for edit in edits:
        assert edit.added is not None
        if edit.forks:
            sequences.append(done := _concatenated(pieces))
            if not done.text.endswith(edit.removed):
                return []
            pieces = [Rendering(done.text.removesuffix(edit.removed))]
        pieces.append(edit.added)
    return [*sequences, _concatenated(pieces)]


def _thinking_by_exchange(profile: TemplateProfile, turns: Sequence[Turn]) -> list[bool]:
    """For each turn, whether its exchange has any reasoning. An exchange is a user's turn and all up to the next."""
    starts = [index for index, turn in enumerate(turns) if index and turn.role == "user"]
    thinking: list[bool] = []
    for start, end in pairwise([0, *starts, len(turns)]):
        thinking += [any(thinks(profile, turn) for turn in turns[start:end])] * (end - start)
    return thinking


def _without_reasoning(turn: Turn, closer: str) -> Turn:
    if turn.role != "assistant":
        return turn
    return turn._replace(reasoning=None, content=turn.content.rpartition(closer)[2] or turn.content)


def _check_count(sequences: int) -> None:
    if sequences > MOST_SEQUENCES:
        raise Misrendered(
            f"writes earlier turns anew for later answers, so this chat needs more than the limit of {MOST_SEQUENCES} "
            "sequences",
            "Split the chat, lower --max-length, or add --train-on last.",
        )


def _shifted(piece: Rendering, offset: int) -> Rendering:
    spans = tuple((first + offset, last + offset) for first, last in piece.spans)
    return piece._replace(spans=spans, cuts=tuple(cut + offset for cut in piece.cuts))


def _concatenated(pieces: Sequence[Rendering]) -> Rendering:
    offsets = accumulate((len(piece.text) for piece in pieces), initial=0)
    placed = list(map(_shifted, pieces, offsets))
    spans = tuple(chain.from_iterable(piece.spans for piece in placed))
    stops = tuple(chain.from_iterable(piece.stops for piece in placed))
    return Rendering("".join(piece.text for piece in placed), spans, stops, placed[-1].cuts)


def with_cuts(text: str) -> Rendering:
    """A rendered text with nothing scored, ready to be tokenised."""
    return _finished(Rendering(text))


def _finished(piece: Rendering) -> Rendering:
    """Replaces each placeholder with a cut."""
    if PLACEHOLDER not in piece.text:
        return piece
    parts = piece.text.split(PLACEHOLDER)
    cuts = list(accumulate(map(len, parts[:-1])))
    placeholders = [cut + count * len(PLACEHOLDER) for count, cut in enumerate(cuts)]

    def moved(at: int) -> int:
        return at - len(PLACEHOLDER) * bisect_left(placeholders, at)

    spans = tuple((moved(start), moved(end)) for start, end in piece.spans)
    return Rendering("".join(parts), spans, piece.stops, tuple(sorted([*cuts, *map(moved, piece.cuts)])))
