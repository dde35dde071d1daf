"""Contenders start together, since imports take longer than the timings, and then take the GPU one at a time.

A contender is a script that is given a job as JSON, and appends its messages to a file in its own working folder.
"""

import json
import os
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

_MESSAGES = "messages.jsonl"


class Contender:
    def __init__(self, script, job, folder, python_path):
        folder.mkdir(parents=True)
        (folder / _MESSAGES).touch()
        self.job, self._log, self._failure = job, folder / "log.txt", None
        self._messages, self._unread = (folder / _MESSAGES).open(), ""
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(python_path), "PYTHONUNBUFFERED": "1"}
        with self._log.open("w") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "bufsize": 0}
            self._process = subprocess.Popen(
                [sys.executable, script, json.dumps(job)], cwd=folder, env=environment, **streams
            )

    def wait_until_ready(self, deadline):
        """Returns why it never will be, if so."""
        self._receive(deadline)
        return self._failure

    def take_turn(self, patience):
        """Yields each of the job's rows with its result, as they come. The process is gone when this ends."""
        if not self._failure:
            with suppress(BrokenPipeError):  # its rows will say how it ended
                self._process.stdin.write(b"\n")
        for row in self.job["rows"]:
            yield row, self._receive(time.monotonic() + patience)
        self.stop()

    def stop(self):
        self._process.kill()  # nothing is left to save, and an orderly exit takes seconds
        self._process.wait()
        self._process.stdin.close()
        self._messages.close()

    def _receive(self, deadline):
        while not self._failure:
            status = self._process.poll()  # before reading, so that its last words are not lost
            self._unread += self._messages.read()
            if "\n" in self._unread:
                line, _, self._unread = self._unread.partition("\n")
                return json.loads(line)
            if status is not None or time.monotonic() > deadline:
                self.stop()
                ending = "ran out of time" if status is None else f"ended with status {status}"
                self._failure = f"It {ending}.\n{self._log.read_text(errors='replace')[-1500:]}"
            time.sleep(0.05)
        return {"failed": self._failure}


def read_job():
    return json.loads(sys.argv[1])


def send(message):
    with Path(_MESSAGES).open("a") as file:
        file.write(json.dumps(message) + "\n")


def serve(job, measure):
    """The contender's side, once its imports are done: waits for its turn, and sends `measure(row)` for each row."""
    send({})
    if not sys.stdin.readline():  # the comparison has ended
        return
    for row in job["rows"]:
        try:
            send(measure(row))
        except Exception:
            send({"failed": traceback.format_exc()[-1500:]})
