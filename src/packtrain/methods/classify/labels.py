"""Decides the classes from the data's labels, and turns each label into the numbers that the loss reads."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Final

from packtrain.data.formats.labels import Label, canonical, is_number, is_whole, items_of
from packtrain.data.label_counts import LabelCounts
from packtrain.data.rows import RowError
from packtrain.errors import UsageError, quoted
from packtrain.methods.classify.options import ClassOptions
from packtrain.models.classes import Classes, ProblemType

logger = logging.getLogger(__name__)

SINGLE: Final = "single_label_classification"
MULTI: Final = "multi_label_classification"
REGRESSION: Final = "regression"

_FEW = 20  # so many classes need no explaining
_MOST_SHOWN = 10
_BITS = {"0": 0.0, "1": 1.0, "false": 0.0, "true": 1.0}
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")


class Targets:
    """A label's numbers: its class, or the classes that it lists, or the values to predict."""

    def __init__(self, classes: Classes, *, has_vectors: bool, is_numbered: bool) -> None:
        """With `has_vectors`, a list has a number for each class. With `is_numbered`, a label may be an index."""
        self.classes = classes
        self._has_vectors = has_vectors
        self.identity = repr((classes, has_vectors, is_numbered))
        self._indices = {canonical(name): index for index, name in enumerate(classes.names)}
        if is_numbered and not any(map(is_whole, self._indices)):
            self._indices |= {str(index): index for index in range(len(classes.names))}

    def __call__(self, label: Label, place: str) -> tuple[float, ...]:
        names, problem = self.classes
        if problem == REGRESSION or self._has_vectors:
            values = self._numbers(label, place)
            return values if problem == REGRESSION else tuple(index for index, value in enumerate(values) if value)
        if problem == SINGLE and isinstance(label, tuple) and len(label) != 1:
            raise _refusal(place, label, "is not one class", f"Correct that row, or add --problem-type {MULTI}")
        listed = (label,) if label in self._indices else _names_in(label, problem)
        for name in listed:
            if name not in self._indices:
                remedy = "Correct that row, or list all the classes in --class-names, which starts a new head"
                raise _refusal(place, name, f"is none of the model's classes ({_some_of(names)})", remedy)
        return tuple(sorted({self._indices[name] for name in listed}))

    def _numbers(self, label: Label, place: str) -> tuple[float, ...]:
        names, problem = self.classes
        items = (label,) if isinstance(label, str) else label
        is_valid = all(map(is_number, items)) if problem == REGRESSION else {*items} <= {*_BITS}
        if not is_valid or len(items) != len(names):
            each = "number" if problem == REGRESSION else "0 or 1"
            wanted = f"a {each}" if len(names) == 1 else f"a list with a {each} for each of {len(names)} classes"
            remedy = f"Correct that row, or give another --problem-type than {problem}"
            raise _refusal(place, label, f"must be {wanted}", remedy)
        return tuple(float(_BITS.get(item, item)) for item in items)


def choose_targets(counts: LabelCounts, options: ClassOptions, stored: Classes | None) -> Targets:
    """A `stored` classifier keeps its classes, unless the options name others."""
    labels = counts.labels
    if stored and options.problem_type not in (None, stored.problem_type):
        stored = None
    names = tuple(options.class_names) or (stored.names if stored else counts.declared)
    problem = options.problem_type or (stored.problem_type if stored else _problem_of(counts, names))
    is_numbered = bool(names)  # the order of sorted labels is nobody's numbering
    width = _vector_width(labels, problem)
    if not names and (width or problem == REGRESSION):
        names = tuple(map(str, range(width))) if width > 1 else ("value",)
    elif not names:
        names = _sorted_names({name for label in labels for name in _names_in(label, problem)})
        _refuse_doubtful(names, counts, problem)
    classes = Classes(names, problem)
    if problem == SINGLE and min(len(names), len(labels)) < 2:
        raise UsageError(
            f"{counts.name}: all rows are of the class {quoted(names[0] if len(names) < 2 else next(iter(labels)))}, "
            "so there is nothing to tell apart. Add rows of another class, or choose with --columns label=NAME."
        )
    if not names:
        raise UsageError(f"{counts.name}: every row's list of labels is empty. Add rows that have a class.")
    _describe(classes, counts, is_vector=bool(width))
    return Targets(classes, has_vectors=bool(width), is_numbered=is_numbered)


def targets_for(counts: LabelCounts, classes: Classes) -> Targets:
    """For evaluating a classifier as it is."""
    return Targets(classes, has_vectors=bool(_vector_width(counts.labels, classes.problem_type)), is_numbered=True)


def _vector_width(labels: Collection[Label], problem: str) -> int:
    """The length of the labels if they have a number for each class, as transformers takes them, or else 0."""
    lists = [label for label in labels if isinstance(label, tuple)]
    if problem == SINGLE or not lists:
        return 0
    [(width, _)] = Counter(map(len, lists)).most_common(1)
    if problem == REGRESSION:
        return width
    if not all({*label} <= {*_BITS} for label in lists):
        return 0
    rows = {tuple(_BITS[item] for item in label) for label in lists}
    is_no_set = any(len(set(row)) < len(row) for row in rows) or rows == {(0, 1), (1, 0)}
    return width if is_no_set else 0


