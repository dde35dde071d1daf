import pytest


@pytest.fixture
def s3(monkeypatch, tmp_path):
    from tests.support.s3 import serving  # the GPU hosts run some of this folder's tests, and have no moto

    monkeypatch.setattr("botocore.retryhandler.delay_exponential", lambda **_: 0)
    with serving(monkeypatch, tmp_path) as server:
        yield server
