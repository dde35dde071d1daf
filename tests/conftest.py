import gc
import os
import signal
import sys
from importlib.util import find_spec

import pytest
import torch
from hypothesis import settings

if find_spec("fla"):  # a peer in the benchmarks, with which transformers would no longer be the plain reference
    sys.modules["fla"] = None
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start

from packtrain.wording import naming_flags
from tests.support import tiny, warm
from tests.support.routes import Route

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["PACKTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _errors_as_commands_print_them():
    """So a message has one spelling in all tests. tests/test_wording.py checks the one that Python's callers get."""
    with naming_flags():
        yield


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """An engine collects garbage when it frees a model. Walking all the imported libraries would take a second."""
    gc.freeze()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny Llama with a tokenizer. Tests must not change it."""
    return tiny.save_model(tmp_path_factory.mktemp("model"), "llama")


@pytest.fixture
def forked(monkeypatch, tmp_path_factory):
    """The test's packtrain commands and their ranks skip their imports, as `tests/support/warm.py` explains."""
    with warm.serving(monkeypatch, tmp_path_factory.mktemp("forks") / "site"):
        yield


@pytest.fixture
def chats_file(tmp_path):
    return tiny.write_jsonl(tmp_path / "chats.jsonl", tiny.chats(20))


@pytest.fixture
def job(model_folder, chats_file, tmp_path):
    """Two epochs of four steps, the last of each with only two examples."""
    settings = {"model": model_folder, "data": chats_file, "output_dir": tmp_path / "run"}
    return settings | {"batch_size": 6, "num_train_epochs": 2, "learning_rate": 3e-3, "full_determinism": True}


@pytest.fixture(params=["reference", "triton"])
def route(request, monkeypatch):
    return Route(request.param).select(monkeypatch)


@pytest.fixture(params=["reference", pytest.param("ampere", marks=pytest.mark.slow), "hopper"])
def head_route(request, monkeypatch):
    """The head's matmul has a form with pointers and one with tensor descriptors.

    The quick tests reach the first form too, on Hopper at a width that descriptors cannot take.
    """
    return Route(request.param).select(monkeypatch)
