"""Runs that run out of memory, on the CPU, where the failure is planted."""

import re
import weakref

import pytest
import torch

from packtrain import Engine, dpo, sft
from packtrain.engine.gradients import Gradients
from packtrain.errors import TrainingError
from packtrain.layers.block import Block
from packtrain.layers.heads import LanguageModelHead
from packtrain.models.decoder import Decoder
from packtrain.ops import adamw
from packtrain.planner.oom_report import is_out_of_memory
from tests.support import preferences, shrinking, tiny
from tests.support.faults import assert_resumes_as_unbroken, on_call, raiser
from tests.support.runs import events_of, metrics_of

EXACT = {"dtype": "float32", "adam_epsilon": 1e-5}


def out_of_memory(*_):
    raise torch.OutOfMemoryError


def assert_as_undisturbed(method, job, monkeypatch):
    monkeypatch.undo()
    method(**job | {"output_dir": (calm := job["output_dir"].with_name("calm"))})
    for found, expected in zip(metrics_of(job["output_dir"]), metrics_of(calm), strict=True):
        for key in ("step", "loss", "grad_norm", "eval_loss", "num_tokens"):
            assert found.get(key, 0) == pytest.approx(expected.get(key, 0), rel=1e-4), key


@pytest.mark.parametrize(
    ("owner", "name", "call", "step"),
    [
        (Block, "taped_forward", 6, 3),
        (LanguageModelHead, "forward", 2, 2),
        (Block, "taped_backward", 6, 3),  # half of the gradient is summed by then
        (Gradients, "finish", 8, 8),
        (Engine, "_forward", 1, 4),
        (Engine, "pack", 1, 1),  # no micro-batch is made yet
    ],
)
def test_the_work_is_repeated_with_the_same_result(job, monkeypatch, owner, name, call, step):
    job |= EXACT | {"eval_data": tiny.chats(5, seed=1), "lora_r": 4, "lora_dropout": 0.1}
    on_call(monkeypatch, owner, name, [call], out_of_memory)
    sft(**job)
    (event,) = events_of(job["output_dir"], "out_of_memory")
    assert event["step"] == step
    assert "repeated with --micro-batch-tokens" in event["message"]
    assert event["memory"]["parts"].keys() == {"weights", "gradients", "optimizer"}
    assert_as_undisturbed(sft, job, monkeypatch)


@pytest.mark.parametrize("call", [2, 5])
def test_preferences_recover_in_the_reference_pass_and_in_training(job, monkeypatch, tmp_path, call):
    job |= EXACT | {"data": preferences.pairs(12), "cache_dir": tmp_path / "cache"}
    on_call(monkeypatch, Decoder, "forward", [call], out_of_memory)
    dpo(**job)
    (event,) = events_of(job["output_dir"], "out_of_memory")
    assert event["message"].startswith("The reference pass" if call == 2 else "Step")
    assert_as_undisturbed(dpo, job, monkeypatch)


