"""What a sampler's results are compared with."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from packtrain import Example
from tests.support import tiny


def prompts_of(lengths, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(4, tiny.VOCABULARY, length).tolist() for length in lengths]


@torch.no_grad()
def greedy(folder, prompt, count, *, cached=True):
    """transformers' tokens for the prompt alone, and their log-probabilities."""
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    stock.generation_config.eos_token_id, ids = None, torch.tensor([prompt])
    options = {"do_sample": False, "use_cache": cached, "output_logits": True, "return_dict_in_generate": True}
    result = stock.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
    return result.sequences[0, len(prompt) :].tolist(), torch.cat(result.logits).double().log_softmax(1).amax(
        1
    ).tolist()


def trainers_logprobs(engine, prompts, completions, temperature):
    pairs = zip(prompts, (each.token_ids for each in completions), strict=True)
    examples = [Example.of((prompt + new, [0] * len(prompt) + [1] * len(new))) for prompt, new in pairs]
    return [each.tolist() for each in engine.logprobs(examples, temperature=temperature)]
