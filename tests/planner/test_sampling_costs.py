"""The plan's KV cache, beside the one that the sampler allocates."""

import pytest

from packtrain import Engine, Example, Sampler
from packtrain.data.workload import Sampling, Workload
from packtrain.distributed.mesh import MeshShape
from packtrain.models.hf.spec import ModelSpec
from packtrain.models.summary import ModelSummary
from packtrain.planner.gpus import GPUS
from packtrain.planner.sampling import SamplingCosts
from packtrain.planner.task import Task
from tests.support import tiny
from tests.support.generation import cache_of, layout_of, prompts_of

WINDOWED = {
    "sliding_window": 128,
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
}
MODELS = {"qwen3": {}, "gemma3_text": WINDOWED, "lfm2": {"layer_types": ["conv", "conv"]}}
GROUPS, COMPLETIONS = 2, 4


@pytest.fixture(scope="module", params=MODELS)
def engine(request, tmp_path_factory):
    settings = MODELS[request.param] | {"max_position_embeddings": 1024}
    folder = tiny.save_model(tmp_path_factory.mktemp("model"), request.param, **settings)
    return Engine(folder, dtype="float32", max_length=1024)


@pytest.mark.parametrize(("prompt", "new"), [(49, 640), (641, 64)])
def test_the_planned_cache_is_the_samplers(engine, prompt, new):
    prompts = prompts_of([prompt] * GROUPS)
    weights = [0] * prompt + [1] * new
    step = [Example.of(*((each + [index] * new, weights) for index in range(COMPLETIONS))) for each in prompts]
    sampling = Sampling(256, None, 1, scores_reference=False, holds_reference=False)
    summary = ModelSummary.of(ModelSpec(engine.model.config), engine.options)
    task = Task(summary, Workload.of_steps([step]), GPUS["h100"], MeshShape(1, 1, 1, 1), 4)
    planned = SamplingCosts(task, sampling).cache_sizes()

    sampler = Sampler(engine)
    for each in prompts:
        sampler.add(each, num_generations=COMPLETIONS, max_new_tokens=new, ignore_eos=True)
    sampler._advance()
    cache = cache_of(sampler)
    allocated = sum(each[1:].nbytes for each in cache.pages) + sum(each.nbytes for each in cache.states)
    assert planned[0] == pytest.approx(allocated, rel=0.01)
    Sampler(engine, kv_cache_mib=planned[-1] / 2**20).add(prompts[0], max_new_tokens=new)  # is not refused


def test_a_step_reads_only_the_window_and_also_writes_the_states(engine):
    config = engine.model.config
    token = 2 * config.num_key_value_heads * engine.model.sublayers[0].page_shape[-1] * 4
    expected = {
        "qwen3": lambda: 2 * 1000 * token,
        "gemma3_text": lambda: (5 * 128 + 1000) * token,
        "lfm2": lambda: 2 * 2 * (config.conv_L_cache - 1) * config.hidden_size * 4,
    }
    assert layout_of(engine.model).step_bytes(1000) == expected[config.model_type]()
