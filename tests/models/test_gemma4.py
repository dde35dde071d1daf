"""What is particular to Gemma 4. Its steps are compared with transformers' in `test_decoder.py`."""

import pytest
import torch
from safetensors.torch import save_file

from packtrain import Engine, Sampler, UsageError, attach
from packtrain.cli.main import main
from packtrain.config.engine import EngineOptions
from packtrain.models.decoder import Decoder
from packtrain.models.fallback.outline import outline_of, sites_of
from packtrain.models.families import unimplemented_setting
from packtrain.models.hf.spec import ModelSpec
from packtrain.models.splitting import check_splits
from packtrain.models.summary import ModelSummary
from packtrain.ops import backend
from tests.support import adapters, oracle, tiny
from tests.support.published import EXAMPLES, logprobs_of, tensors_in, train_and_save
from tests.support.routes import ON_GPU

TEXT = "model.language_model"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """As published, with the keys' and values' weights of the layers that use none."""
    folder = tiny.save_model(tmp_path_factory.mktemp("base"), "gemma4")
    tensors = tensors_in(folder)
    for name in ("k_proj", "v_proj", "k_norm"):
        tensors[f"{TEXT}.layers.3.self_attn.{name}.weight"] = -tensors[f"{TEXT}.layers.1.self_attn.{name}.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_only_towers_unused_tensors_and_layer_scalars_stay_as_they_were(base, tmp_path):
    train_and_save(base, tmp_path, weight_decay=0.1)
    before, after = tensors_in(base), tensors_in(tmp_path)
    assert after.keys() == before.keys()
    unused = (f"{TEXT}.layers.3.self_attn.k_", f"{TEXT}.layers.3.self_attn.v_")
    expected = {key for key in before if not key.startswith(TEXT) or key.startswith(unused) or "layer_scalar" in key}
    assert {key for key in before if torch.equal(before[key], after[key])} == expected


def test_lora_goes_on_every_linear_layer_of_transformers_text_model(base):
    engine = Engine(base, lora_r=2)
    theirs = sites_of(outline_of(engine.model.config, runs_own_code=False))
    ours = {name.removesuffix(".lora_A.weight") for name, _, _ in engine.model.named_slices() if "lora_A" in name}
    assert ours == {name for name in theirs if name.startswith(TEXT)}


def test_an_adapter_on_the_unused_projections_is_trained_and_merged_without_them(base, tmp_path):
    """transformers once built them, so PEFT's adapters from then have them."""
    theirs = adapters.made_by_peft(oracle.load(base), tmp_path / "old", target_modules=rf"{TEXT}.*\.(q|k)_proj")
    tensors = tensors_in(tmp_path / "old")
    unused = {key.replace(".1.", ".3."): each + 1 for key, each in tensors.items() if ".1.self_attn.k_proj" in key}
    save_file(tensors | unused, tmp_path / "old" / "adapter_model.safetensors")
    engine = Engine(tmp_path / "old", dtype="float32")
    assert isinstance(engine.model, Decoder)
    assert oracle.error(torch.cat(engine.logprobs(EXAMPLES)), logprobs_of(theirs)) < 1e-5
    assert main(["export", str(tmp_path / "old"), "--output-dir", str(tmp_path / "merged")]) == 0
    assert oracle.error(logprobs_of(oracle.load(tmp_path / "merged")), logprobs_of(theirs)) < 1e-5
    trained = train_and_save(tmp_path / "old", tmp_path / "further")
    assert oracle.error(logprobs_of(adapters.load(tmp_path / "further")), trained) < 1e-5


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lora_r": 4},
        {"lora_r": 4, "lora_modules_to_save": ["embed_tokens_per_layer"]},
        {"lora_r": 4, "add_tokens": True},
        {"add_tokens": True},
    ],
    ids=str,
)
def test_the_plan_counts_the_weights_and_gradients_that_an_engine_holds(base, tmp_path, options):
    if "add_tokens" in options:
        (tmp_path / "tokens.txt").write_text("\n".join(f"<new{number}>" for number in range(60)))
        options = options | {"add_tokens": str(tmp_path / "tokens.txt")}
    engine = Engine(base, **options)
    engine.prepare()
    summary = ModelSummary.of(engine.pretrained, engine.options).grown(engine.pretrained.added)
    assert summary.parameters == sum(each.numel() for each in set(engine.model.base_parameters().values()))
    assert summary.trained == sum(each.weights.numel() for each in engine.gradients.slices)
    assert summary.small < summary.per_layer_table / 10


def test_a_prefill_ends_at_the_last_layer_with_keys_of_its_own(base):
    engine, passes = Engine(base, dtype="float32"), []
    for index in (2, 3):
        attention = engine.model.layers[index].self_attn
        attention.register_forward_pre_hook(lambda _, inputs, index=index: passes.append((index, len(inputs[0]))))
    Sampler(engine).generate([list(range(10, 30))], max_new_tokens=1)
    assert passes == [(2, 20), (2, 1), (3, 1)]
    only_own = ModelSummary.of(ModelSpec(engine.model.config), EngineOptions()).sublayers()
    assert sum(count for each, count in only_own.items() if each.page_shape != (0,)) == 3


@pytest.mark.skipif(ON_GPU, reason="a GPU's weights cannot be attached in one process")
@pytest.mark.parametrize("lora_r", [None, 4])
def test_a_reader_of_live_weights_gets_the_whole_model(base, tmp_path, lora_r):
    engine = Engine(base, share_weights=tmp_path / "s", learning_rate=0.01, lora_r=lora_r)
    engine.forward_backward(EXAMPLES)
    engine.step()
    with attach(tmp_path / "s") as live:
        assert torch.equal(torch.cat(live.logprobs(EXAMPLES)), torch.cat(engine.logprobs(EXAMPLES)))
    engine.close(wait=False)


def test_fp8_stays_near_the_unrounded_step(tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "has_fp8", lambda device: True)
    sizes = {"intermediate_size": 64, "global_head_dim": 32, "hidden_size_per_layer_input": 16}
    folder = tiny.save_model(tmp_path, "gemma4_text", **sizes)
    rounded, plain = (Engine(folder, lora_r=4, fp8=fp8) for fp8 in (True, False))
    losses = [oracle.engine_loss_and_gradients(each, tiny.documents([200]))[0] for each in (rounded, plain)]
    assert not [name for name in rounded.model.base_parameters() if name.removesuffix(".weight") in plain.model.sites()]
    assert 0 < oracle.error(*losses) < 0.03


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ({"use_bidirectional_attention": "all"}, "is_causal|use_bidirectional_attention"),
        ({"vocab_size_per_layer_input": 300}, "vocab_size_per_layer_input"),
        ({"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ({"per_layer_config": {0: {"intermediate_size": 8}}}, "intermediate_size"),
        ({"per_layer_config": {0: {"head_dim": 8}}}, "layers"),
    ],
)
def test_what_the_decoder_lacks_is_named(setting, named):
    assert unimplemented_setting(tiny.config("gemma4", **setting)).split()[0] in named.split("|")


def test_only_the_dense_sizes_take_a_pipeline():
    check_splits(tiny.config("gemma4", **tiny.GEMMA_4_DENSE), "it", 1, 2)
    with pytest.raises(UsageError, match="Leave out --pipeline-parallel"):
        check_splits(tiny.config("gemma4"), "it", 1, 2)
