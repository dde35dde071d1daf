"""The rules of one episode: what follows a sampled turn, and when the episode ends."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from packtrain.data.formats.documents import Call, Chat, Turn
from packtrain.data.prompts import Prompt
from packtrain.data.templates.replies import message_of
from packtrain.data.templates.template import TemplateError
from packtrain.data.tokenize.encoding import Encoder
from packtrain.data.transcript import UNREADABLE_CALL, Transcript
from packtrain.errors import TimedOut, quoted
from packtrain.inference.sequence import Completion
from packtrain.methods.episodes.episode import Episode, FinishReason, SampledTurn
from packtrain.methods.episodes.options import EpisodeOptions
from packtrain.methods.episodes.session import Session
from packtrain.methods.episodes.toolbox import Toolbox
from packtrain.methods.user_code.calling import cause_of, file_of

_RESETS = 3  # tries
_MALFORMED = "The tool call is malformed. Write it again in the required format."


class Rules(NamedTuple):
    """What all of a run's episodes share."""

    options: EpisodeOptions
    toolbox: Toolbox
    encoder: Encoder
    stop_tokens: Collection[int | str]
    warn: Callable[[str, str], None]  # once for each kind of problem


class Play:
    """An episode under way. `reset` and `answer` wait for the user's code, and so run off the sampler's thread."""

    def __init__(self, row: Prompt, session: Session, rules: Rules) -> None:
        self.row = row
        self.session = session
        self.episode = Episode(row.given)
        self.context = row.tokens  # of the next turn
        self.is_over = False
        self._rules = rules

    @property
    def tokens_left(self) -> int:
        return self._rules.options.max_completion_length - len(self.episode.token_ids)

    def reset(self) -> None:
        rules = self._rules
        for attempt in range(_RESETS):
            observed = rules.toolbox.reset(self.session, self.row, anew=attempt > 0)
            if not isinstance(observed, BaseException):
                break
        if (words := self._words_from("reset", observed)) is None:
            return
        chat = self._chat
        if not words and all(turn.is_empty for turn in chat.turns):
            self._fail("the prompt is empty, and reset returned no text")
        elif words:
            last = chat.turns[-1]
            chat = chat._replace(turns=(*chat.turns[:-1], last._replace(content=last.content + words)))
            self.episode.prompt = list(map(message_of, chat.turns))
            self._transcript = Transcript(rules.encoder, chat, rules.stop_tokens, None, self.row.pixels)
            self.context = self._transcript.context
            if len(self.context) >= rules.encoder.max_length:
                self._fail(f"the text from reset fills --max-length {rules.encoder.max_length}")

    def take(self, completion: Completion) -> None:
        """Records a sampled turn. Unless that ends the episode, `answer` comes next."""
        episode = self.episode
        tokens = np.array(completion.token_ids, np.int32)
        episode.turns.append(SampledTurn(self.context, tokens, np.array(completion.logprobs, np.float32)))
        episode.token_ids += completion.token_ids
        episode.entropy += sum(completion.entropies)
        episode.reply = completion.reply
        episode.messages.append(completion.reply.message)
        most = self._rules.options.max_tool_calling_iterations
        if completion.finish_reason != "stop":
            self._end("length")
        elif not (self._calls() or hasattr(self.session.environment, "get_user_turn")):
            self._end("stop")
        elif most is not None and len(episode.turns) > most:
            self._end("unanswered")

    def answer(self) -> None:
        episode = self.episode
        answers = self._results(calls) if (calls := self._calls()) else self._user_turn()
        if not answers:
            return
        between = self._tokens_of(answers)
        if between is None or len(between) >= self.tokens_left or len(self.context) >= self._rules.encoder.max_length:
            self._end("unanswered")
        else:
            episode.token_ids += between
            episode.messages += (message_of(each) | ({"name": each.name} if each.name else {}) for each in answers)

    def _tokens_of(self, answers: list[Turn]) -> list[int] | None:
        """Also moves `context` on. None if the template refuses the turns, as it may a model's in training."""
        try:
            between = self._transcript.extend(self.episode.turns[-1].tokens, self.episode.reply.parts, answers)
        except TemplateError as error:
            self._rules.warn("template", f"{self.row.place}: an episode ends where the chat template fails: {error}.")
            return None
        self.context = self._transcript.context
        return list(map(int, between))

    @property
    def _chat(self) -> Chat:
        assert self.row.chat is not None
        return self.row.chat

    @cached_property
    def _transcript(self) -> Transcript:
        return Transcript(self._rules.encoder, self._chat, self._rules.stop_tokens, self.row.tokens, self.row.pixels)

    def _calls(self) -> tuple[Call, ...]:
        """Those of the last turn, and then `UNREADABLE_CALL` if it has any that are malformed."""
        if not self.session.tools:
            return ()
        encoder, calls = self._rules.encoder, self.episode.reply.parts.calls
        spelt = encoder.spelling(self.episode.turns[-1].tokens.tolist())
        is_malformed = encoder.chats.profile(has_tools=True).has_malformed_call(spelt, calls)
        return (*calls, UNREADABLE_CALL) if is_malformed else calls

    def _results(self, calls: Sequence[Call]) -> list[Turn]:
        episode = self.episode
        outcomes = self.session.answer(episode.reply.parts.calls)
        outcomes += [ValueError(_MALFORMED)] * (len(calls) - len(outcomes))
        results = []
        for call, outcome in zip(calls, outcomes, strict=True):
            episode.calls += 1
            if isinstance(text := _as_text(outcome), BaseException):
                episode.failures += 1
                episode.timeouts += isinstance(text, TimedOut)
                if tool := self.session.tools.get(call.name):
                    problem = f"the tool {call.name} failed: {cause_of(text, file_of(tool))}"
                    self._rules.warn(f"tool {call.name}", f"{self.row.place}: {problem}. The model reads such errors.")
                text = str({"error": str(text)})
            results.append(Turn("tool", text, name=call.name))
        return results

    def _user_turn(self) -> list[Turn]:
        said = self.session.call(self.session.environment.get_user_turn, self.episode.reply.parts.content)
        if said is None:
            self._end("stop")
            return []
        words = self._words_from("get_user_turn", said)
        return [] if words is None else [Turn("user", words)]

    def _words_from(self, method: str, outcome: object) -> str | None:
        """The text that a method of the environment returned. If it failed, the episode ends."""
        if not (outcome is None or isinstance(outcome, str | BaseException) or _is_blocks(outcome)):
            self._fail(f"{method} returned {quoted(outcome)}, which is no text")
        elif isinstance(text := _as_text("" if outcome is None else outcome), BaseException):
            function = getattr(self.session.environment, method, None)
            self._fail(f"{method} failed: {cause_of(text, function and file_of(function))}")
        else:
            return text
        return None

    def _fail(self, problem: str) -> None:
        self.episode.error = f"{self.row.place}: {problem}"
        self.session.is_reusable = False
        self._end("error")

    def _end(self, reason: FinishReason) -> None:
        self.episode.finish_reason = reason
        self.is_over = True


def _is_blocks(value: object) -> bool:
    """Whether it is a message's content as a list of typed parts."""
    return isinstance(value, list) and bool(value) and all(map(_is_block, value))


def _is_block(value: object) -> bool:
    return isinstance(value, dict) and value.get("type") in ("text", "image") and value["type"] in value


def _as_text(outcome: object) -> str | BaseException:
    if isinstance(outcome, BaseException):
        return outcome
    try:
        if isinstance(outcome, Sequence) and _is_blocks(outcome):
            if any(each["type"] != "text" for each in outcome):
                return ValueError("The result holds an image, and the model is given only text.")
            outcome = "".join(each["text"] for each in outcome)
        return str(outcome).encode(errors="replace").decode()  # a tokenizer refuses lone surrogates
    except Exception as error:
        return error
