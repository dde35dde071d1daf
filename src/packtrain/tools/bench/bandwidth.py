"""The bytes that decoding cannot avoid moving. At the GPU's stated bandwidth, they give its least time."""

from packtrain.models.cache_layout import CacheLayout
from packtrain.models.decoder import Decoder


def decoding_bytes(model: Decoder, sequences: int, lengths: range) -> float:
    """For a step at each of the `lengths`. It reads the weights once, and each sequence's pages and states."""
    only_looked_up = model.tables if model.is_tied else [model.embed_tokens, *model.tables]
    weights = sum(each.nbytes for each in model.parameters()) - sum(each.weight.nbytes for each in only_looked_up)
    layout = CacheLayout.of(model.sublayers, model.head.weight.element_size())
    return len(lengths) * weights + sequences * sum(map(layout.step_bytes, lengths))
