"""What every contender makes of its job."""

import sys

import torch
import transformers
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


def chosen_chats(pairs):
    return [{"messages": pair["prompt"] + pair["chosen"]} for pair in pairs]


def peers_model(config, **options):
    """The same random weights for every peer, so that a mixture routes alike in each."""
    torch.manual_seed(0)
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options)
    WORKLOAD.spread_tokens(model.get_input_embeddings().weight)
    return model


def serve(measure):
    turns.serve(JOB, lambda row: measure(row) | {"device": torch.cuda.get_device_name() if ON_GPU else "CPU"})
