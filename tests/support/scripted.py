"""A stand-in for the sampler that says what a test has written, since a random model calls no tool."""

import json
from typing import NamedTuple

import numpy as np

from packtrain import Engine, Sampler
from packtrain.engine.optimizer import AdamW
from packtrain.inference.sequence import SequenceState, seed_from
from tests.support import tiny
from tests.support.templates import tokenizer_for


class Said(NamedTuple):
    context: list[int]
    tokens: list[int]
    logprobs: list[float]


def scripted(monkeypatch, script, logprobs=lambda context, tokens: [-1.0] * len(tokens)):
    """`script(context as text, random generator)` gives a turn, with its stop. Returns the list of all that is said.

    A NUL in the turn parts two tokens, so that they are not what the tokenizer would make of the text.
    """
    said = []

    class Scripted(Sampler):
        def step(self):
            request = self._arrived.popleft()
            return [self._completion(request, index) for index in range(request.options.num_generations)]

        def _completion(self, request, index):
            encoder, generator = self._policy.encoder, np.random.default_rng(seed_from(request.seed, index))
            tokens = ids_of(encoder.tokenizer, script(encoder.spelling(request.prompt), generator))
            state = SequenceState(request, index)
            state.extend(tokens, logprobs(request.prompt, tokens), [0.0] * len(tokens))
            said.append(Said(request.prompt, state.tokens, state.logprobs))
            return state.completion()

    monkeypatch.setattr("packtrain.methods.episodes.runner.Sampler", Scripted)
    return said


def ids_of(tokenizer, text):
    return [token for piece in text.split("\0") for token in tokenizer.encode(piece, add_special_tokens=False)]


def chatml_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def save_model(folder, template="qwen2_5", family="llama", **settings):
    """A tiny model with a real chat template."""
    tiny.model(family, vocab_size=383, max_position_embeddings=4096, **settings).save_pretrained(folder)
    tokenizer_for(template).save_pretrained(folder)
    return folder


def noting_gradients(monkeypatch):
    """Returns the list that gets each step's gradient, as the optimizer is given it."""
    gradients, engines, prepare, step = [], [], Engine.prepare, AdamW.step

    def noting(self, rate, scale):
        sums = engines[-1].gradients
        gradients.append({each.name: each.view(sums.flat) * scale for each in sums.slices})
        step(self, rate, scale)

    monkeypatch.setattr(Engine, "prepare", lambda self: (engines.append(self), prepare(self)))
    monkeypatch.setattr(AdamW, "step", noting)
    return gradients


def episodes_of(run):
    return [json.loads(line) for line in (run / "completions.jsonl").read_text().splitlines()]
