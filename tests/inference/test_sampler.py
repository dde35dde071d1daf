import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from packtrain import Engine, Example, Sampler, UsageError
from packtrain.errors import TrainingError
from packtrain.inference import cache_sizing
from packtrain.inference.model_runner import ModelRunner
from tests.support import tiny
from tests.support.generation import (
    cache_of,
    greedy,
    in_bursts,
    lengths_in,
    note_prefills,
    page_bytes,
    prompts_of,
    trainers_logprobs,
)
from tests.support.statistics import assert_drawn_from

ORIGINAL = {"original_max_position_embeddings": 24, "rope_theta": 10_000.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1.1, 1.2, 1.3], "long_factor": [1, 2, 4, 8], **ORIGINAL}
MODELS = {
    "llama": ("llama", {"attention_bias": True}),
    "mistral": ("mistral", {"sliding_window": 7}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "gemma2": ("gemma2", {"sliding_window": 9, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0}),
    "gemma3": ("gemma3_text", {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}),
    "phi3": ("phi3", {}),
    "phi4-mini": ("phi3", {"partial_rotary_factor": 0.75}),
    "lfm2": ("lfm2", {"num_hidden_layers": 3}),
    "qwen3.5": ("qwen3_5_text", {"num_hidden_layers": 3}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}),
    "multimodal gemma3": ("gemma3", {"sliding_window": 5}),
    "gemma4 E": ("gemma4_text", {"tie_word_embeddings": False}),
    "gemma4 dense": ("gemma4_text", tiny.GEMMA_4_DENSE),
    "multimodal gemma4": ("gemma4", {}),
    "qwen3 moe": ("qwen3_moe", {"output_router_logits": True}),
    "qwen3.5 moe": ("qwen3_5_moe_text", {}),
    "mixtral": ("mixtral", {}),
    "glm4 moe": ("glm4_moe", {}),
    "gpt-oss": ("gpt_oss", {}),
    "gemma4 with experts": ("gemma4_text", tiny.GEMMA_4_EXPERTS),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "granite": ("granite", {"logits_scaling": 2.0, "residual_multiplier": 0.5, "embedding_multiplier": 3.0}),
    "longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 24}),
    "dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 24}),
    "gpt2": ("gpt2", {}),
    "rwkv": ("rwkv", {"attention_hidden_size": 48, "context_length": 512}),
    "mamba": ("mamba", {"state_size": 4}),
}
FP32 = {"dtype": "float32", "max_length": 128}
FREE = {"ignore_eos": True, "max_new_tokens": 12}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"), "qwen3")


@pytest.fixture(scope="module")
def engine(folder):
    return Engine(folder, **FP32)


@pytest.fixture
def prefilled(monkeypatch):
    return note_prefills(monkeypatch)


@pytest.mark.parametrize("name", MODELS)
def test_greedy_tokens_are_transformers_whatever_is_in_the_batch(tmp_path, name):
    family, overrides = MODELS[name]
    folder, prompts = tiny.save_model(tmp_path, family, **overrides), prompts_of([1, 16, 17, 33, 5, 5])
    sampler = in_bursts(Sampler(folder, max_sequences=4, **FP32), 4)
    sampler.add(prompts[3], temperature=1.5, top_k=9, num_generations=2, max_new_tokens=9)
    found = sampler.generate(prompts, temperature=0, max_new_tokens=20, ignore_eos=True)
    for prompt, completion in zip(prompts, found, strict=True):
        tokens, logprobs = greedy(folder, prompt, 20, cached=name not in ("longrope", "dynamic"))
        assert completion.token_ids == tokens
        assert completion.logprobs == pytest.approx(logprobs, abs=1e-4)
    assert [each.index for each in sorted(sampler.results(), key=lambda each: each.index)] == [0, 1]


