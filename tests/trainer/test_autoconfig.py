"""Runs on the CPU that are told of a GPU's free memory."""

import json
import re

import pytest
import torch

from packtrain import Engine, sft
from packtrain.data.workload import Workload
from packtrain.errors import UsageError
from packtrain.models.decoder import Decoder
from packtrain.planner.memory_model import STATE
from packtrain.trainer.autoconfig import AutoConfigurator
from tests.support import tiny
from tests.support.faults import on_call, raiser
from tests.support.peak import PeakBytes
from tests.support.runs import metrics_of

PLENTY = 1 << 40


def text(tokens):
    return {"input_ids": [4 + (7 * at + tokens) % 300 for at in range(tokens)]}


@pytest.fixture
def job(job, tmp_path):
    model = tiny.save_model(tmp_path / "long", "llama", max_position_embeddings=4096)
    return job | {"model": model, "dtype": "float32", "adam_epsilon": 1e-5, "num_train_epochs": 1}


@pytest.fixture
def allow(monkeypatch):
    return lambda size: monkeypatch.setattr("packtrain.planner.gpu_memory.usable_bytes", lambda _: size)


@pytest.fixture
def planner_of():
    """The planner of a job, which is stopped before it chooses."""

    def find(job):
        found = []
        with pytest.MonkeyPatch.context() as patch:
            on_call(patch, AutoConfigurator, "choose", [1], raiser(SystemExit))
            on_call(patch, AutoConfigurator, "choose", [1], lambda autoconfig: found.append(autoconfig.planner))
            with pytest.raises(SystemExit):
                sft(**job)
        return found[0]

    return find


def plan_of(folder):
    return json.loads((folder / "run.json").read_text())["plan"]


def test_less_memory_gives_smaller_settings_and_the_same_losses(job, allow, planner_of, monkeypatch, tmp_path):
    job |= {"data": [text(200 + at) for at in range(12)]}
    least, sizes, plans = planner_of(job).least_needed_bytes(), [], []
    on_call(monkeypatch, Decoder, "forward", range(999), lambda _, batch, *__: sizes[-1].append(len(batch.tokens)))
    for name, size in {"roomy": PLENTY, "tight": least}.items():
        allow(size)
        sizes.append([])
        sft(**job | {"output_dir": tmp_path / name})
        plans.append(plan := plan_of(tmp_path / name))
        assert plan["peak_bytes"] == sum(plan["parts"].values()) < size
        assert max(sizes[-1]) <= plan["micro_batch_tokens"]
    roomy, tight = plans
    assert tight["peak_bytes"] < roomy["peak_bytes"]
    assert max(sizes[1]) < max(sizes[0])
    assert roomy["recompute"] != tight["recompute"] == "blocks"
    for key in ("loss", "grad_norm"):
        found, expected = ([line[key] for line in metrics_of(tmp_path / name)] for name in ("tight", "roomy"))
        assert found == pytest.approx(expected, rel=1e-4)


def test_given_settings_are_kept_if_they_fit_and_else_replaced_aloud(job, allow, planner_of, caplog, tmp_path):
    given = {"micro_batch_tokens": 1000, "recompute": "nothing", "head_scratch_mib": 100}
    job |= given | {"data": [text(200)] * 6}
    least = planner_of(job).least_needed_bytes()
    allow(PLENTY)
    sft(**job | {"output_dir": tmp_path / "roomy"})
    assert given.items() <= plan_of(tmp_path / "roomy").items()
    assert "are free." not in caplog.text
    allow(least)
    sft(**job)
    assert plan_of(job["output_dir"])["micro_batch_tokens"] < 1000
    assert re.search(r"WARNING.* --micro-batch-tokens 1000 --recompute nothing .* are free\.", caplog.text)


def test_a_hopeless_job_is_refused_before_its_weights_are_read(job, allow):
    config = json.loads((path := job["model"] / "config.json").read_text())
    path.write_text(json.dumps(config | {"hidden_size": 3072, "intermediate_size": 16_384}))  # unlike its weights
    allow(2 << 30)
    with pytest.raises(UsageError, match=r"needs at least .* 2\.00 GiB are free\. It would fit with --lora-r 16\."):
        sft(**job)
    assert not job["output_dir"].exists()


def test_the_longest_row_is_known_before_step_1_though_it_comes_in_step_300(job, allow, planner_of, monkeypatch):
    rows = [text(8)] * 300
    job |= {"data": rows, "batch_size": 1}
    plans = []
    with pytest.MonkeyPatch.context() as patch:
        on_call(patch, Workload, "of_run", [1], lambda plan, *_: plans.append(plan))
        short = planner_of(job).best(0).peak_bytes
    ((_, index),) = plans[0][300].indices
    rows[index] = text(4096)
    workload = (planner := planner_of(job)).task.workload
    assert {example.num_tokens for step in workload.steps for example in step} == {8}
    assert workload.trained.largest == 4096

    on_call(monkeypatch, Engine, "step", [1], raiser(SystemExit))
    allow(short)
    with pytest.raises(UsageError, match="This job needs at least"):
        sft(**job)
    allow(planner.least_needed_bytes())
    with pytest.raises(SystemExit):
        sft(**job)
    assert plan_of(job["output_dir"])["recompute"] == "blocks"


class RealBytes(PeakBytes):
    """A save describes its tensors on the meta device, which takes no memory."""

    def __torch_dispatch__(self, operator, types, arguments, options=None):
        is_derived = any(isinstance(each, torch.Tensor) and each.is_meta for each in arguments)
        if is_derived or str((options or {}).get("device")) == "meta":
            return operator(*arguments, **options or {})
        return super().__torch_dispatch__(operator, types, arguments, options)


@pytest.mark.parametrize("rows", [[text(1500), text(8)], [text(100)] * 30], ids=["longer", "more"])
def test_an_evaluation_and_a_save_keep_within_the_plan(job, allow, planner_of, monkeypatch, rows):
    job |= {"data": [text(8)] * 12, "eval_data": rows, "save_steps": 1}
    peaks = {"forward_backward": [], "evaluate": [], "snapshot": []}

    def measure(name, method):
        def measured(*arguments, **options):
            with RealBytes() as made:
                result = method(*arguments, **options)
            peaks[name].append(made.peak)
            return result

        monkeypatch.setattr(Engine, name, measured)

    allow(planner_of(job).least_needed_bytes())
    for name in peaks:
        measure(name, getattr(Engine, name))
    sft(**job)
    step, evaluation, save = map(max, peaks.values())
    parts = plan_of(job["output_dir"])["parts"]
    assert step < evaluation <= sum(size for name, size in parts.items() if name not in (*STATE, "workspaces"))
    assert save < parts["weights"] / 2
