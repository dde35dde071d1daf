"""`--recompute offload`, with tiles and chunks so small that a tiny batch has many."""

from collections import defaultdict

import pytest
import torch

from packtrain import Engine, UsageError, distill, dpo, grpo
from packtrain.distributed.mesh import MeshShape
from packtrain.layers import offload, tiling
from packtrain.layers.block import Block
from packtrain.layers.branch import BranchModules
from packtrain.layers.linear import Linear
from packtrain.layers.norm import RmsNorm
from packtrain.layers.offload import HostMemory
from packtrain.models.decoder import Decoder
from packtrain.ops import backend
from packtrain.ops.fp8 import Operand
from tests.support import offloading, oracle, preferences, ranks, shrinking, tiny
from tests.support.faults import on_call, raiser
from tests.support.peak import PeakBytes
from tests.support.routes import ON_GPU
from tests.support.runs import metrics_of

EXAMPLES = [*tiny.documents([13, 2, 40]), tiny.tree(9, [4, 11])]
LORA = {"lora_r": 4, "lora_dropout": 0.2}
ROUTER_LOSS = {"router_aux_loss_coef": 0.5}
EXACT = {"dtype": "float32", "adam_epsilon": 1e-4, "learning_rate": 3e-3}


@pytest.fixture(autouse=True)
def _small_tiles():
    with offloading.small_tiles():
        yield


def steps(folder, **options):
    """Two, so that the second finds the first's chunks and gradient sums, and LoRA's B is no longer zero."""
    engine, found = Engine(folder, **EXACT | options), []
    for _ in range(2):
        engine.forward_backward(EXAMPLES)
        found.append((engine.gradients.flat.clone(), engine.step()))
    return found


@pytest.mark.parametrize(
    ("family", "sizes", "options"),
    [
        ("llama", {}, {"micro_batch_tokens": 30}),
        ("llama", {}, {"lora_r": 4, "lora_target_modules": ["layers.1.mlp.down_proj"]}),  # the first block is frozen
        ("llama", {"intermediate_size": 64, "num_attention_heads": 2, "head_dim": 16}, LORA | {"fp8": True}),
        ("gemma4_text", tiny.GEMMA_4_EXPERTS | {"hidden_size_per_layer_input": 10}, LORA),
        ("qwen3_5_moe_text", tiny.CALM_DELTA_NET, LORA | ROUTER_LOSS),
    ],
    ids=["micro-batches", "one layer trained", "fp8", "sides and dropout", "router's loss and load"],
)
def test_steps_equal_plain_ones(tmp_path, monkeypatch, family, sizes, options):
    if ON_GPU and "fp8" in options:
        pytest.skip("there FP8 needs bf16")
    monkeypatch.setattr(backend, "has_fp8", lambda device: True)
    folder = tiny.save_model(tmp_path, family, **sizes)
    found, expected = (steps(folder, recompute=level, **options) for level in ("offload", "cheap"))
    for (gradient, metrics), (plain_gradient, plain_metrics) in zip(found, expected, strict=True):
        assert oracle.error(gradient, plain_gradient) < 1e-4
        assert metrics == pytest.approx(plain_metrics, rel=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "gemma4_text", "lfm2"])
def test_no_linear_layer_or_norm_of_a_block_takes_more_than_a_tile(tmp_path, monkeypatch, family):
    engine = Engine(tiny.save_model(tmp_path, family), dtype="float32", recompute="offload", **LORA)
    in_blocks, taken = {each for block in engine.model.blocks for each in block.modules()}, defaultdict(set)

    def note(module, values, *_):
        taken[module].add(len(values.plain if isinstance(values, Operand) else values))

    for method in ("taped_forward", "taped_backward"):
        on_call(monkeypatch, Linear, method, range(10**6), note)
    for method in ("add_and_norm", "taped_forward"):
        on_call(monkeypatch, RmsNorm, method, range(10**6), note)
    engine.forward_backward(tiny.documents([40]))
    assert {each for each in in_blocks if isinstance(each, Linear)} <= taken.keys()
    assert {max(rows) for module, rows in taken.items() if module in in_blocks} == {16}


def peak_bytes(folder, monkeypatch, **sizes):
    """Of a second step, which has the first one's chunks."""
    monkeypatch.setattr(tiling, "TILE_TOKENS", 32)
    engine = Engine(tiny.save_model(folder, "llama", **sizes), dtype="float32", recompute="offload")
    rows = tiny.documents([64] * 8)
    engine.forward_backward(rows)
    with PeakBytes() as made:
        engine.forward_backward(rows)
    return made.peak


