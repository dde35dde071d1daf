"""What a job makes of its machine's GPU and network."""

import os
import socket

import pytest
import torch
from torch import distributed

from packtrain import Engine, UsageError
from packtrain.launch import devices, joining
from packtrain.rank_info import RankInfo

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver"


def without_a_usable_gpu(monkeypatch, reason):
    def init():
        raise RuntimeError(reason)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_too_old_a_driver_is_refused_with_a_remedy_that_works(monkeypatch, model_folder):
    without_a_usable_gpu(monkeypatch, TOO_OLD)
    with pytest.raises(UsageError, match=r"built for CUDA 13\.0.*too old.*CUDA_VISIBLE_DEVICES"):
        Engine(model_folder)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert Engine(model_folder).device.type == "cpu"


@pytest.mark.parametrize("reason", ["Found no NVIDIA driver on your system.", "No CUDA GPUs are available"])
def test_a_cuda_build_runs_on_a_machine_with_no_gpu(monkeypatch, reason):
    without_a_usable_gpu(monkeypatch, reason)
    assert not devices.uses_gpu()


def test_a_cpu_build_beside_a_gpu_says_so(monkeypatch, tmp_path, caplog):
    without_a_usable_gpu(monkeypatch, "")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(devices, "DRIVER", tmp_path)
    assert not devices.uses_gpu()
    assert "Install a CUDA build" in caplog.text


@pytest.mark.parametrize(
    ("rank", "own_name", "given", "expected"),
    [
        (0, "127.0.1.1", None, "fast"),  # the first node's name is loopback to itself, so it asks the second
        (1, "127.0.1.1", None, "fast"),
        (1, "192.0.2.2", None, None),
        (1, "127.0.1.1", "mine", "mine"),
    ],
)
def test_gloo_gets_the_interface_that_leads_to_the_other_node(monkeypatch, rank, own_name, given, expected):
    """The routes are made up, and nothing is sent."""
    routes = {"first": "127.0.0.1", "192.0.2.2": "192.0.2.1"} if rank == 0 else {"first": "192.0.2.2"}
    monkeypatch.setattr(joining, "_address_towards", routes.__getitem__)
    monkeypatch.setattr(joining, "_interface_with", {"127.0.0.1": "lo", f"192.0.2.{rank + 1}": "fast"}.get)
    monkeypatch.setattr(socket, "gethostbyname", lambda _: own_name)
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "first"} | ({joining.INTERFACE: given} if given else {}))
    store = distributed.HashStore()
    store.set("address/1", "192.0.2.2")
    joining.choose_interface(RankInfo(rank, 2), store)
    assert os.environ.get(joining.INTERFACE) == expected


def test_nodes_on_one_machine_stay_on_loopback(monkeypatch):
    monkeypatch.setattr(socket, "gethostbyname", lambda _: "127.0.1.1")
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "127.0.0.1"})
    joining.choose_interface(RankInfo(), distributed.HashStore())
    assert os.environ[joining.INTERFACE] == "lo"


def test_an_interface_that_gloo_cannot_use_is_named(monkeypatch):
    monkeypatch.setenv(joining.INTERFACE, "missing0")
    with pytest.raises(UsageError, match=r"Set GLOO_SOCKET_IFNAME.*has .*lo"), joining.explaining_failures():
        distributed.ProcessGroupGloo(distributed.HashStore(), 0, 1)
