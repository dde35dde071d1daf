"""The `export` command: writes a run, a checkpoint or a merged adapter as a plain model folder."""

from pathlib import Path

import torch
from torch import Tensor

from packtrain.config.commands import ExportOptions
from packtrain.config.engine import EngineOptions
from packtrain.data.readers.locations import is_full_disk
from packtrain.engine.device import dtype_name
from packtrain.engine.model_choice import open_model
from packtrain.engine.origin import card_settings, check_base, settings_beside
from packtrain.errors import TrainingError, UsageError, first_line
from packtrain.models.hf.config import SavedWeights
from packtrain.models.hf.model_card import write_card
from packtrain.models.peft.merging import merged
from packtrain.models.quantisation import stored_format
from packtrain.storage.tensor_files import Chunked, write_tensors
from packtrain.storage.writing import is_vacant, new_folder


def export(options: ExportOptions) -> None:
    target = Path(options.output_dir)
    if target.parts[:1] and target.parts[0].endswith(":"):
        raise UsageError(f"{target} looks like a URL. Give --output-dir a local folder.")
    if not is_vacant(target):
        raise UsageError(f"{target} exists, and is not an empty folder. Choose another --output-dir.")
    source = open_model(options.run, EngineOptions(trust_remote_code=options.trust_remote_code))
    origin = Path(source.name)
    settings = settings_beside(origin)
    source.check_format()
    if stored_format(source.config) == "bitsandbytes":
        raise UsageError(
            f"{source.base} is quantised, and cannot be merged into or cast. Give the unquantised model instead: for "
            "an adapter, as base_model_name_or_path in its adapter_config.json, with --accept-changed-base."
        )
    files = source.weight_files()
    check_base(source, options)
    if source.adapter is None:
        tensors, config = {name: files.chunked(name) for name in files}, source.config
    else:
        tensors, config = merged(source, files)
    if not (floats := [tensor for tensor in tensors.values() if tensor.dtype.is_floating_point]):
        raise UsageError(f"{source.fetch_weights()} holds no weights. Restore it from a copy.")
    stored = max(floats, key=lambda tensor: tensor.nbytes).dtype
    precision = source.adapter.record.base_precision if source.adapter else None
    dtype = _dtype(options.dtype, stored, was_fp32="float32" in (settings.get("dtype"), precision))
    # A tensor that is stored wider than the rest, such as a router's bias, is so for a reason.
    tensors = {
        name: _cast(name, each, dtype, keep=each.dtype.itemsize > stored.itemsize) for name, each in tensors.items()
    }

    facts = card_settings(settings) | {"exported_from": origin.resolve().name, "exported_dtype": dtype_name(dtype)}
    if source.adapter is not None:
        facts["merged_adapter"] = source.adapter.config.model_dump(include={"r", "lora_alpha", "use_rslora"})
    try:
        with new_folder(target.resolve()) as folder:
            write_tensors(folder, "model", tensors)
            base = source.base if source.adapter else settings.get("model", source.base)
            source.restored_from(str(base)).write_files(folder, SavedWeights(config, dtype))
            write_card(folder, str(base), facts, source.kind, is_adapter=False)
    except OSError as error:
        if is_full_disk(error):
            raise TrainingError(f"Writing {target} failed: {first_line(error)}. Free some space.") from error
        raise UsageError(f"{target} cannot be written: {first_line(error)}. Choose another --output-dir.") from error


def _dtype(name: str, stored: torch.dtype, *, was_fp32: bool) -> torch.dtype:
    """The dtype to write. Merging into a narrower one than the run's would round away part of what it learnt."""
    if name == "auto":
        return torch.float32 if was_fp32 else stored
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _cast(name: str, tensor: Chunked, dtype: torch.dtype, *, keep: bool) -> Chunked:
    def rows(span: slice) -> Tensor:
        values = tensor.rows(span)
        cast = values.to(dtype)
        if dtype == torch.float16 and (cast.isinf() & values.isfinite()).any():
            raise UsageError(f"{name} has values beyond the range of float16. Use --dtype bfloat16.")
        return cast

    return tensor if keep or not tensor.dtype.is_floating_point else Chunked(tensor.shape, dtype, rows)
