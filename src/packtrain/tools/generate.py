"""The `generate` command: completions for a file of prompts, in order, while the sampler's batch is kept full."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from packtrain.config.commands import GenerateOptions
from packtrain.config.engine import EngineOptions
from packtrain.config.parsing import narrowed
from packtrain.data.arrays import packed
from packtrain.data.prompts import Prompt, prompt_of, read_prompts
from packtrain.data.sources import image_access, open_sources
from packtrain.data.tokenize.encoding import Encoder
from packtrain.engine.policy import Policy
from packtrain.engine.shared_weights.attached import attach
from packtrain.errors import UsageError, quoted
from packtrain.inference.sampler import Sampler
from packtrain.inference.sequence import Completion, seed_from
from packtrain.wording import counted

logger = logging.getLogger(__name__)

Line = dict[str, Any]


@dataclass
class _Row:
    number: int
    prompt: Prompt
    completions: list[Completion] = field(default_factory=list)


def generate(options: GenerateOptions) -> Iterator[list[Line]]:
    """Yields the output lines, a few at a time."""
    sources = [] if options.data is None else open_sources(options, prompts=True)[0]
    engine_options = narrowed(options, EngineOptions)
    with ExitStack() as stack:
        if options.attach is None:
            policy = Policy(options.model, engine_options)
        else:
            policy = stack.enter_context(
                attach(options.attach, hold_seconds=options.hold_seconds, parsed=engine_options)
            )
            logger.info("Sampling from the weights after %s updates.", stack.enter_context(policy.held()))
        policy.pretrained.require("generate", "causal", "seq2seq")
        if options.base64:
            policy.pretrained.require("--base64", "causal")
        given = [_given_prompt(each, options, policy.encoder) for each in options.prompt]
        prompts = chain(given, *(read_prompts(each, policy.encoder, options) for each in sources))
        started = time.perf_counter()
        tokens = 0
        for rows in _finished(Sampler(policy, parsed=options), prompts, options):
            tokens += sum(len(each.token_ids) for row in rows for each in row.completions)
            with policy.held():  # whose end fails if a trainer has changed the weights meanwhile
                lines = _lines(rows, options, policy.encoder)
            yield lines
    logger.info("Generated %s in %.1f s, loading included.", counted(tokens, "token"), time.perf_counter() - started)


def _given_prompt(text: str, options: GenerateOptions, encoder: Encoder) -> Prompt:
    value = {"prompt": text, "images": options.image} if options.image else text
    return prompt_of(value, f"--prompt {quoted(text)}", encoder, image_access(options))


def _finished(sampler: Sampler, prompts: Iterator[Prompt], options: GenerateOptions) -> Iterator[list[_Row]]:
    """Yields the rows in order, as they are finished. Twice a batch of sequences is kept queued."""
    size = options.num_generations
    numbered = enumerate(prompts, 1)
    results = sampler.results()
    unwritten: deque[_Row] = deque()
    asked: dict[int, _Row] = {}  # those that still lack a completion
    failure: UsageError | None = None
    while True:
        try:
            while not failure and len(asked) * size < 2 * options.max_sequences and (entry := next(numbered, None)):
                row = _Row(*entry)
                if options.base64 and row.prompt.images:
                    raise UsageError(
                        f"{row.prompt.place} has an image, and --base64 rows hold only tokens. Leave that out."
                    )
                if not row.prompt.dropped:
                    asked[sampler.add(row.prompt, seed=seed_from(options.seed, row.number), parsed=options)] = row
                unwritten.append(row)
        except UsageError as error:  # the rows before a bad one are finished first
            failure = error
        if asked:
            completion = next(results)
            asked[completion.request].completions.append(completion)
            if len(asked[completion.request].completions) == size:
                del asked[completion.request]
        elif not unwritten:
            break
        ready = []
        while unwritten and (unwritten[0].prompt.dropped or len(unwritten[0].completions) == size):
            ready.append(unwritten.popleft())
        if ready:
            yield ready
    if failure:
        raise failure


def _lines(rows: list[_Row], options: GenerateOptions, encoder: Encoder) -> list[Line]:
    pairs = [(row, each) for row in rows for each in sorted(row.completions, key=lambda each: each.index)]
    columns: dict[str, list[Any]] = {"token_ids": [each.token_ids for _, each in pairs]}
    if options.logprobs:
        columns["logprobs"] = [each.logprobs for _, each in pairs]
    if options.base64:
        whole = columns["input_ids"] = [np.concatenate([row.prompt.tokens, each.token_ids]) for row, each in pairs]
        starts = (len(row.prompt.tokens) for row, _ in pairs)
        columns["completion_mask"] = [np.arange(len(ids)) >= start for ids, start in zip(whole, starts, strict=True)]
        bounds = [int(ids.max()) + 1 for ids in whole]
        columns["vocabulary_hash"] = [[encoder.vocabulary_hash.below(bound)] for bound in bounds]
        columns["vocabulary_bound"] = [[bound] for bound in bounds]
        kinds = {"logprobs": "float32", "completion_mask": "uint8"}
        columns = {key: packed([*map(np.asarray, some)], kinds.get(key, "uint32")) for key, some in columns.items()}
    lines: list[Line] = [
        {
            "row": row.number,
            "text": each.text,
            "content": each.content,
            "reasoning_content": each.reasoning_content,
            "tool_calls": each.tool_calls,
            **{key: some[at] for key, some in columns.items()},
            "finish_reason": each.finish_reason,
            **({"cut": True} if row.prompt.cut else {}),
        }
        for at, (row, each) in enumerate(pairs)
    ]
    lines += ({"row": row.number, "dropped": row.prompt.dropped} for row in rows if row.prompt.dropped)
    return sorted(lines, key=lambda line: line["row"])
