import shlex

import pytest

from packtrain.cli.main import main


@pytest.fixture
def run(model_folder, chats_file, tmp_path, monkeypatch, capsys):
    """Runs a command line in a scratch folder. MODEL stands for a tiny model's folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def call(line):
        status = main(shlex.split(line.replace("MODEL", str(model_folder))))
        return status, *capsys.readouterr()

    return call
