import math

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from packtrain.ops.sampling import SamplingTensors, sample, top_k
from tests.support.routes import ON_GPU, Route
from tests.support.statistics import assert_drawn_from

SETTINGS = [(1, 0, 1, 0), (0.6, 0, 1, 0), (1.3, 20, 1, 0), (0.8, 0, 0.7, 0), (1, 0, 1, 0.1), (1.5, 50, 0.9, 0.02)]


def logits_of(route, rows, width, seed=0, scale=2.5):
    return (torch.randn(rows, width, generator=torch.Generator().manual_seed(seed)) * scale).to(route.device)


def drawn(route, logits, settings, seeds, positions):
    table = torch.tensor(settings, dtype=torch.float32, device=logits.device).expand(len(logits), 4).contiguous()
    max_k = int(table[:, 1].max())
    limits = max_k and 1 << (max_k - 1).bit_length(), bool(((table[:, 2] < 1) | (table[:, 3] > 0)).any())
    sampling = SamplingTensors(table, seeds.to(logits.device), positions.to(logits.device), *limits)
    return sample(logits.contiguous(), sampling, fused=route.name != "reference").cpu()


def by_transformers(logits, temperature, k, p, min_p):
    scores = TemperatureLogitsWarper(float(temperature))(None, logits.cpu().double())
    for value, neutral, warper in ((k, 0, TopKLogitsWarper), (p, 1, TopPLogitsWarper), (min_p, 0, MinPLogitsWarper)):
        scores = scores if value == neutral else warper(value)(None, scores)
    return scores.softmax(1)


@pytest.mark.parametrize(("width", "k"), [(5, 2), (331, 8), (3000, 64), (1100, 256), (700, 512), (151_936, 64)])
def test_top_k_equals_a_sort(route, monkeypatch, width, k):
    monkeypatch.setattr("packtrain.ops.sampling._MANY_ROWS", 4)
    logits = logits_of(route, 4, width)
    logits[1] = logits[1].round()
    logits[2] = -logits[2].abs().sort().values
    logits[3, 1:] = -math.inf
    assert torch.equal(top_k(logits, k, fused=route.name != "reference"), logits.sort(descending=True).values[:, :k])


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("varied", ["seeds", "positions"])
def test_frequencies_are_those_of_transformers_distribution(monkeypatch, settings, varied):
    route, count = Route("triton" if ON_GPU else "reference").select(monkeypatch), 400_000 if ON_GPU else 20_000
    for module in ("triton.sampling", "sampling"):  # in this order, since the first copies the name when imported
        monkeypatch.setattr(f"packtrain.ops.{module}.TILE", 64)
    logits, keys = (
        logits_of(route, 1, 2500 if ON_GPU else 200, scale=1.5),
        (torch.arange(count), torch.full((count,), 7)),
    )
    parts = zip(*(each.split(20_000) for each in keys[:: 1 if varied == "seeds" else -1]), strict=True)
    tokens = torch.cat([drawn(route, logits.expand(20_000, -1), settings, *part)[:, 0] for part in parts])
    assert_drawn_from(tokens.long(), by_transformers(logits, *settings)[0])


@pytest.mark.parametrize("width", [331, 2049, *([151_936] if ON_GPU else [])])
def test_the_kernel_draws_what_its_reference_draws(monkeypatch, width):
    route, settings = Route("triton").select(monkeypatch), [*SETTINGS, (0, 0, 1, 0), (0, 5, 0.5, 0.5)] * 3
    logits, keys = logits_of(route, 24, width), (torch.arange(24) * 178_956_970, torch.arange(24) + 5)
    logits[:8, 1000:2048] = -math.inf
    ours, references = drawn(route, logits, settings, *keys), drawn(Route("reference"), logits, settings, *keys)
    assert torch.equal(ours[:, 0], references[:, 0])
    assert torch.allclose(ours, references, atol=1e-5)


def test_scores_are_those_of_all_tokens_at_the_temperature(route):
    settings = [*SETTINGS, (0, 0, 1, 0), (1e-4, 0, 1, 0), (100, 0, 0.5, 0)]
    logits = logits_of(route, len(settings), 1500, scale=8) + 50
    results = drawn(route, logits, settings, torch.arange(9), torch.arange(9))
    exact = (logits.cpu().double() / torch.tensor([each[0] or 1 for each in settings])[:, None]).log_softmax(1)
    assert torch.allclose(results[:, 1].double(), exact.gather(1, results[:, :1].long())[:, 0], atol=2e-5)
    assert torch.allclose(results[:, 2].double(), -(exact.exp() * exact).sum(1), atol=2e-5)


def test_greedy_takes_the_first_of_equal_tokens(route):
    logits = logits_of(route, 2, 3000)
    logits[0, [1030, 1500, 2999]] = logits[1, 2999] = 99
    assert drawn(route, logits, (0, 0, 1, 0), torch.arange(2), torch.arange(2))[:, 0].tolist() == [1030, 2999]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_broken_logits_show_in_the_score_and_give_a_real_token(route, bad):
    logits = logits_of(route, 3, 1500)
    logits[0], logits[1, 700] = bad, bad
    results = drawn(route, logits, (1, 4, 0.9, 0.1), torch.arange(3), torch.arange(3))
    assert results[:, 1].isfinite().tolist() == [False, False, True]
    assert ((results[:, 0] >= 0) & (results[:, 0] < 1500)).all()
