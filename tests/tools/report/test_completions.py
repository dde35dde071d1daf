import pytest

from packtrain.tools.report import completions
from packtrain.tools.report.runs import read_runs
from tests.tools.report.folders import completion, steps, write_run


def read(folder):
    run = read_runs([str(folder)])[0]
    counts = {step: len(shown) for step, shown in run.completions.items()}
    return counts, run.notices


def test_a_large_file_gives_whole_steps_from_end_to_end_and_is_not_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(completions, "WINDOW_BYTES", 4096)
    lines = [completion(step) for step in range(1000, 2000) for _ in range(3)]
    lines[300] = "damage between the windows"
    counts, notices = read(write_run(tmp_path / "run", steps(1), completions=lines))
    assert (min(counts), max(counts), set(counts.values()), notices) == (1000, 1999, {3}, [])
    assert list(counts) == pytest.approx(range(1000, 2001, 200), abs=2)


def test_a_file_cut_at_any_byte_gives_its_whole_lines(tmp_path):
    folder = write_run(tmp_path / "run", steps(1), completions=[completion(1, extra=None, rewards=None)] * 2)
    whole = (path := folder / "completions.jsonl").read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(cut := whole[:size])
        counts, notices = read(folder)
        assert counts.get(1, 0) == cut.count(b"}")
        assert ["ends inside a line" in each for each in notices] == [True] * (cut.rstrip()[-1:] not in (b"", b"}"))


def test_damaged_and_huge_lines_are_told_of_and_cost_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(completions, "WINDOW_BYTES", 4096)
    lines = [completion(1), {"step": "two"}, completion(3, completion="a" * 20000), *[completion(4)] * 20]
    counts, notices = read(write_run(tmp_path / "run", steps(1), completions=lines))
    assert counts == {1: 1, 4: completions.MOST_IN_A_STEP}
    assert ["damaged" in notices[0], "too long" in notices[1]] == [True, True]


def test_the_page_leads_with_the_reward_and_shows_completions_as_written(tmp_path, report, tab):
    lengths = {f"completions/{name}_length": 9 for name in ("mean", "min", "max")}
    metrics = steps(3, reward=0.25, eval_reward=0.5, reward_std=0.1, **lengths, **{"rewards/number/mean": 0.25})
    chat = [{"role": "user", "content": "Why?"}]
    lines = [
        completion(1, prompt=chat, completion="a\n  b", extra={"parsed": [1]}),
        completion(1, prompt=chat, completion=f"{'x' * 9000}end", finish_reason="length", reward=None),
    ]
    tab.open(report(write_run(tmp_path / "run", metrics, completions=lines)))
    assert tab.texts("#training h3")[:2] == ["Reward", "Loss"]
    assert tab.texts("[data-readout]")[:2] == ["0.25", "0.5"]
    assert tab.texts(".summary [data-title$=reward], .outcome b") == ["0.25", "1", "0.5"]
    assert tab.texts(":is(#method, #sampling) h3") == ["rewards/number/mean", "reward_std", "Tokens in a completion"]
    assert tab.texts(".prompt") == ["user: Why?"]
    assert tab.evaluate("document.querySelector('.completion .verbatim').innerText") == "a\n  b"
    first, second = tab.texts(".completion")
    assert first == "reward 1 advantage 0.5 a b number 1parsed [1]"
    assert second.startswith("reward \N{EN DASH} advantage 0.5 cut off")
    assert f"x [5,003 characters left out] {'x' * 1997}end" in second
