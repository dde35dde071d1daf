"""Prefills from cached tokens, and the states that CUDA graphs leave for them, in bf16."""

import pytest
import torch

from packtrain import Engine, Sampler
from packtrain.engine.adapter_switch import AdapterSwitch
from tests.gpu.test_sampler import GEMMA_4, QWEN_3_5, saved
from tests.support import oracle, tiny
from tests.support.generation import in_bursts, lengths_in, note_prefills, prompts_of, trainers_logprobs

pytestmark = pytest.mark.gpu

MICRO_BATCH = 128
STOPS = {"stop_token_ids": [*range(10, 18)], "ignore_eos": True}


@torch.no_grad()
def by_transformers(folder, device, dtype, turns):
    hf_model, found = oracle.load(folder).to(device, dtype), []
    for prompt, completion in turns:
        tokens = torch.tensor([prompt + completion.token_ids], device=device)
        logprobs = hf_model(tokens).logits[0, len(prompt) - 1 : -1].double().log_softmax(1)
        found.append(logprobs.gather(1, tokens[0, len(prompt) :, None]).flatten().cpu())
    return torch.cat(found)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3", {}),
        ("gemma2", {"sliding_window": 40, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}),
        ("gpt_oss", {"num_hidden_layers": 2, "num_local_experts": 2, "num_experts_per_tok": 2}),  # so no choice flips
        ("lfm2", {}),
        ("qwen3_5_text", QWEN_3_5),
        ("gemma4_text", GEMMA_4),
    ],
)
def test_later_turns_are_as_accurate_as_eager_bf16_and_prefill_only_what_is_new(
    tmp_path, monkeypatch, family, overrides
):
    """Turns end within a burst, at a stop token or at their limit. The cache grows, and one prefill has two chunks."""
    engine = Engine(folder := saved(tmp_path, family, **overrides), dtype="bfloat16", micro_batch_tokens=MICRO_BATCH)
    sampler, prompts, turns = in_bursts(Sampler(engine), 8), prompts_of([1, 16, 17, 90, 5, 33]), []
    passes, lengths = note_prefills(monkeypatch), [1, 70, 15, 3, 150, 31]
    with sampler.caching():
        for turn in range(3):
            passes.clear()
            for seed, prompt in enumerate(prompts):
                sampler.add(prompt, max_new_tokens=17 + seed, seed=10 * turn + seed, **STOPS)
            found = sorted(sampler.results(), key=lambda each: each.request)
            if turn:
                assert sum(lengths_in(passes)) == sum(lengths) + len(lengths) + 1  # a chunk takes one token again
                turns += zip(prompts, found, strict=True)
            added = prompts_of(lengths, seed=1 + turn)
            prompts = [old + each.token_ids + new for old, each, new in zip(prompts, found, added, strict=True)]
    assert {each.finish_reason for _, each in turns} == {"stop", "length"}
    ours = torch.tensor([value for _, each in turns for value in each.logprobs])
    exact, eager = (by_transformers(folder, engine.device, dtype, turns) for dtype in (torch.float32, torch.bfloat16))
    assert oracle.error(ours, exact) <= 2 * oracle.error(eager, exact)


def test_neither_a_prefix_nor_a_graph_outlives_the_adapters_switch(tmp_path):
    def sampled():
        found = sampler.generate(prompts, max_new_tokens=12, ignore_eos=True, seed=0)
        return found, [each.logprobs for each in found]

    engine = Engine(saved(tmp_path, "qwen3"), dtype="bfloat16", lora_r=8, learning_rate=0.02)
    sampler, prompts = Sampler(engine), prompts_of([40, 70])
    engine.forward_backward(tiny.documents([100, 90]))
    engine.step()
    with sampler.caching():
        _, adapted = sampled()
        with AdapterSwitch(engine).off():
            found, logprobs = sampled()
            error = oracle.error(logprobs, torch.tensor(trainers_logprobs(engine, prompts, found, 1)))
        assert 4 * error < oracle.error(logprobs, torch.tensor(trainers_logprobs(engine, prompts, found, 1)))
        assert sampled()[1] == adapted
