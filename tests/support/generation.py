"""What a sampler's results are compared with."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from packtrain import Example
from packtrain.inference.model_runner import ModelRunner
from packtrain.models.cache_layout import CacheLayout
from tests.support import tiny


def layout_of(model):
    return CacheLayout.of(model.sublayers, model.head.weight.element_size())


def page_bytes(model):
    """Of one page in each group."""
    return sum(layout_of(model).page_bytes.values())


def in_bursts(sampler, steps):
    """As on a GPU."""
    sampler._queue._burst = steps
    return sampler


def cache_of(sampler):
    return sampler._queue._memory and sampler._queue._memory.cache


def note_prefills(monkeypatch):
    """A list that gets each prefill's positions: a range for each of its sequences."""
    passes, prefill = [], ModelRunner.prefill

    def noted(self, cache, chunks):
        passes.append([each.positions for each in chunks])
        prefill(self, cache, chunks)

    monkeypatch.setattr(ModelRunner, "prefill", noted)
    return passes


def lengths_in(passes):
    return [len(each) for some in passes for each in some]


def prompts_of(lengths, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(4, tiny.VOCABULARY, length).tolist() for length in lengths]


@torch.no_grad()
def greedy(folder, prompt, count, *, cached=True):
    """transformers' tokens for the prompt alone, and their log-probabilities."""
    hf_model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    hf_model.generation_config.eos_token_id, ids = None, torch.tensor([prompt])
    options = {"do_sample": False, "use_cache": cached, "output_logits": True, "return_dict_in_generate": True}
    result = hf_model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
    return result.sequences[0, len(prompt) :].tolist(), torch.cat(result.logits).double().log_softmax(1).amax(
        1
    ).tolist()


def trainers_logprobs(engine, prompts, completions, temperature):
    pairs = zip(prompts, (each.token_ids for each in completions), strict=True)
    examples = [Example.of((prompt + new, [0] * len(prompt) + [1] * len(new))) for prompt, new in pairs]
    return [each.tolist() for each in engine.logprobs(examples, temperature=temperature)]
