"""The thread that owns the sampler and the model. Jobs reach it through a queue, and it answers once for each burst."""

import asyncio
import logging
from collections import deque
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
import torch

from packtrain.batch import BatchImages
from packtrain.config.sampling import CacheOptions, RequestOptions
from packtrain.data.prompts import Prompt, stops_of
from packtrain.data.templates.streaming import ReplyStream
from packtrain.engine.policy import Policy
from packtrain.engine.shared_weights.attached import AttachedPolicy
from packtrain.engine.shared_weights.messages import HoldLost, TrainerGone
from packtrain.errors import UsageError, first_line
from packtrain.inference.sampler import Sampler
from packtrain.inference.sequence import Completion, NewTokens
from packtrain.tools.serve.bodies import Body, ChatBody
from packtrain.tools.serve.errors import ApiError

logger = logging.getLogger(__name__)

# The threads share the GIL. So the event loop writes a burst's chunks once the GPU has been given the next burst.
_HEAD_START_SECONDS = 0.002
_STOPPING = ApiError(503, "The server is stopping.")


class Started(NamedTuple):
    prompt: list[int]
    streams: list[ReplyStream]  # one for each choice


Event = Started | NewTokens | Completion | ApiError


@dataclass(eq=False)
class Job:
    """One request. It is made in the event loop."""

    body: Body
    sampling: RequestOptions
    prompt: Prompt = field(init=False)  # set before it is submitted
    events: asyncio.Queue[Event] = field(default_factory=asyncio.Queue)
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    until_prefilled: ExitStack = field(default_factory=ExitStack)  # closed with its first token, or when it ends
    is_cancelled: bool = False
    # Only the worker uses these.
    number: int | None = None
    is_prefilled: bool = False
    finished: int = 0


class Worker:
    """`submit`, `cancel` and `stop` are for other threads."""

    def __init__(self, policy: Policy, options: CacheOptions) -> None:
        self.policy = policy
        self.sampler = Sampler(policy, parsed=options)
        self._inbox: SimpleQueue[Job | None] = SimpleQueue()
        self._jobs: dict[int, Job] = {}  # those in the sampler, by their request's number
        self._unsent: list[tuple[Job, Event]] = []
        self._sent: deque[tuple[Job, Event]] = deque()  # the event loop empties it
        self._is_stopped = False
        self.sampler.generate([[0]], max_new_tokens=1)  # loads the weights, and fails now if the model cannot sample

    def submit(self, job: Job) -> None:
        if self._is_stopped:
            job.events.put_nowait(_STOPPING)
        else:
            self._inbox.put(job)

    def cancel(self, job: Job) -> None:
        job.is_cancelled = True
        self._inbox.put(job)

    def stop(self) -> None:
        self._is_stopped = True
        self._inbox.put(None)

    def run(self) -> None:
        """Returns after `stop`. Live weights are held only during a burst, and have a KV cache only during a job."""
        try:
            with nullcontext() if isinstance(self.policy, AttachedPolicy) else self.sampler.caching():
                while not self._is_stopped:
                    self._take(self._inbox.get())
                    with self.sampler.caching():
                        self._work()
        finally:
            self._is_stopped = True
            self._unsent += ((job, _STOPPING) for job in (*self._jobs.values(), *self._arrivals()) if job)
            self._send()

    def _work(self) -> None:
        while not self._is_stopped:
            for job in self._arrivals():
                self._take(job)
            self._send()
            if not self._jobs:
                return
            self._step()

    def _arrivals(self) -> list[Job | None]:
        return [self._inbox.get() for _ in range(self._inbox.qsize())]

    def _take(self, job: Job | None) -> None:
        if job is None:
            return
        if job.is_cancelled:
            if job.number in self._jobs:
                self.sampler.cancel(job.number)
            return
        try:
            self._unsent.append((job, self._add(job)))
        except UsageError as error:
            self._unsent.append((job, ApiError(400, str(error))))
        except Exception as error:  # one request must not end the others
            self._unsent.append((job, _failure(first_line(error))))

    def _add(self, job: Job) -> Started:
        prompt, seed = job.prompt, job.body.seed
        tokens = prompt.tokens.tolist()
        started = Started(tokens, self._streams(job, tokens, has_tools=bool(prompt.tools)))
        job.number = self.sampler.add(prompt, seed=None if seed is None else seed % 2**32, parsed=job.sampling)
        self._jobs[job.number] = job
        return started

    def _streams(self, job: Job, prompt: list[int], *, has_tools: bool) -> list[ReplyStream]:
        encoder = self.policy.encoder
        ends = () if job.sampling.ignore_eos else stops_of(encoder) | self.policy.stops
        stops = [*job.sampling.stop, *(end for end in ends if isinstance(end, str))]
        parser = encoder.reply_parser(has_tools=has_tools)
        return [parser.stream(prompt, stops, in_parts=isinstance(job.body, ChatBody)) for _ in range(job.body.n)]

    def _step(self) -> None:
        try:
            completions = self.sampler.step()
        except TrainerGone:
            raise
        except Exception as error:  # such as weights that are not finite, or that a trainer changed during the burst
            reason, concerns_all = first_line(error), isinstance(error, HoldLost)
        else:
            self._pass_on([*self.sampler.new_tokens(), *completions])
            return
        self.sampler.release_memory()  # only here, where no traceback holds the cache
        at_fault = {} if concerns_all else self._failing_images()
        for number, failure in (at_fault or dict.fromkeys(self._jobs, _failure(reason))).items():
            self.sampler.cancel(number)
            self._unsent.append((self._jobs.pop(number), failure))

    def _pass_on(self, events: list[NewTokens | Completion]) -> None:
        for event in events:
            if (owner := self._jobs.get(event.request)) is not None:
                self._unsent.append((owner, event))
                owner.is_prefilled = True
                owner.finished += isinstance(event, Completion)
                if owner.finished == owner.body.n:
                    del self._jobs[event.request]

    @torch.no_grad()
    def _failing_images(self) -> dict[int, ApiError]:
        """The requests with an image that the vision tower cannot encode even alone, such as one too large for it."""
        failures = {}
        for number, job in self._jobs.items():
            prompt = job.prompt
            if job.is_prefilled or not prompt.images:
                continue
            vision = self.policy.model.require_vision()
            sequence = prompt.sequence(prompt.tokens, np.zeros(len(prompt.tokens)))
            for count, image in enumerate(prompt.images, 1):
                try:
                    vision.encode(BatchImages((sequence,), (range(image.start, image.stop),)))
                except Exception as error:
                    failures[number] = _failure(f"The vision tower failed on image {count}: {first_line(error)}")
                    break
        return failures

    def _send(self) -> None:
        if self._unsent:
            loop = self._unsent[0][0].loop
            self._sent += self._unsent
            self._unsent.clear()
            with suppress(RuntimeError):  # the loop is closed, and nobody waits
                loop.call_soon_threadsafe(loop.call_later, _HEAD_START_SECONDS, self._deliver)

    def _deliver(self) -> None:
        for _ in range(len(self._sent)):
            job, event = self._sent.popleft()
            job.events.put_nowait(event)
            if isinstance(event, NewTokens | Completion) and job.prompt.images:
                job.until_prefilled.close()


def _failure(reason: str) -> ApiError:
    logger.warning("A request failed: %s.", reason)
    return ApiError(500, f"{reason}.")
