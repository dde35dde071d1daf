"""Making a run fail at a chosen moment, and comparing what comes of it with an unbroken run."""

import errno

import pytest

from packtrain import Engine, sft
from tests.support.runs import repeatable_metrics_of


def on_call(monkeypatch, owner, name, calls, action):
    """Runs `action` with the arguments of those calls, counted from 1, before the call itself."""
    original, seen = getattr(owner, name), []

    def wrapper(*arguments, **options):
        seen.append(None)
        if len(seen) in calls:
            action(*arguments)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, wrapper)


def raiser(error):
    def action(*_):
        raise error

    return action


def full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def die_in_step(number, method=sft, **job):
    """`number` counts the steps of this start. A save that is under way ends first."""
    with pytest.MonkeyPatch.context() as patch:
        on_call(patch, Engine, "step", [number], raiser(SystemExit))
        with pytest.raises(SystemExit):
            method(**job)


def assert_same_run(run, unbroken):
    assert repeatable_metrics_of(run) == repeatable_metrics_of(unbroken)
    weights = [{file.name: file.read_bytes() for file in each.glob("*.safetensors")} for each in (run, unbroken)]
    assert weights[0]
    assert weights[0] == weights[1]
    assert not list(run.glob(".*partial"))


def assert_resumes_as_unbroken(job, **changes):
    run, unbroken = job["output_dir"], job["output_dir"].with_name("unbroken")
    sft(output_dir=run, resume=True, **changes)
    sft(**job | changes | {"output_dir": unbroken})
    assert_same_run(run, unbroken)
