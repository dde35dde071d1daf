"""Asks the code that chooses the kernels what it would choose here, and what keeps it from a faster one."""

import logging
from collections.abc import Callable
from functools import partial

import torch

from packtrain.batch import Layout, Segment
from packtrain.engine.device import compute_dtype, default_device, dtype_name
from packtrain.ops import attention, backend
from packtrain.ops.attention import cudnn
from packtrain.ops.attention.contract import AttentionParams, Sizes
from packtrain.ops.delta import kernels_are_right
from packtrain.ops.delta.contract import DeltaSizes
from packtrain.tools.doctor.examination import Findings, attempt

_TITLES = {"cudnn": "cuDNN", "tree": "Triton", "flash": "flash attention", "reference": "torch"}
_ATTENTION = {  # a sequence's tokens, and the softcap
    "attention, 512 tokens": (512, None),
    "attention, 8,192 tokens": (8192, None),
    "attention with a softcap": (512, 50.0),
}
_DELTA_SIZES = DeltaSizes(16, 32, 128, 128)  # Qwen3.5-4B's


def examine() -> Findings:
    device = default_device()
    dtype = compute_dtype("auto", device)
    cases: dict[str, Callable[[], Findings]] = {
        "layers, head and optimizer": partial(_triton, device, dtype),
        **{title: partial(_attention, Sizes(32, 8, 128, dtype, device), *case) for title, case in _ATTENTION.items()},
        "delta rule": partial(_delta_rule, device, dtype),
        "launches": partial(_launches, device, dtype),
        "--fp8": lambda: _choice("FP8") if backend.has_fp8(device) else _choice("refused", "needs Ada or Hopper"),
    }
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # the choosing code would log the same reasons
    try:
        choices = {title: attempt(case) for title, case in cases.items()}
    finally:
        logging.disable(disabled)
    return {"device": str(device), "dtype": dtype_name(dtype), "choices": choices}


def _choice(uses: str, *obstacles: str) -> Findings:
    return {"uses": uses, "why_not_faster": list(obstacles)}


def _why_no_triton(device: torch.device, dtype: torch.dtype) -> str | None:
    return backend.why_no_fast_path(device, dtype) or backend.why_triton_cannot_build()


def _triton(device: torch.device, dtype: torch.dtype) -> Findings:
    if backend.uses_triton(torch.empty(0, device=device, dtype=dtype)):
        return _choice("Triton")
    return _choice("torch", f"Triton {_why_no_triton(device, dtype)}")


def _attention(sizes: Sizes, tokens: int, softcap: float | None) -> Findings:
    layout = Layout((Segment(-1, 0, tokens),))
    params = AttentionParams(1.0, softcap=softcap)
    ranking = attention.ranking(layout, sizes, params)
    chosen = attention.choose(layout, sizes, params)

    def obstacle(name: str) -> str | None:
        return cudnn.why_not(layout, sizes) if name == "cudnn" else _why_no_triton(sizes.device, sizes.dtype)

    faster = ranking[: ranking.index(chosen)]
    return _choice(_TITLES[chosen], *(f"{_TITLES[name]} {obstacle(name)}" for name in faster))


def _delta_rule(device: torch.device, dtype: torch.dtype) -> Findings:
    """Training makes the same test of the kernels' results before it uses them."""
    choice = _triton(device, dtype)
    if choice["uses"] == "Triton" and not kernels_are_right(_DELTA_SIZES, dtype, device):
        return _choice("torch", "Triton compiles its kernels wrongly for this GPU: try another version of torch")
    return choice


def _launches(device: torch.device, dtype: torch.dtype) -> Findings:
    reason = backend.why_no_fast_path(device, dtype)
    return _choice("Python", f"a CUDA graph {reason}") if reason else _choice("CUDA graphs")
