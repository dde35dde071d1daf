"""Undoes what transformers does to a model's tensors on loading: renaming them, and fusing or splitting some."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter, rename_source_key, revert_weight_conversion

from packtrain.models.fallback.outline import KeyReader, end_names
from packtrain.models.hf.file_layout import Conversion, FileLayout
from packtrain.models.hf.weight_files import WeightFiles


def file_layout(hf_model: Any, reader: KeyReader, files: WeightFiles) -> FileLayout:
    """How to save `hf_model` in the form of the `files` that it came from. Its frozen tensors are carried over."""
    state = hf_model.state_dict(keep_vars=True)
    held = {name: each for name, each in state.items() if each.requires_grad or not isinstance(each, nn.Parameter)}
    # A tied tensor goes by its first name, as in `TrainableModel.named_slices`.
    first_names = {each: name for name, each in reversed(held.items())}
    first_names[hf_model.get_input_embeddings().weight] = f"{end_names(hf_model)[0]}.weight"

    renamed, converted, carried = defaultdict(list), defaultdict(list), []
    for key, (name, pattern) in reader.read(files).items():
        if pattern is not None and name in state:
            converted[name].append(key)
        elif name in held:
            renamed[first_names[held[name]]].append(key)
        else:
            carried.append(key)
    conversions = [Conversion.renaming(name, keys) for name, keys in renamed.items()]

    others = [name for name, each in state.items() if first_names.get(each, name) == name and name not in renamed]
    for names in _groups(hf_model, others):
        keys = [key for name in names for key in converted.get(name, ())]
        if keys and not held.keys().isdisjoint(names):
            shapes = {key: files.places[key].shape for key in keys}
            conversions.append(Conversion(names, partial(_reverted, hf_model, reader, shapes)))
        else:
            carried += keys
            # transformers lets files lack some tensors. Once they are trained, they must be stored.
            conversions += [Conversion.renaming(name, [name]) for name in names if state[name].requires_grad]
    return FileLayout(conversions, files, carried)


def _groups(hf_model: Any, names: Iterable[str]) -> Iterable[list[str]]:
    """Groups the `names` by the stored tensors that they were split from."""
    used = hf_model._weight_conversions or ()
    reverse: Any = [each.reverse_transform() for each in reversed(used) if isinstance(each, WeightConverter)]
    groups = defaultdict(list)
    for name in names:
        groups[rename_source_key(name, [], reverse)[0]].append(name)
    return groups.values()


def _reverted(
    hf_model: Any, reader: KeyReader, shapes: Mapping[str, tuple[int, ...]], tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The `tensors` as the files had them, which `shapes` describes by key.

    transformers reads several spellings of a key, and writes one. Keys are the same if it reads them alike.
    """
    on_host = {name: each if each.is_meta else each.cpu() for name, each in tensors.items()}  # the GPU has no room
    results = revert_weight_conversion(hf_model, on_host)
    written, published = _by_meaning(reader, results), _by_meaning(reader, shapes)
    reverted = {}
    for meaning, spelling in written.items():
        key, tensor = published.get(meaning, spelling), results[spelling]
        # Some experts are read in either orientation, and always written in the model's.
        if tensor.ndim > 1 and tuple(tensor.shape) != shapes.get(key) == tuple(tensor.mT.shape):
            tensor = tensor.mT
        reverted[key] = tensor
    return reverted


def _by_meaning(reader: KeyReader, keys: Collection[str]) -> dict[tuple[str, str | None, int], str]:
    """Each key by the tensor that it goes into, the converter's pattern, and its place among such keys."""
    alike = defaultdict(list)
    for key, target in reader.read(keys).items():
        alike[target].append(key)
    return {(*target, place): key for target, some in alike.items() for place, key in enumerate(some)}
