"""The pass before the first, which has the kernels compiled together."""

import threading

import pytest
from triton import knobs

from packtrain import Engine
from tests.support import oracle, tiny
from tests.support.bf16 import assert_as_accurate_as_eager

pytestmark = pytest.mark.gpu


def test_a_new_model_is_compiled_in_other_threads_and_is_exact(tmp_path, monkeypatch):
    sizes = {"hidden_size": 176, "intermediate_size": 432, "head_dim": 64}  # which no other test has compiled for
    tiny.model("qwen3", **sizes).bfloat16().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    threads = []
    monkeypatch.setattr(knobs.compilation, "listener", lambda **_: threads.append(threading.current_thread()))
    engine, examples = Engine(tmp_path), tiny.documents([100, 90])
    assert_as_accurate_as_eager(oracle.engine_loss_and_gradients(engine, examples), tmp_path, examples)
    engine.step()
    pooled = sum(thread.name.startswith("ThreadPoolExecutor") for thread in threads)
    assert pooled >= max(len(threads) - 1, 5)  # now and then Triton fails in a thread, and is tried again
    assert knobs.runtime.jit_cache_hook is None
