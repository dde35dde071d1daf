from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from packtrain import UsageError
from packtrain.batch import Example
from packtrain.config.engine import EngineOptions
from packtrain.data.workload import BatchWorkload
from packtrain.models.hf.spec import ModelSpec
from packtrain.models.summary import ModelSummary
from packtrain.planner.gpus import gpu_called
from packtrain.tools.bench.workloads import WORKLOADS

TINY = WORKLOADS["tiny"]
PER_PAIR = 12 * 4 * 16  # six products over four heads


def flops(workload, length):
    summary = ModelSummary.of(ModelSpec(workload.config()), EngineOptions(lora_r=workload.lora_r))
    work = BatchWorkload.of([Example.of((np.arange(length), np.ones(length)))])
    return summary.flops(work.tokens, work.scored, work.pairs)


@pytest.mark.parametrize("lora_r", [None, 4])
def test_the_count_is_torchs_for_a_transformers_model_less_what_is_masked(lora_r):
    hf_model = transformers.AutoModelForCausalLM.from_config(TINY.config(), attn_implementation="eager")
    if lora_r:
        hf_model = peft.get_peft_model(hf_model, peft.LoraConfig(r=lora_r, target_modules="all-linear"))
        hf_model.enable_input_require_grads()
    with FlopCounterMode(display=False) as counter:
        hf_model(input_ids=torch.arange(20)[None], logits_to_keep=19).logits.sum().backward()
    rotary = sum(sum(counts.values()) for name, counts in counter.get_flop_counts().items() if "rotary" in name)
    expected = counter.get_total_flops() - rotary - 2 * PER_PAIR * (20 * 19 // 2)
    assert flops(replace(TINY, lora_r=lora_r), 20) == expected


def test_a_window_saves_the_pairs_beyond_it():
    def count(window):
        return flops(replace(TINY, shape=TINY.shape | {"model_type": "mistral", "sliding_window": window}), 10)

    assert count(None) - count(7) == 2 * PER_PAIR * (1 + 2 + 3)


def test_a_reference_need_not_have_the_layers_that_the_policy_trains(tmp_path):
    transformers.GPT2Config(n_layer=1).save_pretrained(tmp_path)
    options = EngineOptions(lora_r=4, lora_modules_to_save=["embed_tokens"])
    with pytest.raises(UsageError, match="the model has no embed_tokens"):
        ModelSummary.of(ModelSpec.named(str(tmp_path)), options)
    assert not ModelSummary.of_reference(str(tmp_path), options).is_adapter


@pytest.mark.parametrize("saved", ["embed_tokens", "lm_head"])
def test_a_tied_head_with_a_bias_cannot_be_saved_in_a_plan_either(saved):
    options = EngineOptions(lora_r=4, lora_modules_to_save=[saved])
    assert ModelSummary.of(ModelSpec(transformers.PhiConfig(num_hidden_layers=1)), options).is_adapter
    with pytest.raises(UsageError, match="tied head without its bias"):
        ModelSummary.of(ModelSpec(transformers.PhiConfig(num_hidden_layers=1, tie_word_embeddings=True)), options)


@pytest.mark.parametrize(
    ("card", "peak"),
    [("NVIDIA H100 80GB HBM3", 989e12), ("NVIDIA H100 PCIe", 756e12), ("NVIDIA RTX A1000", None), ("NVIDIA L40", None)],
)
def test_a_card_has_its_own_peak_or_none(card, peak):
    gpu = gpu_called(card)
    assert (1e12 * gpu.teraflops if gpu.is_listed else None) == peak
