"""When the planner offloads. `benchmarks/trace_plans.py long` and `benchmarks/long_rows.py` check its figures."""

from functools import cache

import pytest

from packtrain.config.engine import EngineOptions
from packtrain.data.packing import pack
from packtrain.data.workload import Workload, blank_example, blank_group
from packtrain.distributed.mesh import MeshShape
from packtrain.models.hf.spec import ModelSpec
from packtrain.models.summary import ModelSummary
from packtrain.planner.gpus import GPUS
from packtrain.planner.memory_model import host_bytes
from packtrain.planner.search import CONTEXT_BYTES, Planner
from packtrain.planner.task import MemoryConfig, Task
from packtrain.tools.bench.workloads import WORKLOADS
from packtrain.trainer import autoconfig
from packtrain.trainer.checkpoint import host_copy

GIB = 1 << 30


@cache
def summary():
    return ModelSummary.of(ModelSpec(WORKLOADS["lora8b"].config()), EngineOptions(lora_r=32, load_in_4bit=True))


def planned(examples, gpu, host_gib=1000, **options):
    """Llama-3.1-8B with QLoRA. Returns the planner, its choice, and whether that fits."""
    task = Task(summary(), Workload.of_steps([examples]), GPUS[gpu], MeshShape(), 2, host_room=host_gib * GIB)
    planner, room = Planner(task, EngineOptions(**options)), GPUS[gpu].bytes - CONTEXT_BYTES
    best = planner.best(room)
    return planner, best.memory_config, best.needed_bytes <= room


@pytest.mark.parametrize(
    ("tokens", "gpu", "offloads"),
    [
        (8192, "l4", False),
        (32_768, "rtx-4090", False),
        (80_000, "l4", True),
        (80_000, "h100", False),
        (350_000, "h100", True),
    ],
)
def test_a_row_is_offloaded_only_if_it_needs_that(tokens, gpu, offloads):
    planner, chosen, fits = planned([blank_example(tokens)], gpu)
    assert fits
    assert chosen.offloads == offloads
    assert host_bytes(planner.task, chosen) == pytest.approx(offloads * 32 * tokens * 4096 * 2, rel=0.03)


def test_a_micro_batch_that_is_too_large_is_no_reason_to_offload():
    _, chosen, fits = planned([blank_example(2000)] * 40, "l4", micro_batch_tokens=80_000)
    assert not fits
    assert not chosen.offloads


@pytest.mark.parametrize("options", [{}, {"recompute": "offload"}], ids=str)
def test_a_host_that_is_too_small_rules_it_out_and_is_named(options):
    planner, chosen, fits = planned([blank_example(350_000)], "h100", host_gib=64, **options)
    assert not fits
    assert not chosen.offloads
    assert "would need 86.00 GiB of the host's memory for each GPU, and 64.00 GiB" in planner.host_shortage()


def test_a_micro_batch_that_is_too_large_for_the_host_is_named():
    planner, _, fits = planned([blank_example(2000)] * 40, "h100", 2, recompute="offload", micro_batch_tokens=32_768)
    assert fits
    assert "would need 8.00 GiB" in planner.host_shortage()


def test_a_rank_is_planned_to_hold_a_whole_tree():
    tree = blank_group(60_000, 62_000, 32)
    task = Task(summary(), Workload.of_steps([[tree]]), GPUS["h100"], MeshShape(replicas=8), 2)
    assert host_bytes(task, MemoryConfig(65_536, "offload", 64, True)) >= 32 * tree.num_tokens * 4096 * 2


def test_a_small_host_gets_smaller_micro_batches():
    planner, chosen, _ = planned([blank_example(2000)] * 40, "h100", host_gib=2, recompute="offload")
    assert 0 < host_bytes(planner.task, chosen) <= 2 * GIB


@pytest.mark.parametrize(("gpu", "trunk", "branch", "branches"), [("h100", 60_000, 2000, 32), ("l4", 40_000, 500, 8)])
def test_a_large_tree_is_planned_to_compute_its_trunk_once(gpu, trunk, branch, branches):
    tree = blank_group(trunk, trunk + branch, branches)
    _, chosen, fits = planned([tree], gpu)
    (micro_batches,) = pack([tree], chosen.micro_batch_tokens, split=True, keeps_trunks=chosen.offloads)
    assert fits
    assert sum(part.example.num_tokens for trees in micro_batches for part in trees) == tree.num_tokens


def test_a_tree_that_cannot_be_held_whole_is_still_cut_to_fit():
    _, chosen, fits = planned([blank_group(50_000, 54_000, 64)], "l4")
    assert fits
    assert chosen.offloads


def test_the_ranks_of_a_machine_share_a_containers_memory_with_their_checkpoints(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(str(9 * GIB))
    (tmp_path / "memory.stat").write_text(f"anon {GIB}\n")
    monkeypatch.setattr(host_copy, "_memory_groups", lambda: [(tmp_path, "memory.max", "anon")])
    monkeypatch.setattr(host_copy.psutil, "virtual_memory", lambda: type("Memory", (), {"available": 1000 * GIB}))
    task = planned([blank_example(100)], "l4")[0].task
    checkpoint = 6 * summary().trained  # the adapter and two moments in bf16
    assert 0.8 * (2 * GIB - checkpoint) < autoconfig.host_room(task, 4) < 2 * GIB - checkpoint
