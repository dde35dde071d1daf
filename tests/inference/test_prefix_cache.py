"""Prompts that start from cached tokens, prefills in chunks, and running out of memory."""

import logging
import random
from functools import cache
from os.path import commonprefix
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from packtrain import Engine, Sampler
from packtrain.engine.adapter_switch import AdapterSwitch
from packtrain.inference.model_runner import ModelRunner
from packtrain.inference.prefix_cache import Prefix, PrefixIndex
from packtrain.models.decoder import Decoder
from packtrain.ops.attention.paged import PAGE
from tests.inference.test_kv_cache import bytes_of, check_books, tight
from tests.inference.test_sampler import MODELS
from tests.support import oracle, tiny
from tests.support.generation import (
    cache_of,
    in_bursts,
    lengths_in,
    note_prefills,
    prompts_of,
    trainers_logprobs,
)

NATIVE = [name for name in MODELS if name not in ("gpt2", "rwkv", "mamba")]
KINDS = ["qwen3", "gemma3", "mistral", "lfm2"]  # pages, pages and a window, a window, pages and states
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: tiny.save_model(tmp_path_factory.mktemp("model"), MODELS[name][0], **MODELS[name][1]))


@pytest.fixture(scope="module")
def engine_of(folder_of):
    return cache(lambda name: Engine(folder_of(name), dtype="float32", max_length=256, micro_batch_tokens=32))


@pytest.fixture
def passes(monkeypatch):
    return note_prefills(monkeypatch)


@torch.no_grad()
def assert_greedy(hf_model, prompt, completion, *, in_one_pass=True):
    """One pass scores as decoding does, unless the rotary frequencies depend on the length."""
    tokens, start = torch.tensor([prompt + completion.token_ids[:-1]]), len(prompt)
    if in_one_pass:
        logits = hf_model(tokens).logits[0, start - 1 :]
    else:
        logits = torch.stack([hf_model(tokens[:, :n]).logits[0, -1] for n in range(start, tokens.shape[1] + 1)])
    logprobs, best = logits.double().log_softmax(1).max(1)
    assert completion.token_ids == best.tolist()
    assert completion.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)


@pytest.mark.parametrize("name", NATIVE)
def test_turns_are_transformers_and_no_token_is_prefilled_twice(engine_of, folder_of, passes, name):
    """The first turns end within a burst, one at a stop token. The last prompts are longer than a micro-batch."""
    sampler, is_rescaled = in_bursts(Sampler(engine_of(name)), 8), name in ("longrope", "dynamic")
    prompts = prompts_of([11, 15])
    stop = sampler.generate(prompts[:1], max_new_tokens=2, **GREEDY)[0].token_ids[-1]
    passes.clear()
    turns = []
    with sampler.caching():
        for turn, added in enumerate([(1, 9), (45, 2), ()]):
            sampler.add(prompts[0], max_new_tokens=5, stop_token_ids=[stop] * (turn == 0), **GREEDY)
            sampler.add(prompts[1], max_new_tokens=3, **GREEDY)
            found = sorted(sampler.results(), key=lambda each: each.request)
            turns += zip(prompts, found, strict=True)
            prompts = [p + c.token_ids + more for p, c, more in zip(prompts, found, prompts_of(added), strict=False)]
    hf_model = oracle.load(folder_of(name))
    for prompt, completion in sorted(turns, key=lambda turn: len(turn[0])):
        hf_model = oracle.load(folder_of(name)) if is_rescaled else hf_model  # which remembers its longest sequence
        assert_greedy(hf_model, prompt, completion, in_one_pass=not is_rescaled)
    if not is_rescaled:  # each later chunk takes one token again
        assert sorted(lengths_in(passes)) == sorted([11, 15, 1 + 1, 1 + 9, 32, 45 + 2 - 32, 1 + 2])


def test_a_reader_of_shared_keys_gets_the_cached_ones_too(engine_of, monkeypatch):
    """No published model has a cache after such a layer, so a prefill never runs one unless it is told to."""
    engine, (prompt,), outputs = engine_of("gemma4 E"), prompts_of([70]), []
    monkeypatch.setattr(Decoder, "caching_stages", Decoder.stages)
    final = engine.model.final.taped_forward

    def noted(*arguments):
        outputs.append((result := final(*arguments))[0])
        return result

    monkeypatch.setattr(engine.model.final, "taped_forward", noted)
    Sampler(engine).generate([prompt], max_new_tokens=1)
    *_, last_chunk, decoded = outputs
    assert oracle.error(last_chunk[-1], decoded[0]) < 1e-5


@pytest.mark.parametrize("name", ["gemma2", "gpt-oss", pytest.param("qwen3.5", marks=pytest.mark.slow), "lfm2"])
@pytest.mark.parametrize("route", ["triton"], indirect=True)
def test_the_kernels_continue_as_the_references_do(route, engine_of, monkeypatch, name):
    """One pass has a sequence that continues and one that begins. Only prefills take the kernels."""
    if route.device == "cuda":
        pytest.skip("tests/gpu has this in bf16")
    engine, (first, more, other), prefill = engine_of(name), prompts_of([20, 9, 5]), ModelRunner.prefill

    def fused(self, cache, chunks):
        with monkeypatch.context() as patch:
            patch.setattr("packtrain.ops.backend.uses_triton", lambda _: len(chunks) == 2)
            prefill(self, cache, chunks)

    monkeypatch.setattr("packtrain.ops.backend.uses_triton", lambda _: False)
    monkeypatch.setattr(ModelRunner, "prefill", fused)
    passes, sampler = note_prefills(monkeypatch), Sampler(engine)
    with sampler.caching():
        sampler.generate([first], max_new_tokens=1)
        found = sampler.generate(prompts := [first + more, other], max_new_tokens=2, ignore_eos=True)
    assert [each.start > 0 for each in passes[-1]] == [True, False]
    for completion, logprobs in zip(found, trainers_logprobs(engine, prompts, found, 1), strict=True):
        assert completion.logprobs == pytest.approx(logprobs, abs=1e-4)


@pytest.mark.parametrize("seeds", [pytest.param(5, marks=pytest.mark.slow), pytest.param(100, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", KINDS)
def test_episodes_at_random_in_a_tight_cache_score_as_a_whole_pass_does(engine_of, monkeypatch, name, seeds):
    """Prompts continue, repeat and fork from earlier sequences, which stop at tokens and texts within bursts."""
    engine, decode = engine_of(name), ModelRunner.decode

    def checked(self, cache, running, steps):
        assert bytes_of(cache) <= sampler._options.kv_cache_mib * 2**20
        check_books(cache, running, sampler._queue, steps)
        return decode(self, cache, running, steps)

    monkeypatch.setattr(ModelRunner, "decode", checked)
    passes = note_prefills(monkeypatch)
    for seed in range(seeds):
        rng = random.Random(seed)
        sampler = tight(engine, 150, [1, 1.5, 2.5, 4, 40][seed % 5], max_sequences=rng.randint(1, 6))
        known, asked, found = prompts_of([1, 20, 75], seed), {}, []
        with in_bursts(sampler, rng.choice([3, 8])).caching():
            while len(asked) < 12:
                if rng.random() < 0.5:
                    earlier = rng.choice(known[-3:])
                    prompt = earlier[: rng.choice([None, None, rng.randint(1, len(earlier))])][:100]
                    prompt += prompts_of([rng.choice([0, 1, 7, 40])], len(asked))[0]
                    stops = {"stop_token_ids": rng.sample(range(tiny.VOCABULARY), 30), "stop": ["e"]}
                    settings = stops | {"max_new_tokens": rng.randint(1, 10), "num_generations": rng.randint(1, 2)}
                    asked[sampler.add(prompt, **settings)] = prompt
                    continue
                if rng.random() < 0.1 and asked:
                    sampler.cancel(max(asked))
                finished = sampler.step()
                found += finished
                known += (asked[each.request] + each.token_ids for each in finished)
            found = [each for each in (*found, *sampler.results()) if each.token_ids]
            memory = sampler._queue._memory
            while memory.prefixes.evict():
                pass
            assert memory.cache.free == [memory.cache.size.slots, *memory.cache.size.pages.values()]
            assert not memory.coming._roots | memory.prefixes._index._roots
        expected = trainers_logprobs(engine, [asked[each.request] for each in found], found, 1)
        for completion, logprobs in zip(found, expected, strict=True):
            assert completion.logprobs == pytest.approx(logprobs, abs=1e-4), seed
    assert any(each.start for some in passes for each in some)


@pytest.mark.parametrize("can_rewind", [False, True])
def test_the_index_finds_what_a_search_of_all_entries_finds(can_rewind):
    def drawn():
        keys = [key for _ in range(rng.randint(0, 5)) for key in [rng.randint(0, 1)] * rng.choice([1, 15, 16])]
        return tuple(keys), rng.choice([1.0, 2.0])

    def spared(entry, prompt):
        shared = len(commonprefix([entry[0], prompt[0]]))
        return shared if shared == len(entry[0]) else can_rewind * (shared - shared % PAGE)

    def prefix(keys, rotation):
        return Prefix.of(np.array(keys), rotation)

    rng, entries = random.Random(0), []
    index = PrefixIndex(SimpleNamespace(can_rewind=lambda *_: can_rewind))
    for _ in range(1500):
        if (entry := drawn()) not in entries:
            entries.append(entry)
            index.add(prefix(*entry))
        while rng.random() < len(entries) / 60:
            index.remove(prefix(*entries.pop(rng.randrange(len(entries)))))
        prompt = drawn()
        found = {prefix(*each): spared(each, prompt) for each in entries if each[1] == prompt[1]}
        match = index.match(prefix(*prompt))
        assert (match.tokens if match else 0) == max(found.values(), default=0)
        assert match is None or found[match.entry] >= match.tokens


@pytest.mark.parametrize("name", KINDS)
def test_equal_prompts_of_separate_requests_are_prefilled_once(engine_of, passes, name):
    first, second = prompts_of([19, 7])
    Sampler(engine_of(name)).generate([first] * 3 + [second] * 3, max_new_tokens=2)
    assert passes == [[range(19), range(7)]]


def test_prompts_share_the_whole_pages_of_a_long_beginning(engine_of, passes):
    system, *questions = prompts_of([70, 5, 6, 7])
    Sampler(engine_of("qwen3")).generate([system + each for each in questions], max_new_tokens=1)
    assert passes[3:] == [[range(64, 77), range(64, 76)]]


def test_the_least_recently_used_prefix_goes_first_and_before_any_running_sequence(engine_of, passes):
    def prefilled(prompt, new=1):
        passes.clear()
        sampler.generate([prompt], max_new_tokens=new, ignore_eos=True)
        return sum(lengths_in(passes))

    sampler, (used, old, new, long) = tight(engine_of("qwen3"), 17, 6.5), prompts_of([31] * 4)  # six pages
    with sampler.caching():
        assert [prefilled(each) for each in (used, old, used)] == [31, 31, 0]
        assert [prefilled(each) for each in (new, used, old)] == [31, 0, 31]
        assert prefilled(long, 65) == 31


def test_a_long_prompt_is_prefilled_in_chunks_between_bursts(engine_of, passes):
    sampler, (short, long) = Sampler(engine_of("qwen3")), prompts_of([4, 100])
    with sampler.caching():
        sampler.add(short, max_new_tokens=20, ignore_eos=True)
        sampler.step()
        sampler.add(long, max_new_tokens=1)
        progress = [(len(sampler.step()), len(passes) - 1) for _ in range(4)]
    assert progress == [(0, 1), (0, 2), (0, 3), (1, 4)]
    assert lengths_in(passes[1:]) == [32, 32, 32, 7]
    assert len(next(iter(sampler._queue)).tokens) == 5


def test_a_batch_job_is_prefilled_whole_before_its_first_burst(engine_of, passes):
    sampler = Sampler(engine_of("qwen3"))
    for prompt in prompts_of([10, 25, 20, 7, 12]):
        sampler.add(prompt, max_new_tokens=1)
    assert len(sampler.step()) == 5
    assert passes == [[range(25), range(7)], [range(20), range(12)], [range(10)]]


def test_episodes_that_return_one_by_one_share_a_prefill(engine_of, passes):
    sampler = Sampler(engine_of("qwen3"))
    with sampler.caching():
        sampler.add([5, 6], num_generations=40, max_new_tokens=9, ignore_eos=True)
        sampler.step()
        for prompt in prompts_of([3] * 6):
            sampler.add(prompt, max_new_tokens=1)
            sampler.step()
    assert [len(each) for each in passes[1:]] == [3, 3]


@pytest.mark.parametrize("change", ["update", "load", "switch"])
def test_no_prefix_outlives_its_weights(folder_of, passes, change):
    def check():
        found = sampler.generate([prompt], max_new_tokens=2, ignore_eos=True)
        assert found[0].logprobs == pytest.approx(trainers_logprobs(engine, [prompt], found, 1)[0], abs=1e-4)

    def train():
        engine.forward_backward(tiny.documents([30]))
        check()
        engine.step()

    engine, (prompt,) = Engine(folder_of("qwen3"), dtype="float32", lora_r=4, learning_rate=0.05), prompts_of([40])
    sampler, initial = Sampler(engine), {name: each.clone() for name, each in engine.model.state_dict().items()}
    with sampler.caching():
        train()
        check()
        check()
        assert len(passes) == 2
        if change == "update":
            train()
        elif change == "load":
            engine.model.load_state_dict(initial)
        else:
            with AdapterSwitch(engine).off():
                check()
        check()


@pytest.mark.parametrize(("name", "verb"), [("gemma3", "prefill"), ("lfm2", "decode")])
def test_out_of_memory_it_shrinks_and_gives_the_same_tokens(folder_of, monkeypatch, caplog, name, verb):
    def tokens():
        found = sampler.generate(prompts_of([90, 5, 60]), num_generations=2, max_new_tokens=6, ignore_eos=True, seed=0)
        return [each.token_ids for each in found]

    def short(self, cache, work, *rest):
        result = original(self, cache, work, *rest)  # so the states are spoilt
        if len(work) > 2 if verb == "decode" else sum(len(each.positions) for each in work) > most_tokens:
            raise torch.OutOfMemoryError
        return result

    sampler = Sampler(folder_of(name), dtype="float32", max_sequences=8, micro_batch_tokens=256)
    expected, original, most_tokens = tokens(), getattr(ModelRunner, verb), 64
    monkeypatch.setattr(ModelRunner, verb, short)
    with caplog.at_level(logging.WARNING):
        assert tokens() == expected
    assert caplog.text.count("ran out of memory") == 1
    assert sampler._queue._sizing.most_sequences == 8
    if verb == "prefill":
        most_tokens = 0
        with pytest.raises(torch.OutOfMemoryError):
            tokens()
        assert cache_of(sampler) is None