@pytest.mark.parametrize("temperature", [0.05, 0.6, 1, 2.5])
@pytest.mark.parametrize(
    ("name", "lora_r"), [("qwen3", None), ("gemma2", 4), ("gemma4 E", 4), ("granite", None), ("gpt2", 4)]
)
def test_the_sampler_scores_as_the_trainer_does_after_a_step(tmp_path, name, lora_r, temperature):
    family, overrides = MODELS[name]
    lora = {"lora_r": lora_r, "lora_dropout": 0.3} if lora_r else {}
    engine = Engine(tiny.save_model(tmp_path, family, **overrides), learning_rate=0.02, **lora, **FP32)
    sampler, prompts = Sampler(engine), prompts_of([20, 3])
    before = sampler.generate(prompts, temperature=temperature, top_p=0.9, seed=1, **FREE)
    engine.forward_backward(tiny.documents([30, 9]))
    engine.step()
    after = sampler.generate(prompts, temperature=temperature, top_p=0.9, seed=1, **FREE)
    assert after[0].logprobs != pytest.approx(before[0].logprobs, abs=1e-3)
    for completion, theirs in zip(after, trainers_logprobs(engine, prompts, after, temperature), strict=True):
        assert completion.logprobs == pytest.approx(theirs, abs=1e-4)


def test_pairs_of_tokens_have_the_models_probabilities(folder, engine):
    (prompt,), hf_model = prompts_of([6]), AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        logits = hf_model(torch.tensor([[*prompt, token] for token in range(tiny.VOCABULARY)])).logits.double() / 0.5
    exact = logits[0, -2].softmax(0)[:, None] * logits[:, -1].softmax(1)
    found = Sampler(engine).generate([prompt], temperature=0.5, num_generations=8000, max_new_tokens=2, ignore_eos=True)
    pairs = torch.tensor([each.token_ids for each in found])
    assert_drawn_from(pairs[:, 0] * tiny.VOCABULARY + pairs[:, 1], exact.flatten())
    assert found[0].entropies[0] == pytest.approx(torch.special.entr(exact.sum(1)).sum().item(), abs=1e-4)


def test_a_prompt_is_prefilled_once_for_all_its_completions(engine, prefilled):
    found = Sampler(engine, max_sequences=3).generate(prompts_of([40, 16]), num_generations=7, **FREE)
    assert lengths_in(prefilled) == [40, 16]
    assert len({tuple(each.token_ids) for each in found}) == 14


