import subprocess
import sys
from pathlib import Path

import pytest

from packtrain import UsageError
from packtrain.config.base import is_code
from tests.methods.rewards.calls import rewards_of, rows_of, scored


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_file_runs_once_finds_its_siblings_and_hides_no_module():
    (folder := Path("mine")).mkdir()
    (folder / "first_sibling.py").write_text("counts = []")
    (folder / "late_sibling.py").write_text("VALUE = 7")
    (folder / "json.py").write_text(
        "from first_sibling import counts\ncounts.append(1)\n"
        "def runs(): return [len(counts)]\n"
        "def late():\n    import late_sibling\n    return [late_sibling.VALUE]\n"
    )
    assert scored(["mine/json.py:runs", "./mine/json.py:late"], rows_of({})).values.tolist() == [[1, 7]]
    assert hasattr(sys.modules["json"], "dumps")


def test_a_file_that_another_has_imported_does_not_run_again():
    Path("inner_reward.py").write_text("counts = []\ndef reward(): return [len(counts)]")
    Path("outer_reward.py").write_text("from inner_reward import counts, reward\ncounts.append(1)")
    assert scored(["outer_reward.py:reward", "inner_reward.py:reward"], rows_of({})).values.tolist() == [[1, 1]]


def test_a_file_is_read_again_after_an_edit_and_a_module_is_found_in_the_working_folder():
    for value in (1, 2):
        Path("edited_reward.py").write_text(f"def reward(): return [{value}]")
        assert scored(["edited_reward.py:reward"], rows_of({})).values.item() == value
    Path("module_reward.py").write_text("class Judge:\n    def reward(): return [3]")
    assert scored(["module_reward:Judge.reward"], rows_of({})).values.item() == 3


@pytest.mark.parametrize(
    ("spec", "source", "message"),
    [
        ("absent.py:f", "", "absent.py: No such file"),
        ("given.py:f", "\ndef f(:", "given.py, line 2: invalid syntax"),
        ("given.py:f", "\nimport absent", r"raised ModuleNotFoundError.*given.py, line 2\)"),
        ("given.py:f", "exit(1)", "raised SystemExit"),
        ("given.py:acuracy", "def accuracy(): ...", r"no function 'acuracy'. Did you mean given.py:accuracy\?"),
        ("given.py", "from os import getcwd\ndef accuracy(): ...", "names no function.*given.py:accuracy"),
        ("given.py:f", "f = 1", "not a function, but 1"),
        ("given.py:f", "def f(completions, /): ...", "called with keywords"),
        ("absent.inner:f", "", "No module named 'absent'. Install it"),
        ("reward-model", "", "is not known"),
        ("regex:(", "", "no regular expression: missing"),
        ("regex", "", "needs a pattern"),
    ],
)
def test_a_mistake_is_refused_at_once(spec, source, message):
    Path("given.py").write_text(source)
    with pytest.raises(UsageError, match=message):
        rewards_of([spec])


def test_only_built_in_rewards_run_no_code():
    specs = ["number", "number:a.py", "regex:a.py:f", "number.py:f", "os:system", "numbers:f"]
    assert list(map(is_code, specs)) == [False] * 3 + [True] * 3


def test_rewards_load_without_torch():
    loading = "from packtrain.methods.rl.rewards.scoring import *; Rewards(RewardOptions(reward='number'), None, None)"
    code = f"{loading}; import sys; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
