import shutil
from pathlib import Path

import pytest

from packtrain.cli.main import main
from tests.tools.report.browser import browser_tab


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def report():
    """Runs the command, and returns the page's path."""

    def call(*folders):
        assert main(["report", *map(str, folders)]) == 0
        return Path("report.html").resolve()

    return call


@pytest.fixture(scope="session")
def tab(tmp_path_factory):
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH; `make browser` installs it")
    with browser_tab(program, tmp_path_factory.mktemp("profile")) as opened:
        yield opened
