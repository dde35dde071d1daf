import time
from pathlib import Path

import pytest

from benchmarks import turns

SCRIPT = """
import os, time, turns

def measure(row):
    if row == "exits":
        print("last words")
        os._exit(3)
    if row == "hangs":
        time.sleep(600)
    return {"inverse": 1 / row}

job = turns.read_job()
__import__(job["imports"])
turns.serve(job, measure)
"""


@pytest.fixture
def results(tmp_path):
    def run(*rows, imports="os", patience=60):
        (tmp_path / "script.py").write_text(SCRIPT)
        job, path = {"rows": rows, "imports": imports}, [str(Path(turns.__file__).parent)]
        contender = turns.Contender(tmp_path / "script.py", job, tmp_path / "work", path)
        contender.wait_until_ready(time.monotonic() + 60)
        return [result.get("inverse") or result["failed"] for _, result in contender.take_turn(patience)]

    return run


def test_a_failed_row_spares_the_next_and_a_death_keeps_those_before(results):
    raised, fine, died, after = results(0, 2, "exits", 4)
    assert "ZeroDivisionError" in raised
    assert (fine, died, after) == (0.5, "It ended with status 3.\nlast words\n", died)


def test_a_contender_that_cannot_start_fails_its_rows(results):
    assert "No module named 'absent'" in results(1, imports="absent")[0]


def test_a_hung_contender_is_stopped(results):
    assert results("hangs", patience=0) == ["It ran out of time.\n"]
