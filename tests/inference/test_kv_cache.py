"""Windows and recurrent states in the sampler's cache."""

import gc
import random
import re
from collections import Counter
from functools import cache

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from packtrain import Engine, Sampler, UsageError
from packtrain.inference import cache_sizing, kv_cache
from packtrain.inference.model_runner import ModelRunner
from packtrain.layers.attention import Attention
from packtrain.layers.context import LayerCache
from packtrain.ops.attention.paged import PAGE
from tests.support import tiny
from tests.support.generation import (
    cache_of,
    greedy,
    in_bursts,
    layout_of,
    lengths_in,
    note_prefills,
    prompts_of,
    trainers_logprobs,
)

SLIDING, FULL = "sliding_attention", "full_attention"
MODELS = {
    "gemma3, window 5": ("gemma3_text", {"sliding_window": 5, "layer_types": [SLIDING, FULL]}),
    "gemma3, window 33": ("gemma3_text", {"sliding_window": 33, "layer_types": [FULL, SLIDING]}),
    "mistral, window 2": ("mistral", {"sliding_window": 2}),
    "mistral, window 16": ("mistral", {"sliding_window": 16}),
    "mistral, window 27": ("mistral", {"sliding_window": 27}),
    "olmo3, window 17": ("olmo3", {"sliding_window": 17, "layer_types": [SLIDING, FULL]}),
    "lfm2": ("lfm2", {"num_hidden_layers": 3}),
}
OTHERS = {
    "five to one": (
        "gemma3_text",
        {"sliding_window": 16, "num_hidden_layers": 6, "layer_types": [SLIDING] * 5 + [FULL]},
    ),
    "only states": ("lfm2", {"layer_types": ["conv", "conv"]}),
}
MIB = 2**20


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    def saved(name):
        family, overrides = (MODELS | OTHERS)[name]
        return tiny.save_model(tmp_path_factory.mktemp("model"), family, max_position_embeddings=2048, **overrides)

    return cache(saved)


@pytest.fixture(scope="module")
def engine_of(folder_of):
    return cache(lambda name: Engine(folder_of(name), dtype="float32", max_length=2048))


def tight(engine, tokens, times, **options):
    """A sampler whose cache is so many times the least for one sequence."""
    return Sampler(engine, kv_cache_mib=times * layout_of(engine.model).least_bytes(tokens - 1) / MIB, **options)


def bytes_of(cache):
    """As allocated, but for page 0."""
    return sum(each[1:].nbytes for each in cache.pages) + sum(each.nbytes for each in cache.states)


@pytest.mark.parametrize("times", [1, 2.2])
@pytest.mark.parametrize("name", MODELS)
def test_a_tight_cache_gives_transformers_tokens_and_a_whole_pass_scores(engine_of, folder_of, name, times):
    engine, prompts = engine_of(name), prompts_of([1, 16, 17, 49, 32])
    sampler = in_bursts(tight(engine, 49 + 40, times), 8)
    settings = {"num_generations": 2, "max_new_tokens": 40, "ignore_eos": True}
    found = sampler.generate(prompts, temperature=0, **settings)
    for number, prompt in enumerate(prompts):
        tokens, logprobs = greedy(folder_of(name), prompt, 40)
        for completion in found[2 * number : 2 * number + 2]:
            assert completion.token_ids == tokens
            assert completion.logprobs == pytest.approx(logprobs, abs=1e-4)

    found = sampler.generate(prompts, seed=1, **settings)  # now the completions of a prompt differ
    expected = trainers_logprobs(engine, [each for each in prompts for _ in range(2)], found, 1)
    for completion, logprobs in zip(found, expected, strict=True):
        assert completion.logprobs == pytest.approx(logprobs, abs=1e-4)


@pytest.mark.parametrize("name", ["gemma3, window 5", "mistral, window 27", "lfm2"])
def test_a_preempted_sequence_goes_on_as_it_would_have(engine_of, monkeypatch, name):
    def tokens(sampler):
        """The short requests get the long ones more slots and windows than their other pages can keep up with."""
        for seed, new in enumerate([90] * 4 + [2] * 12):
            sampler.add([5, 6, 7], max_new_tokens=new, ignore_eos=True, seed=seed)
        return {each.request: each.token_ids for each in in_bursts(sampler, 8).results()}

    engine = engine_of(name)
    expected = tokens(Sampler(engine))
    prefilled = note_prefills(monkeypatch)
    assert tokens(tight(engine, 93, 2.1)) == expected
    assert max(lengths_in(prefilled)) > 3


