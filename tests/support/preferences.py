"""Preference data as plain text, and the first step of a run on it."""

import numpy as np
import torch

import packtrain
from packtrain import Engine
from tests.support import oracle, tiny


def pairs(count, seed=0):
    generator = np.random.default_rng(seed)

    def words(most):
        return " ".join(generator.choice(tiny.WORDS, generator.integers(1, most)))

    return [{"prompt": words(30), "chosen": f" red {words(9)}", "rejected": f" a {words(20)}"} for _ in range(count)]


def labelled(count, seed=0):
    rows = enumerate(pairs(count, seed))
    return [{"prompt": row["prompt"], "completion": row["rejected"], "label": at % 3 > 0} for at, row in rows]


def tokenised(prompt, answer):
    """The tokens, and how many of them are the answer with its end."""
    prompt, answer = (tiny.tokenizer().encode(text) for text in (prompt, answer))
    return [*prompt, *answer, 0], len(answer) + 1


def side(model, rows, column):
    """Through plain transformers, a sequence at a time: the summed log-probabilities in fp64, and the lengths."""
    sequences = [tokenised(row["prompt"], row[column]) for row in rows]
    sums = [oracle.token_logprobs(model, tokens)[-length:].double().sum() for tokens, length in sequences]
    return torch.stack(sums), torch.tensor([length for _, length in sequences])


def first_step(monkeypatch, model, rows, folder, method="dpo", **options):
    """The metrics and the gradients of one step over all the rows."""
    gradients, step = {}, Engine.step

    def recording(engine, rate, **others):
        gradients.update({each.name: each.view(engine.gradients.flat) / len(rows) for each in engine.gradients.slices})
        return step(engine, rate, **others)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", recording)
        options = {"max_steps": 1, "batch_size": len(rows), "dtype": "float32", "learning_rate": 0} | options
        return getattr(packtrain, method)(model, rows, folder, **options), gradients


def nudged(source, folder):
    """A model near enough to be a reference."""
    model, generator = oracle.load(source), torch.Generator().manual_seed(5)
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder
