"""The trained model or adapter as a folder."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, cast

from packtrain.errors import UsageError
from packtrain.models.adapters.files import ADAPTER_STEM
from packtrain.models.decoder import Decoder
from packtrain.models.loading import Loaded
from packtrain.models.pretrained import Pretrained, save_config
from packtrain.parallel.sharding import whole
from packtrain.storage import new_files
from packtrain.tensor_files import write_tensors

if TYPE_CHECKING:
    from packtrain.models.stock.model import StockModel

_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors")


def check_target(folder: Path, loaded: Loaded) -> None:
    """A model may replace a model, and an adapter an adapter."""
    other = ("a model", "config.json") if loaded.adapter else ("an adapter", f"{ADAPTER_STEM}.safetensors")
    for content, file in (("a run", "run.json"), other):
        if (folder / file).exists():
            raise UsageError(f"{folder} holds {content}, which would be overwritten. Choose another folder.")


def save_model(folder: Path, loaded: Loaded, source: Pretrained, stop_tokens: Iterable[int], *, writes: bool) -> None:
    """Every rank calls it, and one `writes`."""
    model, adapter = loaded
    gathered = {parameter: whole(parameter) for parameter in model.parameters()}
    if not writes:
        return
    with new_files(folder, superseding=_WEIGHT_FILES) as staging:
        if adapter is not None:
            adapter.save(staging)
        elif not isinstance(model, Decoder):
            cast("StockModel", model).save(staging)
        else:
            write_tensors(staging, "model", {name: gathered[each][rows] for name, each, rows in model.named_slices()})
            save_config(staging, model.config, next(iter(gathered)).dtype)
        source.save_tokenizer(staging, stop_tokens)