@pytest.mark.parametrize("name", ["gemma3, window 5", "lfm2"])
def test_the_kernels_find_a_new_cache_through_the_first_ones_arguments(route, folder_of, monkeypatch, name):
    """That is all that a CUDA graph keeps. Here the pages and states themselves have no memory."""
    if route.name == "reference" or route.device == "cuda":
        pytest.skip("tests/gpu has the real graphs")
    caches, kept = ModelRunner._caches, {}

    def as_captured(self, cache, page_ids, *read):
        found = caches(self, cache, page_ids, *read)
        if page_ids.ndim == 2:  # a prefill
            return found
        for sublayer, (pages, table, states, _) in found.items():
            pages, states = (each._replace(values=each.values.to("meta")) for each in (pages, states))
            kept.setdefault((sublayer, page_ids.shape), LayerCache(pages, table, states))
        return {sublayer: kept[sublayer, page_ids.shape] for sublayer in found}

    monkeypatch.setattr(ModelRunner, "_caches", as_captured)
    sampler, ballast = Sampler(folder_of(name), dtype="float32"), []
    for prompt in prompts_of([3, 31]):
        sampler.add(prompt, temperature=0, max_new_tokens=3, ignore_eos=True)
        sampler._advance()
        ballast.append(cache_of(sampler))  # so that the next one lies elsewhere
        assert next(sampler.results()).logprobs == pytest.approx(greedy(folder_of(name), prompt, 3)[1], abs=1e-4)


