"""torchrun for node 0, with its store on a free loopback port, which it prints."""

import sys

from torch.distributed import run

from packtrain.launch.agent import loopback_store

store = loopback_store()
print(store.port, flush=True)
run.main(["--node-rank=0", f"--master-port={store.port}", *sys.argv[1:]])
