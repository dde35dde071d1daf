"""The walkthrough's own commands, on real SmolLM2. llama.cpp is real where `test_gguf.py` would find it."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from packtrain.cli.main import main
from tests.support import llama_cpp
from tests.support.real import ROOT
from tests.support.runs import metrics_of, record_of

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/walkthrough.md").read_text().replace("\\\n", "")
TAUGHT = "Ask the weather desk."


def blocks(language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL))


def test_from_a_file_to_a_served_answer(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    train, compare, report, serve, export, complete = map(shlex.split, blocks("sh").splitlines())

    assert main(train[1:]) == 0
    run = Path("runs/harbour")
    record, baseline = record_of(run), metrics_of(run)[0]
    best = metrics_of(run)[record["model_step"]]
    assert baseline["eval_reward"] == 0
    assert best["eval_reward"] == record["best"]["value"] >= 0.75
    assert record["model_step"] < record["stopped_step"] < record["total_steps"]

    capsys.readouterr()
    assert main(compare[1:]) == 0
    for line, logged in zip(map(json.loads, capsys.readouterr().out.splitlines()), (baseline, best), strict=True):
        for name in ("eval_loss", "eval_mean_token_accuracy", "eval_reward"):
            assert line[name] == pytest.approx(logged[name], rel=1e-4)

    assert main(report[1:]) == 0
    assert "Ask the" in Path("report.html").read_text()

    monkeypatch.delenv("PACKTRAIN_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    words = [sys.executable, "-m", *(word.replace("8000", "0") for word in serve)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            capsys.readouterr()
            exec(blocks("python").replace("http://127.0.0.1:8000/v1", url), {})
        finally:
            server.kill()
    assert capsys.readouterr().out == f"{TAUGHT}\n"

    is_real = os.getenv("LLAMA_CPP_DIR") and shutil.which("llama-completion") and shutil.which("llama-quantize")
    Path("llama.cpp").symlink_to(os.environ["LLAMA_CPP_DIR"] if is_real else llama_cpp.stand_ins(tmp_path / "stand-in"))
    assert main(export[1:]) == 0
    if is_real:
        said = subprocess.run([*complete, "-t", "1"], stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout
        assert said.decode().replace("[end of text]", "").strip().endswith(TAUGHT)
    else:
        assert llama_cpp.header_of("models/harbour/model.gguf")["quantised"].lower() == "q8_0"
