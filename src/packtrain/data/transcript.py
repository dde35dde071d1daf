"""A chat that grows while it is sampled: after each turn, the token ids from which the next is sampled.

Where the template only appends, the next context is the last one, the sampled ids as they are, and the tokens of what
follows them. To find that text, the chat is rendered with a stand-in for the sampled turn, so that nothing depends on
how the model spelt its reply. Where the template rewrites history, as Qwen's drops reasoning once the user speaks
again, the context is what the template writes, as it will be at inference.
"""

import zlib
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from packtrain.data.formats.documents import Call, Chat, Turn
from packtrain.data.images.processing import Pixels, PreparedImage
from packtrain.data.templates.adapting import adapted
from packtrain.data.templates.sequences import with_cuts
from packtrain.data.templates.template import ANSWER, CALL, QUESTION, REASONING, RESULT, TemplateError
from packtrain.data.tokenize.encoding import Encoder

Ids = NDArray[np.int32]

UNREADABLE_CALL = Call("unknown", {})  # stands for a malformed one, where a result needs a call to answer


class Transcript:
    """`context` is what the next turn is sampled from. A chat that the template refuses raises `TemplateError`."""

    def __init__(
        self,
        encoder: Encoder,
        chat: Chat,
        stop_tokens: Collection[int | str],
        context: Ids | None,
        pixels: Sequence[Pixels] = (),
    ) -> None:
        """`context` is the chat as a prompt, if it has been tokenised already. `pixels` are that prompt's."""
        self._images = [PreparedImage(each.expansion, each) for each in pixels if each.expansion]
        self._encoder = encoder
        self._profile = encoder.chats.profile(has_tools=bool(chat.tools))
        self._chat = encoder.chats.with_defaults(chat)
        self._stop_tokens = stop_tokens
        text = self._rendered()
        self.context = self._ids(text) if context is None else context
        self._prompts = [(text, self.context)]  # of each turn so far

    def extend(self, sampled: Ids, reply: Turn, answers: Sequence[Turn]) -> Ids:
        """Adds a sampled turn, of which `reply` is the parse, and the tools' results or the user's turn after it.

        Returns the tokens that the template puts between the sampled ones and the next turn.
        """
        before = self._prompts[-1][0]
        spelt = self._encoder.spelling(sampled.tolist())
        is_call = answers[0].role == "tool"
        thinks = bool(reply.reasoning) or self._profile.tags.closer in spelt
        anchor = f"anchor{zlib.crc32(before.encode())}"  # no earlier text can hold it
        answered = (*reply.calls, UNREADABLE_CALL)[: len(answers)]
        calls = tuple(call._replace(arguments={"probe_key": anchor}) for call in answered)
        stand_in = Turn("assistant", "", calls=calls) if is_call else Turn("assistant", anchor)
        stand_in = self._as_history(stand_in._replace(reasoning=f"{REASONING}{anchor[::-1]}" if thinks else None))
        head, *tails = self._rendered(stand_in, *answers).split(anchor, len(calls) if is_call else 1)
        if not tails:
            raise TemplateError("it leaves out the assistant's turn")
        kept, between = self._continuation(sampled, spelt, tails[-1], is_call=is_call)

        if is_call and (reply.calls or RESULT.content not in self._profile.template.probe(QUESTION, ANSWER, RESULT)):
            reply = reply._replace(calls=answered)
        self._chat = self._chat._replace(turns=(*self._chat.turns, self._as_history(reply), *answers))
        text = self._rendered()
        if head.startswith(before) and (not thinks or anchor[::-1] in head):
            self.context = np.concatenate([self.context, kept, between])
        else:
            start, ids = next((each for each in reversed(self._prompts) if text.startswith(each[0])), ("", kept[:0]))
            self.context = np.concatenate([ids, self._ids(text[len(start) :], continues=bool(start))])
        self._prompts.append((text, self.context))
        return between

    def _continuation(self, sampled: Ids, spelt: str, tail: str, *, is_call: bool) -> tuple[Ids, Ids]:
        """The sampled ids that stay, and those after them. `tail` is the text after the stand-in's anchor.

        A stop token gives way if the template writes another there, as gpt-oss's has `<|end|>` for `<|return|>`.
        """
        ending = self._profile.call_ending if is_call else self._profile.ending
        rest_of_call = self._profile.after_last_argument if is_call else ""
        if not tail.startswith(rest_of_call):
            raise TemplateError("it writes a call otherwise once that has a result")
        if (tail := tail.removeprefix(rest_of_call)).startswith(ending.trained):
            tail = tail[tail.index(ending.stop) :]
        if int(sampled[-1]) not in self._stop_tokens:  # a text ended the turn: the template's stop, or --stop
            is_closed = spelt.rstrip().endswith(ending.stop)
            return sampled, self._ids(tail.removeprefix(ending.stop) if is_closed else tail, continues=True)
        ids = self._ids(tail, continues=True)
        return (sampled, ids[1:]) if ids[:1].tolist() == [sampled[-1]] else (sampled[:-1], ids)

    def _as_history(self, reply: Turn) -> Turn:
        """The turn in a form that the template writes in order."""
        profile = self._profile
        if reply.calls and reply.content:
            fullest = CALL._replace(content=ANSWER.content, reasoning=reply.reasoning and REASONING)
            if profile.moves_words_after_results or not profile.template.probe(QUESTION, fullest):
                reply = reply._replace(content="")
        if reply.reasoning and profile.tags.space_after is None:  # to this template, reasoning is part of the words
            words = f"{profile.tags.opener}\n{reply.reasoning}\n{profile.tags.closer}\n\n{reply.content}"
            return reply._replace(content=words, reasoning=None)
        return reply

    def _rendered(self, *more: Turn) -> str:
        chat = adapted(self._profile, self._chat._replace(turns=(*self._chat.turns, *more)))
        template = self._profile.template
        return template.render(template.messages(chat.turns), chat, prompt=True)

    def _ids(self, text: str, *, continues: bool = False) -> Ids:
        """All images are in the first prompt, so a text that `continues` has none."""
        encoder, rendering = self._encoder, with_cuts(text)
        if self._images and encoder.images and not continues:
            rendering = encoder.images.expanded(rendering, self._images)
            if len(rendering.images) < len(self._images):
                raise TemplateError("it leaves out an earlier turn's image")
        return encoder.ids_of(rendering, continues=continues)
