import pytest


@pytest.fixture
def job(model_folder, chats_file, tmp_path):
    """Two epochs of four steps, the last of each with only two examples."""
    settings = {"model": model_folder, "data": chats_file, "output_dir": tmp_path / "run"}
    return settings | {"batch_size": 6, "num_train_epochs": 2, "learning_rate": 3e-3, "full_determinism": True}


@pytest.fixture
def s3(monkeypatch, tmp_path):
    from tests.support.s3 import serving  # the GPU hosts run some of this folder's tests, and have no moto

    monkeypatch.setattr("packtrain.data.reading.locations.RETRY_SECONDS", (0, 0))
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    with serving(monkeypatch, tmp_path) as server:
        yield server
