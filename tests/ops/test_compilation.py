import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.real import ROOT

pytestmark = pytest.mark.slow


def lines_from(script, *arguments):
    command = [sys.executable, "-m", f"tests.support.{script}", *arguments]
    # The scripts pose as a GPU. On a real one, an engine would compile ahead and skip the launches that they count.
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_changing_batches_compile_nothing_after_the_first_step():
    full, lora, gemma, qwen, mixture = lines_from("compile_steps")
    assert "_attend" in full[0]
    assert "_low_rank_partials" in lora[0]
    assert "_norm_and_rotate" in gemma[0]
    assert "_scan_states" in qwen[0]
    assert "_grouped_weight_grad" in mixture[0]
    assert full[1:] == lora[1:] == gemma[1:] == qwen[1:] == mixture[1:] == [[]] * 8


@pytest.mark.parametrize(
    ("capability", "shared_kib", "instruction"),
    [(80, 99, "mma"), (90, 227, "wgmma"), (100, 227, "tcgen05"), (120, 99, "mma")],
)
def test_every_kernel_compiles_and_fits_shared_memory(capability, shared_kib, instruction):
    """99 KiB is all that a consumer GPU gives a block, and Triton does not check it when it compiles."""
    kernels = lines_from("compile_kernels", str(capability))
    source = "".join(path.read_text() for path in (ROOT / "src/packtrain/ops/triton").glob("*.py"))
    launched = set(re.findall(r"\ndef (_\w+)\((?=[\s\S]*?(?:\b\1\[|\(\s*\1,))", source))
    hoppers_own = {
        "_matmul",
        "_matmul_through_gate",
        "_gated_backward_to_fp8",
        "_transpose",
        "_low_rank_partials",
        "_low_rank_sums",
    } | ({"_quantise"} if capability == 80 else set())  # Ampere has no FP8
    assert {kernel["name"] for kernel in kernels} == (launched if capability == 90 else launched - hoppers_own)
    assert max(kernel["shared"] for kernel in kernels) <= shared_kib * 1024
    assert all(kernel[instruction] for kernel in kernels if kernel["name"] == "_exponentiate")
