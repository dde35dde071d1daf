"""Installs packtrain as users do, into clean environments outside the checkout, and trains there."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import venv

import pytest

from tests.support.real import ROOT
from tests.support.runs import metrics_of

pytestmark = pytest.mark.slow

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = {name: each for name, each in PROJECT["optional-dependencies"].items() if name != "dev"}


def run(*command, cwd, status=0):
    # pip compiles nothing here, so each command would compile torch again if it could not keep the bytecode.
    unwanted = "PYTHONPATH", "PYTHONDONTWRITEBYTECODE"
    environment = {name: value for name, value in os.environ.items() if name not in unwanted}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == status, result.stderr[-3000:]
    return result.stdout + result.stderr


@pytest.fixture
def source(tmp_path):
    """A repository of the checkout's files, with nothing that was built."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "runs")
    folder = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    for words in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m all"):
        run("git", *words.split(), cwd=folder)
    return folder


@pytest.fixture
def installed(tmp_path):
    """Runs a program of a new environment, in a folder with nothing to import."""
    venv.create(folder := tmp_path / "environment", with_pip=True)
    (work := tmp_path / "work").mkdir()
    yield lambda program, *words, **more: run(folder / "bin" / program, *words, cwd=work, **more)
    shutil.rmtree(folder)


@pytest.fixture
def job(model_folder):
    return "sft", "--model", model_folder, "--data", ROOT / "examples/lighthouse.jsonl", "--max-steps", "6"


def assert_the_main_job_works(installed, job, tmp_path):
    installed("packtrain", *job, "--output-dir", "run", "--learning-rate", "1e-2")
    first, *_, last = metrics_of(tmp_path / "work/run")
    assert last["loss"] < first["loss"]
    assert '"finish_reason"' in installed("packtrain", "generate", "--model", "run", "--prompt", "Hi")
    installed("packtrain", "report", "run")  # whose templates are package data
    assert "<svg" in (tmp_path / "work/report.html").read_text()


def test_the_wheel_with_the_lowest_versions_and_every_extra(source, installed, job, tmp_path):
    run(sys.executable, "-m", "build", cwd=source)  # the source package, and the wheel from that
    (wheel,), (_,) = source.glob("dist/*.whl"), source.glob("dist/*.tar.gz")
    ranges = (each for some in (PROJECT["dependencies"], *EXTRAS.values()) for each in some)
    lowest = [re.sub(r"(\[.*\])?>=([^,]+).*", r"==\2", each) for each in ranges if not each.startswith("torch")]
    torch = re.findall("^torch==.*", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    (pins := tmp_path / "lowest.txt").write_text("\n".join(lowest + torch))
    installed("pip", "install", "--no-compile", "--constraint", pins, wheel)
    assert_the_main_job_works(installed, job, tmp_path)

    uses = {
        "qlora": ("--load-in-4bit", "--lora-r", "2"),
        "tensorboard": ("--report-to", "tensorboard"),
        "wandb": ("--report-to", "wandb"),
    }
    remote = [("s3", (option, "s3://bucket/name")) for option in ("--data", "--output-dir")]
    for extra, words in (*uses.items(), *remote):
        refusal = installed("packtrain", *job, "--output-dir", "refused", *words, status=2)
        assert f"pip install 'packtrain[{extra}]'" in refusal
    assert "pip install 'packtrain[serve]'" in installed("packtrain", "serve", "--model", "run", status=2)

    installed("pip", "install", "--no-compile", "--constraint", pins, f"{wheel}[{','.join(EXTRAS)}]")
    installed("pip", "check")
    installed("python", "-c", "import boto3, pynvml, s3fs, packtrain.tools.serve.server")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        said = installed("packtrain", *job, "--output-dir", "all", *(word for each in uses.values() for word in each))
    assert "warning" not in said
    assert all(any((tmp_path / "work/all" / name).iterdir()) for name in ("tensorboard", "wandb"))


def test_a_git_url_with_the_versions_of_ci(source, installed, job, tmp_path):
    installed("pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", f"git+{source.as_uri()}")
    assert_the_main_job_works(installed, job, tmp_path)
    installed("python", "-c", "import fsspec; fsspec.filesystem('https')")
