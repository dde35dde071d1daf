"""All that is known about one chat template. Masks, prompts, stops and the parsing of replies share it.

A template declares none of this, so each fact is worked out once, when first needed, by rendering small probe chats.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import date, datetime, time
from functools import cached_property
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from packtrain.data.formats.documents import Call, Turn
from packtrain.data.templates.calls import find_call_syntax
from packtrain.data.templates.grammar import ANALYSIS, THINK_TAGS, HarmonyGrammar, ReasoningTags, ReplyGrammar
from packtrain.data.templates.literals import Escaper
from packtrain.data.templates.template import (
    ANSWER,
    CALL,
    NEXT_QUESTION,
    QUESTION,
    REASONING,
    REMEDY,
    RESULT,
    SYSTEM,
    Template,
    Variables,
    after,
    between,
    without_partial_marker,
)
from packtrain.errors import UsageError

# Generation stops at such tokens, also where neither the template nor the tokenizer's settings name them.
_ENDS_A_TEXT = re.compile(r"(?i)(?:end|begin|start).?of.?(?:text|turn|sentence)|\beo[mst](?:_id)?\b")
_TWO_CALLS = CALL._replace(calls=CALL.calls * 2)
_CALL_WITH_A_BACKSLASH = CALL._replace(calls=(Call("probe_tool", {"probe_key": "\\"}),))
PROBE_ANSWERS = tuple(
    turn._replace(reasoning=reasoning)
    for turn in (ANSWER, CALL, CALL._replace(content=ANSWER.content))
    for reasoning in (None, REASONING)
)

_OPEN_BLOCK = re.compile(r"<([\w:]*think\w*)>(\s*)\Z")

_USUAL_SWITCHES = ("enable_thinking", "thinking")
_SWITCH_NAME = re.compile(r"\b\w*(?:think|reason|thought|cot\b)\w*", re.ASCII)
_NEGATED_NAME = re.compile(r"(?:^|_)(?:no|disable|skip|hide|strip|drop|clear|truncate|remove|suppress|keep|preserve)")
_GRADED_NAME = re.compile("effort|level|budget|strength")
# Values for on and for off.
_GRADES = [("high", "none"), ("high", "no_think"), ("high", "off")]
_MODES = [("on", "off"), ("enabled", "disabled"), ("thinking", "chat"), ("think", "no_think"), ("/think", "/no_think")]


class Switch(NamedTuple):
    on: dict[str, Any]  # the variables that turn thinking on; none if the model thinks by default, or never
    off: dict[str, Any]  # each variable's value that turns it off

    def turned_off_by(self, variables: Variables) -> str | None:
        """The name of a row's own variable that turns thinking off."""
        return next((name for name, value in self.off.items() if name in variables and variables[name] == value), None)


class Ending(NamedTuple):
    """How a template ends an answer, and the stop that the model must learn."""

    written: str  # what the template writes after a last answer
    trained: str  # what follows an answer, up to and including its stop
    stop: str


