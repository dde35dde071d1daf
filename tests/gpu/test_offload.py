"""`--recompute offload` with real streams and pinned memory, and the kernels beyond 2^31 elements."""

from dataclasses import replace

import pytest
import torch

from packtrain import Engine
from packtrain.batch import Layout, Segment
from packtrain.layers import tiling
from packtrain.layers.offload import HostMemory
from packtrain.ops import attention
from packtrain.ops.attention import cudnn
from packtrain.ops.attention.contract import QKV, AttentionParams, Sizes
from packtrain.ops.attention.tree import TreeAttention
from packtrain.planner.gpu_memory import empty_cache
from packtrain.tools.bench.step import random_engine
from packtrain.tools.bench.workloads import WORKLOADS
from tests.gpu.test_fast_path import bf16_model
from tests.support import offloading, oracle, tiny
from tests.support.bf16 import assert_as_accurate_as_eager

pytestmark = pytest.mark.gpu

LONG = 44 * 8192  # tokens, for which Llama-3.1-8B's qkv has more than 2^31 elements


@pytest.fixture
def large_gpu():
    empty_cache(torch.device("cuda"))
    if torch.cuda.mem_get_info()[0] < 50 << 30:
        pytest.skip("needs 50 GiB of GPU memory")
    yield
    empty_cache(torch.device("cuda"))


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma4_text", "qwen3_5_text"])
def test_a_step_equals_transformers_to_bf16_rounding(tmp_path, family):
    folder, examples = bf16_model(tmp_path, family), [*tiny.documents([2, 300, 77]), tiny.tree(90, [40, 1, 130])]
    with offloading.small_tiles(256):
        actual = oracle.engine_loss_and_gradients(Engine(folder, recompute="offload"), examples)
    assert_as_accurate_as_eager(actual, folder, examples)


@pytest.mark.parametrize("slow", ["copies", "blocks"])
def test_the_streams_wait_for_each_other(tmp_path, monkeypatch, slow):
    """With one tile, the kernels are those of `blocks`. One stream lags, so a missing wait would change the bits."""
    folder, examples = bf16_model(tmp_path, "llama"), tiny.documents([256, 256, 256])
    options = {"full_determinism": True, "cuda_graphs": False, "micro_batch_tokens": 256}
    offloaded, plain = (Engine(folder, recompute=level, **options) for level in ("offload", "blocks"))
    for engine in (offloaded, plain):
        engine.forward_backward(tiny.documents([256], seed=1))
        engine.step(learning_rate=0)
    plain.forward_backward(examples)
    copying = HostMemory._copying

    def lagging(memory, *tensors):
        with torch.cuda.stream(memory._copy_stream if slow == "copies" else torch.cuda.current_stream()):
            torch.cuda._sleep(20_000_000)
        return copying(memory, *tensors)

    monkeypatch.setattr(HostMemory, "_copying", lagging)
    offloaded.forward_backward(examples)
    assert torch.equal(offloaded.gradients.flat, plain.gradients.flat)


def test_the_host_never_waits_and_no_graph_is_captured(tmp_path):
    engine, examples = Engine(bf16_model(tmp_path, "qwen3"), recompute="offload"), tiny.documents([500, 60])
    with offloading.small_tiles(256):
        engine.forward_backward(examples)
        engine.step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            engine.forward_backward(examples)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert engine.model.graphs is None


@pytest.mark.parametrize("options", [{"fp8": True}, {"load_in_4bit": True}], ids=str)
def test_rounded_weights_give_the_step_of_recomputed_blocks(tmp_path, monkeypatch, options):
    if "load_in_4bit" in options:
        pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(tiling, "TILE_TOKENS", 256)
    folder, examples = bf16_model(tmp_path, "qwen3"), tiny.documents([500, 268])
    engines = (Engine(folder, recompute=each, lora_r=8, lora_dropout=0.1, **options) for each in ("offload", "blocks"))
    oracle.assert_same_step(*(oracle.engine_loss_and_gradients(each, examples) for each in engines), 3e-2)


def test_the_last_rows_of_a_huge_micro_batch_give_the_step_that_they_give_alone(large_gpu):
    """Only the last document is scored, and it lies beyond 2^31 elements of qkv."""
    whole = WORKLOADS["lora8b"]
    workload = replace(whole, shape=whole.shape | {"num_hidden_layers": 2}, lora_r=32, steps=1)
    documents = replace(workload, tokens=LONG, equal_length=4096).batches(equal=True)[0]
    for document in documents[:-1]:
        document.sequences[0].weights[:] = 0
    engine = random_engine(workload, recompute="offload", micro_batch_tokens=LONG)
    for name, parameter, _ in engine.model.named_slices():
        if "lora_B" in name:
            parameter.data.normal_(std=0.01)
    together = oracle.engine_loss_and_gradients(engine, documents)
    assert engine.fullest == LONG
    oracle.assert_same_step(together, oracle.engine_loss_and_gradients(engine, documents[-1:]), 3e-2)


@pytest.mark.parametrize("kernel", ["cudnn", "tree"])
def test_attention_is_right_at_the_end_of_a_huge_row(large_gpu, kernel):
    """Only the last queries have a gradient, so the reference needs only their rows of the scores."""
    if kernel == "cudnn":
        pytest.importorskip("cudnn")
    layout, params, last = Layout((Segment(-1, 0, LONG),)), AttentionParams(128**-0.5), 64
    sizes = Sizes(32, 8, 128, torch.bfloat16, torch.device("cuda", torch.cuda.current_device()))
    plan = cudnn.Dense(LONG) if kernel == "cudnn" else TreeAttention.plan(layout, sizes, params)
    qkv = torch.randn(LONG, 48, 128, dtype=sizes.dtype, device=sizes.device)
    heads, grads = QKV.within(qkv, 32), QKV.within(torch.empty_like(qkv), 32)
    outputs, logsumexp = attention.attend(plan, heads, params, None)
    grad = torch.zeros_like(outputs)
    grad[-last:].normal_()
    grad_queries = attention.attend_backward(plan, heads, params, None, outputs, logsumexp, grad, grads, None)
    for head in (0, 7):
        group = slice(4 * head, 4 * head + 4)
        leaves = (heads.queries[-last:, group], heads.keys[:, head], heads.values[:, head])
        queries, keys, values = leaves = [each.float().requires_grad_() for each in leaves]
        is_hidden = torch.ones(last, LONG, dtype=torch.bool, device=sizes.device).triu(LONG - last + 1)
        scores = (queries @ keys.T * params.scale).masked_fill(is_hidden[:, None], -torch.inf)
        mixed = scores.softmax(-1) @ values
        expected = mixed, *torch.autograd.grad(mixed, leaves, grad[-last:, group].float())
        found = outputs[-last:, group], grad_queries[-last:, group], grads.keys[:, head], grads.values[:, head]
        for ours, theirs in zip(found, expected, strict=True):
            assert oracle.error(ours, theirs) < 2e-2
        for ours, theirs in zip(found[2:], expected[2:], strict=True):  # the rows beyond 2^31, on their own
            assert oracle.error(ours[-4096:], theirs[-4096:]) < 2e-2
