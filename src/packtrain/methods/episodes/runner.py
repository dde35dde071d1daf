"""Plays episodes. One thread drives the sampler, and each episode waits for its tools on another.

An episode's next turn joins the running batch as soon as its tools have answered, so a slow tool holds up no other
episode. A turn's seed depends only on its place, and not on when it is queued.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import nullcontext

import numpy as np

from packtrain.config.parsing import narrowed
from packtrain.config.sampling import RequestOptions
from packtrain.data.formats.documents import Turn
from packtrain.data.prompts import Prompt, stops_of
from packtrain.data.templates.template import CALL, NEXT_QUESTION, REMEDY, RESULT, TemplateError
from packtrain.data.transcript import Transcript
from packtrain.engine.policy import Policy
from packtrain.errors import UsageError, UserCodeFailed
from packtrain.inference.sampler import Sampler
from packtrain.inference.sequence import seed_from
from packtrain.methods.episodes.episode import Episode
from packtrain.methods.episodes.options import EpisodeOptions
from packtrain.methods.episodes.play import Play, Rules
from packtrain.methods.episodes.toolbox import Toolbox
from packtrain.methods.user_code.threads import in_a_thread

logger = logging.getLogger(__name__)

_FAILED_PROMPTS_TO_STOP = 4  # in a row. A batch may be a single prompt, and one bad row must not stop a run.


class EpisodeRunner:
    def __init__(self, policy: Policy, toolbox: Toolbox, options: EpisodeOptions, *, size: int, rows: int) -> None:
        """A prompt gets `size` episodes. With tools, at most `rows` prompts are played at once, as in one step."""
        self._size = size
        self._rows = rows
        self._sampler = Sampler(policy, parsed=options)
        self._in_rounds = policy.options.full_determinism  # a batch's rounding depends on who else is in it
        self._warned: set[str] = set()
        self._failed_prompts = 0
        self._failed_prompts_to_stop = _FAILED_PROMPTS_TO_STOP
        stop_tokens = {*policy.pretrained.end_tokens, *stops_of(policy.encoder), *policy.stops}
        self._rules = Rules(options, toolbox, policy.encoder, stop_tokens, self._warn)

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuses options, environments and templates with which these could not be played."""
        longest = max(prompts, key=lambda each: len(each.tokens))
        request = self._request(self._rules.options.max_completion_length, self._size)
        self._sampler.cancel(self._sampler.add(longest, parsed=request))
        list(self._sampler.results())
        if not self._rules.toolbox.is_empty:
            self._rules.toolbox.check(prompts)
            self._check_template(longest)
            self._failed_prompts_to_stop = min(_FAILED_PROMPTS_TO_STOP, len(prompts))

    def play(self, prompts: Sequence[Prompt], seeds: Sequence[int]) -> Iterator[list[Play]]:
        """Yields finished groups, in order. Their environments stay as they ended until the next are asked for."""
        toolbox = self._rules.toolbox
        at_once = max(len(prompts), 1) if toolbox.is_empty else self._rows
        for first in range(0, len(prompts), at_once):
            rows = [prompt for prompt in prompts[first : first + at_once] for _ in range(self._size)]
            yield from self._play_together(rows, seeds[first : first + at_once])

    def report_errors(self, episodes: Sequence[Episode]) -> None:
        """Takes a batch from all ranks. It stops a run whose environment keeps failing."""
        errors = [each.error for each in episodes if each.error]
        self._failed_prompts = self._failed_prompts + len(errors) // self._size if len(errors) == len(episodes) else 0
        if self._failed_prompts >= self._failed_prompts_to_stop:
            count = self._failed_prompts * self._size
            raise UserCodeFailed(f"The environment failed in all of the last {count} episodes. {errors[0]}.")
        if errors:
            self._warn("environment", f"{errors[0]}. Such episodes end there, and episodes/error_ratio counts them.")

    def _play_together(self, rows: Sequence[Prompt], seeds: Sequence[int]) -> Iterator[list[Play]]:
        """Yields once, while the episodes still hold their sessions."""
        toolbox = self._rules.toolbox
        on_this_thread = toolbox.needs_main_thread.is_set()
        with toolbox.sessions(rows) as sessions:
            plays = [Play(row, session, self._rules) for row, session in zip(rows, sessions, strict=True)]
            # With no later turn, a cache that grows to keep finished sequences would only take memory.
            with nullcontext() if toolbox.is_empty else self._sampler.caching():
                self._finish(plays, seeds, on_this_thread=on_this_thread)
            if on_this_thread or not toolbox.needs_main_thread.is_set():
                yield plays
                return
        logger.info(
            "The tools work only on the main thread, so they now run there, one at a time. The batch starts again."
        )
        self._warned.clear()
        yield from self._play_together(rows, seeds)

    def _finish(self, plays: list[Play], seeds: Sequence[int], *, on_this_thread: bool) -> None:
        sampling: dict[tuple[int, int], int] = {}  # the play's place, by request and index
        away: dict[futures.Future[object], int] = {}  # those that wait for the user's code

        def queue(at: int, count: int, seed: int) -> None:
            play = plays[at]
            request = self._request(play.tokens_left, count)
            number = self._sampler.add(play.row.continued(play.context), seed=seed, parsed=request)
            sampling.update({(number, index): at + index for index in range(count)})

        def send_away(at: int, work: Callable[[], None]) -> None:
            away[_result_of(work) if on_this_thread else in_a_thread(work)] = at

        try:
            for at, play in enumerate(plays):
                if self._rules.toolbox.has_environments:
                    send_away(at, play.reset)
                elif at % self._size == 0:
                    queue(at, self._size, seeds[at // self._size])
            while sampling or away:
                for at in self._returned(away, is_idle=not sampling):
                    if not plays[at].is_over:
                        group, index = divmod(at, self._size)
                        queue(at, 1, seed_from(seeds[group], "episode", index, "turn", len(plays[at].episode.turns)))
                for completion in self._sampler.step() if sampling else ():
                    at = sampling.pop((completion.request, completion.index))
                    plays[at].take(completion)
                    if not plays[at].is_over:
                        send_away(at, plays[at].answer)
        except BaseException:  # the step may be repeated, as after running out of memory
            for number, _ in sampling:
                self._sampler.cancel(number)
            list(self._sampler.results())
            raise

    def _returned(self, away: dict[futures.Future[object], int], *, is_idle: bool) -> list[int]:
        """Takes out the plays that have their answers. If the sampler has nothing to do, it waits for one."""
        if not away or (self._in_rounds and not is_idle):
            return []
        until = futures.ALL_COMPLETED if self._in_rounds else futures.FIRST_COMPLETED
        done, _ = futures.wait(away, None if is_idle else 0, until)
        for future in done:
            if isinstance(error := future.result(), BaseException):
                raise error
        return sorted(map(away.pop, done))

    def _request(self, tokens: int, count: int) -> RequestOptions:
        return narrowed(self._rules.options, RequestOptions, max_new_tokens=tokens, num_generations=count)

    def _check_template(self, prompt: Prompt) -> None:
        assert prompt.chat is not None
        rules = self._rules
        reply, answer = (CALL, RESULT) if prompt.tools else (Turn("assistant", "Yes."), NEXT_QUESTION)
        try:
            transcript = Transcript(rules.encoder, prompt.chat, (), prompt.tokens, prompt.pixels)
            between = transcript.extend(np.zeros(1, np.int32), reply, [answer])
        except TemplateError as error:
            raise UsageError(f"The chat template cannot write an episode: {error}. {REMEDY}") from None
        if answer.content not in rules.encoder.spelling(between.tolist()):
            raise UsageError(f"The chat template leaves out the {answer.role}'s turn in an episode. {REMEDY}")

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            logger.warning("%s", message)


def _result_of(work: Callable[[], object]) -> futures.Future[object]:
    future = futures.Future[object]()
    future.set_result(work())
    return future
