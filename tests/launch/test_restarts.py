"""Jobs in which a rank runs out of memory while the others wait for it. Every socket is on loopback."""

import json
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from packtrain.cli.main import main
from packtrain.launch.restarts import LAUNCHERS_NOTES
from packtrain.planner.task import MemoryConfig
from packtrain.trainer.logging.events import event
from tests.support import shortages, tiny
from tests.support.runs import events_of, metrics_of
from tests.support.shortages import Shortage

PATIENCE = 400  # seconds after which a job counts as hung
FIRST_NODE = Path(__file__).parents[1] / "support" / "first_node.py"
STEPS = "--max-steps 6 --save-steps 3 --batch-size 8 --dtype float32 --learning-rate 1e-3 --adam-epsilon 1e-5"
SFT = f"sft --model model --data rows.jsonl {STEPS}"
# A step has 8 rows of 8 tokens, and both tensor ranks have all 64. Each shortage takes one halving.
BEFORE_AND_AFTER_A_SAVE = Shortage(step=2, tokens=40), Shortage(step=5, tokens=20, during="backward")


def write_rows(name, lengths, seed=0):
    generator = np.random.default_rng(seed)
    tiny.write_jsonl(Path(name), [{"input_ids": generator.integers(4, 300, each).tolist()} for each in lengths])


def write_pairs():
    words = np.random.default_rng(0).choice([f" {each}" for each in tiny.WORDS[1:]], (48, 11))
    pairs = [
        {"prompt": "the" + "".join(row[:7]), "chosen": " red" + "".join(row[7:9]), "rejected": " a" + "".join(row[9:])}
        for row in words
    ]
    tiny.write_jsonl(Path("pairs.jsonl"), pairs)  # of 16 tokens


@pytest.fixture(autouse=True)
def _scratch(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}.items():
        monkeypatch.setenv(name, value)
    Path("model").symlink_to(model_folder)
    write_rows("rows.jsonl", [8] * 48)


@pytest.fixture
def run(monkeypatch, tmp_path, forked):
    """Runs a command into `out`, under a user's own torchrun if given its `restarts`. Returns statuses and stderr."""
    started = []

    def start(*arguments):
        with Path("errors").open("a") as errors:
            pipes = {"stdout": subprocess.PIPE, "stderr": errors, "text": True}
            started.append(subprocess.Popen([sys.executable, *arguments], process_group=0, **pipes))
        return started[-1]

    def call(line, *planted, restarts=None, nodes=1, layout="--tensor-parallel 2"):
        shortages.arrange(monkeypatch, tmp_path / "planted", planted)
        command = ["-m", "packtrain", *shlex.split(f"{line} {layout}"), "--output-dir", "out"]
        if restarts is None:
            start(*command, "--nproc", "2")
        else:
            shared = [f"--nnodes={nodes}", f"--nproc-per-node={2 // nodes}", f"--max-restarts={restarts}"]
            shared += ["--master-addr=127.0.0.1", *command]
            port = int(start(FIRST_NODE, *shared).stdout.readline())
            for node in range(1, nodes):
                start("-m", "torch.distributed.run", f"--node-rank={node}", f"--master-port={port}", *shared)
        for process in started:
            process.communicate(timeout=PATIENCE)
        return [process.returncode for process in started], Path("errors").read_text()

    yield call
    for process in started:
        process.terminate()  # torchrun then ends its ranks
        with suppress(subprocess.TimeoutExpired):
            process.wait(40)
        process.kill()


def story():
    """All events but the saves, which end in the background."""
    return [(each["kind"], each["step"]) for each in events_of(Path("out")) if each["kind"] != "checkpoint"]


def reports():
    return events_of(Path("out"), "out_of_memory")


def saves():
    return [each["step"] for each in events_of(Path("out"), "checkpoint")]