def check_books(cache, running, queue, steps):
    """Each page and slot is free or held, never both, and a sequence writes only where no other holder reads."""
    prefixes = queue._memory.prefixes.held
    held = [*queue._running.values(), *prefixes.values()]
    slots = [each.slot for each in held if each.slot]
    assert len(slots) == len(held) * cache.has_states
    assert sorted([*cache._slots.free, *slots]) == list(range(1, cache.size.slots + 1))
    for number, group in enumerate(cache._groups):
        holders = Counter(page for each in held for page in each.tables[number] if page)
        assert sorted([*group.free, *holders]) == list(range(1, cache.size.pages[group.window] + 1))
        assert holders == {page: count for page, count in enumerate(group.holders) if count}
        writers = Counter(page for each in queue._running.values() for page in each.tables[number] if page)
        for state, each in running.items():
            table, written = (
                each.tables[number],
                range(state.length - 1, min(state.length + steps, state.request.limit) - 1),
            )
            read = range(max(state.length - (group.window or state.length), 0), written.stop)
            assert {at for at, page in enumerate(table) if page} == {position // PAGE for position in read}
            assert all(writers[table[position // PAGE]] == 1 for position in written)
            for prefix, kept in prefixes.items():
                if table[written[0] // PAGE] in kept.tables[number]:
                    assert prefix.tokens <= written[0]


@pytest.mark.parametrize("name", [*MODELS, "only states"])
def test_nothing_leaks_or_is_held_twice_and_each_burst_makes_progress(engine_of, monkeypatch, name):
    """Requests come, are cancelled and lose the cache at random. The model does not run."""
    engine, decode = engine_of(name), ModelRunner.decode

    def checked(self, cache, running, steps):
        assert running
        assert bytes_of(cache) <= sampler._options.kv_cache_mib * MIB
        check_books(cache, running, sampler._queue, steps)
        return decode(self, cache, running, steps)

    monkeypatch.setattr(ModelRunner, "decode", checked)
    monkeypatch.setattr(ModelRunner, "prefill", lambda *_: None)
    monkeypatch.setattr(ModelRunner, "_step", lambda *_: None)
    for seed in range(40):
        rng = random.Random(seed)
        requests = [(rng.randint(1, 80), rng.randint(1, 80), rng.randint(1, 5)) for _ in range(rng.randint(1, 7))]
        longest = max(length + new for length, new, _ in requests)
        sampler = tight(engine, longest, rng.choice([1, 1.3, 2, 3, 6, 50]), max_sequences=rng.randint(1, 12))
        queue, coming = in_bursts(sampler, rng.choice([1, 3, 8]))._queue, list(requests)
        while coming or sampler._arrived or any(queue):
            if coming and rng.random() < 0.4:
                length, new, count = coming.pop(0)
                sampler.add([5] * length, max_new_tokens=new, num_generations=count, ignore_eos=True)
                continue
            if rng.random() < 0.02:
                sampler.release_memory()
            if rng.random() < 0.02:
                sampler.cancel(rng.randrange(len(requests)))
            sampler._take_in()
            lengths = {each: each.length for each in queue}
            sampler._advance()
            assert not lengths or any(each.length > length for each, length in lengths.items()), seed
        found = list(sampler.results())
        assert len(found) == sum(count for _, _, count in requests), seed
        assert all(
            each.finish_reason == "cancelled" or len(each.token_ids) == requests[each.request][1] for each in found
        )
        assert cache_of(sampler) is None


def test_five_windowed_layers_to_a_full_one_hold_about_a_sixth(engine_of):
    engine = engine_of("five to one")
    sampler = Sampler(engine)
    sampler.add(prompts_of([1900])[0], max_new_tokens=20, ignore_eos=True)
    sampler._advance()
    attention = [each for each in engine.model.sublayers if isinstance(each, Attention)]
    whole = 1920 * sum(2 * each.spec.num_kv_heads * each.spec.head_dim * 4 for each in attention)
    assert 1 / 6 < bytes_of(cache_of(sampler)) / whole < 1 / 5


def test_a_sequence_far_longer_than_the_window_fits_a_few_pages(engine_of, folder_of):
    engine, (prompt,) = engine_of("mistral, window 16"), prompts_of([300])
    sampler = Sampler(engine, kv_cache_mib=3 * layout_of(engine.model).page_bytes[16] / MIB)
    (found,) = in_bursts(sampler, 8).generate([prompt], temperature=0, max_new_tokens=70, ignore_eos=True)
    assert found.token_ids == greedy(folder_of("mistral, window 16"), prompt, 70)[0]


def test_slots_are_for_the_waiting_sequences_and_are_freed_with_the_pages(engine_of):
    sampler = Sampler(engine_of("lfm2"))
    for count in (9, 3):
        sampler.add([5, 6, 7], num_generations=count, max_new_tokens=4, ignore_eos=True)
        sampler._advance()
        assert len(sampler._queue._running) == count
        assert {(len(each), each.dtype) for each in cache_of(sampler).states} == {(count + 1, torch.float32)}
        storages = [StorageWeakRef(each.untyped_storage()) for each in cache_of(sampler).states]
        gc.disable()  # training needs the memory at once
        try:
            sampler.release_memory()
            assert all(each.expired() for each in storages)
        finally:
            gc.enable()
        assert len(list(sampler.results())) == count


def test_the_size_that_a_refusal_names_is_enough(engine_of):
    engine = engine_of("only states")
    with pytest.raises(UsageError, match="Raise --kv-cache-mib") as refusal:
        Sampler(engine, kv_cache_mib=1e-4).add([5, 6])
    named = float(re.search(r"needs (\S+) MiB", str(refusal.value))[1])
    assert Sampler(engine, kv_cache_mib=named).generate([[5, 6]], max_new_tokens=2)


def test_states_count_against_the_limit(engine_of):
    engine = engine_of("only states")
    slot = sum(4 * torch.Size(each.state_shape).numel() for each in engine.model.sublayers) / MIB
    with pytest.raises(UsageError, match="Raise --kv-cache-mib"):
        Sampler(engine, kv_cache_mib=1.9 * slot).add([5, 6])
    sampler = Sampler(engine, kv_cache_mib=4 * slot)
    for prompt in prompts_of([4] * 6):
        sampler.add(prompt, max_new_tokens=3, ignore_eos=True)
    sampler._advance()
    assert len(sampler._queue._running) == 3  # padding rows have the fourth slot
    assert len(list(sampler.results())) == 6


def test_memory_is_divided_anew_when_the_queue_changes(engine_of):
    sampler = tight(engine_of("lfm2"), 1000, 1.02)
    sampler.add([5, 6], max_new_tokens=998, ignore_eos=True)
    sampler._advance()
    assert cache_of(sampler).size.slots == 1
    sampler.cancel(0)
    for prompt in prompts_of([4] * 8):
        sampler.add(prompt, max_new_tokens=9, ignore_eos=True)
    sampler._advance()  # hands the cancelled one over
    sampler._advance()
    assert len(sampler._queue._running) == 8


def test_a_fork_copies_a_few_states_at_a_time(engine_of, monkeypatch):
    engine, settings = engine_of("lfm2"), {"num_generations": 12, "max_new_tokens": 4, "ignore_eos": True, "seed": 0}
    expected = Sampler(engine).generate(prompts_of([6, 19]), **settings)
    copied, copy = [], torch.Tensor.index_copy_

    def noted(self, dimension, indices, rows):
        copied.append(rows.nbytes if self.ndim == 3 else 0)
        return copy(self, dimension, indices, rows)

    monkeypatch.setattr(kv_cache, "COPY_BYTES", most := 5 * layout_of(engine.model).largest_state_bytes)
    monkeypatch.setattr(torch.Tensor, "index_copy_", noted)
    assert Sampler(engine).generate(prompts_of([6, 19]), **settings) == expected
    assert max(copied) == most


def test_slots_are_halved_too_when_memory_runs_out(engine_of, monkeypatch):
    class Small(kv_cache.KVCache):
        def __init__(self, model, size):
            if size.slots > 1:
                raise torch.OutOfMemoryError
            super().__init__(model, size)

    engine, settings = engine_of("lfm2"), {"num_generations": 3, "max_new_tokens": 4, "ignore_eos": True, "seed": 0}
    expected = Sampler(engine).generate(prompts_of([20, 3]), **settings)
    monkeypatch.setattr(cache_sizing, "KVCache", Small)
    found = Sampler(engine).generate(prompts_of([20, 3]), **settings)
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]
