"""Whole steps in bf16 through the Triton kernels and flash attention."""

import json
from functools import partial

import pytest
import torch

import packtrain
from packtrain import Engine, Example
from packtrain.cli.main import main
from packtrain.ops.adamw import Coefficients, State, TensorSlice, adamw, reference_adamw
from packtrain.ops.head import Head
from packtrain.ops.tiles import Logits
from tests.support import by_hand, oracle, tiny
from tests.support.bf16 import ATTENTION, assert_as_accurate_as_eager
from tests.support.runs import metrics_of

pytestmark = pytest.mark.gpu

NO = {"role": "assistant", "content": "No."}
SIZES = {"hidden_size": 192, "intermediate_size": 520, "num_hidden_layers": 3}
MODELS = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1},
    "qwen3": {"head_dim": 64, "intermediate_size": 512},
    "mistral": {"sliding_window": 40},
    "gemma2": {"head_dim": 256, "sliding_window": 40, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 7.0},
    "gemma3_text": {
        "intermediate_size": 384,
        "head_dim": 256,
        "sliding_window": 40,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 200,
    },
    "gemma4_text": {
        "num_hidden_layers": 6,
        "intermediate_size": 384,
        "head_dim": 256,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 32,
        "sliding_window": 40,
    },
    "qwen3_5_text": {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "phi3": {"num_attention_heads": 2, "sliding_window": 40},  # heads of 96, as published
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 40},
    "granite": {
        "embedding_multiplier": 12,
        "residual_multiplier": 0.22,
        "attention_multiplier": 0.2,
        "logits_scaling": 2,
    },
}


def bf16_model(folder, family):
    tiny.model(family, **SIZES | MODELS[family]).bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", MODELS)
def test_a_step_equals_transformers_to_bf16_rounding(tmp_path, family):
    folder, examples = bf16_model(tmp_path, family), [*tiny.documents([2, 300, 77]), tiny.tree(90, [40, 1, 130])]
    for options in (
        {},
        {"cuda_graphs": False, "recompute": "nothing"},
        {"micro_batch_tokens": 100, "gradient_checkpointing": True},
    ):
        actual = oracle.engine_loss_and_gradients(Engine(folder, **options), examples)
        assert_as_accurate_as_eager(actual, folder, examples)


def test_a_tree_equals_its_separate_sequences_with_the_trunk_computed_once(tmp_path):
    folder, tree, rows = bf16_model(tmp_path, "qwen3"), tiny.tree(200, [70, 33]), []
    engine = Engine(folder, cuda_graphs=False)
    engine.model.layers[0].register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    separate = [Example.of(sequence) for sequence in tree.sequences]
    shared = oracle.engine_loss_and_gradients(engine, [tree])
    assert rows == [303, 303]  # in the rehearsal, and then in earnest
    oracle.assert_same_step(shared, oracle.engine_loss_and_gradients(engine, separate), 3e-2)
    assert_as_accurate_as_eager(shared, folder, separate)


def test_a_step_runs_the_tuned_kernels_and_never_waits_in_its_gradient_phase(tmp_path):
    engine, examples = Engine(bf16_model(tmp_path, "qwen3")), tiny.documents([50, 60])
    engine.forward_backward(examples)
    engine.step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            engine.forward_backward(examples)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        engine.step()
        torch.cuda.synchronize()
    launched = " ".join(event.key for event in profile.key_averages())
    for kernel in (ATTENTION, "_exponentiate", "_norm_backward", "_rotate", "_gated_forward", "_adamw"):
        assert kernel in launched
    assert ("_matmul_through_gate" in launched) == (torch.cuda.get_device_capability()[0] == 9)


@pytest.mark.parametrize("master_weights", [False, True])
def test_a_run_learns_and_resumes_bit_for_bit(tmp_path, master_weights):
    texts = [{"text": " ".join(turn["content"] for turn in row["messages"]) * 12} for row in tiny.chats(64)]
    options = {"model": bf16_model(tmp_path / "model", "llama"), "data": texts, "learning_rate": 1e-3}
    options |= {"lr_scheduler_type": "constant", "master_weights": master_weights, "full_determinism": True}
    packtrain.sft(**options, output_dir=tmp_path / "whole", max_steps=20)
    for steps in (9, 20):
        packtrain.sft(**options, output_dir=tmp_path / "resumed", max_steps=steps, resume=True)
    whole, resumed = ([line["loss"] for line in metrics_of(tmp_path / name)] for name in ("whole", "resumed"))
    assert whole[-1] < whole[0] / 3
    assert resumed == whole


