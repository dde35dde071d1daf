"""What the planner chooses. Whether its figures are true is measured on a GPU, by `benchmarks/planning.py`."""

import math
from functools import cache
from itertools import pairwise, product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import Gemma4TextConfig

from packtrain.config.engine import EngineOptions
from packtrain.data.workload import Workload, blank_example
from packtrain.distributed.mesh import MeshShape
from packtrain.layers.block import Block
from packtrain.models.hf.spec import ModelSpec
from packtrain.models.summary import ModelSummary
from packtrain.planner import memory_model
from packtrain.planner.gpus import GPUS
from packtrain.planner.search import CONTEXT_BYTES, Planner
from packtrain.planner.task import MemoryConfig, Task
from packtrain.tools.bench.workloads import WORKLOADS

GIB = 1 << 30
ALONE = MeshShape(1, 1, 1, 1)
LEVELS = ("nothing", "cheap", "blocks")


@cache
def outline_of(name):
    return ModelSummary.of(ModelSpec(WORKLOADS[name].config()), EngineOptions(lora_r=WORKLOADS[name].lora_r))


def benchmark(name, **options):
    workload = Workload.of_steps(WORKLOADS[name].batches(equal=False))
    return Planner(Task(outline_of(name), workload, GPUS["h100"], ALONE, 2), EngineOptions(**options))


@st.composite
def tasks(draw):
    per_token = draw(st.booleans())
    step = [blank_example(n, 2 - per_token) for n in draw(st.lists(st.integers(16, 3000), min_size=1, max_size=12))]
    mesh = draw(st.sampled_from([ALONE, ALONE._replace(shards=4), ALONE._replace(stages=2, replicas=2)]))
    summary, gpu = draw(st.sampled_from(["notebook", "lora8b"])), draw(st.sampled_from(["h100", "l4", "rtx-3090"]))
    return Task(outline_of(summary), Workload.of_steps([step], per_token=per_token), GPUS[gpu], mesh, 2)


