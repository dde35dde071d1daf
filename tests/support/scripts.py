"""Runs the scripts in benchmarks/."""

import os
import subprocess
import sys

from tests.support.real import ROOT


def output_of(line, folder=None):
    script, *arguments = line.split()
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, ROOT / "benchmarks" / script, *arguments]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout
