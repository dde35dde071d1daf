import asyncio
import json
import pickle
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch

from packtrain import UsageError
from packtrain.errors import TrainingError
from packtrain.methods.user_code.threads import BackgroundLoop
from tests.methods.rewards.calls import rewards_of, rows_of, score, scored

CHAT = [{"role": "user", "content": "Why?"}]


def test_a_function_is_called_as_trl_calls_it():
    seen = {}

    def reward(**arguments):
        seen.update(arguments)
        return [0, 0]

    rows = [*rows_of({"answer": 1, "completions": "a column"}, given=CHAT), *rows_of({}, {"Hard one": True})]
    rewards = rewards_of([reward])
    rewards.check(rows)
    score(rewards, rows[:2], ["a", "b"])
    state = seen.pop("trainer_state")
    assert (state.global_step, state.max_steps, state.epoch) == (3, 10, 0.5)
    assert {name: value for name, value in seen.items() if not name.startswith("log_")} == {
        "prompts": [CHAT, "It is"],
        "completions": [[{"role": "assistant", "content": "a"}], "b"],
        "completion_ids": [[97], [98]],
        "answer": [1, None],
        "Hard one": [None, None],
    }


def test_every_kind_of_callable_and_of_result():
    def scaled(answer, scale):
        return np.array(answer) * scale

    class Judge:
        def __call__(self, completions):
            return torch.tensor([0.5, 1], requires_grad=True)

    class Slow:
        async def __call__(self, answer):
            return [None, Decimal(answer[1])]

    specs = [partial(scaled, scale=2), partial(scaled, scale=3), Judge(), Slow(), lambda answer: map(np.bool_, answer)]
    assert rewards_of(specs).names == ["scaled", "scaled_2", "Judge", "Slow", "<lambda>"]
    values = scored(specs, rows_of({"answer": 0, "id": 1}, {"answer": 4})).values
    np.testing.assert_array_equal(values, [[0, 0, 0.5, np.nan, 0], [8, 12, 1, 4, 1]])


def test_trls_own_rewards_work_unchanged():
    from trl import rewards

    specs = [
        "trl.rewards:think_format_reward",
        rewards.get_soft_overlong_punishment(20, 10),
        rewards.get_repetition_penalty_reward(2),
    ]
    scores = scored(specs, rows_of({}, {}, given=CHAT), ["<think>a</think>", "ababa"])
    np.testing.assert_allclose(scores.values, [[1, -0.6, -1 / 3], [0, 0, -0.5]])
    assert rewards_of(specs).names[1] == "soft_overlong_punishment_reward"


def test_changed_arguments_reach_neither_the_rows_nor_the_next_function():
    def vandal(prompts, completions, completion_ids, tests):
        for each in (prompts[0][0], completions[0][0], completion_ids[0], tests[0]["cases"]):
            each.clear()
        return [len(tests[1]["cases"])] * 2

    def witness(prompts, completions, completion_ids, tests):
        return [len(prompts[0][0]) + len(completions[0][0]) + len(completion_ids[0]) + len(tests[0]["cases"])] * 2

    rows = rows_of({"tests": {"cases": [1]}}, given=[dict(CHAT[0])]) * 2
    assert scored([vandal, witness], rows, ["a", "a"]).values.tolist() == [[1, 6]] * 2


def test_async_functions_run_together_on_one_loop_even_inside_another():
    barrier, loops = asyncio.Barrier(2), set()

    async def meet(completions):
        loops.add(asyncio.get_running_loop())
        await asyncio.wait_for(barrier.wait(), 10)
        return [1]

    async def notebook():
        return [score(rewards, rows_of({})).values.tolist() for _ in range(2)]

    rewards = rewards_of([meet, meet], background := BackgroundLoop())
    assert asyncio.run(notebook()) == [[[1, 1]]] * 2
    background.close()
    assert [loop.is_closed() for loop in loops] == [True]
    assert "packtrain event loop" not in [thread.name for thread in threading.enumerate()]


def test_logs_are_plain_and_cross_processes(caplog):
    def reward(log_extra, log_metric):
        log_metric("share", torch.tensor(0.5))
        log_extra("parsed", [np.float32(1), {"deep": (float("nan"), Decimal(2))}])
        log_extra("short", [1])
        return [0, 0]

    scores = pickle.loads(pickle.dumps(scored([reward, reward], rows_of({}, {}))))
    parsed = [1.0, {"deep": ["nan", "2"]}]
    assert json.dumps(scores[1:]) == json.dumps([{"share": [0.5, 0.5]}, {"parsed": parsed, "reward_2/parsed": parsed}])
    assert caplog.text.count("1 value of 'short' for 2 completions") == 1


