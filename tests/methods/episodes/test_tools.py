"""Tools and environments, with a model that says what each test has written."""

import asyncio
import signal
import sqlite3
import subprocess
import sys
import threading
from itertools import count

import datasets
import pytest
import trl

import packtrain
from packtrain import UsageError
from packtrain.cli.main import main
from packtrain.errors import TrainingError
from tests.methods.test_grpo_losses import PLAIN
from tests.support import oracle, scripted, tiny
from tests.support.runs import metrics_of
from tests.support.scripted import chatml_call, episodes_of

END = "<|im_end|>"
ROWS = [{"question": "Go"}]
SMALL = {"num_generations": 2, "batch_size": 2, "max_steps": 1, "reward": "regex:x"}


def calls_then_stops(*turns):
    """A script that says these, and then "Done"."""
    return lambda context, _: [*turns, "Done"][context.count("<|im_start|>assistant") - 1] + END


def results_of(run):
    return [[each["content"] for each in episode["turns"] if each["role"] == "tool"] for episode in episodes_of(run)]


def divide(a: int, b: int) -> float:
    """Divides.

    Args:
        a: This.
        b: By this.
    """
    return a / b


class Counter:
    def reset(self, start, prompt, **_):
        self.value = start
        return f" It is at {start}, after {len(prompt)} turn."

    def add(self, step: int) -> dict:
        """Adds.

        Args:
            step: How much.
        """
        self.value += step
        return {"value": self.value}

    async def double(self) -> int:
        """Doubles."""
        await asyncio.sleep(0)
        self.value *= 2
        return self.value

    def get_reward(self):
        return self.value / 10


