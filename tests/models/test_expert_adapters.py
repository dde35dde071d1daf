"""LoRA on a mixture's experts means the same in packtrain, in PEFT and merged."""

import json
import re
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import packtrain
from packtrain import Engine, UsageError
from packtrain.cli.main import main
from packtrain.engine.adapter_switch import AdapterSwitch
from packtrain.models.families.architecture import Architecture
from tests.models.test_adapters import assert_is_refused_everywhere, edit_config, merged
from tests.support import adapters, mixtures, oracle, published, shrinking, tiny
from tests.support.runs import repeatable_metrics_of

# PEFT warns when it starts a LoRA anew that the file lacks, and when it ignores a setting.
pytestmark = [pytest.mark.filterwarnings("error:Found .* adapter keys"), pytest.mark.filterwarnings("error:::peft")]

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
EXAMPLES = [*tiny.documents([2, 21]), tiny.tree(5, [4, 7])]
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")

    def base_of(family):
        folder = root / family
        return folder if folder.exists() else adapters.save_mixture(folder, family)

    return base_of


def in_peft(base, adapter):
    return peft.PeftModel.from_pretrained(published.in_class_of(base), adapter, is_trainable=True).eval()


def with_lora(engine):
    """The last two parts of the names of the layers that have LoRA."""
    return {".".join(name.split(".")[-2:]) for name in engine.loaded.adapter.ranks}


def assert_exports_as(expected, base, adapter):
    """The merged model has the weights of `expected`, in the base's layout."""
    folder = merged(adapter, adapter.with_name(f"{adapter.name}-merged"))
    shapes = [{key: each.shape for key, each in published.tensors_in(path).items()} for path in (folder, base)]
    assert shapes[0] == shapes[1]
    torch.testing.assert_close(published.in_class_of(base, folder).state_dict(), expected.state_dict())


def assert_is_pefts(engine, reference, base, adapter):
    """`engine` and `reference` hold the `adapter`."""
    for examples in (EXAMPLES, tiny.documents([2])):  # the second leaves most experts without a token
        actual = oracle.engine_loss_and_gradients(engine, examples)
        expected = adapters.loss_and_gradients(reference, examples)
        assert {name: each.shape for name, each in actual[1].items()} == {k: v.shape for k, v in expected[1].items()}
        oracle.assert_same_step(actual, expected)
    expected = oracle.logprobs(reference, EXAMPLES)
    assert oracle.error(expected, oracle.logprobs(published.in_class_of(base), EXAMPLES)) > 1e-3
    assert oracle.error(torch.cat(Engine(adapter, dtype="float32").logprobs(EXAMPLES)), expected) < 1e-5
    assert_exports_as(reference.merge_and_unload(), base, adapter)


def assert_trains_on(engine, base, folder):
    before = torch.cat(engine.logprobs(EXAMPLES))
    engine.forward_backward(EXAMPLES)
    engine.step(learning_rate=0.01)
    engine.save(folder)
    after = torch.cat(engine.logprobs(EXAMPLES))
    assert after.sum() > before.sum()
    assert oracle.error(oracle.logprobs(in_peft(base, folder), EXAMPLES), after) < 1e-5
    assert oracle.error(torch.cat(Engine(folder, dtype="float32").logprobs(EXAMPLES)), after) < 1e-5


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in mixtures.FAMILIES),
        ("qwen3_moe", {"lora_target_modules": "experts,gate", "use_rslora": True, "gradient_checkpointing": True}),
        ("qwen3_moe", {"lora_target_modules": "mlp.down_proj,2.mlp.experts.gate_up_proj"}),
        ("qwen3_5_moe_text", {"lora_target_modules": "down_proj,gate,shared_expert_gate"}),
        ("gpt_oss", {"lora_target_modules": "all-linear,router"}),
        ("gemma4_text", {"lora_target_modules": "proj,gate_up_proj"}),
        ("glm4_moe", {"lora_target_modules": "mlp.gate_proj,shared_experts.down_proj"}),
        ("glm4_moe", {"lora_modules_to_save": "gate"}),
        ("gemma4_text", {"lora_modules_to_save": "router"}),
        ("mixtral", {"lora_modules_to_save": "layers.1.mlp.experts"}),
        ("gpt_oss", {"lora_modules_to_save": "experts,router"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value.values())),
)
def test_a_step_is_pefts_and_the_adapter_loads_and_merges(base_of, tmp_path, family, options):
    base, adapter = base_of(family), tmp_path / "adapter"
    engine = adapters.trained(base, adapter, **options)
    assert_is_pefts(engine, in_peft(base, adapter), base, adapter)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4_moe"])
