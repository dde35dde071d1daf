"""A model in MXFP4 or block-scaled FP8 behaves as a plain twin with the same values does in transformers."""

import json
import shutil
import weakref

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

from packtrain import Engine, Sampler, UsageError, attach
from packtrain.cli.main import main
from packtrain.config.engine import EngineOptions
from packtrain.data.workload import Workload
from packtrain.distributed.mesh import MeshShape
from packtrain.engine.policy import Policy
from packtrain.layers.grouped_linear import GroupedLinear
from packtrain.layers.linear import Linear
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.hf.weights import random_decoder
from packtrain.models.summary import ModelSummary
from packtrain.ops import backend
from packtrain.planner import memory_model
from packtrain.planner.gpus import GPUS
from packtrain.planner.task import Task
from packtrain.storage import tensor_files
from packtrain.storage.checksums import checksum_of
from tests.support import adapters, faults, oracle, quantised, ranks, shrinking, tiny, workers
from tests.support.routes import ON_GPU

EXAMPLES = tiny.documents([30, 7])
EXPERTS = "model.layers.1.mlp.experts"


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    return quantised.in_mxfp4(tmp_path_factory.mktemp("mxfp4"))


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    sizes = {"moe_intermediate_size": 48, "hidden_size": 80}  # neither is a multiple of the block's 32 columns
    return quantised.in_fp8(tiny.save_model(tmp_path_factory.mktemp("fp8") / "twin", "qwen3_moe", **sizes))