def follow_restarts(monkeypatch, *steps):
    happened = (event("out_of_memory", step, "It ran out of memory.", memory={"parts": {}}) for step in steps)
    memory_config = MemoryConfig(16, "blocks", None, cuda_graphs=True)._asdict()
    monkeypatch.setenv(
        LAUNCHERS_NOTES, json.dumps([{"run": "out", "event": each, "setup": memory_config} for each in happened])
    )


def assert_as_undisturbed(line):
    assert main(shlex.split(f"{line} --output-dir calm --cache-dir calm-cache")) == 0
    ours, theirs = metrics_of(Path("out")), metrics_of(Path("calm"))
    assert [each["step"] for each in ours] == [1, 2, 3, 4, 5, 6]
    for key in ("loss", "grad_norm", "eval_loss", "num_tokens"):
        found, expected = ([each.get(key, 0) for each in lines] for lines in (ours, theirs))
        assert found == pytest.approx(expected, rel=1e-4), key
    weights, wanted = (load_file(f"{folder}/model.safetensors") for folder in ("out", "calm"))
    torch.testing.assert_close(weights, wanted, atol=1e-4, rtol=0)


def test_nproc_falls_back_to_the_start_and_then_to_a_checkpoint(run):
    statuses, errors = run(f"{SFT} --memory-snapshot", *BEFORE_AND_AFTER_A_SAVE)
    assert statuses == [0], errors
    first_fall, second_fall = [("out_of_memory", 2), ("start", 0)], [("out_of_memory", 5), ("resume", 3)]
    assert story() == [("start", 0), *first_fall, *second_fall, ("finish", 6)]
    assert [(each["rank"], "weights" in each["memory"]["parts"]) for each in reports()] == [(1, True)] * 2
    assert re.findall(r"Step (\d) ran out of memory on rank 1.* --micro-batch-tokens (\d+)", errors) == [
        ("2", "32"),
        ("5", "16"),
    ]
    assert "error" not in errors
    assert saves() == [1, 3, 4, 6]
    assert_as_undisturbed(SFT)


@pytest.mark.slow
def test_torchrun_falls_back_until_no_restart_is_left_and_then_the_remedy_works(run):
    statuses, errors = run(SFT, *BEFORE_AND_AFTER_A_SAVE, restarts=1)
    assert statuses == [1], errors
    assert story() == [("start", 0), ("out_of_memory", 2), ("start", 0), ("out_of_memory", 5), ("failure", 5)]
    ((flags, command),) = re.findall(
        r"error: Rank 1: Step 5 ran out of memory\. Add (.+?), or .*--max-restarts.*"
        r"Step 3 is saved\. Continue with: packtrain (.+)",
        errors,
    )
    assert "--micro-batch-tokens 16 " in flags
    assert main(shlex.split(f"{command} {flags} --nproc 1")) == 0
    assert story()[-2:] == [("resume", 3), ("finish", 6)]
    assert_as_undisturbed(SFT)


@pytest.mark.parametrize("restarts", [None, pytest.param(3, marks=pytest.mark.slow)])
def test_an_example_that_cannot_fit_is_named_and_no_step_is_lost(run, restarts):
    write_rows("rows.jsonl", [16] * 13 + [200] + [16] * 34)
    line = f"{SFT} --save-steps 6 --micro-batch-tokens 64 --head-scratch-mib 64"
    statuses, errors = run(line, Shortage(step=1, tokens=100), restarts=restarts)
    assert statuses == [1], errors
    smaller, offloaded, last = reports()
    assert "--recompute blocks" in smaller["message"]
    assert "--recompute offload" in offloaded["message"]
    assert [kind for kind, _ in story()] == [*["start", "out_of_memory"] * 2, "resume", "out_of_memory", "failure"]
    named = r"error: .*nothing is left to make smaller\. Its largest example is row 14 of \S*rows\.jsonl, with 200 tok"
    assert re.match(named, [each for each in errors.splitlines() if each.startswith("error: ")][-1])
    assert f"Step {last['step'] - 1} is saved" in errors
    assert saves() == [last["step"] - 1]


