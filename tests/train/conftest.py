import pytest


@pytest.fixture
def job(model_folder, chats_file, tmp_path):
    """Two epochs of four steps, the last of each with only two examples."""
    settings = {"model": model_folder, "data": chats_file, "output_dir": tmp_path / "run"}
    return settings | {"batch_size": 6, "num_train_epochs": 2, "learning_rate": 3e-3, "full_determinism": True}
