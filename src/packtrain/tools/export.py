"""The `export` command: writes a run, a checkpoint or a merged adapter as a model folder or GGUF, and uploads it."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from packtrain.config.commands import ExportOptions
from packtrain.config.engine import EngineOptions
from packtrain.config.env_file import load_env_file
from packtrain.config.parsing import parse
from packtrain.data.readers.locations import is_full_disk
from packtrain.engine.device import dtype_name
from packtrain.engine.model_choice import open_model
from packtrain.engine.origin import card_settings, check_base, settings_beside
from packtrain.errors import TrainingError, UsageError, first_line
from packtrain.models.hf.config import SavedWeights
from packtrain.models.hf.mirror import entries_of, local_folder
from packtrain.models.hf.model_card import add_metrics, write_card
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.peft.merging import merged
from packtrain.models.quantisation import stored_format
from packtrain.storage.checkpoint_state import STATE, checkpoints_among
from packtrain.storage.files import files_under, read_json, write_text
from packtrain.storage.s3_settings import is_on_s3
from packtrain.storage.tensor_files import Chunked, write_tensors
from packtrain.storage.writing import is_vacant, new_folder
from packtrain.tools.gguf import GGUF, LlamaCpp
from packtrain.tools.modelfile import modelfile
from packtrain.tools.publishing import Repository, remove_local_paths
from packtrain.trainer.logging.metrics import last_metrics

_HOST_METRICS = re.compile(r"memory/.*|share_of_peak|(.*[/_])?seconds?")  # these say nothing of the model


def export(run: str | os.PathLike[str], output_dir: str | os.PathLike[str] | None = None, **options: Any) -> str:
    """Takes the options of `packtrain export`. Returns the folder, or after `push_to_hub` the repository's URL."""
    load_env_file()
    return export_with(parse(ExportOptions, {"run": run, "output_dir": output_dir} | options))


def export_with(options: ExportOptions) -> str:
    with _target(options.output_dir) as target:
        hub = Repository.check(options.push_to_hub, public=options.public) if options.push_to_hub else None
        llama_cpp = LlamaCpp.find(options) if options.format == "gguf" else None
        written = _write(target, options, llama_cpp)
        if hub is not None:
            return hub.push(target, written, is_kept=options.output_dir is not None)
    return str(options.output_dir)


@contextmanager
def _target(output_dir: str | None) -> Iterator[Path]:
    """The vacant folder to write, which is a temporary one for a model that is only uploaded."""
    if output_dir is None:
        with TemporaryDirectory(prefix="packtrain-export-") as scratch:
            yield Path(scratch, "model")
        return
    target = Path(output_dir)
    if target.parts[:1] and target.parts[0].endswith(":"):
        raise UsageError(f"{target} looks like a URL. Give --output-dir a local folder.")
    if not is_vacant(target):
        raise UsageError(f"{target} exists, and is not an empty folder. Choose another --output-dir.")
    yield target


def _write(target: Path, options: ExportOptions, llama_cpp: LlamaCpp | None) -> list[str]:
    """Writes the result, and returns the names of its files. No other file is ever uploaded."""
    source = open_model(options.run, EngineOptions(trust_remote_code=options.trust_remote_code))
    if llama_cpp is not None:
        source.require("--format gguf", "causal")
    for_ollama = modelfile(source) if llama_cpp else ""
    origin = _origin(source.name)
    settings = settings_beside(origin)
    metrics = _metrics(origin) if settings else {}
    tensors, config, dtype = _weights(source, settings, options)
    base = str(source.base if source.adapter else settings.get("model", source.base))

    facts = card_settings(settings) | {"exported_from": origin.resolve().name, "exported_dtype": dtype_name(dtype)}
    if source.adapter is not None:
        facts["merged_adapter"] = source.adapter.config.model_dump(include={"r", "lora_alpha", "use_rslora"})
    if options.quantization:
        facts["quantization"] = options.quantization
    try:
        with new_folder(target.resolve()) as folder:
            # The converter's input lies in the staging folder: on the result's disk, and cleared after a kill.
            model = folder / "scratch" / "model" if llama_cpp else folder
            model.mkdir(parents=True, exist_ok=True)
            write_tensors(model, "model", tensors)
            source.restored_from(base).write_files(model, SavedWeights(config, dtype))
            if options.push_to_hub or llama_cpp:  # the converter copies `_name_or_path` into its file
                remove_local_paths(model)
            if llama_cpp is not None:
                llama_cpp.convert(model, dtype, Path(options.push_to_hub or target.resolve()).name, folder / GGUF)
                shutil.rmtree(model.parent)
                write_text(folder / "Modelfile", for_ollama)
            library = "gguf" if llama_cpp else "transformers"
            write_card(folder, base, facts, source.kind, is_adapter=False, library=library)
            if metrics:
                add_metrics(folder, metrics)
            return [path.relative_to(folder).as_posix() for path in files_under(folder)]
    except OSError as error:
        if is_full_disk(error):
            raise TrainingError(f"Writing {target} failed: {first_line(error)}. Free some space.") from error
        raise UsageError(f"{target} cannot be written: {first_line(error)}. Choose another --output-dir.") from error


def _origin(name: str) -> Path:
    """The model's folder. A checkpoint's settings and metrics lie in the run around it, which is fetched too."""
    run, _, last = name.rpartition("/")
    if is_on_s3(run) and checkpoints_among([last]) and "run.json" in entries_of(run):
        local_folder(run)
    return Path(local_folder(name))


def _weights(
    source: Pretrained, settings: Mapping[str, Any], options: ExportOptions
) -> tuple[dict[str, Chunked], PreTrainedConfig, torch.dtype]:
    """The merged and cast tensors, which are computed only as they are written, with their config and dtype."""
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
    return tensors, config, dtype


def _metrics(model: Path) -> dict[str, Any]:
    """What a run logged at the step of its final model, or of its checkpoint."""
    if (model / STATE).exists():
        run = model.resolve().parent
        step = read_json(model / STATE).get("step")
    else:
        run = model
        step = read_json(model / "run.json").get("model_step")
    logged = last_metrics(run, step) if isinstance(step, int) else {}
    if logged.get("step") != step:
        return {}
    return {name: value for name, value in logged.items() if not _HOST_METRICS.fullmatch(name)}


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
