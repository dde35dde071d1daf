"""The plan for mixtures of experts, against the engine, torch's FLOP counter and published figures."""

from functools import cache

import numpy as np
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from packtrain import Engine, Example
from packtrain.config.engine import EngineOptions
from packtrain.data.workload import BatchWorkload, Sampling, Workload, blank_example, blank_group
from packtrain.distributed.mesh import MeshShape
from packtrain.layers.block import Block
from packtrain.models.hf.spec import ModelSpec
from packtrain.models.summary import ModelSummary
from packtrain.planner import memory_model
from packtrain.planner.gpus import GPUS
from packtrain.planner.sampling import SamplingCosts
from packtrain.planner.search import CONTEXT_BYTES, Planner
from packtrain.planner.task import MemoryConfig, Task
from packtrain.tools.bench import shapes
from packtrain.tools.bench.workloads import WORKLOADS
from tests.support import tiny

H100, ALONE = GPUS["h100"], MeshShape()
MIXTURES = {
    "qwen3_5_moe_text": {},  # a shared expert with its gate
    "glm4_moe": {},  # a dense first layer
    "gpt_oss": {},
    "gemma4_text": tiny.GEMMA_4_EXPERTS,
    "olmoe": {"num_experts": 6, "num_experts_per_tok": 2},  # on the fallback
}


def summary_of(config, **options):
    return ModelSummary.of(ModelSpec(config), EngineOptions(**options))


@cache
def qwen3_30b(**options):
    return summary_of(transformers.AutoConfig.for_model(**shapes.QWEN3_30B_A3B), **options)


def task_of(summary, mesh=ALONE):
    return Task(summary, Workload.of_steps([[blank_example(512)] * 16]), H100, mesh, 2)


@pytest.mark.parametrize("lora_r", [None, 4])
@pytest.mark.parametrize("family", MIXTURES)
def test_the_weights_and_the_trained_parameters_are_the_engines(tmp_path, family, lora_r):
    engine = Engine(tiny.save_model(tmp_path, family, **MIXTURES[family]), dtype="bfloat16", lora_r=lora_r)
    engine.markers = []
    summary, parameters = ModelSummary.of(engine.pretrained, engine.options), list(engine.model.parameters())
    assert summary.trained == sum(each.numel() for each in parameters if each.requires_grad)
    assert memory_model.state(task_of(summary))["weights"] == sum(each.nbytes for each in parameters)
    if lora_r:  # as a remedy would add it
        assert summary_of(engine.pretrained.config).with_lora(lora_r).matmuls == summary.matmuls


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe", "olmoe"])
def test_the_flops_are_torchs_for_the_chosen_experts(family):
    config = tiny.config(family, **MIXTURES.get(family, {}))
    implementations = {"attn_implementation": "eager", "experts_implementation": "eager"}
    hf_model = transformers.AutoModelForCausalLM.from_config(config, **implementations)
    with FlopCounterMode(display=False) as counter:
        hf_model(input_ids=torch.arange(20)[None], logits_to_keep=19).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    work = BatchWorkload.of([Example.of((np.arange(20), np.ones(20)))])
    expected = sum(flops for operator, flops in counts.items() if operator is not torch.ops.aten.bmm)  # attention's
    # The fallback's router is a bare parameter, and counts among the small ones.
    assert summary_of(config).flops(work.tokens, work.scored, lambda _: 0) == pytest.approx(
        expected, rel=0.02 if family == "olmoe" else 0
    )


def test_the_published_model_has_its_published_sizes():
    assert (qwen3_30b().parameters, qwen3_30b().active) == pytest.approx((30.5e9, 3.3e9), rel=0.02)


def test_a_tensor_rank_is_planned_with_all_of_the_experts():
    summary = qwen3_30b()
    with torch.device("meta"):
        block = Block(summary.architecture.layers[0].split(2))
    held = 48 * sum(each.numel() for each in block.parameters()) + summary.table
    assert memory_model.state(task_of(summary, MeshShape(tensor=2)))["weights"] == pytest.approx(2 * held, rel=1e-4)


def test_small_micro_batches_cost_a_mixture_more_than_a_dense_model():
    def slowdown(summary):
        model = Planner(task_of(summary), EngineOptions()).step_time
        small, large = (model.step_seconds(MemoryConfig(tokens, "cheap", 512, True)) for tokens in (1024, 8192))
        return small / large

    assert slowdown(qwen3_30b(lora_r=16)) > 2 * slowdown(summary_of(WORKLOADS["lora8b"].config(), lora_r=16))


def test_decoding_reads_more_experts_for_more_sequences():
    def step_seconds(sequences):
        workload = Workload.of_steps([[blank_group(8, 16, sequences)]])
        sampling = Sampling(256, None, 1, scores_reference=False, holds_reference=False)
        costs = SamplingCosts(Task(qwen3_30b(), workload, H100, ALONE, 2), sampling)
        return costs.seconds(costs.cache_sizes()[0], replays=True) / 8

    reading_all = 2 * qwen3_30b().parameters / (1e9 * H100.gigabytes_per_second)
    assert step_seconds(2) < reading_all / 2 < reading_all < step_seconds(128)


def test_the_benchmark_takes_no_more_memory_than_unsloth():
    summary = summary_of(WORKLOADS["moe"].config(), lora_r=16)
    assert Planner(task_of(summary), EngineOptions()).best(H100.bytes - CONTEXT_BYTES).peak_bytes <= 28.2 * 2**30


def test_gpt_oss_fits_16_gb_as_it_is_published():
    config = transformers.AutoConfig.for_model(**shapes.GPT_OSS_20B, quantization_config={"quant_method": "mxfp4"})
    workload, gpu = Workload.of_steps([[blank_example(2048)] * 8]), GPUS["l4"]._replace(mib=16_380)
    planner = Planner(Task(summary_of(config, lora_r=8, load_in_4bit=True), workload, gpu, ALONE, 2), EngineOptions())
    assert planner.least_needed_bytes() <= gpu.bytes - CONTEXT_BYTES


def test_the_whole_model_fits_24_gb_in_4_bits():
    workload, gpu = Workload.of_steps([[blank_example(2048)] * 8]), GPUS["l4"]
    planner = Planner(Task(qwen3_30b(lora_r=8, load_in_4bit=True), workload, gpu, ALONE, 2), EngineOptions())
    assert planner.least_needed_bytes() <= gpu.bytes - CONTEXT_BYTES
