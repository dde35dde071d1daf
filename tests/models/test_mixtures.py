"""Mixtures of experts: uneven routing, the router loss, the load's metrics, and configs at the edge."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import packtrain
from packtrain import Engine, Example, UsageError
from packtrain.layers.block import Block
from packtrain.layers.router import Router
from packtrain.models.decoder import Decoder
from packtrain.models.hf.spec import ModelSpec
from tests.support import mixtures, oracle, published, tiny
from tests.support.faults import on_call, raiser
from tests.support.runs import events_of, metrics_of

EXAMPLES = [*tiny.documents([2, 13]), tiny.tree(9, [4, 11, 20])]
FEW_TOKENS = [Example.of(([7, 8, 9], [0, 1, 1]))]  # too few to reach every expert, but enough to attend
LOAD = ("expert_imbalance", "idle_experts")


def assert_exact(folder, examples=EXAMPLES, engine=None):
    engine = engine or Engine(folder, dtype="float32")
    assert isinstance(engine.model, Decoder)
    actual = oracle.engine_loss_and_gradients(engine, examples)
    oracle.assert_same_step(actual, oracle.loss_and_gradients(oracle.load(folder), examples))
    return actual[1]


def step_metrics(engine, examples):
    engine.forward_backward(examples)
    return engine.step(learning_rate=0)


@pytest.mark.parametrize("family", mixtures.FAMILIES)
def test_an_expert_without_a_token_has_a_zero_gradient_and_not_the_last_steps(tmp_path, family):
    engine = Engine(folder := mixtures.save_model(tmp_path, family), dtype="float32")
    before, after = (assert_exact(folder, examples, engine) for examples in (EXAMPLES, FEW_TOKENS))
    is_idle = mixtures.expert_load(oracle.load(folder), FEW_TOKENS)[-1] == 0
    last = f"model.layers.{len(engine.model.layers) - 1}."
    names = [name for name in after if name.startswith(last) and ".experts." in name]
    assert len(names) >= 2
    for name in names:
        assert before[name][is_idle].any()
        assert not after[name][is_idle].any()


@pytest.mark.parametrize(("family", "bias"), [("gpt_oss", "router.bias"), ("glm4_moe", "e_score_correction_bias")])
def test_the_same_experts_may_get_all_tokens(tmp_path, family, bias):
    tensors = published.tensors_in(folder := mixtures.save_model(tmp_path, family))
    for name, tensor in tensors.items():
        if name.endswith(bias):
            tensor[3:6] += 9
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert_exact(folder)
    metrics, experts = (
        step_metrics(Engine(folder, dtype="float32"), EXAMPLES),
        oracle.load(folder).config.num_local_experts,
    )
    assert [metrics[name] for name in LOAD] == pytest.approx([experts / 3, 1 - 3 / experts])


@pytest.mark.parametrize("family", mixtures.FAMILIES)
@pytest.mark.parametrize("examples", [EXAMPLES, FEW_TOKENS], ids=["many tokens", "few"])
def test_the_load_is_that_of_transformers_routers_however_the_step_is_cut(tmp_path, family, examples):
    load = mixtures.expert_load(oracle.load(folder := mixtures.save_model(tmp_path, family)), examples).numpy()
    expected = [np.mean(load.max(1) / load.mean(1)), np.mean(load == 0)]
    for tokens, recompute in [(1, "cheap"), (30, "blocks"), (4096, "nothing")]:
        engine = Engine(folder, dtype="float32", micro_batch_tokens=tokens, recompute=recompute)
        step_metrics(engine, tiny.documents([9], seed=3))  # neither an earlier step counts, nor an evaluation
        engine.evaluate(EXAMPLES)
        metrics = step_metrics(engine, examples)
        assert [metrics[name] for name in LOAD] == pytest.approx(expected, rel=1e-12)


def test_padding_changes_neither_the_router_loss_nor_the_load(tmp_path):
    engine, rows = Engine(folder := mixtures.save_model(tmp_path, "qwen3_moe"), dtype="float32"), []
    engine.model.layers[0].register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    unpadded = step_metrics(engine, EXAMPLES)
    engine.model.token_multiple = 256
    assert step_metrics(engine, EXAMPLES) == pytest.approx(unpadded, rel=1e-5)
    assert rows == [sum(example.num_tokens for example in EXAMPLES), 256]
    assert_exact(folder, engine=engine)


def test_a_step_that_is_repeated_for_lack_of_memory_counts_once(tmp_path, job, monkeypatch):
    job |= {"model": mixtures.save_model(tmp_path / "base", "mixtral"), "max_steps": 3, "adam_epsilon": 1e-4}
    job |= {"dtype": "float32"}
    packtrain.sft(**job | {"output_dir": tmp_path / "calm"})
    on_call(monkeypatch, Block, "taped_backward", [4], raiser(torch.OutOfMemoryError()))  # one block has counted
    packtrain.sft(**job)
    assert len(events_of(job["output_dir"], "out_of_memory")) == 1
    for found, expected in zip(metrics_of(job["output_dir"]), metrics_of(tmp_path / "calm"), strict=True):
        for name in (*LOAD, "auxiliary_loss", "loss"):
            assert found[name] == pytest.approx(expected[name], rel=1e-5)


@pytest.mark.parametrize("family", mixtures.FAMILIES)
def test_a_recomputed_block_chooses_the_same_experts_in_bf16(tmp_path, monkeypatch, family):
    options = {"dtype": "bfloat16", "recompute": "blocks", "cuda_graphs": False}
    engine, choices, route = Engine(mixtures.save_model(tmp_path, family), **options), {}, Router.route
    step_metrics(engine, EXAMPLES)  # on a GPU, the first step also warms up

    def noting(router, *arguments):
        routing = route(router, *arguments)
        choices.setdefault(router, []).append(routing.chosen)
        return routing

    monkeypatch.setattr(Router, "route", noting)
    engine.forward_backward(tiny.documents([300, 200]))
    assert len(choices) > 1
    for forward, recomputed in choices.values():
        assert torch.equal(forward, recomputed)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 7}),
        ("qwen3_moe", {"num_experts": 1, "num_experts_per_tok": 1}),
        ("gpt_oss", {"num_experts_per_tok": 7}),
        ("glm4_moe", {"num_experts_per_tok": 6}),  # all that two groups hold
        ("glm4_moe", {"num_experts_per_tok": 12, "topk_group": 4}),
        ("gemma4_text", {"top_k_experts": 7}),
    ],
)
def test_a_token_may_choose_every_expert(tmp_path, family, overrides):
    assert_exact(mixtures.save_model(tmp_path, family, **overrides))


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_moe", {"num_experts": 0}),
        ("qwen3_moe", {"mlp_only_layers": [0, 1]}),
        ("glm4_moe", {"first_k_dense_replace": 3, "n_routed_experts": 0}),
    ],
)
def test_a_mixture_whose_layers_are_all_dense_is_a_dense_model(tmp_path, family, overrides):
    assert_exact(folder := mixtures.save_model(tmp_path, family, router_loss=False, **overrides))
    assert step_metrics(Engine(folder), EXAMPLES).keys() == {"loss", "grad_norm"}
    with pytest.raises(UsageError, match="has no router loss"):
        Engine(folder, router_aux_loss_coef=0.1).prepare()


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 8}),
        ("qwen3_moe", {"decoder_sparse_step": 0}),
        ("qwen3_5_moe_text", {"num_experts": 0}),
        ("mixtral", {"num_experts_per_tok": 0}),
        ("mixtral", {"num_key_value_heads": 4}),
        ("gpt_oss", {"num_local_experts": 2}),
        ("gemma4_text", {"top_k_experts": None}),
        *(("glm4_moe", {"n_group": groups}) for groups in (0, 5, 12)),
        *(("glm4_moe", {"topk_group": groups}) for groups in (0, 5)),
        ("glm4_moe", {"num_experts_per_tok": 7}),  # more than two groups hold
    ],
)
def test_sizes_that_cannot_work_are_refused_from_the_config_alone(tmp_path, chats_file, family, overrides):
    tiny.config(family, **mixtures.FAMILIES[family] | overrides).save_pretrained(base := tmp_path / "base")
    tiny.tokenizer().save_pretrained(base)
    ((key, value),) = overrides.items()
    with pytest.raises(UsageError, match=f"config.json has .*{key} {value}.* Correct it"):
        packtrain.sft(base, chats_file, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
def test_a_shared_expert_of_width_0_trains_on_the_fallback_and_is_saved(tmp_path, job, caplog):
    base = mixtures.save_model(tmp_path / "base", "glm4_moe", n_shared_experts=0)
    for steps in (1, 2):
        packtrain.sft(**job | {"model": base}, max_steps=steps, resume=True)
    assert "has n_shared_experts 0" in caplog.text
    saved = job["output_dir"]
    assert published.tensors_in(saved).keys() == published.tensors_in(base).keys()
    actual = torch.cat(Engine(saved, dtype="float32").logprobs(EXAMPLES))
    assert oracle.error(actual, oracle.logprobs(oracle.load(saved), EXAMPLES)) < 1e-5


def test_the_option_sets_the_router_loss_either_way(tmp_path, caplog):
    on = mixtures.save_model(tmp_path / "on", "mixtral")
    off = mixtures.save_model(tmp_path / "off", "mixtral", output_router_logits=False)
    assert_exact(on, engine=Engine(off, dtype="float32", router_aux_loss_coef=0.7))
    assert_exact(off, engine=Engine(on, dtype="float32", router_aux_loss_coef=0))
    assert not caplog.text
    assert_exact(off)
    assert "--router-aux-loss-coef 0.7 turns it on" in caplog.text


def test_glms_choice_bias_and_prediction_layer_are_saved_bit_for_bit_from_bf16(tmp_path):
    base = mixtures.save_model(tmp_path / "base", "glm4_moe")
    before = published.tensors_in(base)
    draft = {
        name.replace(".2.", ".3.", 1): each + 1 for name, each in before.items() if name.startswith("model.layers.2.")
    }
    before |= draft | {"model.layers.3.eh_proj.weight": torch.randn(48, 96)}
    save_file(before, base / "model.safetensors", {"format": "pt"})
    published.train_and_save(base, tmp_path / "saved", dtype="bfloat16")
    after = published.tensors_in(tmp_path / "saved")
    assert {name: each.shape for name, each in after.items()} == {name: each.shape for name, each in before.items()}
    for name, each in before.items():
        is_kept = name.startswith("model.layers.3.") or name.endswith("e_score_correction_bias")
        assert after[name].dtype == (torch.float32 if is_kept else torch.bfloat16)
        assert torch.equal(after[name].float(), each) == is_kept, name


@pytest.mark.parametrize("family", mixtures.FAMILIES)
def test_master_weights_start_from_the_files_digits(tmp_path, family):
    engine = Engine(folder := mixtures.save_model(tmp_path, family), dtype="bfloat16", master_weights=True)
    masters = {piece.name: piece.values.cpu() for piece in engine.optimizer.pieces()}
    for name, parameter in oracle.load(folder).named_parameters():
        assert torch.equal(masters[f"{name}.master"], parameter), name


@pytest.mark.parametrize(
    ("family", "options"),
    [("mixtral", {"dtype": "float32"}), ("glm4_moe", {"dtype": "bfloat16", "master_weights": True})],
)
def test_a_run_that_began_on_the_fallback_goes_on_natively(tmp_path, job, monkeypatch, family, options):
    """Version 0.1 trained these there."""
    job |= options | {"model": mixtures.save_model(tmp_path / "base", family), "adam_epsilon": 1e-4, "resume": True}
    job |= {"lr_scheduler_type": "constant"}
    with monkeypatch.context() as patch:
        patch.setattr(ModelSpec, "why_fallback", "no family yet")
        packtrain.sft(**job, max_steps=2)
        packtrain.sft(**job | {"output_dir": tmp_path / "whole"}, max_steps=5)
    packtrain.sft(**job, max_steps=5)
    resumed, whole = metrics_of(job["output_dir"]), metrics_of(tmp_path / "whole")
    assert ["idle_experts" in line for line in resumed] == [False] * 2 + [True] * 3
    tolerance = 1e-4 if options["dtype"] == "float32" else 2e-2
    assert [line["loss"] for line in resumed] == pytest.approx([line["loss"] for line in whole], rel=tolerance)
    assert published.tensors_in(job["output_dir"]).keys() == published.tensors_in(job["model"]).keys()