def divides(by):
    return [json.loads(str(1 // each)) for each in by]


async def divides_later(by):
    return divides(by)


async def exits(by):
    return [each or sys.exit("bye") for each in by]


def needs_all(by):
    return by[2] / by[1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            divides,
            rf"divides failed on a.jsonl, line 2.*'text 1': ZeroDivisionError.*{divides.__code__.co_firstlineno + 1}\)",
        ),
        (divides_later, r"line 2.*ZeroDivisionError.*test_scoring.py, line"),
        (lambda by: (1 / each for each in by), "line 2.*ZeroDivisionError"),
        (exits, "line 2.*SystemExit: bye"),
        (needs_all, "a batch of 3 completions, the first from a.jsonl, line 1: ZeroDivisionError"),
        (lambda by: by[1:], "returned a list of 2 for a batch of 3 completions, the first from a.jsonl, line 1"),
        (lambda by: 1.0, "returned 1.0 for a batch"),
        (lambda by: None, "returned None for a batch"),
        (lambda by: dict(enumerate(by)), "returned {0: 1"),
        (lambda by: [1, "1", 1], "returned '1' on a.jsonl, line 2"),
        (lambda by: np.array([1, 1, np.nan]), "returned nan on a.jsonl, line 3"),
        (lambda by: [1, -np.inf, 1], "returned -inf on a.jsonl, line 2"),
        (lambda by: [1, 10**400, 1], "line 2"),
    ],
)
def test_a_failure_names_the_function_the_row_and_the_cause(function, message):
    with pytest.raises(TrainingError, match=f"^The reward .*{message}") as caught:
        scored([function], rows_of({"by": 1}, {"by": 0}, {"by": 1}))
    assert str(pickle.loads(pickle.dumps(caught.value))).endswith(".")


def test_a_missing_column_is_refused_before_training():
    rewards = rewards_of([lambda completions, solution, scale=1, **others: []])
    with pytest.raises(UsageError, match="needs 'solution', and the data's columns are 'answer'"):
        rewards.check(rows_of({"answer": 1}))


@pytest.fixture
def no_waits(monkeypatch):
    monkeypatch.setattr("packtrain.methods.rl.rewards.scoring._SECONDS_BEFORE_A_RETRY", 0)


@pytest.mark.usefixtures("no_waits")
def test_a_reward_that_fails_now_and_then_is_tried_again_and_then_group_by_group():
    def judge(by, log_extra, log_metric):
        sizes.append(len(by))
        log_extra("seen", by)
        log_metric("size", len(by))
        if len(sizes) in (1, 2, 4):
            raise ConnectionError("busy")
        return by

    sizes, rows = [], [row for row in rows_of({"by": 1}, {"by": 2}) for _ in range(2)]
    scores = scored([judge], rows, reward_retries=3)
    assert sizes == [4, 4, 2, 2, 2]
    assert (scores.values[:, 0].tolist(), scores.extras, scores.metrics) == (
        [1, 1, 2, 2],
        {"seen": [1, 1, 2, 2]},
        {"size": [2, 2]},
    )


def sleeps_once(calls):
    try:
        time.sleep(20 * (next(calls[0]) == 0))
    except Exception:
        return [0]
    return [1]


def spins_once(calls):
    return [re.match(r"(a+)+$", "a" * 29 + "b" * (next(calls[0]) == 0)) is not None]


async def stalls_once(calls):
    await asyncio.sleep(20 * (next(calls[0]) == 0))
    return [1]


@pytest.mark.usefixtures("no_waits")
@pytest.mark.parametrize("function", [sleeps_once, spins_once, stalls_once])
def test_a_reward_has_a_time_limit(function):
    assert scored([function], rows_of({"calls": count()}), reward_timeout=0.3, reward_retries=1).values.item() == 1
    with pytest.raises(TrainingError, match=r"No answer within 0.1 seconds.*raise --reward-timeout"):
        scored([function], rows_of({"calls": count()}), reward_timeout=0.1)


def test_a_plain_reward_can_set_alarms_and_has_a_limit_off_the_main_thread_too():
    def with_an_alarm():
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # only the main thread may
        return [1]

    assert scored([with_an_alarm], rows_of({})).values.item() == 1
    with ThreadPoolExecutor() as pool, pytest.raises(TrainingError, match="No answer"):
        pool.submit(scored, [sleeps_once], rows_of({"calls": count()}), reward_timeout=0.1).result()
