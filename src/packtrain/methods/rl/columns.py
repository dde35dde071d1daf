"""Puts on a batch's trees the columns that `loss.py` reads."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from packtrain.batch import Example, TokenSequence
from packtrain.methods.rl.loss import Sizes
from packtrain.methods.rl.options import GrpoOptions

ByToken = Mapping[str, NDArray[np.float32]]  # a value for each scored token of the batch


def with_columns(
    examples: Sequence[Example], advantages: NDArray[np.float64], tokens: ByToken, summed: ByToken, options: GrpoOptions
) -> list[Example]:
    """`advantages` is [groups, episodes]. For each of `summed`, a sequence gets the sum over its episode's others."""
    sequences = [sequence for example in examples for sequence in example.sequences]
    episodes = np.array([each.sequence_columns["episode"] for each in sequences]).astype(int)
    sizes = [np.count_nonzero(each.weights) for each in sequences]
    by_sequence = {"advantage": advantages.flatten()[episodes], "length": np.bincount(episodes, sizes)[episodes]}
    for name, values in summed.items():
        own = np.bincount(np.repeat(np.arange(len(sizes)), sizes), values, len(sizes))
        by_sequence[name] = np.bincount(episodes, own)[episodes] - own

    done = []
    first_sequence = first_token = 0
    for example in examples:
        count, scored = len(example.sequences), example.num_scored
        own_sequences = {name: values[first_sequence : first_sequence + count] for name, values in by_sequence.items()}
        own_tokens = {name: values[first_token : first_token + scored] for name, values in tokens.items()}
        share = np.full(count, Sizes(advantages.shape[1], scored).divisor(options) / count)
        done.append(example.with_sequence_columns(**own_sequences, count=share).with_token_columns(**own_tokens))
        first_sequence += count
        first_token += scored
    return done


def placeholder_for(example: Example) -> Example:
    """One unscored token, which adds as much to the loss's divisor as the whole tree."""
    first = example.sequences[0]
    count = np.sum([each.sequence_columns["count"] for each in example.sequences])
    by_token = {name: values[:1] for name, values in first.token_columns.items()}
    by_sequence = {**first.sequence_columns, "count": count}
    return Example.of(TokenSequence(first.tokens[:1], first.weights[:1], by_token, by_sequence))