def test_an_adapter_for_a_multimodal_mixture_has_its_published_names(tmp_path, family):
    base, adapter = published.BASES[family](tmp_path / "base"), tmp_path / "adapter"
    engine = adapters.trained(base, adapter)
    assert "experts.down_proj" in with_lora(engine)
    assert_is_pefts(engine, in_peft(base, adapter), base, adapter)


def test_switched_off_it_scores_as_its_base(base_of, tmp_path):
    engine = adapters.trained(base_of("mixtral"), tmp_path, lora_target_modules="all-linear,gate")
    with AdapterSwitch(engine).off():
        actual = torch.cat(engine.logprobs(EXAMPLES))
    assert oracle.error(actual, oracle.logprobs(oracle.load(base_of("mixtral")), EXAMPLES)) < 1e-5


ATTENTION = {f"self_attn.{each}_proj" for each in "qkvo"}
EXPERTS = {"experts.gate_up_proj", "experts.down_proj"}
MLPS = {f"{mlp}.{each}_proj" for mlp in ("mlp", "shared_experts") for each in ("gate", "up", "down")}


@pytest.mark.parametrize(
    ("family", "targets", "expected"),
    [
        ("glm4_moe", "", ATTENTION | EXPERTS | MLPS),
        ("glm4_moe", "all-linear", ATTENTION | EXPERTS | MLPS),
        ("glm4_moe", "gate_proj,up_proj,down_proj", EXPERTS | MLPS),
        ("glm4_moe", "q_proj,k_proj,v_proj,o_proj", ATTENTION),
        ("glm4_moe", "experts", EXPERTS),
        ("gpt_oss", "gate_up_proj", {"experts.gate_up_proj"}),
        ("gpt_oss", "mlp.experts.down_proj", {"experts.down_proj"}),
        ("mixtral", "w1,w2,w3", EXPERTS),
        ("mixtral", "w2,gate", {"experts.down_proj", "mlp.gate"}),
        ("gemma4_text", "router", {"router.proj"}),
    ],
)
def test_targets_mean_what_people_mean_by_them(base_of, family, targets, expected):
    assert with_lora(Engine(base_of(family), lora_r=2, lora_target_modules=targets or [])) == expected


@pytest.mark.parametrize(
    ("option", "names", "message"),
    [
        ("lora-target-modules", "q_proj,up_proj", "are one matrix, so name both"),
        ("lora-target-modules", "w1,w2", "are one matrix, so name both"),
        ("lora-target-modules", "all-linear,router", "router is not a layer.* gate, gate_proj, gate_up_proj"),
        ("lora-modules-to-save", "down_proj", "PEFT saves only together. Name experts"),
        ("lora-modules-to-save", "gate_up_proj", "PEFT saves only together. Name experts"),
    ],
)
def test_names_that_would_leave_something_out_are_refused(base_of, capsys, option, names, message):
    base = base_of("glm4_moe")
    with pytest.raises(UsageError, match=message):
        Engine(base, lora_r=2, **{option.replace("-", "_"): names}).prepare()
    assert main(f"plan --model {base} --gpu h100 --lora-r 2 --{option} {names}".split()) == 2
    assert re.search(message, " ".join(capsys.readouterr().err.split()))


@pytest.mark.parametrize("family", ["olmoe", "deepseek_v3"])
def test_the_fallback_says_that_its_experts_get_no_lora(tmp_path, caplog, family):
    base = shrinking.save_model(tmp_path / "base", family)
    engine = adapters.trained(base, tmp_path / "adapter", lora_dropout=0.1)
    assert caplog.text.count("The experts get no LoRA") == 1
    expected = oracle.logprobs(in_peft(base, tmp_path / "adapter"), EXAMPLES)
    assert oracle.error(torch.cat(engine.logprobs(EXAMPLES)), expected) < 1e-5


