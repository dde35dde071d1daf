"""Training goes on while a checkpoint is written, and the checkpoint holds the step that it is named for."""

import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from packtrain import Engine, sft
from packtrain.distributed.mesh import Ranks
from packtrain.errors import TrainingError
from packtrain.trainer.checkpoint import host_copy, saver
from packtrain.trainer.run_dir.outputs.folder import FolderOutput
from tests.support import tiny
from tests.support.faults import die_in_step, full_disk, on_call
from tests.support.runs import metrics_of

PATIENCE = 60


def tensors_in(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.safetensors")}


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {"dtype": "bfloat16", "master_weights": True}), ("gpt2", {})]
)
def test_steps_taken_during_a_save_do_not_reach_the_checkpoint(job, monkeypatch, tmp_path, family, options):
    job |= {"model": tiny.save_model(tmp_path / "model", family), "lr_scheduler_type": "constant", **options}
    sft(**job | {"output_dir": tmp_path / "ended", "max_steps": 3})
    went_on, overlapped = threading.Event(), []
    on_call(monkeypatch, saver, "write_checkpoint", [1], lambda *_: overlapped.append(went_on.wait(PATIENCE)))
    on_call(monkeypatch, Engine, "step", [6], lambda *_: went_on.set())
    sft(**job, save_steps=3)
    assert overlapped == [True]
    assert tensors_in(job["output_dir"] / "checkpoint-3") == tensors_in(tmp_path / "ended/checkpoint-3")


def test_a_transformers_model_can_be_saved_in_the_middle_of_its_forward_pass(tmp_path):
    engine = Engine(tiny.save_model(tmp_path / "model", "gpt2"))
    snapshot, folders = engine.snapshot(with_optimizer=False), [tmp_path / "before", tmp_path / "during"]
    for folder in folders:
        folder.mkdir()
    snapshot.write(folders[0], snapshot.tensors, engine.ranks)
    block = engine.model.hf_model.transformer.h[0]
    block.register_forward_hook(lambda *_: snapshot.write(folders[1], snapshot.tensors, engine.ranks))
    engine.forward_backward(tiny.documents([5, 7]))
    assert (folders[1] / "config.json").read_text() == (folders[0] / "config.json").read_text()


def test_a_failed_save_ends_the_run_at_the_next_step(job, monkeypatch):
    savers = []
    on_call(monkeypatch, saver.Saver, "save", [1], lambda each, *_: savers.append(each))
    on_call(monkeypatch, FolderOutput, "commit", [1], full_disk)
    on_call(monkeypatch, Engine, "step", [5], lambda *_: savers[0].settle())
    with pytest.raises(TrainingError, match="No step is saved yet"):
        sft(**job, save_steps=4)
    assert len(metrics_of(job["output_dir"])) == 5


def test_a_failure_waits_for_the_save_that_is_under_way(job, monkeypatch):
    is_awaited = threading.Event()
    on_call(monkeypatch, saver.Saver, "settle", [2], lambda _: is_awaited.set())
    on_call(monkeypatch, FolderOutput, "commit", [1], lambda *_: is_awaited.wait(PATIENCE))
    die_in_step(5, **job, save_steps=3)
    assert (job["output_dir"] / "checkpoint-3").is_dir()


def test_metrics_are_durable_before_their_checkpoint(job, monkeypatch):
    events = []
    for name in ("publish", "commit"):
        on_call(monkeypatch, FolderOutput, name, range(99), lambda _, what, *__: events.append(what))
    sft(**job, save_steps=4)
    logs = ["metrics.jsonl", "events.jsonl", "completions.jsonl"]
    assert events[1:9] == [*logs, "checkpoint-4", *logs, "checkpoint-8"]


@pytest.mark.parametrize("lack", ["foreseen", "at allocation"])
def test_without_memory_for_a_copy_training_waits_for_the_save(job, monkeypatch, lack):
    def refuse(*_):
        raise OSError("cannot allocate memory")

    if lack == "foreseen":
        monkeypatch.setattr(host_copy, "available_memory", lambda: 1000)
    else:
        monkeypatch.setattr(host_copy, "_carved", refuse)
    threads = []
    on_call(monkeypatch, FolderOutput, "commit", range(9), lambda *_: threads.append(threading.current_thread()))
    sft(**job, save_steps=3)
    assert threads == [threading.current_thread()] * 3


def test_copies_are_equal_apart_and_reused():
    tensors = [torch.randn(5, 7)[:, 2:4], torch.randn(3).bfloat16(), torch.empty(0, 4), torch.tensor(3), torch.ones(99)]
    copy = host_copy.HostCopy(tensors, torch.device("cpu"), Ranks())
    assert copy.is_ready()
    addresses = [each.untyped_storage().data_ptr() for each in copy.of(tensors)]
    assert len(set(addresses)) == len(tensors)
    tensors[0].add_(1)
    torch.testing.assert_close(again := copy.of(tensors), tensors, rtol=0, atol=0)
    assert [each.untyped_storage().data_ptr() for each in again] == addresses


@given(st.lists(st.integers(0, 600), max_size=30))
def test_no_two_copies_overlap(sizes):
    tensors = [torch.full((size,), number, dtype=torch.uint8) for number, size in enumerate(sizes)]
    copy = host_copy.HostCopy(tensors, torch.device("cpu"), Ranks())
    assert copy.is_ready()
    torch.testing.assert_close(copy.of(tensors), tensors, rtol=0, atol=0)


def test_a_containers_limit_counts_as_the_hosts_memory(tmp_path, monkeypatch):
    for name, limit in (("job", "5000"), ("job/step", "max")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "memory.max").write_text(limit)
        (tmp_path / name / "memory.stat").write_text("anon 1000\nfile 3000\n")
    groups = [(tmp_path / name, "memory.max", "anon") for name in ("job/step", "job", "")]
    assert host_copy.available_memory() > 10**6
    monkeypatch.setattr(host_copy, "_memory_groups", lambda: groups)
    assert host_copy.available_memory() == 4000
