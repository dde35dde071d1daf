from dataclasses import replace

import pytest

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
