import re
from pathlib import Path

import pytest

from packtrain import ops
from packtrain.tools.bench.profile import KINDS, MEASURED, breakdown

MAIN, AUTOGRAD = 1, 2
FLASH = "void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<128, 128, 64, 4, cutlass::bfloat16_t> >"


def event(category, name, start, length, thread=MAIN, **args):
    """Times are in milliseconds."""
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "ts": 1000 * start,
        "dur": 1000 * length,
        "tid": thread,
        "args": args,
    }


def span(name, start, stop, thread=MAIN):
    return event("user_annotation", name, start, stop - start, thread)


def launch(at, *kernels, thread=MAIN, by="cuda_runtime", category="kernel"):
    """A call on the host, and each of its kernels as (name, start, length)."""
    yield event(by, "launch", at, 0.01, thread, correlation=at)
    yield from (event(category, *kernel, thread=7, correlation=at) for kernel in kernels)


def on_gpu(*events, steps=1):
    noise = [{"ph": "M", "name": "process_name"}, event("gpu_user_annotation", "head", 100, 100)]
    return breakdown([*noise, span(MEASURED, 100, 200), *events], steps, on_gpu=True)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", "products"),
        ("void cublasLt::splitKreduce_kernel<32, 16, int, float>", "products"),
        ("_grouped_matmul", "grouped matmuls"),
        ("_grouped_weight_grad", "grouped matmuls"),
        ("_expert_gate_backward", "other kernels"),
        ("_low_rank_down", "products"),
        ("_matmul_through_gate", "products"),
        (FLASH, "attention"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_bprop_wgmma_f16", "attention"),
        ("_attend_backward", "attention"),
        ("_gated_product", "other kernels"),
    ],
)
def test_a_blocks_kernel_is_known_by_its_name(name, kind):
    report = on_gpu(span("forward", 100, 110), *launch(101, (name, 102, 5)))
    assert report["top"] == [{"name": name, "kind": kind, "milliseconds": 5, "calls": 1}]


@pytest.mark.parametrize(
    ("module", "kind"),
    [
        ("attention", "attention"),
        ("delta", "delta rule"),
        ("delta_backward", "delta rule"),
        ("delta_conv", "convolution"),
        ("conv", "convolution"),
    ],
)
def test_every_kernel_that_a_module_launches_has_its_kind(module, kind):
    source = Path(ops.__file__).with_name("triton").joinpath(f"{module}.py").read_text()
    kernels = re.findall(r"@triton.jit.*\ndef (_\w+)", source)
    launched = [name for name in kernels if not re.search(rf"(?<!def )\b{name}\(", source)]  # the others are helpers
    report = on_gpu(*launch(101, *((name, 102, 5) for name in launched)))
    assert {each["kind"] for each in report["top"]} == {kind}


def test_the_innermost_phase_at_the_launch_decides_and_not_when_the_kernel_ran():
    report = on_gpu(
        span("backward", 100, 110),
        span("head", 101, 103, AUTOGRAD),
        span("optimizer", 110, 190),
        span("batch", 110.5, 112, thread=3),
        *launch(102, ("nvjet", 120, 8), thread=AUTOGRAD, by="cuda_driver"),
        *launch(104, ("nvjet", 130, 4), thread=AUTOGRAD),
        *launch(111, ("_adamw", 140, 2)),
    )
    assert report["kinds"] == dict.fromkeys(KINDS, 0) | {"products": 4, "head": 8, "optimizer": 2, "idle": 86}


def test_a_replay_is_one_launch_and_overlapping_kernels_leave_the_right_idle_time():
    report = on_gpu(
        *launch(50, ("of the warm-up", 60, 30)),
        *launch(101, ("nvjet", 110, 30), (FLASH, 115, 10), ("nvjet", 130, 20)),
        *launch(102, ("Memcpy HtoD", 160, 4), category="gpu_memcpy"),
        event("kernel", "whose launch was not recorded", 170, 6, correlation=0),
        steps=2,
    )
    assert (report["kernels"], report["launches"], report["profiled_milliseconds"]) == (2, 1, 50)
    assert report["kinds"] == dict.fromkeys(KINDS, 0) | {"products": 25, "attention": 5, "other kernels": 5, "idle": 25}
    assert report["top"][0] == {"name": "nvjet", "kind": "products", "milliseconds": 25, "calls": 1}


def test_on_the_cpu_a_nested_operator_counts_once():
    operators = [("MmBackward0", 0, 9), ("aten::matmul", 1, 4), ("aten::mm", 1, 3), ("aten::mul", 6, 2)]
    report = breakdown([span(MEASURED, 0, 10), *(event("cpu_op", *each) for each in operators)], 1, on_gpu=False)
    assert [report["kinds"][kind] for kind in ("products", "other kernels", "idle")] == [4, 2, 4]
