"""The real pynvml runs over a stand-in for the driver's library."""

import getpass
import os
import sys
import time
from types import SimpleNamespace

import pynvml
import pytest
import torch

from packtrain.planner import processes
from packtrain.planner.processes import Process, processes_on

GPU = torch.device("cuda", 0)
UNAVAILABLE = pynvml.NVML_VALUE_NOT_AVAILABLE_ulonglong.value


@pytest.fixture(autouse=True)
def proc(tmp_path, monkeypatch):
    """A host on which 10 uses a GPU and 20 does not, and which has no nvidia-smi."""
    for pid, name, maps in ((10, "python", "7f00-7f01 rw-s 0 00:05 1 /dev/nvidiactl"), (20, "bash", "")):
        (folder := tmp_path / str(pid)).mkdir()
        (folder / "comm").write_text(f"{name}\n")
        (folder / "maps").write_text(maps)
    (tmp_path / "self/ns").mkdir(parents=True)
    (tmp_path / "self/ns/pid").symlink_to("pid:[4026531836]")
    monkeypatch.setattr(processes, "_PROC", tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="ab-12"))
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path


@pytest.fixture
def driver(monkeypatch):
    state = SimpleNamespace(uuid=b"GPU-ab-12", users=0, Compute=[], Graphics=[])

    def call(name, *arguments):
        state.users += {"nvmlInitWithFlags": 1, "nvmlShutdown": -1}.get(name, 0)
        if name == "nvmlDeviceGetHandleByUUID" and arguments[0].value != state.uuid:
            return pynvml.NVML_ERROR_NOT_FOUND
        if "RunningProcesses" in name and (rows := state.Compute if "Compute" in name else state.Graphics):
            _, count, slots = arguments
            count._obj.value = len(rows)
            if slots is None:
                return pynvml.NVML_ERROR_INSUFFICIENT_SIZE
            for slot, row in zip(slots, rows, strict=False):
                slot.pid, slot.usedGpuMemory = row
        return pynvml.NVML_SUCCESS

    monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", lambda name: lambda *arguments: call(name, *arguments))
    return state


def install_smi(folder, script):
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "nvidia-smi").chmod(0o755)


@pytest.mark.parametrize("uuid", [b"GPU-ab-12", b"MIG-ab-12"])
def test_each_process_of_the_card_with_that_uuid_is_listed_once_largest_first(driver, uuid):
    driver.uuid, driver.Compute, driver.Graphics = uuid, [(30, UNAVAILABLE), (10, 5)], [(10, 5), (20, 9)]
    me = getpass.getuser()
    assert processes_on(GPU) == [Process(20, me, "bash", 9), Process(10, me, "python", 5), (30, None, None, None)]
    assert driver.users == 0


def test_an_idle_card_differs_from_an_unknown_one(driver):
    assert processes_on(GPU) == []
    assert processes_on(torch.device("cpu")) is None
    driver.uuid = b"GPU-another"
    assert processes_on(GPU) is None


def test_in_a_container_only_a_process_that_uses_a_card_is_named(driver, proc):
    (proc / "self/ns/pid").unlink()
    (proc / "self/ns/pid").symlink_to("pid:[4026532001]")
    driver.Compute = [(20, 9), (10, 5)]
    assert processes_on(GPU) == [(20, None, None, 9), (10, getpass.getuser(), "python", 5)]


def test_a_user_without_a_name_goes_by_number(driver, monkeypatch):
    monkeypatch.setattr(processes.pwd, "getpwuid", {}.__getitem__)
    driver.Compute = [(10, 5)]
    assert processes_on(GPU) == [(10, str(os.getuid()), "python", 5)]


def test_without_pynvml_nvidia_smi_answers(proc, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    install_smi(proc, r'[ "$1" = --id=GPU-ab-12 ] && printf "30, [N/A]\n10, 3\n"')
    assert processes_on(GPU) == [(10, getpass.getuser(), "python", 3 << 20), (30, None, None, None)]


@pytest.mark.parametrize("script", ["exit 9", "echo No devices were found", "exec /bin/sleep 30"])
def test_a_failing_or_hanging_nvidia_smi_means_unknown(proc, monkeypatch, script):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    monkeypatch.setattr(processes, "_SMI_SECONDS", 0.2)
    install_smi(proc, script)
    start = time.monotonic()
    assert processes_on(GPU) is None
    assert time.monotonic() - start < 10


def test_a_card_that_raises_means_unknown(driver, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: 1 / 0)
    assert processes_on(GPU) is None
