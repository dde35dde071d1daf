"""Turns what the user gives a policy into examples that its model can take."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

from packtrain.batch import Example
from packtrain.data.tokenize.encoding import check_vocabulary
from packtrain.errors import UsageError
from packtrain.models.hf.spec import position_limit
from packtrain.models.trainable import TrainableModel

Examples = Iterable[Example | Mapping[str, Any]]
Item = TypeVar("Item")

_EXAMPLES_AT_ONCE = 1024


def in_groups(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Cuts a whole data set into lists that are small enough to hold in memory."""
    rest = iter(items)
    while group := list(islice(rest, _EXAMPLES_AT_ONCE)):
        yield group


def checked_examples(
    examples: Examples, model: TrainableModel, encode: Callable[[Mapping[str, Any], str], Example]
) -> list[Example]:
    """Encodes rows with `encode(row, place)`, and flattens any tree whose prefixes the model cannot share."""
    if isinstance(examples, Example | Mapping | str):
        raise UsageError("Give the engine a list of examples, even for one.")
    positions, vocabulary = position_limit(model.config), model.vocabulary  # reading a config is slow
    found: list[Example] = []
    for number, given in enumerate(examples, 1):
        place = f"Example {number}"
        example = given if isinstance(given, Example) else encode(given, place)
        check_vocabulary(max(int(sequence.tokens.max()) for sequence in example.sequences), vocabulary, place)
        if positions and (needed := model.positions_for(example)) > positions:
            raise UsageError(f"{place} has {needed} tokens, and the model {positions} positions. Cut it.")
        found.append(example if model.can_share(example) else example.flattened())
        if odd := {
            name for each in example.sequences for name in each.column_names ^ found[0].sequences[0].column_names
        }:
            raise UsageError(f"{place} and example 1 differ in the column {min(odd)!r}. Give all the same columns.")
    return found
