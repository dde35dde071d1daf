"""GPUs are played by stand-ins for torch's functions."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from packtrain.cli.doctor import section
from packtrain.ops import backend
from packtrain.ops.attention import cudnn
from packtrain.planner.processes import Process
from packtrain.tools.doctor import caches, gpus, kernels
from packtrain.tools.doctor.examination import has_error


def forget_gpus():
    for each in (backend.gpu_properties, backend.has_fast_path, backend._triton_can_build, cudnn._opened):
        each.cache_clear()


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """An H100 with Triton and gcc, and without cuDNN or nvidia-smi."""
    properties = SimpleNamespace(
        name="H100", major=9, minor=0, total_memory=80 << 30, multi_processor_count=1, uuid="a"
    )
    answers = {"is_available": True, "device_count": 1, "current_device": 0, "get_device_properties": properties}
    for name, answer in (answers | {"mem_get_info": (3 << 30, 80 << 30)}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (properties.major, properties.minor))
    monkeypatch.setattr(torch, "empty", lambda _, **like: SimpleNamespace(**like))
    monkeypatch.setattr(cudnn, "find_spec", lambda _: None)
    monkeypatch.setattr(gpus, "processes_on", lambda _: [Process(7, "ann", "python", 2 << 30), Process(8, *[None] * 3)])
    monkeypatch.setattr(kernels, "kernels_are_right", lambda *_: True)
    (tmp_path / "gcc").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    forget_gpus()
    yield properties
    forget_gpus()


def rows(name, findings):
    return [" ".join(line.split()) for line in section(name, findings).splitlines()[1:]]


def used():
    return [each["uses"] for each in kernels.examine()["choices"].values()]


@pytest.mark.parametrize(
    ("major", "expected"),
    [
        (9, ["Triton", "Triton", "Triton", "Triton", "Triton", "CUDA graphs", "FP8"]),
        (8, ["Triton", "flash attention", "flash attention", "Triton", "Triton", "CUDA graphs", "refused"]),
        (7, ["torch", "torch", "torch", "torch", "torch", "Python", "refused"]),
    ],
)
def test_the_kernels_follow_the_gpu(gpu, major, expected):
    gpu.major = major
    assert used() == expected


def test_each_faster_kernel_comes_with_its_remedy(gpu, tmp_path, caplog):
    (tmp_path / "gcc").unlink()
    assert rows("kernels", kernels.examine())[2] == (
        "attention, 8,192 tokens flash attention; cuDNN needs pip install 'packtrain[cudnn]'; "
        "Triton needs a C compiler: install gcc, or set CC"
    )
    assert not caplog.messages


def test_a_miscompiled_delta_rule_is_reported(gpu, monkeypatch):
    monkeypatch.setattr(kernels, "kernels_are_right", lambda *_: False)
    assert rows("kernels", kernels.examine())[4].startswith("delta rule torch; Triton compiles its kernels wrongly")


def test_cudnn_takes_only_long_rows_and_only_if_it_starts(gpu, monkeypatch):
    monkeypatch.setattr(cudnn, "find_spec", lambda _: True)
    monkeypatch.setattr(torch.cuda, "device", lambda _: torch.no_grad())
    monkeypatch.setitem(sys.modules, "cudnn", SimpleNamespace(create_handle=lambda: 1))
    assert used()[1:4] == ["Triton", "cuDNN", "Triton"]
    forget_gpus()
    monkeypatch.setitem(sys.modules, "cudnn", None)
    assert "Triton; cuDNN cannot start: import of cudnn halted" in rows("kernels", kernels.examine())[2]


def test_a_gpu_is_shown_with_its_processes(gpu):
    assert rows("cards", gpus.examine())[-3:] == [
        "cuda:0 H100 (9.0), 80.00 GiB, 3.00 GiB free",
        "pid 7 2.00 GiB, ann, python",
        "pid 8 memory unknown, owner unknown",
    ]


def test_free_memory_comes_from_the_driver_by_uuid_without_touching_the_gpu(gpu, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '580.1, GPU-b, [N/A]'; echo '580.1, GPU-a, 5'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setattr(torch.cuda, "mem_get_info", pytest.fail)
    found = gpus.examine()
    assert (found["driver"], found["devices"][0]["free_bytes"]) == ("580.1", 5 << 20)


def test_a_full_gpu_still_shows_who_filled_it_and_a_lost_one_hides_no_other(gpu, monkeypatch):
    def full(_):
        raise RuntimeError("CUDA error: out of memory\nadvice")

    monkeypatch.setattr(torch.cuda, "mem_get_info", full)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu if device.index else 1 / 0)
    assert has_error(found := gpus.examine())
    assert rows("cards", found)[-4:-1] == [
        "cuda:0 broken: ZeroDivisionError: division by zero",
        "cuda:1 H100 (9.0), 80.00 GiB, broken: RuntimeError: CUDA error: out of memory",
        "pid 7 2.00 GiB, ann, python",
    ]


def test_names_and_paths_stay_text(gpu, monkeypatch):
    monkeypatch.setattr(gpus, "processes_on", lambda _: [Process(7, "ann", "\x1b[2J\npid 1", 0)])
    monkeypatch.setenv("PACKTRAIN_CACHE", "/a\x1b]0;\udcff")
    assert rows("cards", gpus.examine())[-1] == r"pid 7 0 MiB, ann, \x1b[2J\npid 1"
    assert rows("caches", caches.examine())[0].startswith(r"packtrain /a\x1b]0;\udcff: not made yet")


def test_a_cache_counts_each_file_once_and_gives_up_in_time(tmp_path, monkeypatch):
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs/weights").write_bytes(bytes(1000))
    (tmp_path / "snapshot").symlink_to("blobs/weights")
    (tmp_path / "loop").symlink_to(".")
    monkeypatch.setenv("PACKTRAIN_CACHE", str(tmp_path))
    assert caches.examine()["packtrain"].items() >= {"bytes": 1000, "counted_all": True, "exists": True}.items()
    monkeypatch.setattr(caches, "_COUNTING_SECONDS", -1)
    assert "at least 0 MiB" in rows("caches", caches.examine())[0]


def test_no_cache_folder_is_made_even_by_a_compiler(doctor, tmp_path, monkeypatch):
    from triton.runtime.cache import get_cache_manager

    monkeypatch.setenv("PACKTRAIN_CACHE", str(tmp_path / "tokens"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setattr("packtrain.tools.doctor.self_test.examine", lambda: {"in": get_cache_manager("ab").cache_dir})
    before = dict(os.environ)
    status, report = doctor("--json")
    assert (status, report["caches"]["triton"]["path"]) == (0, str(tmp_path / "triton"))
    assert not [*tmp_path.iterdir()]
    assert os.environ == before


def test_a_torch_that_cannot_be_imported_is_reported_with_the_rest(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9 is missing')")
    command = [sys.executable, "-m", "packtrain", "doctor", "--json"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    report = json.loads(result.stdout)
    assert result.returncode == 1
    assert report["cards"] == report["self_test"] == {"error": "OSError: libcudnn.so.9 is missing"}
    assert report["versions"]["torch"]
    assert report["caches"]["huggingface"]["free_bytes"]
    assert "Traceback" not in result.stderr
