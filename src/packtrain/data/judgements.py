"""A store's pairs and labelled rows by side, and KTO's mismatched rows."""

import numpy as np

from packtrain.batch import Example, Judged
from packtrain.data.store import Place, Store
from packtrain.data.tokens.encoding import LABELLED_FALSE


def judged_at(place: Place) -> Judged:
    store, index = place
    example, rejected = store[index], store.rejected(index)
    return Judged(example, 0 if rejected == LABELLED_FALSE else len(example.sequences) - rejected)


def mismatched(store: Store, index: int, max_length: int) -> Example:
    """The row's prompt with another row's answer.

    That row is always the same, so the reference scores it once. Files often hold the answers to one prompt side by
    side or half the file apart, so it is neither.
    """
    other = (index + max(round(0.382 * len(store)), 1)) % len(store)
    own, others = store[index].sequences[-1], store[other].sequences[-1]
    prompt, answer = (int(np.flatnonzero(each.weights)[0]) for each in (own, others))
    tokens, weights = (np.concatenate([a[:prompt], b[answer:]])[:max_length] for a, b in zip(own, others, strict=True))
    return Example.of((tokens, weights))
