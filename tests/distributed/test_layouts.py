"""Every way of spreading a model over gloo ranks gives one rank's steps. Each number of ranks is started only once."""

from functools import cache

import pytest
import torch

from packtrain.distributed.mesh import MeshShape
from packtrain.ops import backend
from packtrain.storage.tensor_files import TensorFiles
from tests.support import adapters, mixtures, oracle, ranks, shrinking, tiny, workers

# The large epsilon keeps rounding noise in a near-zero gradient from becoming a whole update.
OPTIONS = {
    "dtype": "float32",
    "micro_batch_tokens": 32,
    "learning_rate": 3e-3,
    "weight_decay": 0.1,
    "adam_epsilon": 1e-4,
}
STEPS = [
    [*tiny.documents([90, 30, 29, 20]), tiny.tree(9, [4, 11])],  # the ranks have unequal numbers of micro-batches
    tiny.documents([17], seed=1),  # only one rank has an example
    [],
    tiny.documents([8, 9, 10] * 20, seed=2),  # more micro-batches than one schedule takes
]
PAIRS = [tiny.tree(5 + seed, [3, 7], seed=seed) for seed in range(3)]
LORA = {"lora_r": 4, "lora_dropout": 0.2}
GEMMA_E = {"layer_types": ["sliding_attention"] * 2 + ["full_attention"] * 2, "num_kv_shared_layers": 1}
GEMMA_DENSE = GEMMA_E | tiny.GEMMA_4_DENSE | {"num_global_key_value_heads": 2}
NATIVE = {
    "keys as values, scaled residual": ("gemma4_text", GEMMA_DENSE, {}),
    "delta rule": ("qwen3_5_text", tiny.CALM_DELTA_NET, {"recompute": "blocks"}),
    "delta rule, lora, new tokens": ("qwen3_5_text", tiny.CALM_DELTA_NET, LORA | {"add_tokens": True}),
    "tied": ("qwen3", {"tie_word_embeddings": True}, {}),
    "biases, recomputed": ("llama", {"attention_bias": True, "mlp_bias": True}, {"recompute": "blocks"}),
    "softcap, small scratch": ("gemma2", {"sliding_window": 8}, {"head_scratch_mib": 1}),
    "stored fused": ("phi3", {}, {}),
    "lora, new tied tokens": ("qwen3", {"tie_word_embeddings": True}, LORA | {"add_tokens": True}),
    "lora, fused, new tokens": ("phi3", {}, LORA | {"add_tokens": True, "recompute": "blocks"}),
    "lora in one block": ("llama", {}, {"lora_r": 4, "lora_target_modules": ["layers.3.mlp.down_proj"]}),
    "stored adapter": ("llama", {}, {"adapter": {"lora_r": 4, "lora_modules_to_save": ["o_proj", "lm_head"]}}),
}
WITH_SIDES = {  # which a pipeline refuses
    "per-layer inputs": ("gemma4", GEMMA_E, {"recompute": "blocks"}),
    "per-layer inputs, lora, new tokens": ("gemma4_text", GEMMA_E, LORA | {"add_tokens": True}),
    "per-layer inputs, lora, frozen table": ("gemma4_text", GEMMA_E, LORA),
}
MIXTURES = {  # with odd numbers of experts
    "experts with biases": ("gpt_oss", mixtures.settings("gpt_oss"), {}),
    "experts after dense layers": (  # which are all that a first stage has
        "qwen3_moe",
        mixtures.settings("qwen3_moe") | {"mlp_only_layers": [0, 1], "num_experts": 5},
        {"recompute": "blocks"},
    ),
    "experts with lora": (
        "glm4_moe",
        {"n_routed_experts": 9, "n_group": 3},
        {"adapter": LORA | {"lora_modules_to_save": ["layers.3.mlp.gate"], "lora_target_modules": "all-linear,gate"}},
    ),
    "experts in groups": ("glm4_moe", {"n_routed_experts": 9, "n_group": 3}, {}),
    "experts beside an mlp": (
        "gemma4_text",
        GEMMA_DENSE | tiny.GEMMA_4_EXPERTS | {"num_global_key_value_heads": 2},
        {},
    ),
}
OTHERS = {
    "fp8": ("llama", {"intermediate_size": 64, "num_attention_heads": 2, "head_dim": 16}, LORA | {"fp8": True}),
    "masters": ("phi3", {}, {"dtype": "bfloat16", "master_weights": True, "learning_rate": 0}),
    "fallback": ("gpt2", None, {"recompute": "blocks"}),
    "fallback with lora": ("gpt_neox", None, LORA),
    "fallback with experts": ("olmoe", None, {"router_aux_loss_coef": 0.1}),
    "unpacked, with weights that one token does not reach": ("rwkv", None, {}),
    "unpacked": ("mamba", None, {}),
}
UNDER_ZERO2 = [
    *("tied", "delta rule", "biases, recomputed", "lora, new tied tokens", "lora in one block", "stored adapter"),
    *("per-layer inputs", "experts with biases", "experts with lora", "masters"),
    *("fallback", "fallback with lora", "unpacked, with weights that one token does not reach"),
]
CASES = [
    *(
        (mesh, name)
        for mesh in (MeshShape(shards=2), MeshShape(tensor=2), MeshShape(stages=2))
        for name in NATIVE | MIXTURES
    ),
    *((mesh, name) for mesh in (MeshShape(shards=2), MeshShape(tensor=2)) for name in WITH_SIDES),
    (MeshShape(shards=2, tensor=2), "per-layer inputs"),
    *((MeshShape(shards=2), name) for name in OTHERS),
    *((MeshShape(zero2=2), name) for name in UNDER_ZERO2),
    (MeshShape(zero2=4), "experts after dense layers"),
    (MeshShape(tensor=2), "masters"),
    (MeshShape(replicas=2), "experts with biases"),
    (MeshShape(stages=4), "experts after dense layers"),
    (MeshShape(shards=4), "experts after dense layers"),  # the last rank gets none
    (MeshShape(1, 2, 2, 1), "experts after dense layers"),
    (MeshShape(tensor=2), "fp8"),
    (MeshShape(stages=2), "fp8"),
    *((MeshShape(replicas=2), name) for name in ("tied", "lora, new tied tokens", "fallback", "unpacked")),
    *(
        (mesh, name)
        for mesh in (
            MeshShape(2, 1, 2, 1),
            MeshShape(1, 2, 2, 1),
            MeshShape(1, 1, 2, 2),
            MeshShape(1, 2, 1, 2),
            MeshShape(2, 2),
            MeshShape(stages=4),
        )
        for name in ("tied", "lora, fused, new tokens")
    ),
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """A function from a case to the start's folder, one rank's result and folder, and those of all ranks."""
    root = tmp_path_factory.mktemp("layouts")
    (root / "tokens.txt").write_text("<new>\nharbour\n<newer>\n")

    @cache
    def job(name):
        family, sizes, options = (NATIVE | MIXTURES | WITH_SIDES | OTHERS)[name]
        model, options = root / name, OPTIONS | options
        if sizes is None:
            shrinking.save_model(model, family)
        else:
            tiny.save_model(model, family, num_hidden_layers=4, **sizes)
        if options.get("add_tokens"):
            options["add_tokens"] = str(root / "tokens.txt")
        if settings := options.pop("adapter", None):
            adapters.trained(model, model := root / f"{name} trained", **settings)
        return model, options

    @cache
    def alone(name):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setattr(backend, "has_fp8", lambda device: True)
            workers.Engine(job(name)[0], **job(name)[1]).save(root / f"{name} start")
            return workers.train_and_save(*job(name), STEPS, PAIRS, root / f"{name} alone")

    @cache
    def together(size):
        cases = [(mesh, name) for mesh, name in CASES if mesh.size == size]
        jobs = [(mesh, *job(name), root / f"{name} {mesh}") for mesh, name in cases]
        found = ranks.spawn(workers.train_in_layouts, size, tmp_path_factory.mktemp("ranks"), jobs, STEPS, PAIRS)
        return dict(zip(cases, zip(*found, strict=True), strict=True))

    return lambda mesh, name: (alone(name), together(mesh.size)[mesh, name], lambda kind: root / f"{name} {kind}")


def tensors_in(folder):
    if (folder / "adapter_config.json").exists():
        return TensorFiles(folder, "adapter_model")
    return oracle.load(folder).state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "name"),
    [case for case in CASES if case[1] not in ("fp8", "masters")],
    ids=lambda each: each if isinstance(each, str) else str(tuple(each)),
)
def test_several_ranks_give_one_ranks_steps_weights_and_optimizer(results, mesh, name):
    expected, of_ranks, folder = results(mesh, name)
    for result in of_ranks:
        assert result["metrics"] == [pytest.approx(metrics, rel=1e-4) for metrics in expected["metrics"]]
        assert oracle.error(result["logprobs"], expected["logprobs"]) < 1e-4
    if name == "tied":  # a stage at either end holds the embeddings, and each tensor rank the norms
        assert max(each["held"] for each in of_ranks) < expected["held"] * mesh.replicas / mesh.size * (
            1.02 + mesh.stages / 8
        )

    start, alone, spread = (tensors_in(folder(kind)) for kind in ("start", "alone", mesh))
    moments, their_moments = (TensorFiles(folder(kind) / "checkpoint", "optimizer") for kind in ("alone", mesh))
    assert (spread.keys(), their_moments.keys()) == (alone.keys(), moments.keys())
    changes = ({key: each[key] - start[key] for key in start} for each in (spread, alone))
    for ours, reference in (changes, (their_moments, moments)):
        oracle.assert_same_step((1, ours), (1, reference))


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [MeshShape(shards=2), MeshShape(stages=2)])
def test_fp8_on_whole_layers_starts_as_one_rank_does(results, mesh):
    """Later on, a last bit of difference flips some rounding to 8 bits."""
    expected, of_ranks, _ = results(mesh, "fp8")
    for result in of_ranks:
        assert result["metrics"][:2] == [pytest.approx(metrics, rel=1e-4) for metrics in expected["metrics"][:2]]


@pytest.mark.slow
def test_fp8_on_tensor_ranks_differs_from_one_rank_only_by_its_scales(results):
    expected, of_ranks, _ = results(MeshShape(tensor=2), "fp8")
    for result in of_ranks:
        assert result["metrics"][0]["loss"] == pytest.approx(expected["metrics"][0]["loss"], rel=1e-2)
        assert result["metrics"][0]["grad_norm"] == pytest.approx(expected["metrics"][0]["grad_norm"], rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [MeshShape(shards=2), MeshShape(tensor=2), MeshShape(zero2=2)])
def test_in_bf16_each_rank_starts_its_master_weights_from_its_own_part_of_the_files(results, mesh):
    expected, [first, _], folder = results(mesh, "masters")
    stored, masters = (
        TensorFiles(folder("start").with_name("masters"), "model"),
        TensorFiles(folder(mesh) / "checkpoint", "optimizer"),
    )
    assert all(torch.equal(masters[f"{name}.master"], stored[name]) for name in stored)
    assert first["metrics"][0] == pytest.approx(expected["metrics"][0], rel=2e-2)
