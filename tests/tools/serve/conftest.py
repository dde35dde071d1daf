import pytest

from packtrain.config.engine import EngineOptions
from packtrain.engine.policy import Policy
from tests.support.scripted import save_model
from tests.support.serving import serving


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny model whose template has reasoning and tools."""
    return save_model(tmp_path_factory.mktemp("served"), "qwen3")


@pytest.fixture(scope="session")
def policy(folder):
    return Policy(folder, EngineOptions(dtype="float32", max_length=4096))


@pytest.fixture(scope="module")
def server(policy):
    with serving(policy, max_new_tokens=12) as running:
        yield running
    assert not running.failures
