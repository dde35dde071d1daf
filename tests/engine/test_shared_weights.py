"""Live weights. Where only the order of events matters, the reader is in this process, which the CPU allows."""

import gc
import json
import logging
import math
import os
import shutil
import signal
import socket
import stat
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch

from packtrain import Engine, Objective, Sampler, UsageError, attach, sft
from packtrain.distributed.mesh import MeshDim, Ranks
from packtrain.engine.policy import WeightsHook
from packtrain.engine.shared_weights import gate, sockets
from packtrain.launch.signals import StopRequest
from packtrain.ops import backend
from tests.support import mixtures, tiny
from tests.support.generation import prompts_of, trainers_logprobs
from tests.support.live import Other, digest, take_step

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's weights cannot be attached in one process")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "s"


@pytest.fixture
def trainer(model_folder, path):
    engine = Engine(model_folder, share_weights=path, learning_rate=1e-2)
    engine.prepare()
    yield engine
    engine.close(wait=False)


@pytest.fixture
def other():
    process = Other("forkserver")
    yield process
    process.kill()


@pytest.fixture
def reader(trainer, other, path):
    other("attach", path)
    return other


@pytest.fixture
def meanwhile():
    pool = ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)


def look(engine, after=None):
    with engine.held(after) as updates:
        return updates, digest(engine)


def is_blocked(future):
    time.sleep(0.4)
    return not future.done()


@pytest.mark.parametrize(
    ("overrides", "options"),
    [
        ({}, {}),
        ({"tie_word_embeddings": True}, {"dtype": "bfloat16", "master_weights": True, "add_tokens": True}),
        ({}, {"lora_r": 4, "use_rslora": True, "lora_target_modules": "q_proj,v_proj,up_proj", "add_tokens": True}),
        ({"tie_word_embeddings": True}, {"lora_r": 2, "lora_modules_to_save": "embed_tokens,lm_head"}),
        ({"intermediate_size": 80}, {"fp8": True}),
        ({}, {"fp8": True, "lora_r": 4}),
    ],
)
def test_a_second_process_scores_as_the_trainer_does_after_each_step(other, path, monkeypatch, overrides, options):
    monkeypatch.setattr(backend, "has_fp8", lambda device: True)
    folder = tiny.save_model(path.parent / "model", "qwen3", **overrides)
    (tokens := folder / "tokens.txt").write_text("\n".join(f"<new{number}>" for number in range(70)))
    (template := folder / "other.jinja").write_text("at dawn" + tiny.CHATML)
    options = {"learning_rate": 1e-2, "chat_template": template, "train_on": "last"} | options
    options["add_tokens"] = tokens if "add_tokens" in options else None
    trainer, alone = Engine(folder, share_weights=path, **options), Engine(folder, **options)
    trainer.prepare()
    alone.prepare()
    shutil.rmtree(folder)
    other("attach", path)
    rows, seen = [*tiny.chats(2), {"text": "the <new69> boat <new3>"}], set()
    for updates in (1, 2):
        for engine in (trainer, alone):
            engine.forward_backward(rows)
            engine.step()
        assert other("look") == (updates, digest(alone))
        assert other("logprobs", rows) == pytest.approx(torch.cat(trainer.logprobs(rows)).tolist(), abs=1e-4)
        seen.add(digest(alone))
    assert len(seen) == 2


@pytest.mark.parametrize(
    ("family", "rank"), [("glm4_moe", None), ("gpt_oss", None), ("gemma4_text", None), ("mixtral", 4)]
)
def test_a_mixture_of_experts_is_shared_too(other, path, family, rank):
    options = {"learning_rate": 1e-2, "dtype": "bfloat16", "master_weights": True, "lora_r": rank}
    trainer = Engine(mixtures.save_model(path.parent / "model", family), share_weights=path, **options)
    trainer.prepare()
    other("attach", path)
    take_step(trainer)
    rows = tiny.chats(2)
    assert other("look") == (1, digest(trainer))
    assert other("logprobs", rows) == pytest.approx(torch.cat(trainer.logprobs(rows)).tolist(), abs=1e-4)


