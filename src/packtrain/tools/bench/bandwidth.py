"""The bytes that decoding cannot avoid moving. At the GPU's stated bandwidth, they give its least time."""

from packtrain.layers.moe import MoeBase
from packtrain.models.cache_layout import CacheLayout
from packtrain.models.decoder import Decoder


def decoding_bytes(model: Decoder, sequences: int, lengths: range) -> float:
    """For a step at each of the `lengths`. It reads the weights once, and each sequence's pages and states.

    Of the experts, it reads as many as the sequences are expected to choose if all are equally likely.
    """
    only_looked_up = model.tables if model.is_tied else [model.embed_tokens, *model.tables]
    weights = sum(each.nbytes for each in model.parameters()) - sum(each.weight.nbytes for each in only_looked_up)
    for mixture in (each for each in model.sublayers if isinstance(each, MoeBase)):
        idle = (1 - mixture.spec.router.top_k / mixture.spec.router.experts) ** sequences
        weights -= round(idle * sum(each.nbytes for each in mixture.experts.parameters()))
    layout = CacheLayout.of(model.sublayers, model.head.weight.element_size())
    return len(lengths) * weights + sequences * sum(map(layout.step_bytes, lengths))