def test_the_fallback_refuses_lora_on_experts(tmp_path, capsys):
    base = shrinking.save_model(tmp_path / "base", "olmoe")
    adapters.made_by_peft(oracle.load(base), tmp_path / "adapter", target_modules=[], target_parameters=STACKS)
    assert_is_refused_everywhere(tmp_path / "adapter", "only the experts of a native family", capsys)


def test_a_run_with_dropout_opens_in_peft_and_resumes_exactly(base_of, tmp_path, chats_file):
    base = base_of("glm4_moe")
    options = {"lora_r": 4, "lora_dropout": 0.3, "learning_rate": 0.01, "lr_scheduler_type": "constant"}
    options |= {"dtype": "float32", "master_weights": True, "batch_size": 2}
    packtrain.sft(base, chats_file, tmp_path / "whole", max_steps=4, **options)
    for steps in (2, 4):
        packtrain.sft(base, chats_file, tmp_path / "resumed", max_steps=steps, resume=True, **options)
    assert repeatable_metrics_of(tmp_path / "resumed") == repeatable_metrics_of(tmp_path / "whole")
    whole, resumed = (load_file(tmp_path / name / WEIGHTS) for name in ("whole", "resumed"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    engine = Engine(tmp_path / "whole", dtype="float32")
    assert engine.model.noise.rate == 0.3
    expected = oracle.logprobs(in_peft(base, tmp_path / "whole"), EXAMPLES)
    assert oracle.error(torch.cat(engine.logprobs(EXAMPLES)), expected) < 1e-5


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_oss", {"target_modules": "all-linear", "target_parameters": [f"1.{each}" for each in STACKS]}),
        ("gpt_oss", {"target_parameters": ["down_proj", "router.weight"], "alpha_pattern": {"router.weight": 3}}),
        ("qwen3_moe", {"target_modules": "all-linear"}),  # which PEFT extends to the experts and the router
        ("glm4_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"], "modules_to_save": ["gate"]}),
        ("mixtral", {"target_parameters": STACKS[::-1], "rank_pattern": {"0.mlp.experts.down_proj": 1}}),
        ("gemma4_text", {"target_parameters": ["gate_up_proj", "q_proj.weight"], "use_rslora": True}),
    ],
)
def test_pefts_adapter_on_experts_scores_merges_and_trains_on(base_of, tmp_path, family, settings):
    base, adapter = base_of(family), tmp_path / "theirs"
    reference = adapters.made_by_peft(oracle.load(base), adapter, **{"target_modules": []} | settings)
    engine = Engine(adapter, dtype="float32")
    assert_is_pefts(engine, reference, base, adapter)
    assert_trains_on(engine, base, tmp_path / "ours")


def test_an_adapter_on_the_experts_of_the_text_class_gets_the_published_names(tmp_path):
    base = published.BASES["qwen3_5_moe"](tmp_path / "base")
    settings = {"target_modules": ["q_proj"], "target_parameters": [*STACKS, "gate.weight"]}
    patterns = {"rank_pattern": {"gate_up_proj": 2}, "alpha_pattern": {"down_proj": 3, "gate.weight": 5}}
    reference = adapters.made_by_peft(oracle.load(base), tmp_path / "theirs", **settings, **patterns)
    expected, engine = oracle.logprobs(reference, EXAMPLES), Engine(tmp_path / "theirs", dtype="float32")
    assert oracle.error(torch.cat(engine.logprobs(EXAMPLES)), expected) < 1e-5
    folder = merged(tmp_path / "theirs", tmp_path / "merged")
    assert oracle.error(oracle.logprobs(published.in_class_of(base, folder), EXAMPLES), expected) < 1e-5
    assert_trains_on(engine, base, tmp_path / "ours")


def rewrite(folder, change):
    """As from another trainer, with no checksums and no record of the base."""
    save_file({key: each.clone() for key, each in change(load_file(folder / WEIGHTS)).items()}, folder / WEIGHTS)
    (folder / ".packtrain.json").unlink(missing_ok=True)


