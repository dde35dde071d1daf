"""Preference data: pairs, or for KTO rows that are labelled true or false."""

from typing import NamedTuple, Self

import numpy as np

from packtrain.batch import Example
from packtrain.data.sources import Source
from packtrain.data.store import ExampleIndex, Store
from packtrain.data.tokenize.encoding import LABELLED_FALSE
from packtrain.data.workload import blank_example
from packtrain.methods.data import MethodData
from packtrain.methods.dpo.options import DpoOptions


class PreferenceData(MethodData):
    options: DpoOptions
    splits_examples = False

    def __init__(self, options: DpoOptions) -> None:
        super().__init__(options)
        self.labels = "require" if options.is_unpaired else "drop false"
        self.reference_model = options.ref_model
        self.has_reference_pass = options.needs_reference

    def blank(self, max_length: int) -> Example:
        return blank_example(max_length, 1 if self.options.is_unpaired else 2)

    def check_format(self, source: Source) -> None:
        if self.options.is_unpaired:
            source.require_labels()
        else:
            source.require_pairs("dpo", "For its labels, add --loss-type kto")


class Preference(NamedTuple):
    """A pair, or a labelled row, which has only one side. A side of a chat can be several sequences."""

    example: Example
    chosen: int  # how many of the sequences, from the first, are the chosen side

    @classmethod
    def at(cls, index: ExampleIndex) -> Self:
        store, position = index
        example, rejected = store[position], store.rejected(position)
        return cls(example, 0 if rejected == LABELLED_FALSE else len(example.sequences) - rejected)

    @property
    def tokens(self) -> tuple[int, int]:
        """How many are scored on each side."""
        chosen = sum(int(np.count_nonzero(each.weights)) for each in self.example.sequences[: self.chosen])
        return chosen, self.example.num_scored - chosen

    def with_columns(self, chosen_reference: float, rejected_reference: float) -> Example:
        """The example as `preference_loss` needs it. A side's first sequence carries the reference's whole sum."""
        numbers = range(len(self.example.sequences))
        references = {0: chosen_reference} | {self.chosen: rejected_reference}
        return self.example.with_sequence_columns(
            starts_example=[number == 0 for number in numbers],
            is_rejected=[number >= self.chosen for number in numbers],
            reference=[references.get(number, 0.0) for number in numbers],
            tokens=[np.count_nonzero(each.weights) for each in self.example.sequences],
        )


def mismatched(store: Store, index: int, max_length: int) -> Example:
    """The row's prompt with another row's answer, from which KTO estimates the KL divergence.

    The other row is always the same, so the reference scores it once. Files often hold a prompt's answers side by
    side or half the file apart, so it is neither.
    """
    other = (index + max(round(0.382 * len(store)), 1)) % len(store)
    own, others = store[index].sequences[-1], store[other].sequences[-1]
    prompt, answer = (int(np.flatnonzero(each.weights)[0]) for each in (own, others))
    tokens, weights = (np.concatenate([a[:prompt], b[answer:]])[:max_length] for a, b in zip(own, others, strict=True))
    return Example.of((tokens, weights))
