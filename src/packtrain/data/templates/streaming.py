"""The text of a reply while it is sampled: only what later tokens will not change.

    tokens ──Detokenizer──> whole characters ──_Scanner──> up to any stop text ──_Splitter──> reasoning and content

Each stage keeps only the end that it holds back, so a reply costs time linear in its length. None depends on how the
tokens are divided into bursts. One leading block of reasoning and plain words are streamed. From anything else on, such
as a tool call, the text comes from parsing the finished reply.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile
from typing import Any, Literal

from packtrain.data.templates.grammar import ANALYSIS, HarmonyGrammar, ReasoningTags, ReplyGrammar
from packtrain.data.templates.template import CALL

Part = Literal["reasoning", "content"]

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_CONTEXT = 4  # tokens; they hold all bytes of an unfinished character
_GAP = r"\s{0,16}"  # a call's opening may be spaced in any way
_HARMONY_HEADERS = ("<|start|>assistant", "<|channel|>final<|message|>")


class Detokenizer:
    def __init__(self, backend: Any, skipped: Collection[int]) -> None:
        self._backend = backend
        self._skipped = skipped
        self._context: list[int] = []
        self._given = 0  # characters of the context's text
        self._bytes: list[int] = []  # SentencePiece loses a whole run of byte tokens if its last character is cut

    def feed(self, tokens: Iterable[int]) -> str:
        window = self._context
        for token in tokens:
            if token in self._skipped or (spelling := self._backend.id_to_token(token)) is None:
                continue
            if _BYTE_TOKEN.fullmatch(spelling):
                self._bytes.append(token)
            else:
                window += [*self._bytes, token]
                self._bytes.clear()
        text = self._whole_characters(window)[self._given :]
        self._context = window[-_CONTEXT:]
        self._given = len(self._whole_characters(self._context))
        return text

    def _whole_characters(self, tokens: list[int]) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=False)).removesuffix("\ufffd")


class _Scanner:
    """Passes text on up to the first of some markers. It holds back an end that may be a marker's beginning."""

    def __init__(self, markers: Iterable[str], spaced: str = "") -> None:
        """`spaced` is one more marker, between whose characters there may be white space."""
        patterns = [(marker, "") for marker in markers] + [(spaced, _GAP)] * bool(spaced)
        whole = (gap.join(map(re.escape, marker)) for marker, gap in patterns)
        begun = (
            gap.join([re.escape(marker[0]), *(rf"(?:{re.escape(each)}|\Z)" for each in marker[1:])])
            for marker, gap in patterns
        )
        self._whole = re.compile("|".join(whole) or "(?!)")
        self._begun = re.compile("|".join(begun) or "(?!)")
        self.held = ""
        self.has_found = False  # if so, `held` starts with the marker

    def feed(self, text: str) -> str:
        if self.has_found:
            return ""
        text = self.held + text
        start = found.start() if (found := self._begun.search(text)) else len(text)
        self.held = text[start:]
        self.has_found = bool(self._whole.match(self.held))
        return text[:start]


