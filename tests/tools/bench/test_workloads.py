import peft
import pytest
import torch
import transformers

from benchmarks.peer_experts import EXPERT_PARAMETERS
from benchmarks.shrunk import shrunk
from packtrain.models.families import unimplemented_setting
from packtrain.tools.bench.step import random_engine
from packtrain.tools.bench.workloads import WORKLOADS
from tests.support import tiny


def outline_of(workload):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(workload.config())


def trained(model):
    return sum(each.numel() for each in model.parameters() if each.requires_grad)


@pytest.mark.parametrize(
    ("name", "parameters"), [("hybrid", 752_393_024), ("hybrid4b", 4_205_751_296), ("gemma4", 4_628_569_344)]
)
def test_a_workload_is_native_and_as_large_as_the_published_text_model(name, parameters):
    assert unimplemented_setting(WORKLOADS[name].config()) is None
    assert outline_of(WORKLOADS[name]).num_parameters() == parameters


@pytest.mark.parametrize("name", ["hybrid4b", "gemma4"])
def test_packtrain_trains_as_much_lora_as_the_peers(name):
    workload = shrunk(WORKLOADS[name])
    lora = peft.LoraConfig(r=workload.lora_r, target_modules=list(workload.lora_targets))
    assert trained(random_engine(workload).model) == trained(peft.get_peft_model(outline_of(workload), lora))


@pytest.mark.parametrize("name", ["moe", "gpt-oss"])
def test_a_mixtures_lora_is_on_attention_and_the_experts_as_the_peers_is(name):
    workload = shrunk(WORKLOADS[name])
    lora = peft.LoraConfig(r=16, target_modules=r".*self_attn\..*_proj", target_parameters=EXPERT_PARAMETERS)
    assert trained(random_engine(workload).model) == trained(peft.get_peft_model(outline_of(workload), lora))


@pytest.mark.parametrize(("family", "keeps"), [("qwen3_5", True), ("lfm2", False)])
def test_lora_targets_pass_only_to_a_model_of_the_same_family(tmp_path, family, keeps):
    tiny.config(family).save_pretrained(tmp_path)
    assert bool(WORKLOADS["hybrid4b"].shaped_like(str(tmp_path)).lora_targets) == keeps