def rooms(planner, count):
    """From just enough for anything to just enough for the pick with no limit, and beyond."""
    least, most = planner.least_needed_bytes(), planner.best(1000 * GIB).needed_bytes
    return [least + (most - least) * number // count for number in range(2 * count + 1)]


@settings(max_examples=12)
@given(tasks())
def test_less_room_never_gives_a_larger_peak(task):
    planner = Planner(task, EngineOptions())
    picks = [(room, planner.best(room)) for room in rooms(planner, 20)]
    assert all(pick.peak_bytes < pick.needed_bytes <= room for room, pick in picks)
    assert all(less.peak_bytes <= more.peak_bytes for (_, less), (_, more) in pairwise(picks))
    assert planner.best(0).needed_bytes == planner.least_needed_bytes()


@settings(max_examples=12)
@given(tasks())
def test_the_pick_gives_up_at_most_3_percent_of_the_speed_and_only_for_five_times_that_in_memory(task):
    planner = Planner(task, EngineOptions())
    memory_configs = {each.memory_config for each in planner._all}
    assert memory_configs >= {MemoryConfig(*each, True) for each in product([256], LEVELS, [64, 512])}
    for room in rooms(planner, 5):
        plain, offloading = (
            [e for e in some if e.needed_bytes <= room] for some in (planner._all, planner._all_offloading)
        )
        autoconfig = plain or offloading
        limit, pick = 1.03 * min(each.step_seconds for each in autoconfig), planner.best(room)
        assert pick.step_seconds <= limit
        for other in (each for each in autoconfig if each.step_seconds <= limit):
            time_lost = math.log(pick.step_seconds / other.step_seconds)
            assert math.log(other.peak_bytes / pick.peak_bytes) >= 5 * time_lost - 1e-9


@settings(max_examples=12)
@given(
    tasks(),
    st.fixed_dictionaries(
        {"cuda_graphs": st.booleans()},
        optional={
            "micro_batch_tokens": st.integers(1, 50_000),
            "recompute": st.sampled_from(LEVELS),
            "head_scratch_mib": st.integers(1, 4000),
        },
    ),
    st.integers(0, 80 * GIB),
)
def test_given_options_are_kept_until_they_are_overridden(task, options, room):
    planner, free = (
        Planner(task, EngineOptions(**each)) for each in (options, {"cuda_graphs": options["cuda_graphs"]})
    )
    assert options.items() <= planner.best(room).memory_config._asdict().items()
    assert planner.best(room, override=True) == free.best(room)


@pytest.mark.parametrize(
    ("name", "options", "most_gib"),
    [("notebook", {}, 14), ("long", {}, 43.3), ("lora8b", {}, 46.7), ("lora8b", {"recompute": "blocks"}, 17.7)],
)
def test_a_whole_h100_keeps_the_benchmarks_memory_targets(name, options, most_gib):
    assert benchmark(name, **options).best(GPUS["h100"].bytes - CONTEXT_BYTES).peak_bytes <= most_gib * GIB


def test_a_long_document_does_not_starve_the_head_for_a_sliver_of_its_memory():
    assert benchmark("long").best(GPUS["h100"].bytes - CONTEXT_BYTES).memory_config.head_scratch_mib >= 768


def test_the_notebook_fits_small_cards():
    planner = benchmark("notebook")
    for gib in (24, 12, 8):
        room = gib * GIB - CONTEXT_BYTES
        assert planner.best(room).needed_bytes <= room


def test_a_ranks_time_does_not_depend_on_how_many_others_have_the_same_rows():
    def seconds(ranks):
        step = [blank_example(100 + 10 * (row % 30)) for row in range(60 * ranks)]
        task = Task(outline_of("lora8b"), Workload.of_steps([step]), GPUS["h100"], ALONE._replace(replicas=ranks), 2)
        return Planner(task, EngineOptions()).estimate(MemoryConfig(8192, "cheap", 256, True)).step_seconds

    assert seconds(512) == pytest.approx(seconds(2), rel=0.01)


@cache
def gemma_e4b(**options):
    sizes = {"hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 42, "num_key_value_heads": 2}
    return ModelSummary.of(ModelSpec(Gemma4TextConfig(**sizes, num_kv_shared_layers=18)), EngineOptions(**options))


def gemma_task(mesh=ALONE, **options):
    return Task(gemma_e4b(**options), Workload.of_steps([[blank_example(4096)]]), GPUS["h100"], mesh, 2)


def test_a_frozen_per_layer_table_costs_only_its_weights():
    frozen, trained = (
        memory_model.state(gemma_task(lora_r=16, **options))
        for options in ({}, {"lora_modules_to_save": "embed_tokens_per_layer"})
    )
    table = 262_144 * 42 * 256
    assert {part: trained[part] - frozen[part] for part in frozen} == {
        "weights": 0,
        "gradients": 4 * table,
        "optimizer": 4 * table,
    }
    assert frozen["gradients"] < GIB / 4


def test_a_tensor_rank_is_planned_with_all_of_the_sublayers_that_use_sides():
    summary = gemma_e4b()
    with torch.device("meta"):
        blocks = [Block(layer.split(2)) for layer in summary.architecture.layers]
        entry = summary.architecture.entry.build()
    assert [block.self_attn.spec.num_heads for block in blocks] == [4] * 22 + [8] * 20
    held = sum(each.numel() for stage in (entry, *blocks) for each in stage.parameters())
    held += (summary.table + summary.per_layer_table) / 2
    planned = memory_model.state(gemma_task(ALONE._replace(tensor=2)))
    assert (planned["weights"], planned["gradients"]) == pytest.approx((2 * held, 4 * held), rel=1e-3)


def test_shards_are_planned_with_room_to_gather_the_per_layer_table():
    parts = memory_model.footprint(
        gemma_task(ALONE._replace(shards=8), lora_r=16), MemoryConfig(4096, "blocks", 64, False)
    )
    assert parts["gathered"] >= 2 * gemma_e4b().per_layer_table
