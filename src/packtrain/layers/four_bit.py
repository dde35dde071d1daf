"""Frozen weights in bitsandbytes' NF4 with quantised scales, as in the QLoRA paper."""

from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from packtrain.errors import UsageError
from packtrain.ops import nf4
from packtrain.ops.few_rows import FourBitPart


def require_bitsandbytes() -> None:
    if find_spec("bitsandbytes") is None:
        raise UsageError("4-bit weights need bitsandbytes. Run: pip install 'packtrain[qlora]'")


def bnb_settings(dtype: torch.dtype) -> dict[str, Any]:
    """The same format, as arguments of transformers' `BitsAndBytesConfig`."""
    settings = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": dtype}
    return {"load_in_4bit": True} | {f"bnb_4bit_{key}": value for key, value in settings.items()}


def check_hf_widths(hf_model: torch.nn.Module, name: str, skipped: Iterable[str] = ()) -> None:
    """On CPUs with AVX-512, bitsandbytes' own layers misread a row that ends inside a group of weights.

    The `skipped` modules never run.
    """
    prefixes = tuple(f"{module}." for module in skipped)
    for path, parameter in hf_model.named_parameters():
        state = None if path.startswith(prefixes) else getattr(parameter, "quant_state", None)
        if state is not None and parameter.is_cpu and state.shape[-1] % state.blocksize:
            raise UsageError(
                f"{name} cannot run in 4 bits on a CPU, since the width of {path} is not a multiple of "
                f"{state.blocksize}. Use a GPU, or the unquantised model without --load-in-4bit."
            )


class FourBitWeight:
    """Hugging Face's tensors are quantised apart, so they have the values that transformers would give them."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self.parts = [FourBitPart(nf4.quantised(part[None]), len(part)) for part in parts]
        self._inputs, self._dtype = parts[0].shape[1], parts[0].dtype

    def __call__(self) -> Tensor:
        heights = [part.outputs for part in self.parts]
        weight = self.parts[0].stack.packed.new_empty(sum(heights), self._inputs, dtype=self._dtype)
        for part, rows in zip(self.parts, weight.split(heights), strict=True):
            nf4.dequantise(part.stack, rows[None])
        return weight