class _Splitter:
    """Follows `ReplyGrammar.parse`, which strips each part and the framing at its start."""

    def __init__(self, grammar: ReplyGrammar, frames: Collection[str], prompt_end: str) -> None:
        self._blocks = [*grammar.leading, *grammar.anywhere]
        self._headers = grammar.framing
        self._markers = [*frames, *grammar.framing, *(tag for tags in grammar.anywhere for tag in tags[:2] if tag)]
        self._frames = frames
        self._call_starts: tuple[str, ...] = ()  # of a call that can only be the content's beginning
        self._call_opening = ""
        if isinstance(grammar, HarmonyGrammar):
            self._blocks, self._headers = [ReasoningTags(ANALYSIS, "<|end|>")], _HARMONY_HEADERS
            self._markers += ["<|start|>", "<|channel|>", "<|message|>"]
            self._call_starts = ("to=",)
        elif grammar.calls:
            self._call_opening = _fixed_start(grammar.calls.opening)
            if not self._call_opening:  # bare JSON, or else a name, which any word may be
                self._call_starts = ("",) if grammar.calls.opening.strip() else ("{", "[", "(", "<")
        self._start = grammar.opener_ending(prompt_end)  # the text before it is known which part begins
        self._part: Part = "content"
        self._scanner: _Scanner | None = None  # of that part
        self._closer = ""
        self._space: list[str] | None = None  # at the part's end so far; None before its first word
        self._has_ended = False

    def feed(self, text: str) -> dict[Part, str]:
        if self._has_ended:
            return {}
        if self._scanner is None:
            text = self._begin(self._start + text)
        if (scanner := self._scanner) is None:
            return {}
        parts = {self._part: self._stripped(scanner.feed(text))}
        if self._part == "reasoning" and scanner.held.startswith(self._closer):
            self._scanner, self._space, self._start, self._blocks = None, None, "", []
            parts |= self.feed(scanner.held.removeprefix(self._closer))
        return parts

    def _begin(self, text: str) -> str:
        """Starts a part once the text shows which it is, and returns that part's text."""
        while True:
            text = self._start = text.lstrip()
            openings = (*(tags.opener for tags in self._blocks), *self._headers, *self._call_starts)
            if not text or any(each.startswith(text) and each != text for each in openings):
                return ""
            if tags := next((each for each in self._blocks if text.startswith(each.opener)), None):
                self._part, self._closer = "reasoning", tags.closer
                self._scanner = _Scanner([tags.closer, *self._frames])
                return text.removeprefix(tags.opener)
            if not (header := next(filter(text.startswith, self._headers), None)):
                break
            text, self._blocks = text.removeprefix(header), []
        self._has_ended = text.startswith(self._call_starts)
        if not self._has_ended:
            self._part, self._scanner = "content", _Scanner(self._markers, self._call_opening)
        return text

    def _stripped(self, text: str) -> str:
        if self._space is None:
            text = text.lstrip()
        if not (words := text.rstrip()):
            if self._space is not None:
                self._space.append(text)
            return ""
        before, self._space = self._space or [], [text[len(words) :]]
        return "".join(before) + words


def _fixed_start(opening: str) -> str:
    """What every call begins with, without white space: the probe's opening up to its name or its id."""
    words = re.findall(r"\w+|\S", opening)
    return "".join(takewhile(lambda word: word != CALL.calls[0].name and not word[-1].isdigit(), words))


class ReplyStream:
    """Made by `ReplyParser.stream`. With no grammar, all text is content, and is not stripped."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        stops: Iterable[str],
        grammar: ReplyGrammar | None = None,
        frames: Collection[str] = (),
        prompt_end: str = "",
    ) -> None:
        self._detokenizer = detokenizer
        self._stops = _Scanner(stops)
        self._splitter = _Splitter(grammar, frames, prompt_end) if grammar else None
        self._given: dict[Part, list[str]] = {"reasoning": [], "content": []}

    def feed(self, tokens: Sequence[int]) -> dict[Part, str]:
        """The text that these tokens add to each part. Leave out a reply's last token, which may be a stop."""
        text = self._stops.feed(self._detokenizer.feed(tokens))
        parts: dict[Part, str] = self._splitter.feed(text) if self._splitter else {"content": text}
        for part, piece in parts.items():
            self._given[part].append(piece)
        return parts

    def rest(self, part: Part, whole: str) -> str:
        """What is missing of a part of the finished reply.

        Text cannot be taken back. So where the end of a malformed reply makes the parser read its beginning as another
        part, as a closing tag with no opening one does, the parser's part follows on a new line.
        """
        given = "".join(self._given[part])
        if whole.startswith(given):
            return whole[len(given) :]
        return "" if given.startswith(whole) else f"\n{whole}"
