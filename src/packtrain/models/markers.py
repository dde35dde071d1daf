"""Finds the chat markers that a base model never trained.

A base often reserves tokens such as `<|im_end|>` and never sees them. Their rows in the embeddings or the head are then
alike: zero, the mean, or near copies of one another. LoRA leaves both tables frozen, so nothing could make the model
tell such a marker from its copies, and no reply would end. An adapter therefore trains those rows too.
"""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from packtrain.config.engine import LoraOptions
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.hf.processor import image_markers, image_token_of
from packtrain.models.peft.files import is_within
from packtrain.storage.tensor_files import TensorFiles

# As a fraction of a typical row's distance from the mean. In SmolLM2-135M the markers lie 0.02 to 0.03 from another
# row, after instruction tuning 0.17 or more, and ordinary tokens 0.4 or more.
_ALIKE = 0.1
_SAMPLED_ROWS = 4096  # for the mean and the typical distance
_COMPARED_WITH_ALL = 256  # more markers are compared with a sample of the rows, so that the work stays linear
_ROWS_AT_ONCE = 2048
_PROBE = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}]


class Table(NamedTuple):
    module: str
    weight: Tensor  # [vocabulary, hidden], mapped from its file
    is_head: bool


def markers_among(source: Pretrained, tokens: Iterable[int]) -> list[int]:
    """Returns the `tokens` that are among the tokenizer's added tokens, except those that --add-tokens trains."""
    if source.kind == "seq2seq":  # whose adapters cannot hold rows
        return []
    markers = source.tokenizer.added_tokens_decoder.keys() & set(tokens)
    if image_token_of(source) is not None:  # no reply holds these, so they would only keep the adapter from vLLM
        markers -= set(map(source.tokenizer.get_added_vocab().get, image_markers(source)))
    return sorted(markers - set(source.added.trained))


def template_tokens(source: Pretrained) -> set[int]:
    """The added tokens that the chat template can write, or without a template the EOS token."""
    tokenizer = source.tokenizer
    text = str(tokenizer.chat_template or tokenizer.eos_token)  # its source also shows the markers of tool calls
    with suppress(Exception):  # a template may refuse any chat
        text += str(tokenizer.apply_chat_template(_PROBE, tokenize=False, add_generation_prompt=True))
    return set(tokenizer.encode(text, add_special_tokens=False)) & tokenizer.added_tokens_decoder.keys()


def tables_of(source: Pretrained, files: TensorFiles) -> list[Table]:
    """The embeddings and the head before any row is trained. `files` are the base's. A tied table is listed once."""
    keys, (embeddings, head) = source.stored_names(files)
    weights = {}
    for module in (embeddings, head):
        name = f"{module}.weight"
        if source.adapter is not None and name in source.adapter:
            weights[module] = source.adapter[name]
        elif name in keys:
            weights[module] = files[keys[name]]
    return [
        Table(module, weight, is_head=module == head or (head not in weights and not source.classes))
        for module, weight in weights.items()
        if weight.ndim == 2 and weight.is_floating_point()
    ]


def untrained_markers(
    source: Pretrained, files: TensorFiles, markers: Collection[int], options: LoraOptions
) -> list[int]:
    """Those of the `markers` that are untrained in either table, and whose rows the adapter would leave frozen."""
    saved = source.adapter.config.modules_to_save if source.adapter else options.lora_modules_to_save
    padding = getattr(source.config.get_text_config(), "pad_token_id", None)
    found: set[int] = set()
    for module, weight, is_head in tables_of(source, files):
        if is_within(f"{module}.", saved or ()):
            continue
        skipped = set(source.adapter.token_ids.get(module, ())) if source.adapter else set()
        if isinstance(padding, int) and not is_head:  # the lookup gives it no gradient, so it is zero in any model
            skipped.add(padding)
        tokens = [token for token in markers if token < len(weight) and token not in skipped]
        found.update(_alike(weight, tokens))
    return sorted(found)


def _alike(weight: Tensor, tokens: Sequence[int]) -> list[int]:
    """The `tokens` whose rows are near zero, the mean or another row."""
    if not tokens:
        return []
    sample = weight[:: -(-len(weight) // _SAMPLED_ROWS)].float()
    mean = sample.mean(0)
    typical = (sample - mean).norm(dim=1).median()

    ids = torch.tensor(tokens)
    rows = weight[ids].float() - mean  # centred, since cdist loses digits far from the origin
    nearest = torch.minimum(rows.norm(dim=1), (rows + mean).norm(dim=1))
    stride = -(-len(tokens) // _COMPARED_WITH_ALL)
    for others in torch.arange(0, len(weight), stride).split(max(_ROWS_AT_ONCE // stride, 1)):
        distances = torch.cdist(rows, weight[others].float() - mean)  # [tokens, others]
        distances[ids[:, None] == others] = torch.inf
        nearest = torch.minimum(nearest, distances.amin(1))
    return ids[nearest <= _ALIKE * typical].tolist()