class TemplateProfile:
    def __init__(
        self, source: str, tokenizer: PreTrainedTokenizerBase, today: date, image_markers: Collection[str] = ()
    ) -> None:
        """`today` is for templates that write the date."""
        self._image_markers = image_markers
        named = tokenizer.special_tokens_map
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
        self._added = {token.content for token in added}
        self._special = {token.content for token in added if token.special}
        self._named = {name: token for name, token in named.items() if isinstance(token, str)}
        variables = {**named, "strftime_now": datetime.combine(today, time()).strftime}
        self.template = Template(source, variables, sorted(self._added))

    # The end of a turn

    @cached_property
    def ending(self) -> Ending:
        whole = self.template.strict_probe(QUESTION, ANSWER)
        always_prompts = whole == self.template.strict_probe(QUESTION, ANSWER, prompt=True)
        written = after(ANSWER, whole)
        gap = between(ANSWER, NEXT_QUESTION, self.template.strict_probe(QUESTION, ANSWER, NEXT_QUESTION))
        # Markers that close the answer wherever it stands come first; some templates add more after the last turn.
        for text in (os.path.commonprefix([written, gap]), written):
            if markers := list(self.template.marker.finditer(text)):
                stop = markers[0 if always_prompts else -1]  # or else the next header would count
                return Ending(written, text[: stop.end()], stop.group())
        if written.strip():
            return Ending(written, written.rstrip(), written.strip())
        if marker := self.template.marker.search(gap):  # the turn ends only with the next role's marker
            return Ending(written, gap[: marker.end()], marker.group())
        if gap.strip():
            return Ending(written, gap.rstrip(), gap.strip())
        raise UsageError(f"The chat template writes nothing after an answer, so the model would never stop. {REMEDY}")

    @cached_property
    def call_ending(self) -> Ending:
        """How a turn with calls ends. Some models have a separate stop there, such as gpt-oss's `<|call|>`."""
        plain = self.ending
        whole = self.template.probe(QUESTION, CALL)
        if not whole:
            return plain
        if not plain.written.strip():
            longer = self.template.probe(QUESTION, CALL, RESULT)
            if longer.startswith(whole) and (marker := self.template.marker.search(gap := longer[len(whole) :])):
                return Ending("", gap[: marker.end()], marker.group())
        elif not whole.endswith(plain.written):
            tail = whole.partition("Probe4")[2]
            if markers := list(self.template.marker.finditer(tail)):
                last = markers[-1]
                return Ending(tail[last.start() :], last.group(), last.group())
        return plain

    def endings(self, turn: Turn) -> tuple[Ending, ...]:
        """The ways in which `turn` may end, the likelier first."""
        return (self.call_ending, self.ending) if turn.calls else (self.ending,)

    def ending_of(self, turn: Turn, text: str) -> Ending | None:
        """The way in which `text`, which was rendered from `turn`, ends."""
        return next((each for each in self.endings(turn) if text.endswith(each.written)), None)

    @cached_property
    def stops(self) -> frozenset[str]:
        """The stops of answers and of calls. A template that can write only prompts has none."""
        try:
            return frozenset((self.ending.stop, self.call_ending.stop))
        except UsageError:
            return frozenset()

    @cached_property
    def end_markers(self) -> tuple[str, ...]:
        """The markers that an answer in the data may end with, if it was written for a trainer that adds none."""
        own = (self.ending.trained.strip(), self.ending.stop) if self.stops else ()
        return tuple(filter(None, (*own, self._named.get("eos_token"))))

    # Thinking

    @cached_property
    def switch(self) -> Switch:
        """The variables that switch thinking: those whose name speaks of it and that change the prompt."""

        def effect(**variables: Any) -> tuple[str, bool]:
            answered = self.template.probe(QUESTION, ANSWER._replace(reasoning=REASONING), variables=variables)
            return self.template.probe(QUESTION, prompt=True, variables=variables), REASONING in answered

        switch = Switch({}, {})
        default = effect()
        thinks_by_default = _OPEN_BLOCK.search(default[0]) is not None
        for name, on, off in _switch_candidates(self.template.source):
            when_on, when_off = effect(**{name: on}), effect(**{name: off})
            if when_on == when_off or not when_on[0] or name in switch.off:
                continue
            if when_off[0] and not _OPEN_BLOCK.search(when_off[0]):
                switch.off[name] = off
            is_off_by_default = default == when_off or (name in _USUAL_SWITCHES and default != when_on)
            if is_off_by_default and not thinks_by_default and not switch.on:
                switch.on[name] = on
        return switch

    @cached_property
    def tags(self) -> ReasoningTags:
        """The tags around reasoning, or `<think>` for a template that has none of its own."""
        header = self._shared_start
        for turn, hook in ((ANSWER, ANSWER.content), (CALL, CALL.calls[0].name)):  # Gemma 4's may need a call
            text = after(QUESTION, self._probe(turn._replace(reasoning=REASONING)))
            opening, written, rest = text.partition(REASONING)
            closing, followed, _ = rest.partition(hook)
            if not (written and followed and closing.strip() and opening.startswith(header)):
                continue
            # Where every reply has a reasoning block, its opener is the end of the header.
            opener = opening.removeprefix(header).strip() or self.template.from_last_marker(header).strip()
            marker = self.template.marker.search(closing)
            closer = marker.group() if marker else closing.strip()
            rest = closing.partition(closer)[2]
            if opener:
                return ReasoningTags(opener, closer, rest[: len(rest) - len(rest.lstrip())])
        if block := _OPEN_BLOCK.search(self._probe(prompt=True)):
            return ReasoningTags(f"<{block[1]}>", f"</{block[1]}>")
        return THINK_TAGS

    @cached_property
    def rewrites_think_tags(self) -> bool:
        """Whether the template writes a turn's reasoning otherwise than as a `<think>` block in its content."""
        inline = ANSWER._replace(content=f"<think>{REASONING}</think>{ANSWER.content}")
        together, apart = self._probe(inline), self._probe(ANSWER._replace(reasoning=REASONING))
        return bool(together) and REASONING in apart and "".join(together.split()) != "".join(apart.split())

    # Replies

    @cached_property
    def grammar(self) -> ReplyGrammar:
        reasoning = dict.fromkeys((self.tags, THINK_TAGS))
        kind = HarmonyGrammar if self.tags.opener == ANALYSIS else ReplyGrammar
        grammar = kind(
            leading=tuple(tags for tags in reasoning if not self.holds_special_tokens(tags.opener)),
            anywhere=tuple(tags for tags in reasoning if self.holds_special_tokens(tags.opener)),
            calls=find_call_syntax(*map(self._calls_only, (CALL, _TWO_CALLS, _CALL_WITH_A_BACKSLASH))),
        )
        return grammar.with_framing_of([*self.probe_replies.values(), self.turn_opener], self.template)

    @cached_property
    def probe_replies(self) -> Mapping[int, str]:
        """For each of `PROBE_ANSWERS` that the template can write, the reply without its stop."""
        replies = (self._reply(turn) for turn in PROBE_ANSWERS)
        return {index: reply for index, reply in enumerate(replies) if reply}

    @cached_property
    def moves_words_after_results(self) -> bool:
        """Whether the words beside a call come after its result, once the result is there."""
        return ANSWER.content in after(RESULT, self._probe(CALL._replace(content=ANSWER.content), RESULT))

    @cached_property
    def writes_result_ids(self) -> bool:
        """Whether a tool result is written with its call's id. If not, only their order matches them."""
        call = CALL._replace(calls=(CALL.calls[0]._replace(id="call00000"),))
        return self._probe(call, RESULT).count("call00000") > self._probe(call).count("call00000")

    @cached_property
    def names_results_after_the_latest_call(self) -> bool:
        other = CALL._replace(calls=(Call("probe_other", {}),))
        return self._probe(CALL, other, RESULT._replace(name=CALL.calls[0].name)).count("probe_other") > 1

    @cached_property
    def after_last_argument(self) -> str:
        """What closes a turn's calls after a last argument that is a string, short of the turn's ending."""
        call = CALL._replace(calls=(Call("probe_tool", {"probe_key": "Probe4"}),))
        return self.template.probe(QUESTION, call).partition("Probe4")[2].removesuffix(self.call_ending.written)

    def has_malformed_call(self, reply: str, parsed: Sequence[Call]) -> bool:
        """Whether a reply, spelt with its special tokens, has more markers after its reasoning than its calls need."""
        words, quoted = reply.rpartition(self.tags.closer)[2], repr(parsed)
        return any(words.count(marker) - quoted.count(marker) > len(parsed) for marker in self._call_markers)

    @cached_property
    def _call_markers(self) -> list[str]:
        opening = self.grammar.calls.opening if self.grammar.calls else ""
        markers = [*self.template.marker.findall(opening)[:1], self.call_ending.stop]
        plain = self._probe(ANSWER._replace(reasoning=REASONING)) + self.ending.stop
        return [marker for marker in markers if marker not in plain]

    def holds_special_tokens(self, text: str) -> bool:
        return any(token in text for token in self._special)

    @cached_property
    def _shared_start(self) -> str:
        """What follows a question both in the generation prompt and before every kind of answer."""
        texts = [self._probe(prompt=True), *map(self._probe, PROBE_ANSWERS)]
        return without_partial_marker(os.path.commonprefix([after(QUESTION, text) for text in texts if text]))

    @cached_property
    def header(self) -> str:
        """What stands between a question and the reply, counting a reasoning block as part of the reply."""
        start = self._shared_start
        return start.rstrip().removesuffix(self.tags.opener) if start.rstrip().endswith(self.tags.opener) else start

    @cached_property
    def turn_opener(self) -> str:
        """The end of the header, such as `<|im_start|>assistant`."""
        return self.template.from_last_marker(self.header).strip()

    def _reply(self, turn: Turn) -> str:
        text = after(QUESTION, self._probe(turn)).removeprefix(self.header)
        if self.stops and text and (ending := self.ending_of(turn, text)):
            return text.removesuffix(ending.written) + ending.trained.removesuffix(ending.stop)
        return ""

    def _calls_only(self, turn: Turn) -> str:
        """The reply without the empty reasoning block, or the empty message of words, that some templates put first."""
        text = self._reply(turn)
        no_words = self._reply(ANSWER).replace(ANSWER.content, "").strip()
        for empty in (no_words, self.turn_opener, self.tags.opener, self.tags.closer):
            text = text.lstrip().removeprefix(empty)
        return text.lstrip()

    def _probe(self, *turns: Turn, prompt: bool = False) -> str:
        return self.template.probe(QUESTION, *turns, prompt=prompt, variables=self.switch.on)

    # Markers that users' text must not become

    @cached_property
    def escaper(self) -> Escaper:
        """Escapes the tokens that open and close turns and images. Reasoning tags, call tags and others stay."""
        return Escaper(self._turn_markers)

    @cached_property
    def result_escaper(self) -> Escaper:
        """Escapes a tool's output, which also must not close the block that holds it."""
        return Escaper(self._turn_markers | self._tokens_in(*self._around_a_result))

    @cached_property
    def _turn_markers(self) -> set[str]:
        chat = self.template.probe(QUESTION, ANSWER, NEXT_QUESTION, prompt=True)
        to_user = between(ANSWER, NEXT_QUESTION, chat)
        markers = self._tokens_in(chat, self.template.probe(SYSTEM, QUESTION, ANSWER))
        before_result, after_result = self._around_a_result
        if to_user.strip() not in before_result:  # a result is a turn of its own, not a block in a user's turn
            markers |= self._tokens_in(before_result, after_result) - self._tokens_in(self._reply(CALL))
        markers -= self._tokens_in(self.tags.opener, self.tags.closer, THINK_TAGS.opener, THINK_TAGS.closer)
        markers |= self._tokens_in(to_user, self.header, *self.stops)
        named = (self._named.get(f"{name}_token", "") for name in ("bos", "eos", "pad", "unk"))
        return markers.union(self._tokens_in(*named), filter(_ENDS_A_TEXT.search, self._special), self._image_markers)

    @cached_property
    def _around_a_result(self) -> tuple[str, str]:
        text = self.template.probe(QUESTION, CALL, RESULT, ANSWER).partition("Probe4")[2]
        return text.partition(RESULT.content)[0], between(RESULT, ANSWER, text)

    def _tokens_in(self, *texts: str) -> set[str]:
        return {token for token in self._added if token.strip() and any(token in text for text in texts)}


def _switch_candidates(source: str) -> Iterator[tuple[str, Any, Any]]:
    """(name, value for on, value for off), the likeliest first."""
    found = sorted(set(_SWITCH_NAME.findall(source)), key=lambda name: (name not in _USUAL_SWITCHES, name))
    words = set(re.findall(r"""["']([\w/]+)["']""", source))
    for name in found:
        if _NEGATED_NAME.search(name):
            continue
        if _GRADED_NAME.search(name):
            values = _GRADES
        else:
            values = _MODES + _GRADES
            yield name, True, False
        yield from ((name, on, off) for on, off in values if on in words or off in words)
