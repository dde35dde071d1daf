"""The Modelfile with which Ollama imports a GGUF file.

Ollama has a template language of its own, Go's. Left alone it takes a built-in template that resembles the model's, or
else sends the bare question. So the Modelfile states the text around each turn, as the model's template writes it.
"""

import json
import logging
import re
from itertools import chain, product
from typing import NamedTuple

from packtrain.config.data import EncodingOptions
from packtrain.data.formats.documents import Chat, Turn
from packtrain.data.templates.template import ANSWER, NEXT_QUESTION, QUESTION, SYSTEM
from packtrain.data.tokenize.encoding import Encoder
from packtrain.engine.encoders import encoder_for
from packtrain.errors import UsageError, quoted
from packtrain.models.hf.pretrained import Pretrained
from packtrain.tools.gguf import GGUF

logger = logging.getLogger(__name__)

_GO_TEMPLATE = (
    '{{ $last := "" }}{{ range .Messages }}'
    '{{ if eq .Role "system" }}{{ %(before_system)s }}'
    '{{ else if eq .Role "assistant" }}{{ %(before_answer)s }}'
    '{{ else if eq $last "" }}{{ %(before_first_question)s }}'
    '{{ else if eq $last "system" }}{{ %(after_system)s }}'
    "{{ else }}{{ %(after_answer)s }}{{ end }}"
    "{{ .Content }}{{ $last = .Role }}{{ end }}{{ %(ending)s }}"
)


class _Frames(NamedTuple):
    """The texts between the turns of a prompt."""

    before_system: str
    after_system: str
    before_first_question: str  # of a chat without a system prompt, so it holds any default one
    before_answer: str
    after_answer: str
    ending: str

    def around(self, turns: tuple[Turn, ...]) -> str:
        """What `_GO_TEMPLATE` writes."""
        by_role = {"system": self.before_system, "assistant": self.before_answer}
        by_last = {"": self.before_first_question, "system": self.after_system, "assistant": self.after_answer}
        roles = zip(turns, chain([""], (turn.role for turn in turns)), strict=False)
        return (
            "".join(by_role.get(turn.role, by_last.get(last, "")) + turn.content for turn, last in roles) + self.ending
        )


def modelfile(source: Pretrained) -> str:
    tokenizer = source.tokenizer
    ends = [str(tokenizer.decode([token])) for token in source.end_tokens if 0 <= token < len(tokenizer)]
    directives = [("PARAMETER stop", stop) for stop in dict.fromkeys([*ends, *source.stop_texts])]
    if tokenizer.chat_template:
        directives.append(("TEMPLATE", _go_template(encoder_for(source, EncodingOptions()))))
    return f"FROM ./{GGUF}\n" + "".join(_line(name, text) for name, text in directives if text)


def _line(directive: str, text: str) -> str:
    """A Modelfile has no escapes: a value ends at the first line that ends with its closing quotes."""
    is_printable = text.replace("\n", "").isprintable()
    if is_printable and '"' not in text:
        return f'{directive} "{text}"\n'
    may_end_early = "\n" in text and (text.startswith('"') or '"""' in text)
    if is_printable and not may_end_early:
        return f'{directive} """{text}"""\n'
    logger.warning("A Modelfile cannot hold %s %s. Send it with each request.", directive, quoted(text))
    return ""


def _go_template(encoder: Encoder) -> str:
    if (frames := _frames(encoder)) is None:
        logger.warning("The chat template cannot be written for Ollama. Add a TEMPLATE to the Modelfile.")
        return ""
    return _GO_TEMPLATE % {name: _go_string(text) for name, text in frames._asdict().items()}


def _go_string(text: str) -> str:
    """A literal on one line. Go has JSON's escapes, but no surrogate pairs."""
    spelt = json.dumps(text, ensure_ascii=False)
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in spelt)


def _frames(encoder: Encoder) -> _Frames | None:
    """None if the template writes a turn by more than its role and that of the turn before it."""
    chat = (QUESTION, ANSWER, NEXT_QUESTION)
    words = "|".join(turn.content for turn in (SYSTEM, *chat))
    plain, instructed = (re.split(words, _prompt(encoder, turns)) for turns in (chat, (SYSTEM, QUESTION)))
    if len(plain) != 4:
        return None
    has_system_role = len(instructed) == 3  # if not, a system prompt leads the first question
    before_system, after_system = instructed[:2] if has_system_role else (plain[0], "\n\n")
    frames = _Frames(before_system, after_system, *plain)
    openings = [(), (SYSTEM,)] if has_system_role else [()]
    probes = (opening + rest for opening, rest in product(openings, [chat[:1], chat, chat + chat[1:]]))
    return frames if all(frames.around(turns) == _prompt(encoder, turns) for turns in probes) else None


def _prompt(encoder: Encoder, turns: tuple[Turn, ...]) -> str:
    """Empty if the template refuses the chat. It lacks a BOS that the tokenizer adds, as Ollama's then does."""
    try:
        ((rendering,),) = encoder.chats.render([Chat(turns)], "A probe", encoder.max_length, None)
    except UsageError:
        return ""
    tokenizer = encoder.tokenizer
    adds_bos = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    return rendering.text.removeprefix(str(tokenizer.bos_token) if adds_bos else "")
