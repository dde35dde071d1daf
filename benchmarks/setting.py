"""What every contender makes of its job."""

import sys

import torch
import turns
from shrunk import shrunk

from packtrain.tools.bench.workloads import WORKLOADS

JOB, ON_GPU = turns.read_job(), torch.cuda.is_available()
DEVICE, WORKLOAD = torch.device("cuda" if ON_GPU else "cpu"), WORKLOADS[JOB["workload"]]
PAIRS_IN_A_STEP, LONGEST_PAIR = 8, 2200
COMPLETIONS_IN_A_STEP, GROUP, NEW_TOKENS = (4, 2, 4) if JOB["tiny"] else (64, 8, 256)
EPOCHS = 3  # the first warms up, and the faster of the others counts: a new shuffle can still bring a new shape

if JOB["tiny"]:
    WORKLOAD = shrunk(WORKLOAD)
elif not ON_GPU:
    sys.exit("The comparison needs a CUDA GPU. Add --tiny to try it without one.")


def length_reward(completions, **_):
    """Random weights solve nothing, and this still gives every group a gradient."""
    return [float(len(each[0]["content"])) for each in completions]


def serve(measure):
    turns.serve(JOB, lambda row: measure(row) | {"device": torch.cuda.get_device_name() if ON_GPU else "CPU"})
