from dataclasses import replace

import pytest
import torch

from benchmarks.shrunk import shrunk
from packtrain.models.hf.weights import random_decoder
from packtrain.tools.bench import generation
from packtrain.tools.bench.bandwidth import decoding_bytes
from packtrain.tools.bench.workloads import WORKLOADS

BF16, FP32 = 2, 4


def weights_and_cache(name, length):
    """The bytes of one step: those that all sequences share, and those of each."""
    model = random_decoder(shrunk(WORKLOADS[name]).config(), torch.empty(0, dtype=torch.bfloat16))
    weights, with_one = (decoding_bytes(model, count, range(length, length + 1)) for count in (0, 1))
    return model, weights, with_one - weights


def test_a_recurrent_state_is_read_and_written():
    model, weights, cache = weights_and_cache("hybrid", 100)
    state = 4 * 16 * 16 + 3 * (2 + 2 + 4) * 16  # the heads' matrices, and the convolution's last inputs
    assert cache == 2 * state * FP32 + 100 * 2 * 2 * 16 * BF16
    assert weights == sum(each.nbytes for each in model.parameters())  # the head reads the tied embeddings


def test_pages_count_for_each_layer_that_reads_them_and_looked_up_tables_not_at_all():
    model, weights, cache = weights_and_cache("gemma4", 100)
    sliding, full = 32 * 2 * 2 * 16, 100 * 2 * 2 * 32  # each has one layer that owns the pages and one that reuses them
    assert cache == 2 * (sliding + full) * BF16
    assert weights == sum(each.nbytes for each in model.parameters()) - 2048 * 4 * 16 * BF16


def test_one_sequence_reads_two_of_eight_experts_and_many_read_all():
    model = random_decoder(shrunk(WORKLOADS["moe"]).config(), torch.empty(0, dtype=torch.bfloat16))
    one, many = (decoding_bytes(model, count, range(1)) for count in (1, 1000))
    assert many - one == 2 * 6 * 3 * 64 * 32 * BF16


def test_the_decoding_figures_leave_out_the_prefill(monkeypatch):
    """On this clock a prefill takes 10 s and a step 1 s, of which half is the bandwidth's."""
    monkeypatch.setattr(generation, "SEQUENCES", (2,))
    monkeypatch.setattr(generation, "seconds", lambda call, _: 10 + call.args[-1])
    monkeypatch.setattr(generation, "_least_seconds", lambda engine, count, lengths: len(lengths) / 2)
    workload = replace(shrunk(WORKLOADS["hybrid4b"]), generated=(8, 10))
    rows = generation.bench_generation(workload, None, peers=False)
    assert list(rows) == ["packtrain, 2", "packtrain without LoRA, 2"]
    for row in rows.values():
        assert (row["milliseconds"], row["share_of_bandwidth"]) == pytest.approx((2000, 0.25))
        assert (row["decoding_milliseconds"], row["decoding_share_of_bandwidth"]) == pytest.approx((1000, 0.5))
