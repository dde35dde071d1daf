"""Jobs of several processes, started as users start them. Every socket is on loopback."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import packtrain
from packtrain.cli.arguments import read_arguments
from packtrain.cli.main import main
from packtrain.errors import UsageError
from packtrain.methods.sft.options import SftOptions
from tests.support import preferences, tiny, warm
from tests.support.launching import FailingRows, take_turns
from tests.support.ranks import spawn
from tests.support.runs import metrics_of

PATIENCE = 240  # seconds after which a job counts as hung
STEPS = "--max-steps 4 --batch-size 5 --dtype float32 --learning-rate 1e-3 --adam-epsilon 1e-5"
SFT = f"sft --model model --data chats.jsonl {STEPS}"
DPO = f"dpo --model model --data pairs.jsonl {STEPS}"
ENDLESS = "sft --model model --data chats.jsonl --max-steps 100000 --lr-scheduler-type constant --output-dir out"


@pytest.fixture(autouse=True)
def _scratch(model_folder, chats_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}.items():
        monkeypatch.setenv(name, value)
    Path("model").symlink_to(model_folder)
    tiny.write_jsonl(Path("pairs.jsonl"), preferences.pairs(12))


@pytest.fixture
def start():
    """Starts Python in a process group of its own, as a shell does, and ends what a failed test leaves."""
    started = []

    def call(*arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([sys.executable, *arguments], process_group=0, **pipes))
        return started[-1]

    yield call
    for process in started:
        if process.poll() is None:
            for pid in [*descendants(process.pid), process.pid]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            process.communicate()


@pytest.fixture
def command(start):
    return lambda line: start("-m", "packtrain", *shlex.split(line))


@pytest.fixture
def nodes(start):
    """One torchrun agent for each command line."""

    def call(first, second, ranks_on_each=1):
        shared = ["--nnodes=2", f"--nproc-per-node={ranks_on_each}", "--master-addr=127.0.0.1"]
        host = start(
            Path(__file__).parents[1] / "support" / "first_node.py", *shared, "-m", "packtrain", *shlex.split(first)
        )
        joining = ["--node-rank=1", f"--master-port={int(host.stdout.readline())}", *shared]
        return host, start("-m", "torch.distributed.run", *joining, "-m", "packtrain", *shlex.split(second))

    return call


def ended(*processes):
    """Their statuses, and all that they printed to each stream."""
    outputs, errors = zip(*(process.communicate(timeout=PATIENCE) for process in processes), strict=True)
    return [process.returncode for process in processes], "".join(outputs), "".join(errors)


def until(has_happened):
    deadline = time.monotonic() + PATIENCE
    while not has_happened():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def wait_for_a_step(process):
    log = Path("out/metrics.jsonl")
    until(lambda: process.poll() is not None or (log.exists() and "\n" in log.read_text()))
    assert process.poll() is None, process.stderr.read()


def descendants(pid):
    children = [int(each) for task in Path(f"/proc/{pid}/task").glob("*/children") for each in task.read_text().split()]
    return [each for child in children for each in (child, *descendants(child))]


def pid_of_rank(process, rank):
    variable = f"RANK={rank}".encode()
    return next(p for p in descendants(process.pid) if variable in Path(f"/proc/{p}/environ").read_bytes().split(b"\0"))


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def listening_addresses(pids):
    """As /proc writes them."""
    held = set()
    for descriptor in (each for pid in pids for each in Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(FileNotFoundError):
            held.add(str(descriptor.readlink()))
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in held}


def assert_same_run(actual, expected):
    ours, theirs = metrics_of(Path(actual)), metrics_of(Path(expected))
    for key in ("step", "loss", "grad_norm"):
        assert [line[key] for line in ours] == pytest.approx([line[key] for line in theirs], rel=1e-4)
    weights, wanted, before = (load_file(f"{folder}/model.safetensors") for folder in (actual, expected, "model"))
    torch.testing.assert_close(weights, wanted, atol=1e-4, rtol=0)
    assert max((wanted[name] - before[name]).abs().max() for name in wanted) > 1e-3


@pytest.mark.slow
def test_sft_on_two_ranks_equals_one_and_only_the_first_prints(command):
    job = command(f"{SFT} --nproc 2 --output-dir two")
    assert main(shlex.split(f"{SFT} --output-dir one")) == 0
    statuses, output, errors = ended(job)
    assert (statuses, output) == ([0], "two\n"), errors
    assert [errors.count(text) for text in ("20 of 20 rows", "Training", "step 4/4")] == [1, 1, 1]
    assert_same_run("two", "one")


@pytest.mark.usefixtures("forked")
def test_dpo_on_two_nodes_equals_one_rank_though_only_one_has_the_reference_cached(nodes):
    assert main(shlex.split(f"{DPO} --output-dir one --cache-dir warm")) == 0
    statuses, output, errors = ended(*nodes(*(f"{DPO} --output-dir two --cache-dir {c}" for c in ("warm", "cold"))))
    assert (statuses, output) == ([0, 0], "two\n"), errors
    assert errors.count("Reference: scored 12 examples") == errors.count("step 4/4") == 1
    assert_same_run("two", "one")


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_a_script_without_a_main_guard_trains_on_its_own_rows_with_a_reference_model(start, model_folder):
    preferences.nudged(model_folder, Path("reference"))
    options = {"ref_model": "reference", "loss_type": "kto", "max_steps": 4, "dtype": "float32"}
    options |= {"learning_rate": 1e-3, "adam_epsilon": 1e-5, "data": preferences.labelled(12), "model": "model"}
    Path("script.py").write_text(
        f"import packtrain\nprint(packtrain.dpo(**{options}, output_dir='two', nproc=2)['loss'])"
    )
    job = start("script.py")
    expected = packtrain.dpo(**options, output_dir="one", cache_dir="other")
    statuses, output, errors = ended(job)
    assert statuses == [0], errors
    assert float(output) == pytest.approx(expected["loss"], rel=1e-4)
    assert_same_run("two", "one")


@pytest.mark.slow
def test_a_killed_rank_ends_the_job_and_is_named(command):
    wait_for_a_step(job := command(f"{ENDLESS} --nproc 2"))
    processes = descendants(job.pid)
    os.kill(pid_of_rank(job, 1), signal.SIGKILL)
    statuses, output, errors = ended(job)
    assert (statuses, output) == ([1], "")
    assert errors.splitlines()[-1].startswith("error: Rank 1 was killed by SIGKILL")
    assert (errors.count("error"), errors.count("Traceback"), errors.count("Saving")) == (1, 0, 0)
    assert not any(map(is_running, processes))


@pytest.mark.slow
def test_the_ranks_listen_on_loopback_and_die_with_the_launcher(command):
    wait_for_a_step(job := command(f"{ENDLESS} --nproc 2"))
    processes = descendants(job.pid)
    assert len(processes) == 3
    assert listening_addresses(processes) == {"0100007F"}
    folder = Path(os.fsdecode(Path(f"/proc/{processes[-1]}/cmdline").read_bytes().split(b"\0")[-2]))
    assert (folder / "socket").exists()
    job.kill()
    until(lambda: not any(map(is_running, processes)))
    assert not folder.exists()


@pytest.mark.usefixtures("forked")
def test_ctrl_c_saves_and_the_printed_command_resumes_on_as_many_ranks(command):
    wait_for_a_step(job := command(f"{ENDLESS} --nproc 2 --tensor-parallel 2"))
    os.killpg(job.pid, signal.SIGINT)
    statuses, _, errors = ended(job)
    steps = len(metrics_of(Path("out")))
    assert statuses == [130], errors
    assert errors.count("Saving after this step") == errors.count(f"Stopped. Step {steps} is saved") == 1
    printed = errors.partition("Continue with: packtrain ")[2]
    statuses, _, errors = ended(command(f"{printed} --max-steps {steps + 1}"))
    assert statuses == [0], errors
    assert [line["step"] for line in metrics_of(Path("out"))] == [*range(1, steps + 2)]


@pytest.mark.slow
def test_a_save_may_outlast_torchruns_patience_when_a_scheduler_signals_every_process(command):
    wait_for_a_step(job := command(f"{ENDLESS} --nproc 2"))
    os.kill(held_up := pid_of_rank(job, 1), signal.SIGSTOP)
    for pid in (job.pid, *descendants(job.pid)):
        os.kill(pid, signal.SIGTERM)
    time.sleep(35)
    os.kill(held_up, signal.SIGCONT)
    statuses, _, errors = ended(job)
    assert statuses == [143], errors
    assert Path(f"out/checkpoint-{len(metrics_of(Path('out')))}").exists()


@pytest.mark.slow
def test_a_second_ctrl_c_ends_ranks_that_are_stuck(command):
    wait_for_a_step(job := command(f"{ENDLESS} --nproc 2"))
    os.kill(pid_of_rank(job, 1), signal.SIGSTOP)
    processes = descendants(job.pid)
    for _ in range(2):
        job.send_signal(signal.SIGINT)
        time.sleep(1)  # or the two would be merged
    assert ended(job)[0] == [130]
    assert not any(map(is_running, processes))


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_a_second_ctrl_c_lets_a_checkpoint_that_is_being_written_finish(command, monkeypatch, tmp_path):
    slowly = "from tests.support.launching import save_slowly; save_slowly()"
    warm.at_start(monkeypatch, tmp_path / "slow", f"import os\nif 'RANK' in os.environ: {slowly}")
    job = command(f"{ENDLESS} --nproc 2 --save-steps 2")
    until(lambda: job.poll() is not None or Path("saving").exists())
    for _ in range(2):
        job.send_signal(signal.SIGINT)
        time.sleep(0.5)  # or the two would be merged
    assert ended(job)[0] == [130]
    assert Path("out/checkpoint-2/state.json").exists()


@pytest.mark.usefixtures("forked")
def test_a_mistake_of_all_ranks_is_printed_once(capsys):
    assert main(shlex.split(f"{DPO.replace('pairs', 'chats')} --nproc 2 --output-dir out")) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: chats.jsonl holds messages, and no pairs")
    assert not Path("out").exists()


@pytest.mark.usefixtures("forked")
def test_the_error_of_one_rank_is_raised_with_its_type_and_its_rank(capsys):
    with pytest.raises(ZeroDivisionError, match=r"(?s)in __iter__.*Rank 1 failed"):
        packtrain.sft("model", FailingRows(rank=1), "out", nproc=2)
    assert capsys.readouterr() == ("", "")


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_nodes_with_different_data_are_refused(nodes):
    tiny.write_jsonl(Path("stale.jsonl"), tiny.chats(19))
    line = f"{SFT} --output-dir out"
    statuses, _, errors = ended(*nodes(line, line.replace("chats", "stale")))
    assert 0 not in statuses
    assert errors.count("error: Rank 1 on") == errors.count("in source 1 of the data: 19 rows") == 1
    assert not Path("out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ("--tensor-parallel 2", "differs from rank 0 in --tensor-parallel: 2, not 1"),
        ("--eval-data missing.jsonl", "missing.jsonl: No such file"),
        ("--config missing.toml", "missing.toml: No such file"),
    ],
)
@pytest.mark.usefixtures("forked")
def test_a_mistake_on_one_node_ends_both_and_names_its_rank(nodes, difference, message):
    line = f"{SFT} --output-dir out"
    statuses, _, errors = ended(*nodes(line, f"{line} {difference}"))
    assert 0 not in statuses
    assert errors.count("error: Rank 1 on") == errors.count(message) == 1
    assert "Connection" not in errors


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_a_rank_killed_on_one_node_ends_the_other(nodes):
    first, second = nodes(ENDLESS, ENDLESS)
    wait_for_a_step(first)
    os.kill(pid_of_rank(second, 1), signal.SIGKILL)
    statuses, _, errors = ended(first, second)
    assert 0 not in statuses
    assert errors.count("Another rank was killed") == 1
    assert "Connection closed" not in errors


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_a_signal_to_one_rank_saves_on_all_nodes(nodes):
    first, second = nodes(*(f"{ENDLESS} --cache-dir {name}" for name in "ab"), ranks_on_each=2)
    wait_for_a_step(first)
    os.kill(pid_of_rank(second, 3), signal.SIGTERM)
    _, _, errors = ended(first, second)
    assert errors.count(f"Stopped. Step {len(metrics_of(Path('out')))} is saved") == 1
    assert json.loads(Path("out/run.json").read_text())["settings"]["nproc"] == 2


def test_the_first_rank_of_each_node_goes_first_and_its_error_reaches_all(tmp_path):
    results = spawn(take_turns, 3, tmp_path, tmp_path)
    assert [found for found, _ in results] == [False, True, False]
    assert all(re.fullmatch(r"Rank 2 on .+: no such data", message) for _, message in results)


@pytest.fixture
def no_process(monkeypatch):
    monkeypatch.setattr("packtrain.launch.launch.run_ranks", lambda *_: pytest.fail("ranks were started"))


@pytest.mark.usefixtures("no_process")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nproc": 3, "tensor_parallel": 2}, "need a multiple of 2 processes, and the job has 3"),
        ({"nproc": 4, "sharding": "hybrid", "shard_size": 3}, "cannot form groups of 3"),
        ({"tensor_parallel": 2, "nproc": 1}, "need a multiple of 2 processes, and the job has 1"),
        ({"data": "pipe"}, "--data pipe is a pipe"),
        ({"eval_data": ["chats.jsonl", "pipe"]}, "--eval-data pipe is a pipe"),
        ({"data": iter(tiny.chats(2))}, "data is an iterator"),
        ({"data": [{"text": lambda: "a"}]}, "cannot be sent to the processes"),
    ],
)
def test_a_job_that_cannot_work_starts_no_process(options, message):
    os.mkfifo("pipe")
    with pytest.raises(UsageError, match=message):
        packtrain.sft(**{"model": "model", "data": "chats.jsonl", "output_dir": "out", "nproc": 2} | options)


@pytest.mark.usefixtures("no_process")
def test_more_ranks_than_cards_are_refused(monkeypatch):
    train = packtrain.sft
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    with pytest.raises(UsageError, match="--nproc 3 needs a GPU for each process, and this machine shows 2"):
        train("model", "chats.jsonl", "out", nproc=3)


def test_a_schedulers_world_size_does_not_let_each_process_train_alone(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match="torchrun did not start it"):
        packtrain.sft("model", "chats.jsonl", "out")


def as_rank(monkeypatch, rank, size):
    for name, value in {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size}.items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.usefixtures("no_process")
def test_torchruns_count_wins_over_nproc_and_is_recorded(monkeypatch, capsys):
    as_rank(monkeypatch, 0, 1)
    assert main(shlex.split(f"{SFT} --output-dir out --nproc 4")) == 0
    assert "warning: --nproc 4 is ignored" in capsys.readouterr().err
    assert json.loads(Path("out/run.json").read_text())["settings"]["nproc"] == 1


@pytest.mark.parametrize("line", ["score --model model --data chats.jsonl", "sft --help", "--version", "sfft"])
def test_a_command_that_does_not_train_runs_only_on_the_first_rank(monkeypatch, command, line):
    as_rank(monkeypatch, 1, 2)
    assert ended(command(line)) == ([0], "", "")


def test_the_first_rank_runs_a_command_that_does_not_train_alone(monkeypatch, capsys):
    as_rank(monkeypatch, 0, 2)
    assert main(shlex.split("score --model model --data chats.jsonl")) == 0
    assert len(capsys.readouterr().out.splitlines()) == 20


def test_nproc_keeps_the_layout_of_a_config_file():
    Path("run.toml").write_text("tensor_parallel = 2\nsharding = 'hybrid'\nshard_size = 2")
    given = read_arguments("sft", "", SftOptions, shlex.split("--config run.toml --nproc 8 --sharding full"))
    assert given == {"tensor_parallel": 2, "nproc": "8", "sharding": "full"}
