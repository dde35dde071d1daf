"""What FSDP2 costs by itself: a step sharded over one rank, beside the plain step."""

import argparse
import json
import os

import torch
from torch import distributed

from packtrain.distributed.mesh import MeshShape, Ranks
from packtrain.engine.device import default_device, device_name
from packtrain.ops.backend import has_fp8
from packtrain.planner.task import MemoryConfig
from packtrain.tools.bench.step import bench_step
from packtrain.tools.bench.workloads import chosen_workload


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", default="auto", help="as for packtrain bench")
    parser.add_argument("--model", help="as for packtrain bench")
    device = default_device()
    options = parser.parse_args()
    name, workload = chosen_workload(options.workload, options.model, on_gpu=device.type == "cuda")
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    for fp8 in [False, True] if has_fp8(device) else [False]:
        plain = bench_step(workload, equal=False, fp8=fp8)
        same = {key: plain[key] for key in MemoryConfig._fields}
        sharded = bench_step(workload, equal=False, fp8=fp8, ranks=Ranks(MeshShape(), device, fsdp=True), **same)
        report = {"workload": name, "device": device_name(device), "fp8": fp8, "plain": plain, "sharded": sharded}
        print(json.dumps(report | {"ratio": sharded["milliseconds"] / plain["milliseconds"]}), flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
