"""The process that runs torchrun for `--nproc`: on loopback, silent, and ignoring the signals that stop a job."""

import json
import logging
import os
import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch.distributed import TCPStore, run  # type: ignore[attr-defined]
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

LOOPBACK = "127.0.0.1"


def loopback_store() -> TCPStore:
    """A store on loopback only. torchrun's own would listen on every interface, but it reuses one on the same port."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )


def _run_ranks(size: str, folder: Path) -> None:
    store = loopback_store()
    try:
        run.main(
            [
                *("--nnodes=1", "--node-rank=0", f"--nproc-per-node={size}", "--max-restarts=0"),
                *("--rdzv-backend=static", f"--rdzv-endpoint={LOOPBACK}:{store.port}", f"--log-dir={folder}"),
                *("--no-python", sys.executable, "-m", "packtrain.launch.worker", str(folder)),
            ]
        )
    except ChildFailedError as error:
        (folder / "exits.json").write_text(json.dumps([(rank, each.exitcode) for rank, each in error.failures.items()]))


if __name__ == "__main__":
    logging.disable()
    # A scheduler signals every process of a job, and torchrun would kill the ranks 30 s later, in the middle of their
    # save. Run in a thread, it sets no handlers. SIG_IGN would be inherited by the ranks.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    size, folder, launcher = sys.argv[1:]
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_run_ranks, size, Path(folder)).result()
    if os.getppid() != int(launcher):  # the launcher was killed, and cannot remove its folder
        shutil.rmtree(folder, ignore_errors=True)
