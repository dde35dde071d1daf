"""The public sampler. It turns prompts into requests, and lets threads take turns to run the scheduler."""

import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from packtrain.config.base import SeedOptions
from packtrain.config.engine import EngineOptions
from packtrain.config.parsing import keys_of, parse, refuse_unknown
from packtrain.config.sampling import CacheOptions, RequestOptions
from packtrain.data.formats.documents import LOCAL_FILES
from packtrain.data.images.processing import decode_ahead
from packtrain.data.prompts import Prompt, begun_prompt_of, prompt_of, stops_of
from packtrain.data.tokenize.encoding import check_vocabulary
from packtrain.engine.policy import Policy, WeightsHook
from packtrain.errors import UsageError
from packtrain.inference.fallback import FallbackScheduler
from packtrain.inference.scheduler import Scheduler
from packtrain.inference.seq2seq import Seq2SeqScheduler
from packtrain.inference.sequence import Completion, NewTokens, Request, SequenceState, seed_from
from packtrain.wording import counted


class Sampler(WeightsHook):
    """Generates with an engine's own weights, or with a model that it loads.

    `options` are `max_sequences` and `kv_cache_mib`, and with a name or a folder those of `Engine`. A prompt is a text,
    a list of messages, a row in any format, or token ids. Several threads may use it, and share one batch.
    """

    def __init__(
        self, model: str | os.PathLike[str] | Policy, *, parsed: CacheOptions | None = None, **options: Any
    ) -> None:
        own = {key: options.pop(key) for key in keys_of(CacheOptions) if key in options}
        self._options = parsed or parse(CacheOptions, own)
        refuse_unknown(options, [*keys_of(CacheOptions), *keys_of(EngineOptions)])
        if options and isinstance(model, Policy):
            raise UsageError(f"The sampler uses the engine as it is. Give {', '.join(options)} to the engine.")
        self._policy = model if isinstance(model, Policy) else Policy(model, parse(EngineOptions, options))
        if source := getattr(self._policy, "pretrained", None):  # a model that was built in memory has none
            source.require("generating text", "causal", "seq2seq")
        if self._policy.ranks.split_the_model:
            raise UsageError("The sampler needs the whole model on each rank. Use --sharding replicated or zero2.")
        self._numbers = count()
        self._lock = threading.RLock()  # guards the queues
        self._decoding = threading.RLock()  # held by the thread that runs the scheduler
        self._arrived: deque[Request] = deque()
        self._cancelled: set[int] = set()
        self._finished: deque[Completion] = deque()
        self._awaited: dict[int, list[Completion]] = {}  # by request, where a call of `generate` collects them
        self._open_caching_blocks = 0

    def add(
        self,
        prompt: Any,
        *,
        seed: int | None = None,
        continue_final_message: bool = False,
        parsed: RequestOptions | None = None,
        **settings: Any,
    ) -> int:
        """Queues a prompt, and returns the request's number. `settings` are those of `packtrain generate`.

        With `continue_final_message`, the prompt's last message is the beginning of the assistant's reply.
        """
        options = parsed or parse(RequestOptions, settings)
        request = self._request(prompt, "The prompt", options, seed, continue_final_message)
        self._arrived.append(request)
        return request.number

    def cancel(self, request: int) -> None:
        """Ends a request's unfinished completions as they stand. Cancelling a finished request does nothing."""
        with self._lock:
            self._cancelled.add(request)

    def results(self) -> Iterator[Completion]:
        """Decodes until no request is left, and gives each completion as it finishes. Leaving early loses nothing."""
        with self._policy.held():
            while self._finished or self._advance() or self._finished:
                with self._lock:
                    completion = self._finished.popleft() if self._finished else None
                if completion is not None:
                    yield completion

    def step(self) -> list[Completion]:
        """Decodes a few tokens of each running request, and returns the completions that have finished, if any."""
        with self._policy.held():
            self._advance()
        with self._lock:  # another thread may be adding to them
            return [self._finished.popleft() for _ in range(len(self._finished))]

    def new_tokens(self) -> list[NewTokens]:
        """What each unfinished completion has gained since the last call. Call it after `step`, to stream."""
        gains = []
        with self._decoding, self._lock:
            for state in self._queue:
                if (start := state.reported) < len(state.tokens):
                    gains.append(
                        NewTokens(state.request.number, state.index, state.tokens[start:], state.logprobs[start:])
                    )
                    state.reported = len(state.tokens)
        return gains

    @contextmanager
    def caching(self) -> Iterator[None]:
        """Keeps the KV cache while no request is left, so that later prompts can start from its tokens."""
        with self._lock:
            self._open_caching_blocks += 1
        try:
            yield
        finally:
            with self._decoding, self._lock:
                self._open_caching_blocks -= 1
                self._release_if_idle()

    def generate(
        self,
        prompts: Iterable[Any],
        *,
        seed: int | Sequence[int] | None = None,
        continue_final_message: bool = False,
        parsed: RequestOptions | None = None,
        **settings: Any,
    ) -> list[Completion]:
        """Each prompt's completions, in order. `seed` is for all prompts together, or a list with one for each.

        What other requests finish meanwhile is kept for `results`.
        """
        if isinstance(prompts, str | Mapping):
            raise UsageError("Give the sampler a list of prompts, even for one.")
        options = parsed or parse(RequestOptions, settings)
        given = list(prompts)
        seeds: Sequence[int | None] = [None] * len(given)
        if seed is not None:
            seeds = seed if isinstance(seed, Sequence) else [seed_from(_seed(seed), at) for at in range(len(given))]
        if len(seeds) != len(given):
            counts = f"{counted(len(seeds), 'seed')} for {counted(len(given), 'prompt')}"
            raise UsageError(f"The call has {counts}. Give one seed, or one for each prompt.")
        requests = [
            self._request(each, f"Prompt {at + 1}", options, seeds[at], continue_final_message)
            for at, each in enumerate(given)
        ]
        found: list[Completion] = []
        self._awaited |= {each.number: found for each in requests}
        self._arrived += requests
        try:
            with self._policy.held():
                while len(found) < len(requests) * options.num_generations:
                    self._advance()
        except BaseException:  # nobody could ask for them any more
            with self._decoding:
                for request in requests:
                    self.cancel(request.number)
                self._take_in()
            raise
        finally:
            for request in requests:
                del self._awaited[request.number]
        return sorted(found, key=lambda each: (each.request, each.index))

    def release_memory(self) -> None:
        with self._decoding, self._lock:  # a thread that holds either may still be making the queue
            self._queue.release()

    def _request(self, given: Any, place: str, options: RequestOptions, seed: int | None, is_begun: bool) -> Request:
        policy, encoder = self._policy, self._policy.encoder
        with self._lock:
            if is_begun:
                policy.pretrained.require("continue_final_message", "causal")
            prompt = (begun_prompt_of if is_begun else prompt_of)(given, place, encoder, LOCAL_FILES)
            check_vocabulary(max(options.stop_token_ids, default=0), policy.pretrained.vocabulary, "--stop-token-ids")
            ends = set() if options.ignore_eos else self._own_ends | policy.stops
            number = next(self._numbers)
            request = Request(
                number=number,
                prompt=prompt.tokens.tolist(),
                prefix_keys=self._prefix_keys(prompt),
                options=options,
                seed=seed_from(policy.options.seed, "request", number) if seed is None else _seed(seed),
                limit=min(len(prompt.tokens) + options.max_new_tokens, encoder.limit_after(len(prompt.tokens))),
                stop_tokens=frozenset((*options.stop_token_ids, *(end for end in ends if isinstance(end, int)))),
                end_texts=tuple(end for end in ends if isinstance(end, str)),
                decode=policy.pretrained.tokenizer.backend_tokenizer.decode,
                parser=encoder.reply_parser(has_tools=bool(prompt.tools)),
                tools=prompt.tools,
                begun=prompt.begun,
                images=prompt.images,
            )
            self._queue.check(request)
        return request

    def _prefix_keys(self, prompt: Prompt) -> NDArray[np.integer]:
        if not prompt.images:
            return prompt.tokens
        if prompt.images[-1].stop == len(prompt.tokens):  # decoding takes the last token again, as text
            raise UsageError(f"{prompt.place} ends inside an image. Put some text after it.")
        with suppress(torch.OutOfMemoryError):  # the prefill then tries again, with a smaller KV cache
            self._policy.model.load_vision_tower()
        return prompt.sequence(prompt.tokens, np.zeros(len(prompt.tokens))).prefix_keys

    @cached_property
    def _own_ends(self) -> set[int | str]:
        return {*self._policy.pretrained.end_tokens, *stops_of(self._policy.encoder)}

    @cached_property
    def _queue(self) -> Scheduler | FallbackScheduler:
        policy = self._policy
        cancelled = self._cancelled  # the closures must not keep the sampler alive
        model: Any = policy.model

        def is_cancelled(state: SequenceState) -> bool:
            return state.request.number in cancelled

        if policy.pretrained.kind == "seq2seq":
            return Seq2SeqScheduler(model, self._options, is_cancelled, policy.pretrained.forced_first_token)
        if not model.capabilities.paged_decoding:
            return FallbackScheduler(model, self._options, is_cancelled)
        queue = Scheduler(
            model, self._options, lambda: policy.memory_config.micro_batch_tokens, policy.options.cuda_graphs
        )
        policy.hooks.add(self)
        return queue

    def _advance(self) -> bool:
        """Decodes for a while, unless another thread does. Returns whether there may be more work."""
        if not self._decoding.acquire(timeout=0.005):
            return True
        try:
            before = len(self._finished)
            self._take_in()
            if (is_busy := any(self._queue)) and len(self._finished) == before:  # the cancelled come back at once
                self._decode()
            return is_busy
        finally:
            self._decoding.release()

    def _decode(self) -> None:
        queue, active = self._queue, None
        queue.keeps_prefixes = bool(self._open_caching_blocks)
        try:
            active = queue.advance()
        except BaseException:
            queue.release()
            raise
        finally:
            self._hand_over(list(queue) if active is None else active)

    def _take_in(self) -> None:
        with self._lock:
            has_images = False
            while self._arrived:
                request = self._arrived.popleft()
                has_images |= bool(request.images)
                self._queue.waiting += (
                    SequenceState(request, index) for index in range(request.options.num_generations)
                )
            if has_images:
                vision = self._policy.model.require_vision()
                images = (image for each in self._queue.waiting for image in each.request.images)
                decode_ahead(image for image in images if not vision.has_features(image))
            if self._cancelled:
                ended = [each for each in self._queue if each.request.number in self._cancelled]
                for state in ended:
                    state.finish_reason = "cancelled"
                self._cancelled.clear()
                self._hand_over(ended)

    def _hand_over(self, states: list[SequenceState]) -> None:
        for state in states:
            if state.finish_reason:
                self._awaited.get(state.request.number, self._finished).append(state.completion())
                self._queue.remove(state)
        self._release_if_idle()

    def _release_if_idle(self) -> None:
        if not self._open_caching_blocks and not any(self._queue):
            self._queue.release()


def _seed(seed: int) -> int:
    return parse(SeedOptions, {"seed": seed}).seed
