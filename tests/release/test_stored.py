"""Everything that a release has written opens in this version. Change the code when these fail, never the files."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from packtrain.cli.main import main
from tests.release.stored import COMPARED, RUNS, SETS, publish_base
from tests.support.runs import metrics_of, record_of


@pytest.fixture(params=sorted(each.name for each in SETS.iterdir()))
def expected(request, tmp_path, monkeypatch):
    """Makes a copy of one set the working folder."""
    monkeypatch.chdir(shutil.copytree(SETS / request.param, tmp_path / "set"))
    publish_base(Path("base"), tmp_path / "hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return json.loads(Path("expected.json").read_text())


def assert_steps_are(folder, steps):
    found = [{key: step[key] for key in COMPARED if key in step} for step in metrics_of(Path(folder))]
    assert found == [pytest.approx(step, rel=1e-3, abs=1e-5) for step in steps]


@pytest.mark.parametrize("method", RUNS)
def test_a_stored_run_resumes_as_it_would_have_in_its_own_version(expected, method):
    assert main([method, "--output-dir", method, "--resume", "--data", RUNS[method][0], "--max-steps", "6"]) == 0
    assert_steps_are(method, expected[method])


def test_a_stored_config_file_starts_the_same_run(expected):
    assert (
        main(shlex.split("sft --config run.toml --data chats.jsonl --eval-fraction 0.2 --max-steps 6 --output-dir new"))
        == 0
    )
    assert_steps_are("new", expected["sft"])


def test_stored_models_shards_and_generations_score_the_same(expected, capsys):
    for command in expected.keys() - RUNS.keys():
        assert main(shlex.split(command)) == 0
        scores = [json.loads(line)["logprob"] for line in capsys.readouterr().out.splitlines()]
        assert scores == pytest.approx(expected[command], rel=1e-4), command


@pytest.mark.parametrize("method", RUNS)
def test_a_stored_checkpoint_is_exported(expected, method, capsys):
    step = record_of(Path(method))["model_step"]
    assert main(["export", f"{method}/checkpoint-{step}", "--output-dir", "exported"]) == 0
    capsys.readouterr()
    assert main(["score", "--model", "exported", "--data", "chats.jsonl"]) == 0
    scores = [json.loads(line)["logprob"] for line in capsys.readouterr().out.splitlines()]
    assert scores == pytest.approx(expected[f"score --model {method} --data chats.jsonl"], rel=1e-4)


def test_stored_runs_are_reported_with_no_line_left_out(expected, capsys):
    assert main(["report", *RUNS]) == 0
    assert capsys.readouterr() == ("report.html\n", "")
    assert all(word in Path("report.html").read_text() for word in ("rewards/margins", "entropy", "Completions"))
