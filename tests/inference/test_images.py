import numpy as np
import pytest
import torch

from packtrain import Engine, Example, Sampler, UsageError
from packtrain.data.prompts import Prompt
from tests.support import vision
from tests.support.generation import in_bursts, lengths_in, note_prefills

FP32 = {"dtype": "float32", "max_length": 512}
GREEDY = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 6}


def prompt_of(sequence):
    return Prompt(sequence.tokens, "", {}, "The prompt", images=sequence.images)


def assert_transformers(model, sequences, completions):
    model.generation_config.eos_token_id = None
    for sequence, completion in zip(sequences, completions, strict=True):
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        result = model.generate(**vision.model_inputs(model, sequence), max_new_tokens=6, **options)
        assert completion.token_ids == result.sequences[0, len(sequence.tokens) :].tolist()
        logprobs = torch.cat(result.logits).double().log_softmax(1).amax(1).tolist()
        assert completion.logprobs == pytest.approx(logprobs, abs=1e-4)


@pytest.mark.parametrize("name", vision.CASES)
def test_greedy_tokens_are_transformers_with_no_one_and_several_images(tmp_path, name):
    """Chunks and cached prefixes end inside images. The second round has a prefix of each kind in the cache."""
    folder = vision.save_model(tmp_path, name)
    start = ("text", 1, 29), ("image", 0)
    first = [
        vision.sequence(name, *start, ("text", 2, 3)),
        vision.sequence(name, ("text", 0, 9)),
        vision.sequence(
            name, ("image", 1), ("text", 3, 1), ("image", 2), ("text", 4, 20), ("image", 0), ("text", 5, 2)
        ),
    ]
    second = [
        vision.sequence(name, start[0], ("image", 3), ("text", 2, 3)),  # the first's token ids
        vision.sequence(name, *start, ("text", 6, 2)),
        vision.sequence(name, *start, ("text", 2, 3), ("image", 1), ("text", 7, 1)),
        first[0],
        first[1],
    ]
    assert second[0].tokens.tolist() == first[0].tokens.tolist()
    sampler = in_bursts(Sampler(folder, max_sequences=4, micro_batch_tokens=32, **FP32), 4)
    with sampler.caching():
        found = [each for some in (first, second) for each in sampler.generate(map(prompt_of, some), **GREEDY)]
    assert_transformers(vision.load(folder), first + second, found)
    assert found[3].logprobs != pytest.approx(found[0].logprobs, abs=1e-3)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_a_group_prefills_and_reads_its_image_once_and_survives_preemption(tmp_path, name, monkeypatch):
    folder, reads, prefilled = vision.save_model(tmp_path, name), [], note_prefills(monkeypatch)
    parts = [(("text", 1, 4), ("image", seed), ("text", 2, 3)) for seed in (0, 3)]
    sampler = Sampler(folder, **FP32)
    for each in parts:
        sampler.add(prompt_of(vision.sequence(name, *each, reads=reads)), num_generations=3, **GREEDY)
    assert not sampler.step()
    sequences = [vision.sequence(name, *each) for each in parts]
    assert lengths_in(prefilled) == [len(each.tokens) for each in sequences]
    sampler.release_memory()
    found = sorted(sampler.results(), key=lambda each: each.request)
    assert reads == [0, 3]
    assert_transformers(vision.load(folder), [each for each in sequences for _ in range(3)], found)
    with pytest.raises(UsageError, match="ends inside an image"):
        sampler.add(prompt_of(vision.sequence(name, *parts[0][:2])))


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_vl_fallback", "gemma3_fallback", "smolvlm"])
def test_a_sampled_image_token_is_trained_on_as_the_text_that_it_was_decoded_as(tmp_path, name):
    folder, sequence = vision.save_model(tmp_path, name), vision.sequence(name, ("image", 0), ("text", 2, 3))
    model, forced, length = vision.load(folder), [vision.IMAGE_TOKEN, 9, 11], len(sequence.tokens)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    options["prefix_allowed_tokens_fn"] = lambda _, ids: [forced[len(ids) - length]]
    logits = torch.cat(model.generate(**vision.model_inputs(model, sequence), **options).logits)
    whole = prompt_of(sequence).sequence(np.append(sequence.tokens, forced), np.arange(length + 3) >= length)
    (found,) = Engine(folder, **FP32).logprobs([Example.of(whole)])
    assert found.tolist() == pytest.approx(logits.double().log_softmax(1)[range(3), forced].tolist(), abs=1e-4)