@pytest.fixture(params=["mxfp4", "fp8"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def _has_fp8(monkeypatch):
    if ON_GPU:
        pytest.skip("compares in fp32, which FP8 on a GPU does not take")
    monkeypatch.setattr(backend, "has_fp8", lambda device: True)


def peft_on(twin, adapter):
    return peft.PeftModel.from_pretrained(oracle.load(twin), adapter, is_trainable=True).eval()


def logprobs(policy):
    return torch.cat(policy.logprobs(EXAMPLES))


def expert_bits(model):
    stacks = [each for each in model.modules() if isinstance(each, GroupedLinear)]
    held = sum(parameter.nbytes for each in stacks for parameter in each.parameters(recurse=False))
    return 8 * held / sum(each.experts * each.inputs * each.outputs for each in stacks)


def test_the_twins_are_what_transformers_reads(mxfp4, tmp_path):
    square = quantised.in_fp8(tiny.save_model(tmp_path / "twin", "qwen3", intermediate_size=64), block=(8, 16))
    for (folder, twin), settings in ((mxfp4, Mxfp4Config), (square, FineGrainedFP8Config)):
        options = {"quantization_config": settings(dequantize=True), "dtype": torch.float32}
        theirs = AutoModelForCausalLM.from_pretrained(folder, **options).state_dict()
        assert all(torch.equal(theirs[name].float(), each) for name, each in oracle.load(twin).state_dict().items())


@pytest.mark.parametrize(
    ("family", "scale_dtype", "is_stacked"),
    [
        ("qwen3", torch.bfloat16, False),
        ("qwen3_moe", torch.float32, False),
        ("qwen3_moe", torch.float8_e8m0fnu, True),
        ("gpt_oss", torch.float32, True),
    ],
)
def test_a_full_step_on_fp8_files_equals_transformers(tmp_path, monkeypatch, family, scale_dtype, is_stacked):
    monkeypatch.setattr(tensor_files, "CHUNK_ELEMENTS", 1000)  # so that chunks begin inside blocks
    tiny.model(family).save_pretrained(tmp_path / "twin", save_original_format=not is_stacked)
    tiny.tokenizer().save_pretrained(tmp_path / "twin")
    folder, twin = quantised.in_fp8(tmp_path / "twin", scale_dtype=scale_dtype)
    assert is_stacked == (f"{EXPERTS}.down_proj_scale_inv" in load_file(folder / "model.safetensors"))
    actual = oracle.engine_loss_and_gradients(Engine(folder, dtype="float32"), EXAMPLES)
    oracle.assert_same_step(actual, oracle.loss_and_gradients(oracle.load(twin), EXAMPLES))


def test_a_full_fine_tune_is_saved_as_a_plain_model(either, tmp_path):
    folder, twin = either
    engine = Engine(folder, dtype="float32", learning_rate=1e-2)
    expected = oracle.loss_and_gradients(oracle.load(twin), EXAMPLES)
    oracle.assert_same_step(oracle.engine_loss_and_gradients(engine, EXAMPLES), expected)
    engine.forward_backward(EXAMPLES)
    engine.step()
    engine.save(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    assert load_file(tmp_path / "model.safetensors").keys() == load_file(twin / "model.safetensors").keys()
    assert oracle.error(logprobs(engine), oracle.logprobs(oracle.load(tmp_path), EXAMPLES)) < 1e-4


def test_an_adapter_equals_peft_and_merges_into_a_plain_model(either, tmp_path):
    folder, twin = either
    engine = adapters.trained(folder, adapter := tmp_path / "adapter")
    expected = adapters.loss_and_gradients(peft_on(twin, adapter), EXAMPLES)
    oracle.assert_same_step(oracle.engine_loss_and_gradients(engine, EXAMPLES), expected)
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == str(folder)
    assert main(["export", str(adapter), "--output-dir", str(merged := tmp_path / "merged")]) == 0
    assert oracle.error(logprobs(engine), oracle.logprobs(oracle.load(merged), EXAMPLES)) < 1e-4


def test_export_writes_the_base_in_bf16(either, tmp_path):
    folder, twin = either
    assert main(["export", str(folder), "--output-dir", str(tmp_path / "plain")]) == 0
    assert "quantization_config" not in json.loads((tmp_path / "plain/config.json").read_text())
    expected = {key: each.bfloat16() for key, each in load_file(twin / "model.safetensors").items()}
    torch.testing.assert_close(load_file(tmp_path / "plain/model.safetensors"), expected, rtol=0, atol=0)
    assert Pretrained.open(str(folder)).base_fingerprint == checksum_of(folder / "model.safetensors").xxh3


def test_a_layer_that_is_only_carried_is_dequantised_too(tmp_path):
    twin = tiny.save_model(tmp_path / "twin", "glm4_moe")
    draft = "model.layers.2.mlp.experts.0.up_proj.weight"
    quantised.rewrite(twin, lambda tensors: tensors.update({draft: torch.randn(20, 48)}))
    Engine(quantised.in_fp8(twin)[0], dtype="bfloat16").save(tmp_path / "saved")
    saved, expected = (load_file(each / "model.safetensors") for each in (tmp_path / "saved", twin))
    assert saved.keys() == expected.keys()
    assert torch.equal(saved[draft], expected[draft].bfloat16())


@pytest.mark.parametrize("lora_r", [None, 4])
def test_a_run_resumes_to_the_same_losses(either, job, lora_r):
    job |= {"model": either[0], "lora_r": lora_r, "num_train_epochs": 1, "save_steps": 2}
    faults.die_in_step(3, **job)
    faults.assert_resumes_as_unbroken(job)


def test_experts_stay_in_mxfp4_wherever_they_are_frozen(mxfp4, tmp_path):
    folder, twin = mxfp4
    scorer = Policy(folder, EngineOptions(dtype="float32"))
    assert oracle.error(logprobs(scorer), oracle.logprobs(oracle.load(twin), EXAMPLES)) < 1e-4
    assert expert_bits(scorer.model) == expert_bits(Engine(folder, lora_r=4).model) == 4.25
    engine = adapters.trained(folder, tmp_path, lora_modules_to_save=EXPERTS)
    assert expert_bits(engine.model) == (4.25 + 32) / 2
    assert oracle.error(logprobs(Policy(tmp_path, EngineOptions(dtype="float32"))), logprobs(engine)) < 1e-5


def test_greedy_decoding_gives_the_tokens_of_transformers(either):
    folder, twin = either
    expected = oracle.load(twin).generate(torch.tensor([[5, 6, 7]]), do_sample=False, max_new_tokens=8)
    [found] = Sampler(folder, dtype="float32").generate([[5, 6, 7]], temperature=0, max_new_tokens=8, ignore_eos=True)
    assert list(found.token_ids) == expected[0, 3:].tolist()


def test_the_plan_counts_a_reference_as_it_is_held(mxfp4):
    options = EngineOptions(dtype="float32")
    task = Task(
        ModelSummary.of_reference(str(mxfp4[0]), options), Workload.of_steps([EXAMPLES]), GPUS["h100"], MeshShape(), 4
    )
    held = sum(each.nbytes for each in Policy(mxfp4[0], options).model.parameters())
    assert memory_model.state(task)["weights"] == pytest.approx(held)


def test_4_bits_cover_all_but_experts_in_mxfp4(mxfp4, tmp_path):
    folder, twin = mxfp4
    engine = adapters.trained(folder, tmp_path / "adapter", load_in_4bit=True)
    assert expert_bits(engine.model) == 4.25
    oracle.load(twin).save_pretrained(tmp_path / "rounded")
    adapters.round_to_4_bits(tmp_path / "rounded")
    expected = adapters.loss_and_gradients(peft_on(tmp_path / "rounded", tmp_path / "adapter"), EXAMPLES)
    oracle.assert_same_step(oracle.engine_loss_and_gradients(engine, EXAMPLES), expected)


@pytest.mark.usefixtures("_has_fp8")
def test_rounding_again_gives_what_it_gives_on_the_twin(fp8, mxfp4):
    for option in ("fp8", "load_in_4bit"):
        ours, twins = (logprobs(Engine(each, dtype="float32", lora_r=4, **{option: True})) for each in fp8)
        assert torch.equal(ours, twins)
    assert expert_bits(Engine(mxfp4[0], lora_r=4, fp8=True).model) == 4.25


@pytest.mark.usefixtures("_has_fp8")
@pytest.mark.parametrize(("option", "method"), [("fp8", "use_fp8"), ("load_in_4bit", "quantise")])
def test_only_one_weight_is_unrounded_at_a_time(fp8, monkeypatch, option, method):
    model, unrounded = weakref.WeakSet(), []

    def watch(kind):
        start, rounding = kind.__init__, getattr(kind, method)

        def count_and_round(layer):
            held = (getattr(each, "weight", None) for each in model if each.is_roundable)
            unrounded.append(sum(each is not None and not each.is_meta for each in held))
            rounding(layer)

        monkeypatch.setattr(kind, "__init__", lambda layer, *a, **k: model.add(layer) or start(layer, *a, **k))
        monkeypatch.setattr(kind, method, count_and_round)

    watch(Linear)
    watch(GroupedLinear)
    Engine(fp8[1], lora_r=4, **{option: True}).prepare()
    assert unrounded == [1] * 8


@pytest.mark.usefixtures("_has_fp8")
def test_in_fp8_only_trained_weights_keep_their_type(fp8):
    engine = Engine(fp8[1], dtype="float32", lora_r=4, fp8=True, lora_modules_to_save=EXPERTS)
    assert expert_bits(engine.model) == (8 + 32) / 2
    assert oracle.engine_loss_and_gradients(engine, EXAMPLES)[1][f"{EXPERTS}.down_proj"].norm() > 0
    scorer = Policy(fp8[1], EngineOptions(dtype="float32", fp8=True))
    assert expert_bits(scorer.model) == 8
    assert oracle.error(logprobs(scorer), logprobs(engine)) < 1e-5


@pytest.mark.parametrize(
    ("stated", "options", "bits"),
    [({}, {"four_bit": True}, 0), ({}, {"fp8": True}, 8), ({"quantization_config": quantised.MXFP4}, {}, 4.25)],
)
def test_random_weights_are_made_in_the_form_in_which_they_are_held(stated, options, bits):
    config = tiny.config("gpt_oss", **quantised.MXFP4_SIZES, **stated)
    model = random_decoder(config, torch.empty(0), **options)
    assert expert_bits(model) == bits  # NF4 is no parameter
    assert logprobs(Policy(model, EngineOptions(dtype="float32"))).isfinite().all()


@pytest.mark.skipif(ON_GPU, reason="a GPU's weights cannot be attached in one process")
@pytest.mark.parametrize("lora_r", [None, 4])
def test_shared_weights_carry_mxfp4(mxfp4, tmp_path, lora_r):
    engine = Engine(mxfp4[0], lora_r=lora_r, share_weights=tmp_path / "s")
    engine.prepare()
    assert torch.equal(logprobs(attach(tmp_path / "s")), logprobs(engine))
    engine.close(wait=False)


@pytest.mark.slow
def test_ranks_share_out_the_weights_and_train_as_one_does(mxfp4, fp8, tmp_path):
    options = {"dtype": "float32", "learning_rate": 3e-3, "adam_epsilon": 1e-3}
    cases = [
        (MeshShape(shards=2), mxfp4[0], options | {"lora_r": 4}),
        (MeshShape(shards=2), mxfp4[0], options | {"lora_r": 4, "dtype": "bfloat16", "learning_rate": 0}),
        (MeshShape(stages=2), mxfp4[0], options | {"lora_r": 4}),
        (MeshShape(tensor=2), mxfp4[0], options | {"lora_r": 4}),
        (MeshShape(shards=2), mxfp4[0], options),
        (MeshShape(tensor=2), fp8[0], options),
    ]
    data = [tiny.documents([30, 7, 12, 9])], [tiny.tree(5, [4, 6], seed) for seed in range(2)]
    jobs = [(*case, tmp_path / f"split-{index}") for index, case in enumerate(cases)]
    results = ranks.spawn(workers.train_in_layouts, 2, tmp_path, jobs, *data)[0]
    for (mesh, model, settings, folder), split in zip(jobs, results, strict=True):
        alone = workers.train_and_save(model, settings, *data, folder.with_suffix(".alone"))
        assert oracle.error(split["logprobs"], alone["logprobs"]) < 1e-4
        assert split["held"] < (0.6 if mesh.tensor == 1 else 1) * alone["held"]


def replacing(key, change):
    return lambda tensors: tensors.update({key: change(tensors[key])})


@pytest.mark.parametrize(
    ("kind", "damage", "message"),
    [
        ("mxfp4", lambda tensors: tensors.pop(f"{EXPERTS}.down_proj_scales"), "down_proj_scales is missing"),
        ("mxfp4", lambda tensors: tensors.pop(f"{EXPERTS}.down_proj_blocks"), "down_proj_blocks is missing"),
        ("mxfp4", replacing(f"{EXPERTS}.down_proj_scales", torch.Tensor.float), "scales of torch.float32"),
        ("mxfp4", replacing(f"{EXPERTS}.down_proj_scales", lambda each: each[1:]), r"scales of torch.uint8 \[6, "),
        ("fp8", lambda tensors: tensors.pop(f"{EXPERTS}.3.up_proj.weight_scale_inv"), "weight_scale_inv is missing"),
        ("fp8", lambda tensors: tensors.pop(f"{EXPERTS}.3.up_proj.weight"), "3.up_proj.weight is missing"),
        ("fp8", replacing(f"{EXPERTS}.3.up_proj.weight", torch.Tensor.bfloat16), "not a matrix in FP8"),
        ("fp8", replacing(f"{EXPERTS}.3.up_proj.weight_scale_inv", lambda each: each[1:]), r"for floats \[3, 3\]"),
        ("fp8", replacing(f"{EXPERTS}.3.up_proj.weight_scale_inv", torch.Tensor.int), "is torch.int32"),
        (
            "fp8",
            lambda tensors: [tensors.pop(key) for key in list(tensors) if key.startswith(f"{EXPERTS}.3.")],
            "expert 3's down_proj is missing",
        ),
    ],
)
def test_damaged_files_are_named(request, tmp_path, kind, damage, message):
    folder = shutil.copytree(request.getfixturevalue(kind)[0], tmp_path / "damaged")
    quantised.rewrite(folder, damage)
    with pytest.raises(UsageError, match=message):
        Engine(folder, lora_r=4).prepare()


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", quantised.MXFP4, "other than FP8 with block scales"),
        ("llama", {"quant_method": "fp8", "weight_block_size": None}, "other than FP8 with block scales"),
        ("llama", {"quant_method": "fp8", "weight_block_size": [0, 128]}, "other than FP8 with block scales"),
        ("exaone4", {"quant_method": "fp8", "weight_block_size": [128, 128]}, "only packtrain's own decoder"),
    ],
)
def test_other_formats_and_families_are_refused(tmp_path, capsys, family, settings, message):
    path = shrinking.save_model(tmp_path / "base", family) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))
    with pytest.raises(UsageError, match=message):
        Engine(path.parent)
    assert main(["export", str(path.parent), "--output-dir", str(tmp_path / "plain")]) == 2
    assert message in capsys.readouterr().err


def test_loading_parses_a_header_once_and_not_for_each_tensor(fp8, monkeypatch):
    opened, safe_open = [], tensor_files.safe_open
    monkeypatch.setattr(tensor_files, "safe_open", lambda *each: opened.append(each) or safe_open(*each))
    Engine(fp8[0]).prepare()
    assert len(opened) == 1


def test_a_file_that_was_replaced_is_not_read_at_its_old_offsets(tmp_path):
    tensor_files.write_tensors(tmp_path, "model", {"a": torch.zeros(3), "b": torch.ones(2)})
    files = tensor_files.TensorFiles(tmp_path, "model")
    tensor_files.write_tensors(tmp_path, "model", {"b": torch.arange(2.0), "a": torch.zeros(9), "c": torch.ones(0, 2)})
    assert files["b"].tolist() == [0, 1]
    assert tensor_files.TensorFiles(tmp_path, "model")["c"].shape == (0, 2)
