"""Merges an adapter into its base model's tensors, lazily and a few rows at a time."""

import copy
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from packtrain.models.fallback.outline import end_names, keys_in_files, outline_of, per_layer_tables, sites_of
from packtrain.models.families import architecture_of
from packtrain.models.hf.file_layout import is_token_table
from packtrain.models.hf.model_tensors import ModelTensors, Stack
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.peft.experts import decoder_sites
from packtrain.models.peft.files import DOWN, ROWS, UP, StoredAdapter, weight_of
from packtrain.storage.tensor_files import Chunked, TensorFiles


def merged(source: Pretrained, files: TensorFiles) -> tuple[dict[str, Chunked], PreTrainedConfig]:
    """Returns the merged tensors, under their names in the base's files, and the config that describes them."""
    adapter, config = source.adapter, copy.deepcopy(source.config)
    assert adapter is not None
    outline = outline_of(config, runs_own_code=source.runs_own_code)
    keys = keys_in_files(outline, files)
    stored_tensors = {key: files.chunked(key) for key in files}
    base = {name: stored_tensors[key] for name, key in keys.items()}
    sites = sites_of(outline)
    stacks: dict[str, Stack] = {}  # the experts that the adapter changes, if the files hold them one by one
    if native := decoder_sites(config, runs_own_code=source.runs_own_code):
        sites |= {name: site for name, site in native.items() if site.is_bare}
        tensors = ModelTensors(files, architecture_of(config))
        stacks = {name: stack for name, stack in tensors.stacks.items() if name in adapter.ranks or name in adapter}
        base |= {name: tensors.chunked(name) for name in stacks}
    embedding_name, head_name = end_names(outline)
    embeddings, head, bias = f"{embedding_name}.weight", f"{head_name}.weight", f"{head_name}.bias"
    parameters = (name for name, _ in outline.named_parameters(remove_duplicate=False))
    adapter.check_against(sites, parameters, (embedding_name, head_name))

    stored_ends = [keys[name] for name in (embeddings, head) if name in keys]
    config_ties = outline.get_input_embeddings().weight is getattr(outline.get_output_embeddings(), "weight", None)
    was_tied = config_ties and bool(stored_ends) and files.are_equal(stored_ends[0], stored_ends[-1])
    stays_tied = was_tied and not adapter.config_for(embeddings, head).unties(embeddings, head)
    if was_tied:
        base |= dict.fromkeys((embeddings, head), files.chunked(stored_ends[0]))
        if not stays_tied:
            # Older multimodal files keep the head inside the language model.
            is_nested = stored_ends[0].startswith("language_model.") and head == "lm_head.weight"
            keys = {embeddings: embeddings, head: f"language_model.{head}" if is_nested else head} | keys
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False

    for name in (*adapter.whole, *map(weight_of, (*adapter.ranks, *adapter.token_ids))):
        if name not in base:
            raise adapter.error(f"the base model's files have no tensor that is just {name}")
    by_token = {embeddings, head, bias, *per_layer_tables(outline)}
    for name in adapter.whole:
        stored, first_fixed = adapter.chunked(name), 1 if name in by_token else 0
        if stored.shape[first_fixed:] != base[name].shape[first_fixed:]:
            raise adapter.error(f"its {name} of shape {list(stored.shape)} has no place in the model")
        base[name] = stored._replace(dtype=base[name].dtype)
    if source.vocabulary != config.get_text_config().vocab_size:
        text = config.get_text_config()
        for key in stored_tensors.keys() - keys.values():
            if is_token_table(key, stored_tensors[key].shape, text.vocab_size):
                stored_tensors[key] = _resized(stored_tensors[key], source.vocabulary, 0.0)
        if getattr(text, "vocab_size_per_layer_input", None) == text.vocab_size:
            text.vocab_size_per_layer_input = source.vocabulary
        text.vocab_size = source.vocabulary
        for name in base.keys() & by_token:
            padding = base[name].rows(slice(None)).double().mean().item() if name == bias and not was_tied else 0.0
            base[name] = _resized(base[name], source.vocabulary, padding)
    for module in adapter.token_ids:
        base[f"{module}.weight"] = _with_rows(base[f"{module}.weight"], adapter, module)
    read = lru_cache(maxsize=4)(adapter.__getitem__)  # the files may alternate between a block's two stacks
    for module in adapter.ranks:
        holder, name = sites[module].holder if module in sites else None, weight_of(module)
        transposed = isinstance(holder, Conv1D) or getattr(holder, "is_transposed", False)
        base[name] = _with_lora(base[name], adapter, read, module, transposed=transposed)
    for name, stack in stacks.items():
        for expert, parts in enumerate(stack):
            for index, key in enumerate(parts):
                rows = partial(_rows_of_expert, base[name], expert, index, len(parts))
                stored_tensors[key] = stored_tensors[key]._replace(rows=rows)
    if stays_tied:
        base[head] = base[embeddings]
    return stored_tensors | {key: base[name] for name, key in keys.items()}, config


def _rows_of_expert(stack: Chunked, expert: int, part: int, parts: int, span: slice) -> Tensor:
    return stack.rows(slice(expert, expert + 1))[0].chunk(parts)[part][span]


def _resized(tensor: Chunked, height: int, padding: float) -> Chunked:
    """Resizes a table to `height` rows. A bias is padded as in training; a weight's new rows are all in the adapter."""

    def rows(span: slice) -> Tensor:
        result, old = torch.full((span.stop - span.start, *tensor.shape[1:]), padding), tensor.rows(span)
        result[: len(old)] = old
        return result

    return Chunked((height, *tensor.shape[1:]), tensor.dtype, rows)


def _with_rows(tensor: Chunked, adapter: StoredAdapter, module: str) -> Chunked:
    ids = torch.tensor(adapter.token_ids[module])
    if adapter.places[module + ROWS].shape[1:] != tensor.shape[1:]:
        raise adapter.error(f"its trained tokens in {module} have no place in the model")

    def rows(span: slice) -> Tensor:
        inside = (ids >= span.start) & (ids < span.stop)
        return tensor.rows(span).float().index_copy(0, ids[inside] - span.start, adapter[module + ROWS][inside].float())

    return tensor._replace(rows=rows)


def _with_lora(
    tensor: Chunked, adapter: StoredAdapter, read: Callable[[str], Tensor], module: str, *, transposed: bool
) -> Chunked:
    scale = adapter.config.scale(module, adapter.ranks[module])
    *experts, outputs, _ = adapter.places[module + UP].shape
    shape = outputs, adapter.places[module + DOWN].shape[-1]
    if (*experts, *(shape[::-1] if transposed else shape)) != tensor.shape:
        raise adapter.error(f"its LoRA on {module} has another shape than that layer")

    def rows(span: slice) -> Tensor:
        up, down = read(module + UP), read(module + DOWN)
        left, right = (down.mT, up.mT) if transposed else (up, down)
        if experts:
            return torch.baddbmm(tensor.rows(span).float(), left[span].float(), right[span].float(), alpha=scale)
        return torch.addmm(tensor.rows(span).float(), left[span].float(), right.float(), alpha=scale)

    return tensor._replace(rows=rows)