def test_the_memory_is_the_trainers_own(trainer, reader):
    for parameter in trainer.model.parameters():
        parameter.data.add_(1)
    assert reader("look") == (0, digest(trainer))


def test_a_reader_has_the_trainers_ways_to_end_and_forgets_what_came_from_older_weights(trainer, path):
    class Cache(WeightsHook):
        drops = 0

        def release_memory(self):
            self.drops += 1

    with attach(path) as engine:
        engine.hooks.add(cache := Cache())
        assert engine.pretrained.generation == trainer.pretrained.generation != {}
        assert engine.pretrained.files["tokenizer_config.json"] == trainer.pretrained.files["tokenizer_config.json"]
        drops = [look(engine) and cache.drops for _ in range(2)]
        trainer.forward_backward(tiny.chats(2))
        trainer.step()
        examples = tiny.documents([9])
        assert engine.evaluate(examples) == pytest.approx(trainer.evaluate(examples))
        assert [*drops, cache.drops] == [1, 1, 2]
        assert engine.stops == trainer.stops != set()
        for verb in (lambda: take_step(engine), engine.step, lambda: engine.save(path.parent / "saved")):
            with pytest.raises(UsageError, match="cannot train or save"):
                verb()
    with pytest.raises(UsageError, match="detached"):
        engine.logprobs(tiny.chats(1))


def test_a_readers_cached_prefixes_do_not_outlive_an_update(trainer, path):
    with attach(path) as engine, (sampler := Sampler(engine)).caching():
        for _ in range(2):
            found = sampler.generate(prompts := prompts_of([40]), max_new_tokens=2, ignore_eos=True)
            assert found[0].logprobs == pytest.approx(trainers_logprobs(trainer, prompts, found, 1)[0], abs=1e-4)
            take_step(trainer)


def test_a_busy_reader_sees_only_whole_steps_and_neither_side_starves(trainer, reader, monkeypatch):
    def slowly(*arguments, update=trainer.optimizer.step):
        first = next(trainer.model.parameters()).data
        first.neg_()
        time.sleep(0.1)
        first.neg_()
        update(*arguments)

    monkeypatch.setattr(trainer.optimizer, "step", slowly)
    whole = {(0, digest(trainer))}
    reader.start("look_without_pause", until=6)
    for updates in range(1, 7):
        take_step(trainer)
        whole.add((updates, digest(trainer)))
    seen = reader.result()
    assert seen <= whole
    assert len(seen) >= 5


def test_a_live_reader_keeps_its_hold_beyond_the_limit_on_silence(trainer, reader, meanwhile, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "packtrain")
    monkeypatch.setattr(gate, "SILENCE_SECONDS", 1)
    monkeypatch.setattr(gate, "_NOTICE_SECONDS", 0.2)
    before = reader("hold"), digest(trainer)
    step = meanwhile(take_step, trainer)
    time.sleep(1.5)
    assert is_blocked(step)
    assert reader("look") == before
    with pytest.raises(UsageError, match="outside the other hold"):
        reader("look", after=0)
    reader("release")
    step.result(10)
    assert reader("look")[0] == 1
    assert "Training has waited" in caplog.text


def test_a_killed_holder_stops_nothing_even_if_its_worker_lives_on(trainer, reader, meanwhile):
    reader("hold")
    worker = reader("fork_a_worker")
    try:
        step = meanwhile(take_step, trainer)
        assert is_blocked(step)
        reader.process.kill()
        step.result(10)
    finally:
        os.kill(worker, signal.SIGKILL)


def test_a_stopped_holder_loses_its_hold_and_gets_no_results(trainer, reader, monkeypatch):
    monkeypatch.setattr(gate, "SILENCE_SECONDS", 0.3)
    reader("hold")
    os.kill(reader.process.pid, signal.SIGSTOP)
    take_step(trainer)
    os.kill(reader.process.pid, signal.SIGCONT)
    for action in (("logprobs", tiny.chats(1)), ("release",)):
        with pytest.raises(TimeoutError, match="silent for"):
            reader(*action)
    assert reader("look") == (1, digest(trainer))