@pytest.mark.slow
@settings(max_examples=25, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 50), st.integers(1, 40), st.integers(1, 4)), min_size=1, max_size=5),
    st.integers(0, 8),
    st.integers(1, 9),
    st.sampled_from([1, 3, 8]),
    st.sets(st.integers(0, 30), max_size=3),
)
def test_no_cache_is_too_small_to_give_the_same_completions(engine, requests, spare, places, burst, releases):
    def run(sampler, is_disturbed):
        for number, (length, new, count) in enumerate(requests):
            sampler.add(prompts_of([length])[0], seed=number, max_new_tokens=new, num_generations=count)
        for turn in range(31 * is_disturbed):
            sampler._advance()
            if cache := cache_of(sampler):
                held = [*sampler._queue._running.values(), *sampler._queue._memory.prefixes.held.values()]
                (group,) = cache._groups
                used = {page for each in held for page in each.tables[0]}
                assert len(group.free) + len(used) == cache.size.pages[None] <= pages
            if turn in releases:
                engine.release_memory()
        return sorted((each.request, each.index, each.token_ids) for each in sampler.results())

    pages = max(-(-(length + new - 1) // 16) for length, new, _ in requests) + spare
    tight = Sampler(engine, max_sequences=places, kv_cache_mib=(pages + 0.5) * page_bytes(engine.model) / 2**20)
    expected = run(Sampler(engine), False)
    assert len(expected) == sum(count for _, _, count in requests)
    assert run(in_bursts(tight, burst), True) == expected


def test_a_full_cache_has_sequences_computed_again(engine, prefilled):
    sampler = Sampler(engine, kv_cache_mib=7.5 * page_bytes(engine.model) / 2**20)
    found = sampler.generate(prompts_of([9, 9, 9]), max_new_tokens=70, ignore_eos=True)
    assert [len(each.token_ids) for each in found] == [70] * 3
    assert max(lengths_in(prefilled)) > 9


def test_requests_come_and_go_while_others_decode(engine):
    sampler, (prompt,) = Sampler(engine), prompts_of([10])
    long, doomed = (sampler.add(prompt, seed=3, max_new_tokens=60, ignore_eos=True) for _ in range(2))
    short, order = sampler.add(prompt, max_new_tokens=4, ignore_eos=True), {}
    for completion in sampler.results():
        order[completion.request] = completion
        if completion.request == short:
            sampler.cancel(doomed)
            sampler.cancel(short)
            late = sampler.add(prompts_of([90])[0], **FREE)
    assert list(order) == [short, doomed, late, long]
    assert [each.finish_reason for each in order.values()] == ["length", "cancelled", "length", "length"]
    assert order[doomed].token_ids == order[long].token_ids[:4]
    assert (
        order[long].token_ids == sampler.generate([prompt], seed=[3], max_new_tokens=60, ignore_eos=True)[0].token_ids
    )


def test_steps_give_what_has_finished_and_caching_outlives_an_empty_queue(engine):
    sampler, (prompt,) = Sampler(engine), prompts_of([10])
    with sampler.caching():
        assert sampler.step() == []
        for count in (1, 3):
            sampler.add(prompt, max_new_tokens=count, ignore_eos=True)
        assert [[each.request for each in sampler.step()] for _ in range(4)] == [[0], [], [1], []]
        assert cache_of(sampler) is not None
    assert cache_of(sampler) is None


def test_other_threads_may_add(engine):
    sampler = Sampler(engine)
    threads = [threading.Thread(target=lambda: [sampler.add("the boat", **FREE) for _ in range(10)]) for _ in range(3)]
    found = []
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        found += sampler.results()
    assert sorted(each.request for each in [*found, *sampler.results()]) == list(range(30))


def test_threads_that_generate_share_the_batch(engine):
    def tokens(length):
        return [each.token_ids for each in sampler.generate(prompts_of([length] * 3), temperature=0, **FREE)]

    sampler = Sampler(engine)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tokens, range(5, 17))) == list(map(tokens, range(5, 17)))


def test_training_takes_the_cache_and_loses_no_request(folder):
    engine, (prompt,) = Engine(folder, learning_rate=0.02, **FP32), prompts_of([10])
    sampler = Sampler(engine)
    sampler.add(prompt, max_new_tokens=3, ignore_eos=True)
    sampler.add(prompt, **FREE)
    next(results := sampler.results())
    assert cache_of(sampler) is not None
    engine.forward_backward(tiny.documents([30]))
    assert cache_of(sampler) is None
    engine.step()
    (completion,) = results
    assert completion.logprobs[3:] == pytest.approx(
        trainers_logprobs(engine, [prompt], [completion], 1)[0][3:], abs=1e-4
    )
    assert cache_of(sampler) is None


def test_keys_from_between_a_gradient_and_its_update_are_computed_again(folder):
    engine, (prompt,) = Engine(folder, learning_rate=0.02, **FP32), prompts_of([10])
    sampler = Sampler(engine)
    engine.forward_backward(tiny.documents([30]))
    sampler.add(prompt, max_new_tokens=3, ignore_eos=True)
    sampler.add(prompt, **FREE)
    next(results := sampler.results())
    engine.step()
    (completion,) = results
    (expected,) = trainers_logprobs(engine, [prompt], [completion], 1)
    assert completion.logprobs[3:] == pytest.approx(expected[3:], abs=1e-4)


