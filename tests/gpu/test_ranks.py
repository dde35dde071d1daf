"""Two NCCL ranks that share the GPU, in bf16 with the fused kernels and CUDA graphs."""

import os
import signal

import pytest
import torch

from packtrain import sft
from packtrain.distributed.mesh import MeshShape
from tests.support import gpu_ranks, mixtures, oracle, ranks, sublayers, tiny
from tests.support.runs import events_of, metrics_of

pytestmark = pytest.mark.gpu

ROUNDING = torch.finfo(torch.bfloat16).eps
PATIENCE = 300  # seconds after which a rank counts as hung
SIZES = sublayers.SIZES | {"num_hidden_layers": 4}  # as in the conformance tests, whose kernels then serve
MODELS = {
    "dense": ("qwen3", {"tie_word_embeddings": True}),
    "hybrid": ("qwen3_5_text", sublayers.SETTINGS["qwen3_5_text"]),
    "mixture": ("qwen3_moe", sublayers.SETTINGS["qwen3_moe"] | mixtures.ROUTER_LOSS),
}
TRAINING = {"full": {}, "lora": {"lora_r": 8, "recompute": "blocks"}}
WITH_GRAPHS = {"replicated": MeshShape(replicas=2), "zero2": MeshShape(zero2=2), "full": MeshShape(shards=2)}
LAYOUTS = WITH_GRAPHS | {"tensor": MeshShape(tensor=2), "pipeline": MeshShape(stages=2)}
CASES = [
    *((model, "full", layout) for model in MODELS for layout in LAYOUTS),
    *(("dense", "lora", layout) for layout in ("zero2", "full")),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for name, (family, settings) in MODELS.items():
        tiny.save_model(folder / name, family, **SIZES | settings)
    return folder


@pytest.fixture(scope="module")
def job(folder):
    data = tiny.write_jsonl(folder / "chats.jsonl", tiny.chats(60))
    return {"model": folder / "dense", "data": data, "batch_size": 12, "max_steps": 5, **gpu_ranks.OPTIONS}


@pytest.fixture(scope="module")
def exits(folder, job):
    """Runs the ranks, and returns their exit codes. Nothing ends the first when the second is killed."""
    cases = {(model, kind, layout): (folder / model, TRAINING[kind], LAYOUTS[layout]) for model, kind, layout in CASES}
    arguments = gpu_ranks.run, 2, folder, (folder, cases, job, list(WITH_GRAPHS)), dict(os.environ), True
    processes = torch.multiprocessing.start_processes(ranks._run, arguments, nprocs=2, join=False).processes
    for process in processes:
        process.join(PATIENCE)
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes


@pytest.fixture(scope="module")
def alone(folder, exits):
    """After the ranks, which have compiled the kernels."""
    kinds = dict.fromkeys(case[:2] for case in CASES)
    return {(model, kind): gpu_ranks.train(folder / model, TRAINING[kind]) for model, kind in kinds}


@pytest.fixture(scope="module")
def calm_losses(folder, job, exits):
    sft(**job, output_dir=folder / "calm")
    return [line["loss"] for line in metrics_of(folder / "calm")]


@pytest.mark.parametrize(("model", "kind", "layout"), CASES)
def test_every_layout_gives_one_ranks_losses(folder, alone, model, kind, layout):
    expected = alone[model, kind]
    for rank in range(2):
        found = torch.load(folder / f"layouts-{rank}.pt")[model, kind, layout]
        for name, tolerance in {"loss": ROUNDING, "grad_norm": 4 * ROUNDING}.items():
            wanted = [each[name] for each in expected["metrics"]]
            assert [each[name] for each in found["metrics"]] == pytest.approx(wanted, rel=tolerance)
        assert oracle.error(found["logprobs"], expected["logprobs"]) < 2 * ROUNDING
        assert bool(found["graphs"]) == (layout in WITH_GRAPHS and bool(expected["graphs"]))


@pytest.mark.parametrize("layout", WITH_GRAPHS)
def test_a_rank_that_runs_out_of_memory_costs_no_step(folder, calm_losses, layout):
    run = folder / f"short {layout}"
    assert [line["loss"] for line in metrics_of(run)] == pytest.approx(calm_losses, rel=ROUNDING)
    assert [each["rank"] for each in events_of(run, "out_of_memory")] == [1]
    assert len(events_of(run, "start")) == 1


def test_a_killed_rank_ends_the_other_and_the_run_resumes(folder, exits, calm_losses):
    assert exits[1] == -signal.SIGKILL
    assert exits[0] not in (None, 0)
    sft(output_dir=folder / "killed", resume=True, nproc=1)
    assert events_of(folder / "killed", "resume")
    assert [line["loss"] for line in metrics_of(folder / "killed")] == pytest.approx(calm_losses, rel=ROUNDING)