@pytest.mark.parametrize("limit", [{}, {"max_tool_calling_iterations": 2}, {"max_completion_length": 250}])
def test_an_environment_and_tools_give_what_they_give_under_trl(tmp_path, monkeypatch, limit):
    def script(context, _):
        turn = context.count("<|im_start|>assistant")
        if turn == 1 and "at 5" in context:
            return f"No need{END}"
        turns = (
            f"{chatml_call('add', step=3)}\n{chatml_call('double')}",
            f"{chatml_call('divide', a=1, b=0)}\n{chatml_call('absent')}",
            f"Once more\n{chatml_call('add', step=-1)}",
            "Done",
        )
        return turns[turn - 1] + END

    def noting(prompts, completions, completion_ids, environments, **_):
        values = [each.value for each in environments]
        seen.append(sorted(zip(values, prompts, completions, completion_ids, strict=True), key=lambda each: each[0]))
        return [len(each) for each in completions]

    class Scripted(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            contexts.extend(prompt_ids)
            return [scripted.ids_of(tokenizer, script(tokenizer.decode(ids), None)) for ids in prompt_ids], None, None

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    folder, seen, contexts = scripted.save_model(tmp_path / "model"), [], []
    rows = [{"prompt": [{"role": "user", "content": "Count."}], "start": start} for start in (1, 5)]
    shared = {"num_generations": 2, "max_steps": 1, "max_completion_length": 900} | limit
    code = {"tools": [divide], "environment_factory": Counter}
    said = scripted.scripted(monkeypatch, script)
    ours = packtrain.grpo(folder, rows, tmp_path / "ours", reward=noting, batch_size=4, **code, **shared)

    tokenizer = type(scripted.tokenizer_for("qwen2_5")).from_pretrained(folder, eos_token=END)
    arguments = trl.GRPOConfig(str(tmp_path / "trl"), per_device_train_batch_size=4, logging_steps=1, **PLAIN, **shared)
    data = datasets.Dataset.from_list(rows)
    trainer = Scripted(oracle.load(folder), noting, arguments, data, processing_class=tokenizer, **code)
    trainer._compute_loss = lambda model, _: next(model.parameters()).sum()  # only the rollouts are compared
    trainer.train()
    theirs = trainer.state.log_history[0]

    assert seen[0] == seen[1]
    assert sorted(each.context for each in said) == sorted(contexts)
    assert ours["tools/call_frequency"] > 0
    assert (ours["episodes/unanswered_ratio"] > 0) == bool(limit)
    names = ["reward", "reward_std", "rewards/Counter/mean", "rewards/noting/mean", "completions/mean_length"]
    for name in (*names, "tools/call_frequency", "tools/failure_frequency"):
        assert ours[name] == pytest.approx(theirs[name]), name


def test_whatever_goes_wrong_in_a_call_is_its_result(chatml, tmp_path, monkeypatch, caplog):
    def hangs():
        """Waits."""
        never.wait()

    async def stalls():
        """Waits."""
        await asyncio.Event().wait()

    async def quits():
        """Exits."""
        sys.exit("bye")

    def blocks(kind: str):
        """Shows.

        Args:
            kind: Which.
        """
        return [{"type": kind, kind: "odd \ud800"}]

    never = threading.Event()
    calls = [*map(chatml_call, ("hangs", "stalls", "quits", "divide"))]
    calls += [chatml_call("blocks", kind=kind) for kind in ("text", "image")]
    turns = "\n".join(calls), '<tool_call>{"name": divide}</tool_call>', chatml_call("divide", a=1, b=2)
    scripted.scripted(monkeypatch, calls_then_stops(*turns))
    options = {"tools": [hangs, stalls, quits, divide, blocks], "tool_timeout": 0.5, "max_completion_length": 2000}
    last = packtrain.grpo(chatml, ROWS, tmp_path / "run", **options, **SMALL)
    never.set()
    expected = ["0.5 seconds", "0.5 seconds", "{'error': 'bye'}", "missing 2", "odd ?", "an image", "malformed", "0.5"]
    for results in results_of(tmp_path / "run"):
        assert all(part in result for part, result in zip(expected, results, strict=True))
    counts = [last[f"tools/{name}_frequency"] for name in ("call", "failure", "timeout")]
    assert counts == [8, 6 / 8, 2 / 8]
    assert "the tool divide failed: TypeError" in caplog.text


def test_a_malformed_call_beside_a_good_one_has_a_result_too(chatml, tmp_path, monkeypatch):
    scripted.scripted(monkeypatch, calls_then_stops(chatml_call("divide", a=1, b=2) + "\n<tool_call>{}</tool_call>"))
    last = packtrain.grpo(chatml, ROWS, tmp_path / "run", tools=divide, **SMALL)
    (good, bad), _ = results_of(tmp_path / "run")
    assert (good, "malformed" in bad, last["tools/failure_frequency"]) == ("0.5", True, 0.5)


def test_calls_that_hang_block_neither_later_calls_nor_the_exit():
    code = """
import asyncio, threading
from packtrain.methods.user_code.threads import *
loop, hang = BackgroundLoop(), threading.Event().wait
started = [in_a_thread(hang), *(loop.started(asyncio.to_thread(hang)) for _ in range(32))]
calls = [Pending(each, 0.2) for each in started]
assert all(isinstance(each.outcome(), TimedOut) for each in calls)
assert Pending(loop.started(asyncio.to_thread(int, "7")), 9).outcome() == 7
loop.close()
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=30)


def test_the_command_ends_even_if_a_call_that_timed_out_has_left_a_thread_pool_hanging():
    code = """
import concurrent.futures, threading
from packtrain.cli import main
from packtrain.methods.user_code import threads
main._SECONDS_TO_EXIT = 0.1
threads.Pending(concurrent.futures.ThreadPoolExecutor().submit(threading.Event().wait), 0.1).outcome()
raise SystemExit(main.main())
"""
    assert subprocess.run([sys.executable, "-c", code, "no-such-command"], timeout=30, check=False).returncode == 2


def test_a_slow_tool_holds_up_only_its_own_episode(chatml, tmp_path, monkeypatch):
    def step():
        """Steps."""
        number = next(numbers)
        if number == 3:  # the other episode's third call
            far.set()
        return number > 0 or far.wait(20)

    numbers, far = count(), threading.Event()
    scripted.scripted(monkeypatch, calls_then_stops(*[chatml_call("step")] * 3))
    packtrain.grpo(chatml, ROWS, tmp_path / "run", tools=step, **SMALL)
    assert results_of(tmp_path / "run") == [["True"] * 3] * 2


def test_environments_keep_their_threads_and_are_used_again(chatml, tmp_path, monkeypatch, caplog):
    class Database:
        def __init__(self):
            made.append(self)
            self._connection = sqlite3.connect(":memory:")  # it refuses any other thread

        async def reset(self, level):
            return f"Level {level}"

        def query(self) -> int:
            """Asks."""
            return self._connection.execute("select 7").fetchone()[0]

        def get_reward(self):
            return self.query()

    class Riddle:
        def reset(self, **row):
            return f"Guess {sorted(row)}"

    made = []
    scripted.scripted(monkeypatch, calls_then_stops(chatml_call("query")))
    rows = [{"environment": "sql", "level": 1}, {"environment": "riddle"}]  # with no prompt
    options = SMALL | {"batch_size": 4, "max_steps": 2, "reward": [], "eval_data": rows[:1] * 2}
    last = packtrain.grpo(
        chatml, rows, tmp_path / "run", environment_factory={"sql": Database, "riddle": Riddle}, **options
    )
    assert (last["reward"], last["eval_rewards/Database/mean"], last["tools/call_frequency"]) == (7, 7, 0.5)
    assert len(made) == 4
    prompts = {each["prompt"][0]["content"] for each in episodes_of(tmp_path / "run")}
    assert prompts == {"Level 1", "Guess ['level', 'prompt']"}
    assert "empty user turn" not in caplog.text


def test_an_episode_whose_environment_fails_teaches_nothing_and_a_batch_of_them_ends_the_run(
    chatml, tmp_path, monkeypatch, caplog
):
    class Flaky:
        def reset(self, fault):
            self.fault = fault
            if fault == "reset" or next(resets) == 0:
                raise OSError("no sandbox")
            return "word " * 4096 if fault == "long" else None

        def get_user_turn(self, content):
            return {"turn": 3}.get(self.fault)

        def get_reward(self):
            return 1.0 if self.fault == "none" else 1 / 0

    resets = count()
    scripted.scripted(monkeypatch, calls_then_stops())
    rows = [{"question": "Go", "fault": fault} for fault in ("none", "reset", "long", "turn")]
    options = SMALL | {"environment_factory": Flaky, "batch_size": 8, "num_completions_to_log": 8, "reward": []}
    last = packtrain.grpo(chatml, rows, tmp_path / "run", **options)
    assert (last["episodes/error_ratio"], last["reward"]) == (0.75, 1)
    outcomes = {(each["finish_reason"], each["reward"], each["advantage"]) for each in episodes_of(tmp_path / "run")}
    assert outcomes == {("stop", 1, 0), ("error", None, 0)}
    assert "Such episodes end there" in caplog.text
    with pytest.raises(TrainingError, match=r"last 2 episodes.*reset failed: OSError: no sandbox \(.*test_tools.py"):
        packtrain.grpo(chatml, rows[1:2], tmp_path / "dead", **options)


def test_a_run_outlives_a_bad_row_that_fills_its_batch_but_not_a_lasting_failure(chatml, tmp_path, monkeypatch):
    class Sandbox:
        def reset(self):
            if next(resets) // 2 not in (0, 4):  # two episodes a step, and three tries for each that fails
                raise OSError("no sandbox")

    resets = count()
    scripted.scripted(monkeypatch, calls_then_stops())
    with pytest.raises(TrainingError, match="no sandbox"):
        packtrain.grpo(chatml, ROWS * 9, tmp_path / "run", environment_factory=Sandbox, **SMALL | {"max_steps": 9})
    lines = metrics_of(tmp_path / "run")
    assert [each["episodes/error_ratio"] for each in lines] == [0, 1, 0, 1, 1, 1]
    assert (lines[1]["loss"], lines[1]["grad_norm"]) == (0, 0)


def test_a_reward_that_is_tried_again_asks_only_the_environments_that_failed(chatml, tmp_path, monkeypatch):
    class Sandbox:
        def reset(self):
            self.files = [next(numbers)]

        def get_reward(self):
            if next(calls) == 0:
                raise OSError("busy")
            return self.files.pop()

    numbers, calls = count(), count()
    scripted.scripted(monkeypatch, calls_then_stops())
    monkeypatch.setattr("packtrain.methods.rl.rewards.scoring._SECONDS_BEFORE_A_RETRY", 0)
    options = SMALL | {"environment_factory": Sandbox, "reward": [], "max_steps": 2}
    packtrain.grpo(chatml, ROWS, tmp_path / "run", **options)
    assert [each["reward"] for each in metrics_of(tmp_path / "run")] == [0.5, 2.5]


def test_an_environment_that_a_hung_tool_has_spoilt_gives_no_reward(chatml, tmp_path, monkeypatch):
    class Database:
        def reset(self):
            self._connection = sqlite3.connect(":memory:")

        def query(self):
            """Asks."""
            return next(calls) or never.wait()

        def get_reward(self):
            return self._connection.execute("select 7").fetchone()[0]

    calls, never = count(), threading.Event()
    scripted.scripted(monkeypatch, calls_then_stops(chatml_call("query")))
    options = SMALL | {"environment_factory": Database, "reward": [], "tool_timeout": 0.5, "reward_retries": 0}
    packtrain.grpo(chatml, ROWS, tmp_path / "run", **options)
    never.set()
    assert {each["reward"] for each in episodes_of(tmp_path / "run")} == {7, None}


@pytest.mark.parametrize("place", ["__init__", "reset", "add", "get_reward"])
def test_code_that_works_only_on_the_main_thread_runs_there(chatml, tmp_path, monkeypatch, place):
    def needs_main_thread(method):
        if method == "add" == place:
            opened_on_import.execute("select 1")
        elif method == place:
            signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))

    class Tally:
        def __init__(self):
            needs_main_thread("__init__")

        def reset(self):
            needs_main_thread("reset")
            self.total = 0

        def add(self):
            """Adds."""
            self.total += 1
            needs_main_thread("add")
            return self.total

        def get_reward(self):
            needs_main_thread("get_reward")
            return self.total

    opened_on_import = sqlite3.connect(":memory:")
    scripted.scripted(monkeypatch, calls_then_stops(chatml_call("add")))
    monkeypatch.setattr("packtrain.methods.rl.rewards.scoring._SECONDS_BEFORE_A_RETRY", 0)
    options = SMALL | {"environment_factory": Tally, "reward": [], "max_steps": 2}
    packtrain.grpo(chatml, ROWS, tmp_path / "run", **options)
    opened_on_import.close()
    assert results_of(tmp_path / "run") == [["1"]] * 4
    assert [each["reward"] for each in metrics_of(tmp_path / "run")] == [1, 1]


def test_a_tool_that_changes_its_arguments_leaves_the_call_as_the_model_wrote_it(chatml, tmp_path, monkeypatch):
    def largest(numbers: list[int]):
        """Finds it.

        Args:
            numbers: Some.
        """
        numbers.sort()
        return numbers.pop()

    scripted.scripted(monkeypatch, calls_then_stops(chatml_call("largest", numbers=[2, 3, 1])))
    packtrain.grpo(chatml, ROWS, tmp_path / "run", tools=largest, **SMALL)
    call, result, _ = episodes_of(tmp_path / "run")[0]["turns"]
    assert (call["tool_calls"][0]["function"]["arguments"], result["content"]) == ({"numbers": [2, 3, 1]}, "3")


CODE = '''
from pathlib import Path

with Path(__file__).with_suffix(".log").open("a") as file:
    file.write("imported ")

def look():
    """Looks."""
    return "<script>alert(1)</script>"

class Room:
    def reset(self): ...
'''


def test_code_is_imported_once_and_only_where_the_user_names_it(chatml, tmp_path, monkeypatch, capsys):
    (file := tmp_path / "agent.py").write_text(CODE)
    scripted.scripted(monkeypatch, calls_then_stops(chatml_call("look")))
    run, data = tmp_path / "run", tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    tools, room = ["--tools", f"{file}:look"], ["--environment-factory", f"{file}:Room"]
    start = ["--model", str(chatml), "--data", str(data), "--num-generations=2", "--lr-scheduler-type=constant"]
    command = ["grpo", "--output-dir", str(run)]
    assert main([*command, *start, *tools, *room, "--reward=regex:x", "--max-steps=1"]) == 0
    capsys.readouterr()
    for named, missing in (([], "--tools and --environment-factory"), (room, "--tools"), (tools, "--environment")):
        assert main([*command, "--resume", *named]) == 2
        assert f"so give {missing}" in " ".join(capsys.readouterr().err.split())
    assert main(["report", str(run), "--output", str(tmp_path / "page.html")]) == 0
    assert file.with_suffix(".log").read_text() == "imported "
    assert main([*command, "--resume", "--max-steps=2", *tools, *room]) == 0
    assert (card := (run / "README.md").read_text()).count("agent.py") == 2
    assert str(file) not in card

    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;alert(1)" in page
    assert "<script>alert" not in page
    assert all(label in page for label in ("call look", "tool look", "Turns in an episode"))


def undocumented(a: int): ...


class NeedsMore:
    def reset(self, level): ...


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [undocumented]}, "undocumented cannot be described.*no docstring"),
        ({"tools": [divide, divide]}, "Two tools are named divide"),
        ({"tools": ["absent.py:f"]}, "--tools absent.py: No such file"),
        ({"tools": [3]}, "--tools cannot be 3: give file.py:function"),
        ({"environment_factory": object}, "object has no reset"),
        ({"environment_factory": lambda: Counter(), "nproc": 2}, "cannot import the environment_factory"),
        ({"environment_factory": undocumented}, r"Calling undocumented\(\) gave TypeError"),
        ({"environment_factory": NeedsMore}, "NeedsMore.reset needs 'level'"),
        ({"environment_factory": NeedsMore, "reward": []}, "--reward is required, unless"),
        ({"environment_factory": [Counter, NeedsMore]}, "a name of its own"),
        ({"environment_factory": {"a": Counter}}, "its environment is 'None'. Give one of a"),
        ({"tools": divide, "data": [{"prompt": "Go"}]}, "is no chat"),
        ({"tools": divide, "chat_template": "SMOL"}, "leaves out 'divide'.*--chat-template"),
        ({"tools": divide, "reward": lambda environments: []}, "needs 'environments'"),
        ({"loss_type": "cispo", "epsilon_high": 0.28}, "the highest ratio itself"),
    ],
)
def test_mistakes_are_refused_before_a_folder_is_made(chatml, model_folder, tmp_path, options, message):
    options = options | ({"chat_template": model_folder} if "chat_template" in options else {})
    with pytest.raises(UsageError, match=message):
        packtrain.grpo(**{"model": chatml, "data": ROWS, "output_dir": tmp_path / "run"} | SMALL | options)
    assert not (tmp_path / "run").exists()