@pytest.mark.parametrize("burst", [1, 8])
def test_stops(engine, burst):
    sampler, prompts, decode = in_bursts(Sampler(engine), burst), prompts_of([5]), engine.pretrained.tokenizer.decode
    (free,) = sampler.generate(prompts, seed=1, max_new_tokens=100, ignore_eos=True)
    tokens = free.token_ids
    (stopped,) = sampler.generate(prompts, seed=1, stop_token_ids=[tokens[10]], ignore_eos=True)
    end = tokens.index(tokens[10])
    assert (stopped.token_ids, stopped.finish_reason) == (tokens[: end + 1], "stop")
    assert stopped.text == decode(tokens[:end], skip_special_tokens=True)

    at = next(at for at in range(9, 90) if all(decode(each).isascii() for each in tokens[at : at + 2]))
    text = decode(tokens[at])[-1] + decode(tokens[at + 1])[0]
    (stopped,) = sampler.generate(prompts, seed=1, stop=["never written", text], ignore_eos=True)
    end = next(end for end in range(100) if text in decode(tokens[:end]))
    assert (stopped.token_ids, stopped.finish_reason) == (tokens[:end], "stop")
    assert stopped.text.endswith(text)

    ended = sampler.generate(prompts, num_generations=60, temperature=9)
    assert {each.token_ids[-1] for each in ended if each.finish_reason == "stop"} == {0, 2}  # a text's and a turn's
    assert {len(each.token_ids) for each in ended if each.finish_reason == "length"} == {128 - 5}


def test_a_seed_belongs_to_its_request(engine):
    def tokens(sampler, **settings):
        return [each.token_ids for each in sampler.generate(prompts_of([4, 4])[:1] * 2, **settings, **FREE)]

    sampler = Sampler(engine)
    unseeded = tokens(sampler)
    assert unseeded[0] != unseeded[1]
    assert tokens(sampler) != unseeded == tokens(Sampler(engine))
    assert tokens(sampler, seed=[5, 6]) == tokens(sampler, seed=[6, 5])[::-1]


def test_a_failure_loses_only_the_requests_of_its_own_call(engine, monkeypatch):
    sampler, (prompt,), decode, calls = Sampler(engine), prompts_of([7]), ModelRunner.decode, iter(range(999))

    def failing(*arguments):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return decode(*arguments)

    monkeypatch.setattr(ModelRunner, "decode", failing)
    sampler.add(prompt, seed=2, **FREE)
    with pytest.raises(KeyboardInterrupt):
        sampler.generate([prompt], **FREE)
    assert [each.token_ids for each in sampler.results()] == [sampler.generate([prompt], seed=[2], **FREE)[0].token_ids]


def test_a_cache_that_does_not_fit_is_halved(engine, monkeypatch):
    class Small(cache_sizing.KVCache):
        def __init__(self, model, size):
            if size.pages[None] > 5:
                raise torch.OutOfMemoryError
            super().__init__(model, size)

    expected = Sampler(engine).generate(prompts_of([20] * 6), **FREE)
    monkeypatch.setattr(cache_sizing, "KVCache", Small)
    found = Sampler(engine).generate(prompts_of([20] * 6), **FREE)
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]


def test_broken_weights_are_named(folder):
    engine = Engine(folder, **FP32)
    engine.model.final.norm.weight.data[0] = np.nan
    with pytest.raises(TrainingError, match="not finite"):
        Sampler(engine).generate(["the boat"])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda engine: Sampler(engine, dtype="float32"), "Give dtype to the engine"),
        (lambda engine: Sampler(engine, max_sequence=3), "Did you mean --max-sequences"),
        (lambda engine: Sampler(engine).generate("the boat"), "a list of prompts"),
        (lambda engine: Sampler(engine).generate(["a", [1] * 128]), "Prompt 2.*--max-length"),
        (lambda engine: Sampler(engine).generate(["a"], seed=[1, 2]), r"2 seeds for 1 prompt\."),
        (lambda engine: Sampler(engine).add("a", seed=-1), "--seed cannot be"),
        (lambda engine: Sampler(engine).add("a", top_p=0), "--top-p cannot be"),
        (lambda engine: Sampler(engine).add("a", stop_token_ids=[331]), "outside the model's vocabulary"),
        (lambda engine: Sampler(engine, kv_cache_mib=0.01).add("a"), "Raise --kv-cache-mib"),
        (lambda engine: engine.logprobs([Example.of(([1, 2], [1, 1]))], temperature=0), "above 0"),
    ],
)
def test_mistakes(engine, mistake, message):
    with pytest.raises(UsageError, match=message):
        mistake(engine)
