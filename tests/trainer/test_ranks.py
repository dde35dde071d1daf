"""Runs on several ranks stop, save and fail as one, and resume on any others.

Starting ranks takes seconds, so one pair of them meets every case, and each test looks at what came of one.
"""

import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from packtrain import Engine, UsageError, dpo, sft
from packtrain.distributed import gathered_save as assembling
from packtrain.errors import Interrupted, TrainingError
from packtrain.storage import tensor_files
from packtrain.trainer.checkpoint import host_copy
from packtrain.trainer.logging.metrics import MetricsFile
from packtrain.trainer.state import RunState
from tests.support import mixtures, preferences, published, tiny
from tests.support.faults import full_disk, on_call
from tests.support.ranks import spawn
from tests.support.runs import metrics_of, record_of
from tests.support.s3 import serving
from tests.support.scores import scripted

pytestmark = pytest.mark.slow

METHODS = {"sft": sft, "dpo": dpo, "experts": sft}
LAYOUTS = "nproc", "tensor_parallel", "pipeline_parallel"


def stopped_by_rank_1(patch, rank):
    if rank == 1:
        on_call(patch, Engine, "step", [5], lambda *_: os.kill(os.getpid(), signal.SIGTERM))


def clock_of_rank_1(patch, rank):
    patch.setattr(RunState, "_save_is_due", lambda state: rank == 1 and state.position.step == 2)


def disk_of_rank_1(patch, rank):
    if rank == 1:
        on_call(
            patch, assembling, "write_file", range(1, 999), lambda path, *_: "-6." in path.parent.name and full_disk()
        )


def metrics_of_rank_0(patch, rank):
    on_call(patch, MetricsFile, "append", [5], full_disk)


def memory_of_rank_1(patch, rank):
    if rank == 1:
        patch.setattr(host_copy, "available_memory", lambda: 0)


def in_own_folder(patch, rank):
    (own := Path(f"node-{rank}")).mkdir()
    patch.chdir(own)


def at_step_2(metrics):
    assert os.environ["RANK"] == "0"
    return metrics["step"] == 2


