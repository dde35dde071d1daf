"""What sharding costs by itself: a step under each layout on one rank, beside the plain step.

With --overlap, it traces a step on two ranks instead, and says how much of the backward pass's communication runs
beside its kernels. The ranks share one GPU and talk over loopback sockets, so their times say nothing of a real link.
"""

import argparse
import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from torch import distributed

from packtrain.distributed.mesh import MeshShape, Ranks
from packtrain.engine.device import default_device, device_name
from packtrain.planner.task import MemoryConfig
from packtrain.tools.bench.profile import MEASURED, profile_steps
from packtrain.tools.bench.step import bench_step, random_engine
from packtrain.tools.bench.workloads import chosen_workload

DIMENSIONS = {"zero2": "zero2", "full": "shards"}  # of the mesh, by --sharding
BACKEND = "nccl" if torch.cuda.is_available() else "gloo"


def time_one_rank(options, name, workload):
    device = default_device()
    distributed.init_process_group(BACKEND, store=distributed.HashStore(), rank=0, world_size=1)
    plain = bench_step(workload, equal=False, fp8=options.fp8)
    same = {key: plain[key] for key in MemoryConfig._fields}
    for layout in options.layouts:
        ranks = Ranks(MeshShape(), device, alone=DIMENSIONS[layout])
        sharded = bench_step(workload, equal=False, fp8=options.fp8, ranks=ranks, **same)
        report = {"workload": name, "device": device_name(device), "fp8": options.fp8, "layout": layout}
        report["ratio"] = sharded["milliseconds"] / plain["milliseconds"]
        print(json.dumps(report | {"plain": plain, "sharded": sharded}), flush=True)
    distributed.destroy_process_group()


def trace_two_ranks(rank, options, name, workload, folder):
    os.environ |= {"NCCL_HOSTID": f"host{rank}", "NCCL_IB_DISABLE": "1"}  # NCCL refuses two ranks on one GPU of a host
    distributed.init_process_group(BACKEND, f"file://{folder}/rendezvous", rank=rank, world_size=2)
    device, trace = default_device(), Path(folder, f"{rank}.json")
    batches = replace(workload, tokens=2 * workload.tokens, steps=1).batches(equal=True)
    for layout in options.layouts:
        engine = random_engine(workload, ranks=Ranks(MeshShape(**{DIMENSIONS[layout]: 2}), device), fp8=options.fp8)
        profile_steps(engine, batches, top=0, trace=str(trace))
        if rank == 0:
            events = json.loads(trace.read_text(errors="replace"), strict=False)["traceEvents"]
            report = {"workload": name, "device": device_name(device), "layout": layout}
            print(json.dumps(report | overlap(events, on_gpu=device.type == "cuda")), flush=True)
        del engine
    distributed.destroy_process_group()


def overlap(events, *, on_gpu):
    """Of the work that the measured backward passes launch. On the CPU, operators stand in for kernels."""
    events = [each for each in events if each.get("ph") == "X"]
    phases = [each for each in events if each.get("cat") == "user_annotation"]
    start = next(each["ts"] for each in phases if each["name"] == MEASURED)
    passes = [span_of(each) for each in phases if each["name"] == "backward" and each["ts"] >= start]
    if on_gpu:
        calls = (each for each in events if each.get("cat") in ("cuda_runtime", "cuda_driver"))
        launched = {each["args"]["correlation"]: each["ts"] for each in calls if "correlation" in each.get("args", ())}
        work = [
            (launched.get(each["args"].get("correlation"), 0), each) for each in events if each.get("cat") == "kernel"
        ]
    else:
        work = [(each["ts"], each) for each in events if each["name"].startswith(("aten::", "gloo:"))]
    work = [each for at, each in work if any(first <= at <= last for first, last in passes)]
    talking = [span_of(each) for each in work if each["name"].startswith(("nccl", "gloo"))]
    computing = [span_of(each) for each in work if not each["name"].startswith(("nccl", "gloo"))]
    whole_pass = [(min(first for first, _ in computing), max(last for _, last in computing))]
    return {
        "collectives": len(talking),
        "communication_milliseconds": covered(talking) / 1000,
        "backward_kernels_milliseconds": covered(computing) / 1000,
        "side_by_side_milliseconds": shared(talking, computing) / 1000,
        "share_of_kernels_beside_communication": shared(talking, computing) / covered(computing),
        "share_of_communication_within_the_pass": shared(talking, whole_pass) / (covered(talking) or 1),
    }


def span_of(event):
    return event["ts"], event["ts"] + event["dur"]


def covered(spans):
    total = reached = 0
    for first, last in sorted(spans):
        total += max(last - max(first, reached), 0)
        reached = max(reached, last)
    return total


def shared(spans, others):
    return covered(spans) + covered(others) - covered([*spans, *others])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", default="auto", help="as for packtrain bench")
    parser.add_argument("--model", help="as for packtrain bench")
    parser.add_argument("--layouts", nargs="+", choices=DIMENSIONS, default=list(DIMENSIONS))
    parser.add_argument("--fp8", action="store_true")
    parser.add_argument("--overlap", action="store_true")
    options = parser.parse_args()
    name, workload = chosen_workload(options.workload, options.model, on_gpu=torch.cuda.is_available())
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if options.overlap:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(trace_two_ranks, (options, name, workload, folder), nprocs=2)
    else:
        time_one_rank(options, name, workload)


if __name__ == "__main__":
    main()