def swapped(tensors, experts=7):
    """PEFT 0.18 took [experts, outputs, inputs] for [experts, inputs, outputs]."""
    result = {}
    for key in (key for key in tensors if "lora_A" in key):
        down, up = tensors[key], tensors[key.replace("lora_A", "lora_B")]
        result[key] = torch.cat([up[:, expert::experts].T for expert in range(experts)])
        result[key.replace("lora_A", "lora_B")] = torch.stack([each.T for each in down.chunk(experts)], 2).flatten(1)
    return result


@pytest.mark.parametrize("width", [20, 24])  # at 24 the first stack is square, and only the second shows the swap
def test_an_adapter_of_an_older_peft_has_a_and_b_swapped(tmp_path, width):
    base, adapter = tiny.save_model(tmp_path / "base", "qwen3_moe", moe_intermediate_size=width), tmp_path / "theirs"
    reference = adapters.made_by_peft(oracle.load(base), adapter, target_modules=[], target_parameters=STACKS)
    rewrite(adapter, swapped)
    edit_config(adapter, peft_version="0.18.1")
    engine = Engine(adapter, dtype="float32")
    assert_is_pefts(engine, reference, base, adapter)
    assert_trains_on(engine, base, tmp_path / "ours")


def test_square_experts_are_refused_where_they_may_be_swapped(tmp_path, capsys):
    base, adapter = tiny.save_model(tmp_path / "base", "qwen3_moe", moe_intermediate_size=24), tmp_path / "adapter"
    adapters.trained(base, adapter, lora_target_modules="gate_up_proj")
    Engine(adapter).prepare()
    edit_config(adapter, peft_version="0.18.1")
    assert_is_refused_everywhere(adapter, "may have swapped the A and B", capsys)


def made_with_transformers_4(base, folder, targets, ranks, alphas, **settings):
    """Writes LoRA for the layers of the base's files, and returns the model with each merged into its own matrix."""
    generator, weights, lora = torch.Generator().manual_seed(0), published.tensors_in(base), {}
    for key, weight in weights.items():
        module = key.removesuffix(".weight")
        if re.fullmatch(targets, module) if isinstance(targets, str) else module.split(".")[-1] in targets:
            rank, alpha = ranks.get(module.split(".")[-1], 4), alphas.get(module.split(".")[-1], 8)
            down = 0.1 * torch.randn(rank, weight.shape[1], generator=generator)
            up = 0.1 * torch.randn(len(weight), rank, generator=generator)
            lora |= {f"base_model.model.{module}.lora_A.weight": down, f"base_model.model.{module}.lora_B.weight": up}
            weights[key] = weight + alpha / (rank**0.5 if settings.get("use_rslora") else rank) * up @ down
    settings |= {"target_modules": targets, "rank_pattern": ranks, "alpha_pattern": alphas, "r": 4, "lora_alpha": 8}
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base), **settings}))
    save_file(lora, folder / WEIGHTS)
    by_hand = shutil.copytree(base, folder.with_name("by-hand"))
    save_file(weights, by_hand / "model.safetensors", {"format": "pt"})
    return oracle.load(by_hand)


@pytest.mark.parametrize(
    ("family", "targets", "ranks", "alphas", "settings"),
    [
        ("mixtral", ["q_proj", "w1", "w2", "w3", "gate"], {}, {}, {"lora_dropout": 0.05}),
        ("mixtral", ["v_proj", "gate"], {}, {"gate": 3}, {}),
        ("qwen3_moe", ["gate_proj", "up_proj", "down_proj"], {"up_proj": 2}, {"gate_proj": 5}, {"use_rslora": True}),
        ("qwen3_moe", ["q_proj", "gate"], {"gate": 2}, {}, {"lora_dropout": 0.05}),
        ("glm4_moe", r".*(shared_experts|experts\.(2|10))\.(up|down)_proj", {}, {}, {}),
    ],
)
def test_an_adapter_of_transformers_4_has_lora_on_each_expert(
    base_of, tmp_path, family, targets, ranks, alphas, settings
):
    base, adapter = base_of(family), tmp_path / "theirs"
    reference = made_with_transformers_4(base, adapter, targets, ranks, alphas, **settings)
    engine = Engine(adapter, dtype="float32")
    assert oracle.error(torch.cat(engine.logprobs(EXAMPLES)), oracle.logprobs(reference, EXAMPLES)) < 1e-5
    assert_exports_as(reference, base, adapter)
    assert_trains_on(engine, base, tmp_path / "ours")


def test_an_adapter_that_lacks_some_experts_is_refused(base_of, tmp_path, capsys):
    adapters.trained(base_of("mixtral"), ours := tmp_path / "ours")
    rewrite(ours, lambda tensors: {key: each for key, each in tensors.items() if "1.mlp.experts.base" not in key})
    assert_is_refused_everywhere(ours, r"lacks \S+1.mlp.experts.gate_up_proj", capsys)
    made_with_transformers_4(base_of("mixtral"), theirs := tmp_path / "theirs", ["w1", "w3"], {}, {})
    rewrite(theirs, lambda tensors: {key: each for key, each in tensors.items() if "experts.3.w3" not in key})
    assert_is_refused_everywhere(theirs, r"lacks \S+experts.3.w3", capsys)


def as_version_0_1_made_it(base, folder, **options):
    """It had LoRA on every linear module under short names, and none on the experts."""
    modules = oracle.load(base).model.named_modules()
    names = [name for name, module in modules if isinstance(module, torch.nn.Linear)]
    engine = adapters.trained(base, folder, lora_target_modules=names, **options)
    edit_config(folder, target_modules=sorted({name.rpartition(".")[2] for name in names}))
    return engine


@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_5_moe_text", "gemma4_text"])
def test_an_adapter_without_lora_on_the_experts_keeps_its_targets(base_of, tmp_path, caplog, family):
    base, adapter = base_of(family), tmp_path / "old"
    before = as_version_0_1_made_it(base, adapter)
    engine = Engine(adapter, dtype="float32", lora_target_modules="all-linear")
    assert with_lora(engine) == with_lora(before)
    assert not with_lora(engine) & EXPERTS
    assert "keeps its targets, so the experts get no LoRA" in caplog.text
    expected = torch.cat(before.logprobs(EXAMPLES))
    assert oracle.error(oracle.logprobs(oracle.load(merged(adapter, tmp_path / "merged")), EXAMPLES), expected) < 1e-5
    assert_trains_on(engine, base, tmp_path / "new")
    with pytest.raises(UsageError, match="is an adapter with --lora-target-modules"):
        Engine(adapter, lora_target_modules="all-linear,experts").prepare()


def test_in_4_bits_a_router_can_be_saved_whole_and_the_experts_cannot(tmp_path, capsys):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "moe_intermediate_size": 64}
    base, options = tiny.save_model(tmp_path, "qwen3_moe", **sizes), {"lora_r": 2, "load_in_4bit": True}
    plan = f"plan --model {base} --gpu h100 --lora-r 2 --load-in-4bit --lora-modules-to-save"
    Engine(base, lora_modules_to_save="gate", **options).prepare()
    assert main([*plan.split(), "gate"]) == 0
    with pytest.raises(UsageError, match="gate_up_proj is in 4 bits"):
        Engine(base, lora_modules_to_save="experts", **options).prepare()
    assert main([*plan.split(), "experts"]) == 2
    assert "gate_up_proj is in 4 bits" in " ".join(capsys.readouterr().err.split())


def test_an_adapter_on_experts_and_a_vision_tower_is_exported_and_runs_only_natively(tmp_path, monkeypatch):
    base, adapter = published.BASES["qwen3_5_moe"](tmp_path / "base"), tmp_path / "theirs"
    settings = {"target_modules": ["q_proj", "qkv"], "target_parameters": STACKS}
    reference = adapters.made_by_peft(published.in_class_of(base), adapter, **settings)
    actual = torch.cat(Engine(adapter, max_length=64).logprobs(published.EXAMPLES))
    torch.testing.assert_close(actual, published.logprobs_of(reference), atol=2e-4, rtol=0)
    assert_exports_as(reference.merge_and_unload(), base, adapter)
    monkeypatch.setattr(Architecture, "obstacle_in", lambda *_: "an adapter on an audio tower")
    with pytest.raises(UsageError, match=r"LoRA on experts.* Merge it with `packtrain export`"):
        Engine(adapter).prepare()
