"""Every method gives one rank's run under zero2, a run resumes across layouts, and a shortage costs no step."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

import packtrain
from tests.support import layout_runs, preferences, tiny
from tests.support.layout_runs import short_of_memory, stopped_in, token_sums, with_a_gpu_that_prefers
from tests.support.ranks import spawn
from tests.support.runs import events_of, metrics_of

pytestmark = pytest.mark.slow

# Adam would magnify the rounding of tiny gradients.
COMMON = {"max_steps": 5, "batch_size": 4, "learning_rate": 1e-3, "adam_epsilon": 1e-4, "micro_batch_tokens": 80}
SAMPLED = {"max_completion_length": 5, "data": tiny.chats(9)}
TEXTS = [{"text": " ".join(tiny.WORDS[at : at + 4]), "label": at % 3} for at in range(9)]
JOBS = {
    "sft": {"data": tiny.chats(20)},
    "dpo": {"data": preferences.pairs(9)},
    "reward": {"data": preferences.pairs(9), "lora_r": 4},
    "classify": {"data": TEXTS},
    "grpo": SAMPLED | {"reward": token_sums, "num_generations": 2, "beta": 0.1},
    "distill": SAMPLED,
}
EVALUATED = {"eval_data": tiny.chats(5, seed=1), "eval_steps": 3}
ZERO2 = {"sharding": "zero2"}
KTO = {"loss_type": "kto", "data": preferences.labelled(12)}
# By name: the method, further options, and what goes wrong. A name's first word is its folder's.
CASES = {
    **{method: (method, ZERO2, None) for method in JOBS},
    "moving": ("sft", {}, with_a_gpu_that_prefers("zero2")),
    "across 1": ("sft", ZERO2, stopped_in(2)),
    "across 2": ("sft", {"resume": True}, stopped_in(2)),
    "across 3": ("sft", {"resume": True, "sharding": "full"}, stopped_in(2)),
    "across 4": ("sft", {"resume": True, "tensor_parallel": 2}, stopped_in(2)),
    "across 5": ("sft", {"resume": True, **ZERO2}, None),
    "kept 1": ("sft", ZERO2, stopped_in(3)),
    "kept 2": ("sft", {"resume": True, "nproc": 2}, with_a_gpu_that_prefers("full")),
    **{name: ("sft", {"sharding": name}, short_of_memory("backward", 3)) for name in ("replicated", "zero2", "full")},
    "sampling": ("grpo", ZERO2, short_of_memory("sampling", 3)),
    "evaluation": ("sft", {"sharding": "full", **EVALUATED}, short_of_memory("evaluation", 3)),
    "kto": ("dpo", ZERO2 | KTO, None),
    "kto-short": ("dpo", ZERO2 | KTO, short_of_memory("mismatched rows", 3)),
    "hopeless": ("sft", ZERO2, short_of_memory("backward", 4, for_good=True)),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("layout-runs")


@pytest.fixture(scope="module")
def options_for(folder, model_folder):
    teacher = tiny.save_model(folder / "teacher", "qwen3")

    def options(method, name):
        own = {"teacher_model": teacher} if method == "distill" else {}
        return COMMON | JOBS[method] | own | {"model": model_folder, "output_dir": folder / name.split()[0]}

    return options


@pytest.fixture(scope="module")
def failures(folder, options_for):
    cases = {name: (method, options_for(method, name) | more, fault) for name, (method, more, fault) in CASES.items()}
    first, second = spawn(layout_runs.run, 2, folder, cases)
    assert first == second
    return first


@pytest.fixture
def assert_as_on_one_rank(folder, options_for, failures):
    def check(name, method):
        if not (alone := folder / f"alone-{method}").exists():
            getattr(packtrain, method)(**options_for(method, alone.name))
        for key in ("step", "num_tokens", "loss", "grad_norm"):
            ours, expected = ([line[key] for line in metrics_of(each)] for each in (folder / name, alone))
            assert ours == pytest.approx(expected, rel=1e-4, abs=1e-6), key
        ours, expected = (load_file(next(each.glob("*model.safetensors"))) for each in (folder / name, alone))
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)

    return check


def layout_of(run):
    return json.loads((run / "run.json").read_text())["settings"]["sharding"]


@pytest.mark.parametrize("method", JOBS)
def test_zero2_takes_one_ranks_steps(assert_as_on_one_rank, method):
    assert_as_on_one_rank(method, method)


def test_a_run_resumes_from_layout_to_layout(folder, assert_as_on_one_rank):
    assert [each["step"] for each in events_of(folder / "across", "resume")] == [1, 2, 3, 4]
    assert_as_on_one_rank("across", "sft")


def test_the_ranks_take_the_planners_layout_and_a_stored_run_keeps_its_own(folder, assert_as_on_one_rank):
    for name in ("moving", "kept"):
        assert layout_of(folder / name) == "zero2"
        assert_as_on_one_rank(name, "sft")


@pytest.mark.parametrize("name", ["replicated", "zero2", "full", "sampling", "evaluation"])
def test_all_repeat_a_step_in_which_one_ran_out_of_memory(folder, assert_as_on_one_rank, name):
    story = [(each["kind"], each["step"]) for each in events_of(folder / name) if each["kind"] != "checkpoint"]
    assert story == [("start", 0), ("out_of_memory", 3), ("finish", 5)]
    assert "on rank 1, and is repeated" in events_of(folder / name, "out_of_memory")[0]["message"]
    assert_as_on_one_rank(name, CASES[name][0])


def test_kto_takes_no_update_twice_when_scoring_its_mismatched_rows_runs_out_of_memory(folder, failures):
    assert [each["step"] for each in events_of(folder / "kto-short", "out_of_memory")] == [3]
    short, calm = ([line["loss"] for line in metrics_of(folder / name)] for name in ("kto-short", "kto"))
    assert short == pytest.approx(calm, rel=1e-4)


def test_if_nothing_helps_all_save_the_steps_taken(folder, options_for, failures, assert_as_on_one_rank):
    assert re.search("on rank 1, though nothing is left to make smaller.*Step 3 is saved", failures["hopeless"], re.S)
    packtrain.sft(**options_for("sft", "hopeless"), resume=True, nproc=1)
    assert [each["step"] for each in events_of(folder / "hopeless", "resume")] == [3]
    assert_as_on_one_rank("hopeless", "sft")