def test_adamw_equals_its_reference_when_the_whole_card_is_busy():
    """Small tensors hide races between a block's threads."""
    torch.manual_seed(0)
    weights, gradient = torch.randn(2, 1 << 25, device="cuda")
    results = []
    for build in (adamw, lambda *arguments: partial(reference_adamw, *arguments)):
        values, mean, square = (each.bfloat16() for each in (weights, 0 * weights, 0 * weights))
        build([TensorSlice("w", values, 0, 0, True)], State(gradient.clone(), mean, square, None))(
            Coefficients(torch.ones((), device="cuda"), 0.1, 0.001, 0.1, 30.0, 1e-8, 0.0, 7)
        )
        results.append(torch.stack([values, mean, square]))
    torch.testing.assert_close(*results, rtol=2**-7, atol=1e-6)
    assert (results[0] != results[1]).float().mean() < 1e-3


def needs_memory(gib):
    if torch.cuda.mem_get_info()[0] < gib << 30:
        pytest.skip(f"needs {gib} GiB of free GPU memory")


@pytest.mark.parametrize("width", [64, 60])  # with descriptors, and with pointers
def test_the_head_with_more_than_2_to_the_31_elements(width):
    needs_memory(8)
    rows, vocabulary = 12_000, 184_448
    torch.manual_seed(0)
    hidden, weight = (torch.randn(size, width, device="cuda", dtype=torch.bfloat16) for size in (rows, vocabulary))
    hidden[-3:] *= 4  # these overflow, and are rescaled
    targets = torch.randint(vocabulary, (rows,), device="cuda")
    head = Head(Logits(weight), scratch_bytes=8 << 30)
    assert head.plan_for(hidden).rows * vocabulary > 2**31
    logprobs, _ = head.logprobs(hidden.requires_grad_(), targets)
    logprobs.sum().backward()

    last = hidden[-64:].detach().double().requires_grad_()
    expected = (last @ weight.double().T).log_softmax(1).gather(1, targets[-64:, None])[:, 0]
    expected.sum().backward()
    assert oracle.error(logprobs[-64:], expected) < 1e-5
    assert oracle.error(hidden.grad[-64:], last.grad) < 5e-3


def test_an_activation_with_more_than_2_to_the_31_elements():
    needs_memory(8)
    gate_up = torch.randn(2**21 + 64, 1040, device="cuda", dtype=torch.bfloat16)
    gate, up = gate_up[-64:].double().chunk(2, 1)
    assert oracle.error(by_hand.gate(gate_up, "silu")[-64:], torch.nn.functional.silu(gate) * up) < 5e-3


def test_pairs_are_scored_after_workers_were_forked_beside_the_card(tmp_path, capsys):
    folder, rows = bf16_model(tmp_path / "model", "qwen3"), tiny.chats(2000)
    pairs = [{"chosen": row["messages"], "rejected": [*row["messages"][:-1], NO]} for row in rows]
    torch.zeros(1, device="cuda")
    assert main(["score", "--model", str(folder), "--data", str(tiny.write_jsonl(tmp_path / "a.jsonl", pairs))]) == 0
    results = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert len(results) == 2000

    reference, tokenizer = oracle.load(folder).cuda(), tiny.tokenizer()
    for side in ("chosen", "rejected"):
        expected = []
        for pair in pairs[::100]:
            ids = tokenizer.apply_chat_template(pair[side])["input_ids"][:-1]
            scored = len(tokenizer.encode(pair[side][-1]["content"])) + 1
            expected.append(oracle.token_logprobs(reference, ids)[-scored:].sum().item())
        assert oracle.error([result[side]["logprob"] for result in results[::100]], expected) < 1e-2