@pytest.mark.parametrize(("method", "call"), [(sft, 3), (dpo, 1)], ids=["packed ahead", "another model's reference"])
def test_the_micro_batch_that_failed_is_halved(job, monkeypatch, tmp_path, method, call):
    if method is dpo:
        job |= {"data": preferences.pairs(24), "ref_model": job["model"], "cache_dir": tmp_path / "cache"}
    else:  # a larger micro-batch comes between the packing and the step
        job |= {"eval_data": tiny.chats(30, seed=1), "eval_steps": 1}
    sizes = []

    def fail(_, batch, *__):
        sizes.append(len(batch.tokens))
        raise torch.OutOfMemoryError

    on_call(monkeypatch, Decoder, "forward", [call], fail)
    method(**job | {"max_steps": 2, "micro_batch_tokens": 100_000})
    (event,) = events_of(job["output_dir"], "out_of_memory")
    assert re.findall(r"--micro-batch-tokens (\d+)", event["message"]) == [str(sizes[0] // 2)]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_it_cuts_finer_and_then_recomputes_until_the_work_fits(job, monkeypatch, tmp_path, family):
    job |= EXACT | {"model": shrinking.save_model(tmp_path / "base", family), "max_steps": 3}

    def refuse(engine, *_):
        if engine.memory_config.recompute != "blocks":
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes.")

    on_call(monkeypatch, Engine, "_backward", range(2, 999), refuse)
    sft(**job)
    *finer, last = (event["message"] for event in events_of(job["output_dir"], "out_of_memory"))
    assert finer
    assert all("--recompute cheap" in each for each in finer)
    assert "--recompute blocks" in last
    assert_as_undisturbed(sft, job, monkeypatch)


@pytest.mark.parametrize("host_has_room", [True, False])
def test_offloading_is_the_last_resort_if_the_host_has_room(job, monkeypatch, host_has_room):
    job |= EXACT | {"max_steps": 3}

    def refuse(engine, *_):
        if not engine.memory_config.offloads:
            raise torch.OutOfMemoryError

    on_call(monkeypatch, Engine, "_backward", range(2, 999), refuse)
    if not host_has_room:
        monkeypatch.setattr("packtrain.trainer.checkpoint.host_copy.available_memory", lambda: 1 << 20)
        with pytest.raises(TrainingError, match="nothing is left to make smaller"):
            sft(**job)
        return
    sft(**job)
    *_, before, last = (event["message"] for event in events_of(job["output_dir"], "out_of_memory"))
    assert "--recompute blocks --head-scratch-mib 64" in before
    assert "--recompute offload" in last
    assert_as_undisturbed(sft, job, monkeypatch)


def test_the_failed_passes_tensors_are_gone_before_the_next_try(job, monkeypatch):
    held = []

    def fail(_, hidden, *__):
        held.append(weakref.ref(hidden))
        raise torch.OutOfMemoryError

    on_call(monkeypatch, LanguageModelHead, "forward", [2], fail)
    on_call(monkeypatch, Engine, "_backward", [3], lambda *_: held.append(held[0]()))
    sft(**job)
    assert held[1] is None


def test_an_example_that_cannot_fit_is_named_and_the_run_is_saved(job, monkeypatch, tmp_path):
    rows = tiny.chats(20)
    rows[13] = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "dawn " * 200}]}
    job |= {"data": tiny.write_jsonl(tmp_path / "long.jsonl", rows), "batch_size": 2, "num_train_epochs": 1}

    def refuse(_, batch, *__):
        if len(batch.tokens) > 200:
            raise torch.OutOfMemoryError

    on_call(monkeypatch, Decoder, "forward", range(999), refuse)
    with pytest.raises(TrainingError, match=r"row 14 of .*long\.jsonl, with \d+ tokens.*Step [1-9] is saved"):
        sft(**job)
    assert events_of(job["output_dir"])[-1]["kind"] == "failure"
    monkeypatch.undo()
    assert_resumes_as_unbroken(job)


def test_an_update_that_fails_half_way_is_neither_repeated_nor_saved(job, monkeypatch):
    job |= {"dtype": "bfloat16", "save_steps": 1}
    on_call(monkeypatch, Engine, "step", [3], lambda *_: on_call(monkeypatch, adamw, "mix", [9], out_of_memory))
    with pytest.raises(TrainingError, match=r"middle of an update\. Step 2 is saved"):
        sft(**job)
    monkeypatch.undo()
    assert_resumes_as_unbroken(job)


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ("Cuda failure 2 'out of memory'", True),
        ("Failed to CUDA calloc 6291456 bytes", True),
        ("Cuda failure 1 'invalid argument'", False),
    ],
)
def test_nccl_is_understood_by_its_last_error(last, expected):
    text = f"ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n{last}"
    assert is_out_of_memory(torch.distributed.DistBackendError(text)) == expected


def test_another_failure_is_not_taken_for_it(job, monkeypatch):
    on_call(monkeypatch, Engine, "_backward", [2], raiser(RuntimeError("shapes differ")))
    with pytest.raises(RuntimeError, match="shapes differ"):
        sft(**job)
    assert not events_of(job["output_dir"], "out_of_memory")


def test_a_small_step_that_fails_beside_the_largest_ones_pool_halves_the_largest(model_folder, tmp_path, monkeypatch):
    class Crowding:
        """Graphs whose pool leaves no room for a pass once it is sized for more than 50 tokens."""

        tokens = 0

        def prepare(self, residual, _):
            self.tokens = max(self.tokens, len(residual))

        def run(self, residual, context):
            self.prepare(residual, context)
            if self.tokens > 50:
                raise torch.OutOfMemoryError

        def release(self):
            pass

    on_call(
        monkeypatch, Engine, "forward_backward", [1], lambda engine, *_: setattr(engine.model, "graphs", Crowding())
    )
    rows = [{"text": " ".join(["a"] * length)} for length in [3] * 39 + [50]]
    sft(model_folder, rows, tmp_path / "run", batch_size=4, num_train_epochs=1, seed=1)
    (event,) = events_of(tmp_path / "run", "out_of_memory")
    assert "Step 2 " in event["message"]
    assert "--micro-batch-tokens 31" in event["message"]
