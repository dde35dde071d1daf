from dataclasses import replace

import pytest
import torch

from benchmarks.shrunk import shrunk
from packtrain.tools.bench import kernels
from packtrain.tools.bench.workloads import WORKLOADS

BOTH_WAYS = {
    "hybrid": ["delta rule", "delta rule's convolution", "gated norm", "norm and rotate", "attention's gate"],
    "gemma4": ["attention", "attention, heads of 32", "norm and rotate, heads of 32", "per-layer gate"],
}
DECODING = {"hybrid": "delta rule's decoding step", "gemma4": "paged attention, heads of 32"}


@pytest.mark.parametrize("name", BOTH_WAYS)
def test_a_familys_own_kernels_each_have_a_row_that_can_be_repeated(route, monkeypatch, name):
    monkeypatch.setattr(kernels, "_SEQUENCES", 2)
    expected = {*BOTH_WAYS[name], *(f"{each}, backward" for each in BOTH_WAYS[name]), DECODING[name]}
    workload = replace(shrunk(WORKLOADS[name]), tokens=32, equal_length=16)
    for title, call in kernels._Block(workload, route.normal(0, seed=0), equal=True).calls():
        if title in expected:
            call()
            call()
            expected.remove(title)
    assert not expected


@pytest.mark.parametrize("name", ["moe", "gpt-oss"])
def test_torchs_grouped_matmul_is_given_the_same_work(name):
    workload = replace(shrunk(WORKLOADS[name]), tokens=32, equal_length=16)
    calls = dict(kernels._Block(workload, torch.empty(0), equal=True).calls())
    calls["experts' activation, backward"]()
    for title in ("experts' gate and up", "experts' down, backward"):
        torch.testing.assert_close(calls[title](), calls[title].with_torch())
    for title in ("experts' down", "experts' gate and up, backward"):  # which end at the tokens
        torch.testing.assert_close(calls[title]().sum(0), calls[title].with_torch().sum(0), rtol=1e-4, atol=1e-3)
    for title in ("experts' gate and up, weight gradient", "experts' down, weight gradient"):
        calls[title]()
        assert calls[title].call.args[0].norm().item() == pytest.approx(
            calls[title].with_torch().norm().item(), rel=1e-4
        )