def run_cases(rank, size, folder, cases):
    """Each case is a method, its options and what goes wrong. Returns each one's last metrics, or its error."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.chdir(folder)
    tensor_files.SHARD_BYTES = 100_000  # so that every rank has files to write
    outcomes = {}
    for name, (method, options, fault) in cases.items():
        options = {key: value.format(rank=rank) if isinstance(value, str) else value for key, value in options.items()}
        with pytest.MonkeyPatch.context() as patch:
            if fault:
                fault(patch, rank)
            try:
                outcomes[name] = METHODS[method](**options)
            except (Interrupted, TrainingError, UsageError) as error:
                outcomes[name] = f"{type(error).__name__}: {error}"
    return outcomes


def on_ranks(size, folder, cases):
    (meeting := folder / f"ranks-{size}").mkdir()
    outcomes = spawn(run_cases, size, meeting, size, folder, cases)
    assert all(each == outcomes[0] for each in outcomes)
    return outcomes[0]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("runs")
    rows = {"sft": tiny.chats(20), "dpo": preferences.pairs(20)}
    common = {"model": model_folder, "batch_size": 6, "num_train_epochs": 2, "learning_rate": 1e-3, "save_steps": 3}
    common |= {"adam_epsilon": 1e-4, "micro_batch_tokens": 80}  # Adam would magnify the rounding of tiny gradients
    jobs = {name: common | {"data": tiny.write_jsonl(folder / f"{name}.jsonl", rows[name])} for name in rows}
    jobs["experts"] = jobs["sft"] | {"model": mixtures.save_model(folder / "mixtral", "mixtral")}
    for method, job in jobs.items():
        METHODS[method](**job, output_dir=folder / f"unbroken {method}")

    def case(name, fault, method="sft", **options):
        return {name: (method, jobs[method] | {"output_dir": folder / name, "sharding": "full"} | options, fault)}

    with pytest.MonkeyPatch.context() as patch, serving(patch, folder) as s3:
        on_s3 = {"output_dir": s3.url, "cache_dir": f"{folder}/cache-{{rank}}"}  # as on two nodes
        cases = case("sharded", stopped_by_rank_1) | case("tensor", stopped_by_rank_1, tensor_parallel=2)
        cases |= case("pipeline", stopped_by_rank_1, pipeline_parallel=2) | case("pairs", stopped_by_rank_1, "dpo")
        cases |= case("replicated", stopped_by_rank_1, sharding="replicated")
        cases |= case("experts", stopped_by_rank_1, "experts")
        cases |= case(
            "experts resumed", None, "experts", output_dir=folder / "experts", resume=True, pipeline_parallel=2
        )
        cases |= case("clock", clock_of_rank_1) | case("disk", disk_of_rank_1) | case("metrics", metrics_of_rank_0)
        cases |= case("memory", memory_of_rank_1) | case("apart", in_own_folder, output_dir="run")
        cases |= case("s3", stopped_by_rank_1, **on_s3) | case("s3 resumed", None, **on_s3, resume=True)
        evaluation = {"eval_data": [tiny.chats(5, seed=1), tiny.chats(2, seed=2)], "eval_on_start": True}
        sft(**jobs["sft"], **evaluation, output_dir=folder / "evaluated alone")
        for layout in LAYOUTS:
            cases |= case(f"evaluated {layout}", None, **evaluation, **{layout: 2})
        best = evaluation | {"eval_steps": 1, "eval_reward": scripted, "eval_max_new_tokens": 2, "save_total_limit": 1}
        best |= {"metric_for_best_model": "reward", "load_best_model_at_end": True, "early_stopping_patience": 3}
        best |= {"sharding": "zero2"}
        cases |= case("best", stopped_by_rank_1, **best)
        cases |= case("best resumed", None, **best, output_dir=folder / "best", resume=True)
        worst = evaluation | {"eval_steps": 1, "load_best_model_at_end": True, "greater_is_better": True}
        cases |= case("called back", None, **worst, callback=at_step_2)
        outcomes = on_ranks(2, folder, cases)
        s3.download(folder / "s3")
    return SimpleNamespace(folder=folder, outcomes=outcomes)


def weights_in(folder):
    return {name: each for file in folder.glob("model*.safetensors") for name, each in load_file(file).items()}


def assert_as_unbroken(run, unbroken):
    for key in ("step", "num_tokens", "loss", "grad_norm"):
        ours, expected = ([line[key] for line in metrics_of(each)] for each in (run, unbroken))
        assert ours == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(weights_in(run), weights_in(unbroken), rtol=1e-4, atol=1e-5)


def checkpoints_in(folder):
    return sorted(path.name for path in folder.glob("*checkpoint*"))


@pytest.mark.parametrize("name", ["sharded", "replicated", "tensor", "pipeline", "pairs"])
@pytest.mark.parametrize("step", [3, 5], ids=["saved in the background", "saved at the stop"])
def test_a_signal_to_one_rank_stops_all_and_one_process_resumes(runs, tmp_path, name, step):
    assert runs.outcomes[name].startswith("Interrupted: Step 5 is saved")
    run, method = shutil.copytree(runs.folder / name, tmp_path / "run"), "dpo" if name == "pairs" else "sft"
    if step == 3:
        shutil.rmtree(run / "checkpoint-5")
    METHODS[method](output_dir=run, resume=True, nproc=1, tensor_parallel=1, pipeline_parallel=1)
    assert_as_unbroken(run, runs.folder / f"unbroken {method}")


def test_three_ranks_resume_and_agree_on_damage_that_one_of_them_finds(runs, tmp_path):
    whole, damaged = (shutil.copytree(runs.folder / "sharded", tmp_path / name) for name in ("whole", "damaged"))
    files = sorted((damaged / "checkpoint-5").iterdir(), key=lambda file: (-file.stat().st_size, file.name))
    files[1].write_bytes(b"")  # falls to rank 1
    cases = {run.name: ("sft", {"output_dir": run, "resume": True}, None) for run in (whole, damaged)}
    assert on_ranks(3, tmp_path, cases)["whole"] == metrics_of(whole)[-1]
    assert (damaged / "damaged-checkpoint-5").is_dir()
    for run in (whole, damaged):
        assert_as_unbroken(run, runs.folder / "unbroken sft")


def test_sharded_experts_resume_in_a_pipeline_and_keep_their_names(runs):
    assert runs.outcomes["experts"].startswith("Interrupted: Step 5 is saved")
    assert_as_unbroken(runs.folder / "experts", runs.folder / "unbroken experts")
    assert weights_in(runs.folder / "experts").keys() == published.tensors_in(runs.folder / "mixtral").keys()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_evaluates_as_one_process(runs, layout):
    ours, expected = (
        [{name: each for name, each in line.items() if name.startswith("eval_")} for line in metrics_of(run)]
        for run in (runs.folder / f"evaluated {layout}", runs.folder / "evaluated alone")
    )
    assert expected[-1]["eval_mean_token_accuracy"] > 0
    assert ours == [pytest.approx(line, rel=1e-4) for line in expected]


@pytest.mark.parametrize(("name", "best", "last"), [("best", 3, 6), ("called back", 1, 2)])
def test_all_stop_early_and_keep_the_best(runs, name, best, last):
    run = runs.folder / name
    assert runs.outcomes["best"].startswith("Interrupted: Step 5 is saved")
    assert (record_of(run)["model_step"], metrics_of(run)[-1]["step"]) == (best, last)
    assert checkpoints_in(run) == [f"checkpoint-{best}", f"checkpoint-{last}"]
    torch.testing.assert_close(weights_in(run), weights_in(run / f"checkpoint-{best}"), rtol=0, atol=0)


def test_all_save_when_the_clock_of_one_says_so(runs):
    assert checkpoints_in(runs.folder / "clock") == ["checkpoint-2", "checkpoint-8"]
    assert runs.outcomes["clock"] == metrics_of(runs.folder / "clock")[-1]


@pytest.mark.parametrize("name", ["disk", "metrics"])
def test_a_full_disk_on_one_rank_ends_all_with_the_last_checkpoint_whole(runs, name):
    assert "No space left on device. Is the disk full? Step 3 is saved" in runs.outcomes[name]
    assert checkpoints_in(runs.folder / name) == ["checkpoint-3"]


def test_all_save_in_the_foreground_if_one_lacks_the_memory(runs):
    assert_as_unbroken(runs.folder / "memory", runs.folder / "unbroken sft")


def test_a_folder_that_the_nodes_do_not_share_is_refused(runs):
    assert runs.outcomes["apart"].startswith("UsageError: run is not the same folder for rank 1 as for rank 0")
    assert not list(runs.folder.glob("node-*/*"))


def test_nodes_that_share_no_disk_save_to_s3_and_resume_from_it(runs):
    assert runs.outcomes["s3"].startswith("Interrupted: Step 5 is saved")
    assert_as_unbroken(runs.folder / "s3", runs.folder / "unbroken sft")
    assert not list(runs.folder.glob("cache-*/outputs/*"))