def test_the_step_before_a_failed_one_is_saved_once_and_within_the_limit(monkeypatch):
    follow_restarts(monkeypatch, 1, 4, 4, 6)
    assert main(shlex.split(f"{SFT} --save-total-limit 2 --output-dir out")) == 0
    assert saves() == [3, 5, 6]
    assert sorted(path.name for path in Path("out").glob("checkpoint-*")) == ["checkpoint-5", "checkpoint-6"]


def test_a_scripts_other_run_takes_up_nothing(monkeypatch):
    follow_restarts(monkeypatch, 2)
    for folder in ("out", "other"):
        assert main(shlex.split(f"{SFT} --max-steps 1 --output-dir {folder}")) == 0
        is_smaller = "--recompute blocks" in events_of(Path(folder), "start")[0]["message"]
        assert is_smaller == bool(events_of(Path(folder), "out_of_memory")) == (folder == "out")


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [1, 2])
def test_torchrun_falls_back_from_an_evaluation_and_from_a_step_right_after_a_save(run, nodes):
    write_rows("held.jsonl", [8] * 8, seed=1)
    line = f"{SFT} --eval-data held.jsonl --eval-steps 2"
    planted = Shortage(step=2, tokens=40, during="evaluation"), Shortage(step=4, tokens=20)
    statuses, errors = run(line, *planted, restarts=2, nodes=nodes)
    assert statuses == [0] * nodes, errors
    first_fall, second_fall = [("out_of_memory", 2), ("start", 0)], [("out_of_memory", 4), ("resume", 3)]
    assert story() == [("start", 0), *first_fall, *second_fall, ("finish", 6)]
    assert reports()[0]["message"].startswith("The evaluation")
    assert_as_undisturbed(line)


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [None, 1])
def test_ranks_that_run_out_together_restart_once_and_each_reports(run, restarts):
    statuses, errors = run(SFT, Shortage(step=5, tokens=40, ranks=(0, 1)), restarts=restarts)
    assert statuses == [0], errors
    assert story() == [("start", 0), *[("out_of_memory", 5)] * 2, ("resume", 3), ("finish", 6)]
    assert {each["rank"] for each in reports()} == {0, 1}
    assert_as_undisturbed(SFT)


@pytest.mark.slow
def test_data_parallel_ranks_need_no_restart_in_a_reference_pass_or_an_evaluation(run):
    write_pairs()
    line = f"dpo --model model --data pairs.jsonl --eval-fraction 0.25 --eval-steps 2 {STEPS}"
    planted = Shortage(step=0, tokens=60), Shortage(step=2, tokens=20, during="evaluation")
    statuses, errors = run(f"{line} --cache-dir cache", *planted, restarts=0, layout="--sharding full")
    assert statuses == [0], errors
    assert [*dict.fromkeys(story())] == [("out_of_memory", 0), ("start", 0), ("out_of_memory", 2), ("finish", 6)]
    assert_as_undisturbed(line)


@pytest.mark.slow
def test_a_pipeline_falls_back_too(run):
    statuses, errors = run(SFT, Shortage(step=5, tokens=40, during="backward"), layout="--pipeline-parallel 2")
    assert statuses == [0], errors
    assert story() == [("start", 0), ("out_of_memory", 5), ("resume", 3), ("finish", 6)]
    assert_as_undisturbed(SFT)


@pytest.mark.slow
def test_preferences_fall_back_in_the_reference_pass_before_the_run_has_a_folder_and_in_training(run):
    write_pairs()
    line = f"dpo --model model --data pairs.jsonl {STEPS}"
    planted = Shortage(step=0, tokens=80), Shortage(step=5, tokens=40, during="backward")
    statuses, errors = run(f"{line} --cache-dir cache", *planted)
    assert statuses == [0], errors
    assert story() == [("out_of_memory", 0), ("start", 0), ("out_of_memory", 5), ("resume", 3), ("finish", 6)]
    assert reports()[0]["message"].startswith("The reference pass")
    assert_as_undisturbed(line)
