"""Kills `packtrain sft` with SIGKILL at random moments, resumes it each time, and compares it with an unbroken run.

The weights must be equal bit for bit, and so must every step's metrics. It runs on the CPU, with a small random model.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from random_model import WORDS, save_random_model

SAVE_STEPS = 3
STEPS_FOR_A_KILL = 8
PATIENCE_SECONDS = 300
VARYING = ("tokens_per_second", "data_wait_seconds", "share_of_peak", "memory/")


class Job:
    """One start of the command, with the processes that it starts in turn."""

    def __init__(self, command, folder):
        self.folder, self._log = folder, folder.with_suffix(".log")
        with self._log.open("w") as log:
            arguments = [*command, "--output-dir", folder, "--resume"]
            self._process = subprocess.Popen(arguments, stdout=log, stderr=log, stdin=subprocess.DEVNULL)
        self._family = {psutil.Process(self._process.pid)}
        self.started, self._earlier = time.monotonic(), self._metrics_version()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._each(psutil.Process.kill)
        self._process.wait()

    @property
    def step(self):
        """The last that this start has recorded or taken over, or -1 while it is starting."""
        if self._metrics_version() == self._earlier:
            return -1
        self._earlier = "replaced"
        return (self.folder / "metrics.jsonl").read_bytes().count(b"\n")

    @property
    def is_saving(self):
        return any(self.folder.glob(".checkpoint-*.partial")) or (self.folder / ".files.partial").exists()

    def wait_for(self, condition):
        while self._process.poll() is None and not condition():
            if time.monotonic() - self.started > PATIENCE_SECONDS:
                sys.exit(f"The job hangs:\n{self._log.read_text()}")
            time.sleep(0.001)
        if self._process.returncode:
            sys.exit(f"The job failed by itself:\n{self._log.read_text()}")

    def finish(self):
        self.wait_for(lambda: False)

    def freeze_if(self, condition):
        """So that what is seen on disk is what the kill meets."""
        self._each(psutil.Process.suspend)
        if not (holds := condition()):
            self._each(psutil.Process.resume)
        return holds

    def kill(self, generator):
        """One process dies, a rank or the one that started them, and the others must end by themselves."""
        if self._process.poll() is not None:
            return None
        victims = {"the command": psutil.Process(self._process.pid)}
        for process in self._family:
            with suppress(psutil.Error):
                if (rank := process.environ().get("RANK")) and "RANK" not in process.parent().environ():
                    victims[f"rank {rank}"] = process
        victims[name := generator.choice(sorted(victims))].kill()
        self._each(psutil.Process.resume)
        self._process.wait(PATIENCE_SECONDS)
        while any(map(is_alive, self._family)):
            if time.monotonic() - self.started > PATIENCE_SECONDS:
                sys.exit(f"Processes outlived {name}:\n{self._log.read_text()}")
            time.sleep(0.05)
        return name

    def _each(self, action):
        for process in list(self._family):
            with suppress(psutil.NoSuchProcess):
                self._family.update(process.children(recursive=True))
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                action(process)

    def _metrics_version(self):
        with suppress(FileNotFoundError):
            return (self.folder / "metrics.jsonl").stat().st_mtime_ns


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def moments(generator, kills, steps):
    """Each a kind and a step. The first is inside a save, and the last where the final model is written."""
    kinds = ["save", *generator.choices(["start", "step", "save"], [1, 3, 2], k=kills - 2)]
    return [
        *zip(kinds, sorted(generator.sample(range(1, steps - 2 * SAVE_STEPS), kills - 1)), strict=True),
        ("end", steps),
    ]


def freeze_at(job, kind, step, generator, seconds):
    if kind == "start":
        time.sleep(generator.uniform(0, seconds["start"]))
    elif kind == "end":
        job.wait_for(lambda: job.step >= step and (job.folder / f"checkpoint-{step}").exists())
    else:
        job.wait_for(lambda: job.step >= step)
        time.sleep(generator.uniform(0, seconds["step"]))
    if kind == "save":
        job.wait_for(lambda: job.is_saving and generator.random() < 0.2 and job.freeze_if(lambda: job.is_saving))
    else:
        job.freeze_if(lambda: True)


def results_in(folder):
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    weights = {file.name: file.read_bytes() for file in folder.glob("*.safetensors")}
    assert lines
    assert weights
    return [{key: value for key, value in line.items() if not key.startswith(VARYING)} for line in lines], weights


def write_chats(path, count, generator):
    def turn(role):
        return {"role": role, "content": " ".join(generator.choices(WORDS, k=generator.randint(2, 40)))}

    path.write_text("".join(json.dumps({"messages": [turn("user"), turn("assistant")]}) + "\n" for _ in range(count)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options, such as --nproc, go to packtrain sft.")
    parser.add_argument("--kills", type=int, default=20, help="2 or more")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="for the data and the moments")
    options, passed_on = parser.parse_known_args()
    if options.kills < 2:
        parser.error("give --kills 2 or more")
    generator, steps = random.Random(options.seed), STEPS_FOR_A_KILL * options.kills
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        save_random_model(scratch / "model", "tiny")
        write_chats(scratch / "chats.jsonl", 3 * steps + 1, generator)  # so that the run is nearly three epochs
        settings = (
            f"--max-steps {steps} --save-steps {SAVE_STEPS} --save-total-limit 1 --dtype bfloat16 --learning-rate 1e-3"
        )
        paths = ["--model", scratch / "model", "--data", scratch / "chats.jsonl", "--cache-dir", scratch / "cache"]
        command = [sys.executable, "-m", "packtrain", "sft", *paths, *settings.split(), *passed_on]

        with Job(command, scratch / "unbroken") as job:
            job.wait_for(lambda: job.step >= 1)
            seconds = {"start": time.monotonic() - job.started}
            job.wait_for(lambda: job.step >= steps)
            seconds["step"] = (time.monotonic() - job.started - seconds["start"]) / steps
            job.finish()
        kills = in_saves = 0
        for kind, step in moments(generator, options.kills, steps):
            with Job(command, scratch / "killed") as job:
                freeze_at(job, kind, step, generator, seconds)
                reached = job.step
                inside = reached >= 0 and job.is_saving
                if victim := job.kill(generator):
                    kills, in_saves = kills + 1, in_saves + inside
                    when = "while starting" if reached < 0 else f"after step {reached} of {steps}"
                    print(f"{kills:3}. killed {victim} {when}{', inside a save' if inside else ''}", flush=True)
        with Job(command, scratch / "killed") as job:
            job.finish()

        (metrics, weights), expected = results_in(scratch / "killed"), results_in(scratch / "unbroken")
        litter = [path.name for pattern in (".*.partial", "damaged-*") for path in (scratch / "killed").glob(pattern)]
    report = {"seed": options.seed, "kills": kills, "inside_a_save": in_saves, "left_behind": litter}
    report |= {"equal_metrics": metrics == expected[0], "equal_weights": weights == expected[1]}
    print(json.dumps(report))
    sys.exit(not (report["equal_metrics"] and report["equal_weights"]) or bool(litter))


if __name__ == "__main__":
    main()
