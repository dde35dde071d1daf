"""A result is its base, changed only where training changed it."""

from functools import cache

import peft
import pytest
import torch

from packtrain.tools.export import export
from tests.support import published, ranks, workers

_OPTIONS = {"full": {}, "merged": {"lora_r": 4}}
_UNTRAINED = ("visual.", "vision_tower.", "projector.", "embed_vision.", "vision_embedder.", "layer_scalar", "mtp.")
_QUICK = ("llama", "tied_twice", "qwen3_moe", "qwen3_5", "qwen3_5_text_class", "gemma4", "gemma4_moe")
_CASES = [(name, method) for name in published.BASES for method in _OPTIONS]


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    return cache(lambda name: published.BASES[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def from_two_ranks(base_of, tmp_path_factory):
    """For each case, the folder and the trained log-probabilities."""
    folder = tmp_path_factory.mktemp("ranks")
    jobs = [(base_of(name), folder / f"{name}-{method}", _OPTIONS[method]) for name, method in _CASES]
    first, _ = ranks.spawn(workers.train_sharded, 2, folder, jobs)
    return {case: (saved, logprobs) for case, (_, saved, _), logprobs in zip(_CASES, jobs, first, strict=True)}


def other_files(folder):
    return {path.name for path in folder.iterdir() if ".safetensors" not in path.name} - {
        "README.md",
        ".packtrain.json",
    }


def check_result(base, saved, method, trained, tmp_path):
    assert (published.logprobs_of(published.in_class_of(base)) - trained).abs().max() > 0.1
    if method == "merged":
        adapted = peft.PeftModel.from_pretrained(published.in_class_of(base), saved)
        torch.testing.assert_close(published.logprobs_of(adapted), trained, atol=2e-4, rtol=0)
        wrapped = [name for name, module in adapted.named_modules() if hasattr(module, "lora_A")]
        assert len(wrapped) * 2 == len(published.tensors_in(saved))
        export(saved, tmp_path / "merged")
        saved = tmp_path / "merged"

    before, after = published.tensors_in(base), published.tensors_in(saved)
    assert {key: each.shape for key, each in after.items()} == {key: each.shape for key, each in before.items()}
    for key in before:
        if any(part in key for part in _UNTRAINED):
            assert torch.equal(after[key], before[key]), key
    assert other_files(saved) == other_files(base)
    torch.testing.assert_close(published.logprobs_of(published.in_class_of(base, saved)), trained, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "method"), [pytest.param(*case, marks=() if case[0] in _QUICK else pytest.mark.slow) for case in _CASES]
)
def test_a_result_from_one_rank_works_as_its_base_does(name, method, base_of, tmp_path):
    trained = published.train_and_save(base_of(name), tmp_path / "saved", **_OPTIONS[method])
    check_result(base_of(name), tmp_path / "saved", method, trained, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "method"), _CASES)
def test_a_result_from_two_ranks_works_as_its_base_does(name, method, base_of, from_two_ranks, tmp_path):
    saved, trained = from_two_ranks[name, method]
    check_result(base_of(name), saved, method, trained, tmp_path)