def test_memory_grows_neither_with_the_blocks_nor_with_a_whole_rows_mlp(tmp_path, monkeypatch):
    small, deep, wide = (
        peak_bytes(tmp_path / str(number), monkeypatch, hidden_size=192, **sizes)
        for number, sizes in enumerate([{}, {"num_hidden_layers": 6}, {"intermediate_size": 1024}])
    )
    assert deep == small
    assert wide - small < 512 * 1024 * 4  # less than one of the MLP's activations


def test_later_steps_pin_nothing_and_chunks_waste_less_than_one_for_a_block(model_folder, monkeypatch):
    engine, made = Engine(model_folder, dtype="float32", recompute="offload"), []
    on_call(monkeypatch, HostMemory, "_new_chunk", range(10**6), made.append)
    engine.forward_backward(tiny.documents([67]))
    config, first = engine.model.config, len(made)
    assert 0 <= first / config.num_hidden_layers - 67 * config.hidden_size * 4 / offload.CHUNK_BYTES < 1
    engine.forward_backward(tiny.documents([20, 47]))
    engine.logprobs(tiny.documents([100]))
    assert len(made) == first


@pytest.mark.parametrize(("owner", "method"), [(Block, "taped_forward"), (BranchModules, "backward")])
def test_a_pass_that_failed_leaves_nothing_to_the_next(model_folder, monkeypatch, owner, method):
    engine = Engine(model_folder, dtype="float32", recompute="offload")
    on_call(monkeypatch, owner, method, [2], raiser(torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        engine.forward_backward(tiny.documents([50], seed=5))
    expected = oracle.loss_and_gradients(oracle.load(model_folder), EXAMPLES)
    oracle.assert_same_step(oracle.engine_loss_and_gradients(engine, EXAMPLES), expected)


def test_a_trunk_longer_than_a_micro_batch_is_computed_once(model_folder, monkeypatch):
    tree, computed = tiny.tree(60, [3] * 10), []
    on_call(monkeypatch, Decoder, "forward", range(99), lambda _, batch, *__: computed.append(len(batch.tokens)))
    engine = Engine(model_folder, dtype="float32", recompute="offload", micro_batch_tokens=32)
    found = oracle.engine_loss_and_gradients(engine, [tree])
    assert computed == [tree.num_tokens]
    oracle.assert_same_step(found, oracle.loss_and_gradients(oracle.load(model_folder), [tree]))


def test_a_model_on_transformers_layers_is_refused(tmp_path):
    with pytest.raises(UsageError, match="--recompute offload needs packtrain's own decoder"):
        Engine(shrinking.save_model(tmp_path, "gpt2"), recompute="offload")


def length_reward(completions, **_):
    return [len(str(each)) for each in completions]


@pytest.mark.slow
@pytest.mark.parametrize("method", [dpo, grpo, distill])
def test_methods_with_a_second_model_give_the_same_run(job, tmp_path, method):
    job |= EXACT | {"max_steps": 2, "cache_dir": tmp_path / "cache"}
    if method is dpo:
        job |= {"data": preferences.pairs(12)}
    elif method is grpo:
        job |= {"data": [{"prompt": word} for word in tiny.WORDS], "reward": [length_reward], "beta": 0.1}
        job |= {"num_generations": 3, "max_completion_length": 6}
    else:
        job |= {"teacher_model": tiny.save_model(tmp_path / "teacher", "qwen3"), "max_completion_length": 6}
    for level in ("offload", "cheap"):
        method(**job | {"recompute": level, "output_dir": tmp_path / level})
    for found, expected in zip(*(metrics_of(tmp_path / level) for level in ("offload", "cheap")), strict=True):
        assert (found["loss"], found["grad_norm"]) == pytest.approx(
            (expected["loss"], expected["grad_norm"]), 1e-4, 1e-6
        )


@pytest.mark.slow
def test_ranks_with_different_numbers_of_tiles_equal_one(tmp_path):
    """On a GPU these are two NCCL ranks that share it."""
    dense = tiny.save_model(tmp_path / "dense", "llama", num_hidden_layers=4)
    mixture = tiny.save_model(tmp_path / "mixture", "qwen3_moe", num_hidden_layers=4)
    kinds = [(dense, {}), (dense, LORA), (mixture, ROUTER_LOSS)]
    kinds = [(folder, EXACT | {"micro_batch_tokens": 41} | options) for folder, options in kinds]
    meshes = MeshShape(shards=2), MeshShape(zero2=2), MeshShape(tensor=2), MeshShape(stages=2)
    jobs = [(mesh, *kind) for mesh in meshes for kind in kinds]
    alone = [[pytest.approx(each, rel=1e-4) for each in offloading.train(*kind, EXAMPLES)] for kind in kinds]
    (tmp_path / "ranks").mkdir()
    for of_rank in ranks.spawn(offloading.train_in_layouts, 2, tmp_path / "ranks", jobs, EXAMPLES, on_gpu=ON_GPU):
        assert of_rank == alone * len(meshes)
