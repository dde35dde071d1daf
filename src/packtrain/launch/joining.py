"""Joins this process to the process group and the device mesh, and checks that all ranks have the same job."""

import atexit
import logging
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from ipaddress import ip_address
from typing import Any, TypeVar

import psutil
import torch
from torch import distributed

from packtrain.config.base import CODE_OPTIONS, flag
from packtrain.config.training import TrainingOptions
from packtrain.credentials import public_name
from packtrain.data.preparation import Prepared
from packtrain.distributed.mesh import MeshShape, Ranks
from packtrain.errors import UsageError, first_line
from packtrain.launch.devices import uses_gpu
from packtrain.launch.failures import rank_name
from packtrain.launch.restarts import attempt, store_of_this_attempt
from packtrain.rank_info import RankInfo, rank_info
from packtrain.version import __version__
from packtrain.wording import counted

Settings = TypeVar("Settings", bound=TrainingOptions)

# The data may lie elsewhere on each node. It is compared by its tokens instead.
_FREE_ON_EACH_NODE = {"data", "eval_data", "cache_dir", "dataset_num_proc", "nproc", *CODE_OPTIONS}
INTERFACE = "GLOO_SOCKET_IFNAME"

_LOOPBACK = "127.0.0.1"


def mesh_for(options: TrainingOptions, size: int, node_size: int) -> MeshShape:
    """With `--sharding auto` it is that of replicas, until the planner has chosen among `layouts_for`."""
    tensor, stages = options.tensor_parallel, options.pipeline_parallel
    if size % (tensor * stages):
        raise UsageError(
            f"--tensor-parallel {tensor} and --pipeline-parallel {stages} need a multiple of {tensor * stages} "
            f"processes, and the job has {size}. Change them, or --nproc."
        )
    data_parallel = size // (tensor * stages)
    sharding = "replicated" if options.sharding == "auto" else options.sharding
    if sharding == "zero2":
        return MeshShape(stages=stages, tensor=tensor, zero2=data_parallel)
    within_node = min(max(node_size // tensor, 1), data_parallel)
    shards = {"full": data_parallel, "replicated": 1, "hybrid": options.shard_size or within_node}[sharding]
    if data_parallel % shards:
        raise UsageError(
            f"{counted(data_parallel, 'data-parallel process', 'data-parallel processes')} cannot form groups of "
            f"{shards}. Change --shard-size."
        )
    return MeshShape(data_parallel // shards, stages, shards, tensor)


def layouts_for(options: TrainingOptions, size: int, node_size: int) -> dict[str, MeshShape]:
    """The meshes that the planner chooses among, by their `--sharding`, from the one that communicates least often."""
    mesh = mesh_for(options, size, node_size)
    if options.sharding != "auto" or mesh.data == 1:
        return {options.sharding: mesh}
    shares = options.share_weights is not None
    is_possible = {"replicated": True, "zero2": mesh.keeps_model_whole and not shares, "full": not shares}
    names = filter(is_possible.get, is_possible)
    return {name: mesh_for(options.model_copy(update={"sharding": name}), size, node_size) for name in names}


def check_gpu_count(processes: int, asked_by: str) -> None:
    if uses_gpu() and processes > (gpus := torch.cuda.device_count()):
        raise UsageError(
            f"{asked_by} needs a GPU for each process, and this machine shows {gpus}. Lower it, or check "
            "CUDA_VISIBLE_DEVICES."
        )


@contextmanager
def joined(options: TrainingOptions) -> Iterator[Ranks]:
    """Sets this process's GPU, starts the process group, and yields the ranks in their mesh."""
    here = rank_info()
    if here.size == 1:
        mesh_for(options, 1, 1)
        yield Ranks()
        return
    check_gpu_count(here.node_size, f"torchrun's --nproc-per-node {here.node_size}")
    device = torch.device("cuda", here.local_rank) if uses_gpu() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    timeout = timedelta(seconds=options.ddp_timeout)
    with _process_group(device, timeout), _only_first_logs():
        # Ranks that disagree on the mesh would deadlock while building it, so they first compare their options.
        ranks = Ranks(device=device)
        ranks.rank, ranks.size, ranks.timeout = here.rank, here.size, timeout
        nodes = {"--nproc-per-node": here.node_size} if options.sharding == "hybrid" and not options.shard_size else {}
        with explaining_failures():
            require_same(ranks, {"packtrain's version": __version__, **_shared_settings(options), **nodes})
        ranks.arrange(mesh_for(options, here.size, here.node_size))
        yield ranks
        ranks.gather(None)  # a rank that left now would fail those that still wait for its last message


def agreed_settings(ranks: Ranks, settings: Settings, prepared: Sequence[Prepared]) -> Settings:
    """Checks that all ranks have the same resolved settings and tokens. `nproc` becomes this node's count of ranks."""
    sources = {
        f"source {number} of the data": "{rows_kept} rows, {tokens} tokens, fingerprint {fingerprint:.12}".format_map(
            each.summary
        )
        for number, each in enumerate(prepared, 1)
    }
    require_same(ranks, _shared_settings(settings) | sources)
    return settings.model_copy(update={"nproc": rank_info().node_size})


def _shared_settings(options: TrainingOptions) -> dict[str, object]:
    return {flag(key): value for key, value in options if key not in _FREE_ON_EACH_NODE}


def require_same(ranks: Ranks, facts: Mapping[str, object]) -> None:
    """Refuses ranks that would not train the same run. A key names its fact to the user."""
    (_, expected), *others = ranks.gather((rank_name(), dict(facts)))
    for name, found in others:
        for key in expected | found:
            if found.get(key) != expected.get(key):
                theirs, ours = (public_name(str(each.get(key))) for each in (found, expected))
                raise UsageError(
                    f"{name} differs from rank 0 in {key}: {theirs:.200}, not {ours:.200}. Give every node the same "
                    "command and the same files."
                )


@contextmanager
def _process_group(device: torch.device, timeout: timedelta) -> Iterator[None]:
    """Starts the process group once for the process, since a second would find the first's addresses in the store."""
    if not distributed.is_initialized():
        here = rank_info()
        if here.node_size < here.size:
            choose_interface(here, store_of_this_attempt())
        rendezvous = {"store": store_of_this_attempt(), "rank": here.rank, "world_size": here.size} if attempt() else {}
        with explaining_failures():
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout, **rendezvous)
    atexit.unregister(_leave)
    yield
    atexit.register(_leave)  # not after a failure, when it would wait for the others


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


@contextmanager
def _only_first_logs() -> Iterator[None]:
    logger = logging.getLogger("packtrain")
    level = logger.level
    logger.setLevel(level if rank_info().rank == 0 else logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def choose_interface(here: RankInfo, store: Any) -> None:
    """Sets `INTERFACE` to the one that leads to the other nodes, if gloo's own choice would be loopback.

    gloo carries all that the ranks exchange on the host. It listens on the address of the machine's own name, which
    Debian, Ubuntu and many containers map to loopback. All ranks call this, since the first node may have to learn
    from the others where they are.
    """
    own = _address_towards(os.environ["MASTER_ADDR"])
    store.set(f"address/{here.rank}", own)
    if INTERFACE in os.environ or not _is_loopback(_resolved(socket.gethostname())):
        return
    if _is_loopback(own):
        others = (store.get(f"address/{rank}").decode() for rank in range(here.size))
        own = _address_towards(next((each for each in others if not _is_loopback(each)), _LOOPBACK))
    if name := _interface_with(own):
        os.environ[INTERFACE] = name


@contextmanager
def explaining_failures() -> Iterator[None]:
    """Turns gloo's failure to connect the ranks into advice. It goes around the first use of gloo."""
    try:
        yield
    except RuntimeError as error:
        if not any(sign in str(error) for sign in ("connectFullMesh", "Unable to find address")):
            raise
        names = ", ".join(name for _, name in socket.if_nameindex())
        raise UsageError(
            f"The ranks cannot reach one another: {first_line(error)}. Set {INTERFACE} and NCCL_SOCKET_IFNAME on each "
            f"node to the interface that the nodes share; this one has {names}."
        ) from None


def _resolved(host: str) -> str:
    with suppress(OSError):
        return socket.gethostbyname(host)
    return _LOOPBACK  # as gloo assumes


def _is_loopback(address: str) -> bool:
    return ip_address(address).is_loopback


def _address_towards(host: str) -> str:
    """This machine's address on the route to `host`. Connecting a UDP socket sends nothing."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return str(probe.getsockname()[0])
    return _LOOPBACK


def _interface_with(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(each.address == address for each in addresses)), None)
