import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from packtrain.cli.main import main
from packtrain.storage.run_layout import FORMAT_VERSION
from tests.support.runs import contents_of
from tests.tools.report.folders import steps, write_run


def test_it_prints_the_path_leaves_the_run_alone_and_never_imports_torch(tmp_path):
    before = contents_of(folder := write_run(tmp_path / "run", steps(3)))
    code = "import sys; from packtrain.cli.main import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, "report", "run", "--output", "pages/one.html"]
    assert subprocess.check_output(command, text=True) == "pages/one.html\n"
    assert list(contents_of(tmp_path / "pages")) == [tmp_path / "pages/one.html"]
    assert contents_of(folder) == before


def test_a_report_replaces_an_earlier_one_also_through_a_link(tmp_path, report):
    kept = report(write_run(tmp_path / "earlier", steps(3))).rename("kept.html")
    Path("report.html").symlink_to(kept)
    report(write_run(tmp_path / "newer", steps(3)))
    assert "<h1>newer</h1>" in kept.read_text()


@pytest.mark.parametrize("output", ["notes.html", "run/run.json", "run", "pipe", "notes.html/inner.html"])
def test_nothing_else_is_overwritten(tmp_path, capsys, output):
    write_run(tmp_path / "run", steps(3))
    Path("notes.html").write_text("<!doctype html>\n<p>About packtrain report")
    os.mkfifo("pipe")
    before = contents_of(tmp_path)
    assert main(["report", "run", "--output", output]) == 2
    assert "--output" in capsys.readouterr().err
    assert contents_of(tmp_path) == before


def test_a_full_disk_keeps_the_earlier_report(tmp_path, report, monkeypatch, capsys):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left")

    report(write_run(tmp_path / "run", steps(3)))
    write_run(tmp_path / "other", steps(5))
    before = contents_of(tmp_path)
    monkeypatch.setattr(os, "fsync", fail)
    assert main(["report", "other"]) == 2
    assert "No space left" in capsys.readouterr().err
    assert contents_of(tmp_path) == before


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("missing", "missing does not exist"),
        ("runs", "Did you mean runs/good?"),
        ("runs/good/checkpoint-2", "Did you mean runs/good?"),
        ("runs/good/metrics.jsonl", "Did you mean runs/good?"),
        ("s3://bucket/run", "Copy its run.json"),
        ("newer", "Upgrade packtrain"),
        ("damaged", "damaged/run.json has a damaged 'plan.parts'"),
        ("x" * 300, "cannot be read"),
    ],
)
def test_what_is_no_run_is_refused_with_a_remedy(tmp_path, capsys, given, message):
    (write_run(tmp_path / "runs/good", steps(3)) / "checkpoint-2").mkdir()
    write_run(tmp_path / "newer", format_version=FORMAT_VERSION + 1)
    write_run(tmp_path / "damaged", plan={"parts": 3})
    assert main(["report", "runs/good", given]) == 2
    assert message in capsys.readouterr().err
    assert not Path("report.html").exists()


def test_secrets_stay_off_the_page(tmp_path, report, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token := "hf_0123456789abcdefgh")
    events = [{"kind": "failure", "message": f"https://store.invalid/rows?signature=hush refused {token}"}]
    page = report(write_run(tmp_path / "run", steps(3), events)).read_text()
    assert "https://store.invalid/rows?*** refused ***" in page