def _problem_of(counts: LabelCounts, names: Sequence[str]) -> ProblemType:
    labels = counts.labels
    texts = [label for label in labels if isinstance(label, str)]

    def unclear(label: Label, problem: str) -> UsageError:
        return UsageError(
            f"{counts.places[label]}: the label {_shown(label)} {problem}. Correct the data, or say what the labels "
            f"mean with --problem-type {SINGLE}, {MULTI} or {REGRESSION}."
        )

    if len(texts) < len(labels):
        if odd := next((each for each in labels if any(map(_is_fraction, items_of(each)))), None):
            raise unclear(odd, "lists fractions, which may be values to predict or the names of classes")
        return MULTI
    if any(map(_is_fraction, texts)) and not {*texts} <= {*names}:
        if odd := next((text for text in texts if not is_number(text)), None):
            raise unclear(odd, "is no number, and other labels are fractions")
        return REGRESSION
    if names:
        return SINGLE
    if odd := next(filter(_DECIMAL_COMMA.fullmatch, texts), None):
        raise unclear(odd, "may be one number, which needs a decimal point and no commas, or two classes")
    parts = Counter(part for text in texts for part in set(items_of(text)))
    if odd := next((text for text in texts if sum(parts[part] > 1 for part in items_of(text)) > 1), None):
        raise unclear(odd, "may be one class or a list of them")
    is_sparse = all(map(is_whole, texts)) and max(map(int, texts)) - min(map(int, texts)) > 2 * len(texts)
    if len(texts) > _FEW and (is_sparse or len(texts) > labels.total() / 2):
        raise unclear(texts[0], f"is one of {len(texts):,} different ones in {labels.total():,} rows, unlike a class")
    return SINGLE


def _describe(classes: Classes, counts: LabelCounts, *, is_vector: bool) -> None:
    """Says what was chosen, and warns where the data could mean something else."""
    names, problem = classes
    if problem == REGRESSION or is_vector:
        logger.info("The labels are %s, for %s.", "numbers" if len(names) == 1 else "a number for each class", classes)
        return
    rows: Counter[str] = Counter()
    for label, count in counts.labels.items():
        rows.update(dict.fromkeys(_names_in(label, problem), count))
    shown = _some_of([f"{name} ({rows[name]:,})" for name in _sorted_names(rows)])
    logger.info("%s with %d classes. The rows' labels: %s", problem.replace("_", " ").capitalize(), len(names), shown)
    are_numbers = all(map(is_whole, rows))
    if are_numbers and not any(map(is_whole, names)):
        logger.warning("The labels are read as the numbers of these classes, from 0: %s.", _some_of(names))
    elif are_numbers and problem == SINGLE and len(names) > 2:
        logger.info("If these numbers are ratings on a scale, --problem-type %s predicts the rating.", REGRESSION)


def _refuse_doubtful(names: Sequence[str], counts: LabelCounts, problem: str) -> None:
    """Of classes that only the rows name: a mark for "no label", or a second spelling, would be trained as one."""

    def doubtful(name: str, doubt: str, remedy: str) -> UsageError:
        label = next(label for label in counts.labels if name in _names_in(label, problem))
        return UsageError(
            f"{counts.places[label]}: the label {quoted(name)} {doubt}. {remedy}, or, if it is a class, list all the "
            f"classes: --class-names=A,B,C"
        )

    if "-1" in names and {*names} != {"-1", "1"}:
        raise doubtful("-1", "often marks a row with no label", "Leave such labels empty")
    words = [name for name in names if not (is_number(name) or name.isdecimal())]
    if 0 < len(words) <= len(names) / 3:
        raise doubtful(words[0], "is no number, as most labels are", "Correct it or leave it empty")
    spellings: dict[str, str] = {}
    for name in names:
        first = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if first != name:
            raise doubtful(name, f"looks like {quoted(first)}", "Spell them alike")


def _names_in(label: Label, problem: str) -> tuple[str, ...]:
    return (label,) if isinstance(label, str) and problem != MULTI else items_of(label)


def _sorted_names(names: Iterable[str]) -> tuple[str, ...]:
    """Numbers by their value, and then the others."""
    return tuple(sorted(names, key=lambda name: (0, float(name), name) if is_number(name) else (1, 0, name)))


def _is_fraction(name: str) -> bool:
    return is_number(name) and not name.lstrip("+-").isdecimal()


def _some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_SHOWN]) + ", ..." * (len(names) > _MOST_SHOWN)


def _shown(label: Label) -> str:
    return quoted(label if isinstance(label, str) else list(label))


def _refusal(place: str, label: Label, problem: str, remedy: str) -> RowError:
    return RowError(f"{place}: the label {_shown(label)} {problem}. {remedy}.")