def test_a_holder_that_hangs_loses_its_hold(trainer, other, path):
    other("attach", path, hold_seconds=0.2)
    other("hold")
    take_step(trainer)
    with pytest.raises(TimeoutError, match="hold_seconds"):
        other("release")


def test_ctrl_c_ends_the_wait_and_leaves_no_trace_of_the_step(trainer, reader, model_folder):
    reader("hold")
    trainer.forward_backward(tiny.documents([30], 5))
    threading.Timer(0.5, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        trainer.step()
    reader("release")
    assert reader("look")[0] == 0
    for engine in (trainer, alone := Engine(model_folder, learning_rate=1e-2)):
        take_step(engine)
    assert reader("look") == (1, digest(alone))


def test_a_run_that_is_told_to_stop_waits_for_nobody(trainer, reader):
    reader("hold")
    with StopRequest(announce=False) as stop:
        trainer.sharing.is_urgent = lambda: stop.signal_number is not None
        threading.Timer(0.3, signal.raise_signal, [signal.SIGTERM]).start()
        take_step(trainer)
    with pytest.raises(TimeoutError, match="told to stop"):
        reader("release")


def test_a_skipped_step_is_not_counted(trainer, reader):
    broken = Objective(lambda logprobs, _: logprobs.sum() * math.nan, lambda _: 1)
    reader.start("look", after=0)
    trainer.forward_backward(tiny.documents([9]), broken)
    assert "skipped" in trainer.step(meanwhile=lambda: time.sleep(0.4))
    assert not reader.answers_within(0.2)
    take_step(trainer)
    assert reader.result() == (1, digest(trainer))


def test_the_end_of_training_waits_for_a_hold_and_then_tells_the_reader(trainer, reader, path, meanwhile):
    reader("hold")
    waiting = meanwhile(look, attach(path), after=0)
    closing = meanwhile(trainer.close)
    assert is_blocked(closing)
    reader("release")
    closing.result(10)
    with pytest.raises(ConnectionError, match="has finished"):
        waiting.result(10)
    with pytest.raises(ConnectionError, match="has finished"):
        reader("look")
    assert not path.exists()
    take_step(trainer)
    assert not path.exists()


def test_a_trainer_that_dies_in_an_update_shows_none_of_it_and_can_be_replaced(other, model_folder, path):
    other("start_trainer", model_folder, path)
    engine = attach(path)
    other.start("die_in_an_update")
    with pytest.raises(ConnectionError, match="died"):
        look(engine, after=0)
    other.process.join()
    assert path.is_socket()
    take_step(successor := Engine(model_folder, share_weights=path))
    with pytest.raises(ConnectionError, match="another now serves"):
        look(engine)
    assert look(attach(path)) == (1, digest(successor))


def test_a_trainers_death_during_a_hold_is_named_as_the_cause(other, model_folder, path):
    other("start_trainer", model_folder, path)
    with pytest.raises(ConnectionError, match="died"), attach(path).held():  # noqa: PT012
        other.kill()
        raise RuntimeError("an illegal memory access")


def test_a_failed_update_is_never_shown(trainer, reader, monkeypatch):
    monkeypatch.setattr(trainer.optimizer, "step", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        take_step(trainer)
    with pytest.raises(ConnectionError, match="middle of an update"):
        reader("look")


def test_a_resumed_run_counts_on(job, path, monkeypatch):
    job |= {"lr_scheduler_type": "constant", "save_steps": 1, "save_total_limit": 1}
    del job["num_train_epochs"]
    sft(**job, max_steps=2)
    counts = []

    def watched(engine, *arguments, step=Engine.step, **options):
        counts.append(look(attach(path))[0])
        return step(engine, *arguments, **options)

    monkeypatch.setattr(Engine, "step", watched)
    sft(**job, max_steps=5, resume=True, share_weights=path)
    assert counts == [2, 3, 4]


def framed(body):
    return struct.pack("<I", len(body)) + body


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_rubbish_ends_only_its_connection(trainer, reader, path):
    def answer_to(message):
        with socket.socket(socket.AF_UNIX) as connection, suppress(ConnectionResetError):
            connection.settimeout(10)
            connection.connect(str(path))
            connection.sendall(message)
            return connection.makefile("rb").read()

    for message in (b"\xff" * 9, framed(b"\xff"), framed(b"[" * 4000), framed(b'{"protocol": 2, "hold": 3}')):
        assert not answer_to(message)
    assert "protocol 2, not 1" in json.loads(answer_to(framed(b'{"protocol": 1}'))[4:])["reason"]
    with socket.socket(socket.AF_UNIX) as silent:
        silent.connect(str(path))
        take_step(trainer)
        assert reader("look") == (1, digest(trainer))


def test_only_the_owner_can_use_the_socket(model_folder, path, monkeypatch):
    umask = os.umask(0)
    try:
        (trainer := Engine(model_folder, share_weights=path)).prepare()
    finally:
        os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    monkeypatch.setattr(sockets.os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(UsageError, match="another user"):
        attach(path)
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.settimeout(10)
        stranger.connect(str(path))
        assert stranger.recv(1) == b""
    trainer.close()


def test_only_a_first_rank_that_trains_serves_and_only_while_it_lives(model_folder, path):
    (second := Ranks()).rank = 1
    Engine(model_folder, ranks=second, share_weights=path).prepare()
    engine = Engine(model_folder, share_weights=path)
    engine.logprobs(tiny.chats(1))
    assert not path.exists()
    take_step(engine)
    assert path.is_socket()
    del engine
    gc.collect()
    assert not path.exists()


def test_a_reader_can_start_first(model_folder, other, path):
    with pytest.raises(UsageError, match="No trainer serves"):
        other("attach", path)
    other.start("attach", path, wait_seconds=30)
    assert not other.answers_within(0.2)
    take_step(trainer := Engine(model_folder, share_weights=path))
    other.result()
    assert other("look") == (1, digest(trainer))


def test_training_goes_on_where_memory_cannot_be_shared(model_folder, path, monkeypatch, caplog):
    def unavailable(_):
        raise OSError(24, "Too many open files")

    monkeypatch.setattr(os, "memfd_create", unavailable)
    take_step(trainer := Engine(model_folder, share_weights=path))
    assert trainer.optimizer.updates == 1
    assert "Training goes on" in caplog.text
    with pytest.raises(UsageError, match=r"Too many open files.*ulimit"):
        attach(path)


def test_what_cannot_be_shared_is_refused_before_loading(trainer, model_folder, path, tmp_path):
    (cut := Ranks()).shards = MeshDim(0, 2, object())
    (notes := tmp_path / "notes").write_text("kept")
    for message, options in {
        "running job": {"share_weights": path},
        "not a socket": {"share_weights": notes},
        "no folder": {"share_weights": tmp_path / "missing" / "s"},
        "at most 107 bytes": {"share_weights": tmp_path / ("s" * 107)},
        "--sharding replicated": {"ranks": cut},
        "4 bits": {"load_in_4bit": True, "lora_r": 2},
        "own decoder": {"model": tiny.save_model(tmp_path / "fallback", "gpt_neox")},
    }.items():
        with pytest.raises(UsageError, match=message):
            Engine(**{"model": model_folder, "share_weights": tmp_path / "free"} | options)
    assert notes.read_text() == "kept"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"lora_r": 4}, "Leave out lora_r"), ({"max_lenght": 9}, "max-length"), ({"hold_seconds": 0}, "hold-seconds")],
)
def test_a_readers_options_are_checked(path, options, message):
    with pytest.raises(UsageError, match=message):
        attach(path, **options)
