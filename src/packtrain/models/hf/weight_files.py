"""A model's safetensors files. Those in MXFP4 or block-scaled FP8 appear as the files of a plain bf16 model.

Nothing is dequantised until it is read, and then a few rows at a time. The files decide which tensors are quantised,
so `modules_to_not_convert` need not be read.
"""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packtrain.errors import UsageError
from packtrain.models.quantisation import fp8_block, stored_format
from packtrain.ops import mxfp4
from packtrain.storage.tensor_files import Chunked, TensorFiles

_FP8_SCALES, _MXFP4_VALUES, _MXFP4_SCALES = "_scale_inv", "_blocks", "_scales"  # what follows the weight's key


class Mxfp4Bytes(NamedTuple):
    values: Chunked  # [experts, outputs, inputs / 32, 16]
    scales: Chunked  # [experts, outputs, inputs / 32]


class WeightFiles(TensorFiles):
    """A dequantised tensor's `chunked` rows come in fp32, so that a reader rounds them only once."""

    def __init__(self, folder: Path, config: Any) -> None:
        self.folder, self._stored = folder, TensorFiles(folder, "model")
        self.places = dict(self._stored.places)
        self.dequantised: dict[str, Chunked] = {}
        self.in_mxfp4: dict[str, Mxfp4Bytes] = {}  # the same tensors as they are stored
        self.added: set[str] = set()  # the keys that `add` gave
        if stored_format(config) == "fp8":
            self._find_fp8(fp8_block(config))
        elif stored_format(config) == "mxfp4":
            self._find_mxfp4()

    def chunked(self, name: str) -> Chunked:
        key = self.places[name].name
        return self.dequantised.get(key) or self._stored.chunked(key)

    def add(self, key: str, values: Tensor) -> None:
        """Shows fp32 `values` as if the files held them, in the dtype of their other weights."""
        floats = (each for each in self.places.values() if each.dtype.is_floating_point)
        like = max(floats, key=lambda each: math.prod(each.shape))
        self.added.add(key)
        self.places[key] = like._replace(name=key, shape=tuple(values.shape))
        self.dequantised[key] = Chunked.of(values)._replace(dtype=like.dtype)

    def fingerprint(self) -> str:
        return self._stored.fingerprint()

    def __getitem__(self, name: str) -> Tensor:
        key = self.places[name].name
        return self.dequantised[key].whole() if key in self.dequantised else self._stored[key]

    def _find_fp8(self, block: tuple[int, int]) -> None:
        for key in self._ending_in(_FP8_SCALES):
            values, scales = self._pair(key, key + _FP8_SCALES)
            if not _is_fp8(values.dtype) or len(values.shape) not in (2, 3):
                raise self._damaged(f"{key} has scales, but is {_described(values)} and not a matrix in FP8")
            counts = (-(-size // step) for size, step in zip(values.shape[-2:], block, strict=True))
            shape = [*values.shape[:-2], *counts]
            is_exponent = scales.dtype in (torch.uint8, torch.float8_e8m0fnu)
            is_float = scales.dtype.is_floating_point and not _is_fp8(scales.dtype)
            if list(scales.shape) != shape or not (is_float or is_exponent):
                raise self._damaged(
                    f"{key}{_FP8_SCALES} is {_described(scales)}, and the weight_block_size {list(block)} in "
                    f"config.json calls for floats {shape}"
                )
            rows = partial(_fp8_rows, values, scales, block)
            self._replace(key, key + _FP8_SCALES, key, Chunked(values.shape, torch.bfloat16, rows))
        if bare := next((key for key, place in self.places.items() if _is_fp8(place.dtype)), None):
            raise self._damaged(f"{bare} is in FP8, and {bare}{_FP8_SCALES} is missing")

    def _find_mxfp4(self) -> None:
        for key in dict.fromkeys([*self._ending_in(_MXFP4_VALUES), *self._ending_in(_MXFP4_SCALES)]):
            values, scales = self._pair(key + _MXFP4_VALUES, key + _MXFP4_SCALES)
            fits = len(scales.shape) == 3 and values.shape == (*scales.shape, mxfp4.BLOCK // 2)
            if not (fits and values.dtype == scales.dtype == torch.uint8):
                raise self._damaged(
                    f"{key} has blocks of {_described(values)} and scales of {_described(scales)}, not bytes "
                    f"[experts, outputs, blocks, {mxfp4.BLOCK // 2}] and [experts, outputs, blocks]"
                )
            if key in self.places:
                raise self._damaged(f"{key} is there both in MXFP4 and as it is")
            experts, outputs, blocks = scales.shape
            stored = self.in_mxfp4[key] = Mxfp4Bytes(values, scales)
            plain = Chunked((experts, blocks * mxfp4.BLOCK, outputs), torch.bfloat16, partial(_mxfp4_rows, stored))
            self._replace(key + _MXFP4_VALUES, key + _MXFP4_SCALES, key, plain)

    def _ending_in(self, suffix: str) -> Iterator[str]:
        return (key.removesuffix(suffix) for key in self._stored if key.endswith(suffix))

    def _pair(self, values: str, scales: str) -> tuple[Chunked, Chunked]:
        for key, other in ((values, scales), (scales, values)):
            if key not in self._stored:
                raise self._damaged(f"{other} is there, and {key} is missing")
        return self._stored.chunked(values), self._stored.chunked(scales)

    def _replace(self, values: str, scales: str, key: str, plain: Chunked) -> None:
        del self.places[scales]
        self.places[key] = self.places.pop(values)._replace(name=key, shape=plain.shape, dtype=plain.dtype)
        self.dequantised[key] = plain

    def _damaged(self, problem: str) -> UsageError:
        return UsageError(f"{self.folder}: {problem}. Restore config.json and the weights from a copy.")


def _is_fp8(dtype: torch.dtype) -> bool:
    return dtype in (torch.float8_e4m3fn, torch.float8_e5m2)


def _described(tensor: Chunked) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"


def _fp8_rows(values: Chunked, scales: Chunked, block: tuple[int, int], span: slice) -> Tensor:
    """Rows of a matrix, or experts of a stack. The last blocks may be partial."""
    is_stack, (height, width) = len(values.shape) == 3, values.shape[-2:]
    factors = scales.rows(span if is_stack else slice(None))
    if factors.dtype == torch.uint8:
        factors = factors.view(torch.float8_e8m0fnu)
    rows = torch.arange(height)[slice(None) if is_stack else span]
    factors = factors.float().index_select(-2, rows // block[0])
    result = values.rows(span).float()
    whole = width // block[1]
    result[..., : whole * block[1]].unflatten(-1, (whole, block[1])).mul_(factors[..., :whole, None])
    result[..., whole * block[1] :].mul_(factors[..., -1:])
    return result


def _mxfp4_rows(stored: Mxfp4Bytes, span: slice) -> Tensor:
    """gpt-oss holds plain experts as [experts, inputs, outputs]."""
    return mxfp4.decoded(stored.values.rows(span), stored.scales.rows(span)).mT
