"""Chooses the chat markers whose rows an adapter trains, the same on all ranks."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np

from packtrain.config.engine import LoraOptions
from packtrain.data.preparation import Prepared
from packtrain.distributed.mesh import Ranks
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.markers import markers_among, untrained_markers

logger = logging.getLogger(__name__)

_MOST_NAMED = 12


def tokens_in(prepared: Sequence[Prepared], vocabulary: int, ranks: Ranks) -> set[int]:
    """The tokens that occur in the data or end its answers. The ranks share the reading."""
    is_used = np.zeros(vocabulary, bool)
    for _, store, summary in prepared:
        is_used[summary["stop_tokens"]] = True
        for tokens in store.token_blocks(ranks.rank, ranks.size):
            is_used[tokens] = True
    return set(np.flatnonzero(np.any(ranks.gather(is_used), axis=0)).tolist())


def markers_to_train(source: Pretrained, options: LoraOptions, ranks: Ranks, used: Iterable[int]) -> list[int]:
    """The untrained markers among the `used` tokens. The first rank decides, so that all ranks agree."""
    if not (markers := markers_among(source, used)):
        return []
    found = ranks.on_first(lambda: untrained_markers(source, source.weight_files(), markers, options))
    if found:
        names = " ".join(source.tokenizer.convert_ids_to_tokens(found[:_MOST_NAMED]))
        more = f" and {len(found) - _MOST_NAMED:,} more" if len(found) > _MOST_NAMED else ""
        logger.info(
            "The adapter also trains the embedding and head rows of %s%s. %s never trained them: they are zero, the "
            "mean or near copies of other rows, which LoRA alone cannot tell apart.",
            names,
            more,
            source.base,
        )
    return found
