"""Examples, and the packed batch that they become.

An example is a few token sequences stored as a prefix tree: each sequence adds one segment, which holds only the tokens
that no earlier sequence already has. A document is a single segment. A prompt with two answers is a segment for the
prompt and the first answer, and one for the second answer that forks from it. A batch lays segments end to end.

Whatever else a loss needs, such as advantages or a reference's log-probabilities, rides on the sequences as named
columns. Joining, splitting and packing move whole sequences, so a value cannot be parted from its token.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn import functional

from packtrain.errors import UsageError

# A gathered key is small beside a token's activations, and only one block's are alive at a time.
KEYS_PER_TOKEN = 8

_BY_ENTRY = "rows", "targets", "weights", "sequences", "positions"  # the fields of `Scored` that are [entries]


@dataclass(frozen=True, eq=False)
class ImageSpan:
    """An image in a sequence. Those of its tokens that are the model's image token take the vision tower's features."""

    start: int  # of the image's tokens: its placeholders, and any marks that the processor puts between them
    stop: int
    digest: int  # of the image's bytes and of the processor's settings, so equal digests mean equal features
    grid: tuple[int, ...]  # what positions need without the pixels: Qwen's (t, h, w) in patches; else ()
    inputs: Callable[[], Mapping[str, Tensor]]  # the image processor's outputs for this image alone; thread-safe


@dataclass(frozen=True, eq=False)
class TokenSequence:
    tokens: NDArray[np.int32]
    weights: NDArray[np.float32]  # of predicting each token from those before it; 0 means not scored
    token_columns: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)  # aligned with `tokens`
    sequence_columns: Mapping[str, ArrayLike] = field(default_factory=dict)  # numbers, or vectors of one length
    content_keys: NDArray[np.int64] | None = None  # set by `with_content`; None means the token ids
    types: NDArray[np.uint8] | None = None  # an encoder's `token_type_ids`, which tell two texts apart
    images: tuple[ImageSpan, ...] = ()  # in order; set by `with_images`

    def __iter__(self) -> Iterator[NDArray[Any]]:
        """Unpacks as the `(tokens, weights)` pair that it was made from."""
        return iter((self.tokens, self.weights))

    @property
    def column_names(self) -> set[str]:
        return {*self.token_columns, *self.sequence_columns}

    @property
    def prefix_keys(self) -> NDArray[np.integer]:
        """Defines what a prefix is: two sequences share their first n tokens if their first n keys are equal."""
        return self.tokens if self.content_keys is None else self.content_keys

    @property
    def first_scored(self) -> int:
        """Its position, or 0 if no token is scored. An encoder-decoder model's target begins there."""
        return int((self.weights != 0).argmax())

    def with_content(self, span: slice, digest: int) -> Self:
        """Marks the tokens in `span` as placeholders for content with this hash, such as an image."""
        keys = self.prefix_keys.astype(np.int64)
        keys[span] = -1 - digest % 2**63  # negative, so that it equals no token id
        return replace(self, content_keys=keys)

    def with_images(self, spans: Iterable[ImageSpan]) -> Self:
        """Gives a sequence its images, in order. Each becomes part of what a prefix is, and its tokens go unscored."""
        images = tuple(spans)
        if not images:
            return self
        sequence = replace(self, weights=self.weights.copy(), images=images)
        end = 0
        for image in images:
            if not end <= image.start < image.stop <= len(self.tokens):
                raise UsageError(
                    f"An image at tokens {image.start} to {image.stop} does not lie in order within its sequence of "
                    f"{len(self.tokens)} tokens. Cut a sequence only between its images."
                )
            end = image.stop
            sequence.weights[image.start : end] = 0
            sequence = sequence.with_content(slice(image.start, end), image.digest)
        return sequence


class Segment(NamedTuple):
    """The `length` tokens that follow the first `start` tokens on the path through segment `parent` (-1 for a root)."""

    parent: int
    start: int
    length: int

    @property
    def keys(self) -> int:
        """How many keys the segment's queries attend to."""
        return self.start + self.length if self.length else 0


@dataclass(frozen=True, eq=False)
class Example:
    """Token sequences that are trained together, with their shared prefixes computed once. Build one with `of`."""

    sequences: tuple[TokenSequence, ...]
    segments: tuple[Segment, ...]  # one for each sequence

    @classmethod
    def of(cls, *sequences: tuple[ArrayLike, ArrayLike] | TokenSequence) -> Self:
        """Takes a `(token ids, weights)` pair for each sequence. A first token has no context, so is never scored."""
        if not sequences:
            raise UsageError("An example needs at least one (tokens, weights) pair.")
        checked = tuple(each if isinstance(each, TokenSequence) else _checked(*each) for each in sequences)
        return cls(checked, tuple(_fork(sequence, checked[:index]) for index, sequence in enumerate(checked)))

    @classmethod
    def joined(cls, examples: Sequence[Self]) -> Self:
        """Joins several examples into one, in which they share nothing with each other."""
        segments: list[Segment] = []
        for example in examples:
            first = len(segments)
            segments += (
                segment if segment.parent < 0 else segment._replace(parent=first + segment.parent)
                for segment in example.segments
            )
        return cls(tuple(sequence for example in examples for sequence in example.sequences), tuple(segments))

    def part(self, first: int, stop: int) -> Self:
        """The sequences from `first` to `stop`. One that forked from a sequence left out finds a new place to fork."""
        sequences = self.sequences[first:stop]
        segments = list(self.segments[first:stop])
        for index, segment in enumerate(segments):
            if segment.parent >= first:
                segments[index] = segment._replace(parent=segment.parent - first)
            elif segment.parent >= 0:
                segments[index] = _fork(sequences[index], sequences[:index])
        return replace(self, sequences=sequences, segments=tuple(segments))

    def flattened(self) -> Self:
        """The same sequences with nothing shared."""
        return replace(self, segments=tuple(Segment(-1, 0, len(sequence.tokens)) for sequence in self.sequences))

    def with_token_columns(self, **columns: ArrayLike) -> Self:
        """Adds columns with a value for each scored token, in the order that `Engine.logprobs` gives them."""
        is_scored = np.concatenate([sequence.weights for sequence in self.sequences]) != 0
        ends = np.cumsum([len(sequence.tokens) for sequence in self.sequences])
        added: list[dict[str, NDArray[np.float32]]] = [{} for _ in self.sequences]
        for name, values in columns.items():
            aligned = np.zeros(len(is_scored), np.float32)
            aligned[is_scored] = _checked_column(name, values, int(is_scored.sum()), "scored token")
            for own, part in zip(added, np.split(aligned, ends[:-1]), strict=True):
                own[name] = part
        pairs = zip(self.sequences, added, strict=True)
        return replace(self, sequences=tuple(replace(s, token_columns={**s.token_columns, **new}) for s, new in pairs))

    def with_sequence_columns(self, **columns: ArrayLike) -> Self:
        """Adds columns with a value for each sequence."""
        count = len(self.sequences)
        checked = {name: _checked_column(name, values, count, "sequence").tolist() for name, values in columns.items()}
        sequences = []
        for index, sequence in enumerate(self.sequences):
            added = {name: values[index] for name, values in checked.items()}
            sequences.append(replace(sequence, sequence_columns={**sequence.sequence_columns, **added}))
        return replace(self, sequences=tuple(sequences))

    @property
    def num_tokens(self) -> int:
        """Tokens to compute: a shared one counts once."""
        return sum(segment.length for segment in self.segments)

    @property
    def longest(self) -> int:
        return max(len(sequence.tokens) for sequence in self.sequences)

    @property
    def num_keys(self) -> int:
        return sum(segment.keys for segment in self.segments)

    @property
    def num_scored(self) -> int:
        return sum(int(np.count_nonzero(sequence.weights)) for sequence in self.sequences)


def _checked(tokens: ArrayLike, weights: ArrayLike) -> TokenSequence:
    ids, scores = np.asarray(tokens), np.array(weights, dtype=np.float32)
    if ids.ndim != 1 or not ids.size or ids.shape != scores.shape:
        raise UsageError(f"A sequence needs one or more tokens and a weight for each, not {ids.shape}, {scores.shape}.")
    if ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= 2**31:
        raise UsageError("Token ids must be integers from 0 up. To leave a token unscored, give it a weight of 0.")
    scores[0] = 0
    return TokenSequence(ids.astype(np.int32), scores)


def _checked_column(name: str, values: ArrayLike, count: int, unit: str) -> NDArray[np.float64]:
    array = np.asarray(values, np.float64)
    if array.shape != (count,):
        raise UsageError(f"The column {name!r} has the shape {array.shape}. Give one number for each {unit}: {count}.")
    return array


def _fork(sequence: TokenSequence, earlier: Sequence[TokenSequence]) -> Segment:
    """The segment that `sequence` adds after the longest prefix that it shares with an earlier one."""
    parent, start = -1, 0
    for index, other in enumerate(earlier):
        overlap = min(len(sequence.tokens), len(other.tokens))
        same = sequence.prefix_keys[:overlap] == other.prefix_keys[:overlap]
        shared = overlap if same.all() else int(same.argmin())
        if shared > start:
            parent, start = index, shared
    return Segment(parent, start, len(sequence.tokens) - start)


@dataclass(frozen=True)
class Scored:
    """A batch's scored predictions, or entries. One row can make several: a prompt's end predicts every branch."""

    rows: Tensor  # [entries] of the hidden states
    targets: Tensor  # [entries]
    weights: Tensor  # [entries]; 0 for padding
    sequences: Tensor  # [entries] an index into `sequence_ids`; one past its end for padding
    positions: Tensor  # [entries] the target's position in its sequence
    sequence_ids: Tensor  # [sequences] each one's number among all the sequences given to the engine
    token_columns: Mapping[str, Tensor]  # each [entries], in fp32
    sequence_columns: Mapping[str, Tensor]  # each [sequences] or [sequences, width], in fp64

    def __getitem__(self, span: slice) -> "Scored":
        columns = {name: values[span] for name, values in self.token_columns.items()}
        return replace(self, **{name: getattr(self, name)[span] for name in _BY_ENTRY}, token_columns=columns)

    def sequence_sums(self, values: Tensor) -> Tensor:
        """[entries] -> [sequences], weighted."""
        sums = values.new_zeros(len(self.sequence_ids) + 1)
        return sums.index_add(0, self.sequences, values * self.weights)[:-1]

    def per_entry(self, values: Tensor) -> Tensor:
        """[sequences] -> [entries]: each entry gets its sequence's value, and padding 0."""
        return functional.pad(values, (0, 1))[self.sequences]

    def to(self, device: torch.device) -> "Scored":
        return Scored(
            **{name: sent(getattr(self, name), device) for name in (*_BY_ENTRY, "sequence_ids")},
            token_columns=_sent_together(self.token_columns, device),
            sequence_columns=_sent_together(self.sequence_columns, device),
        )

    def with_blank_columns(self, like: TokenSequence) -> "Scored":
        """For a batch that is all padding, on which the objective runs as on any other."""
        by_token = dict.fromkeys(like.token_columns, self.weights)
        by_sequence = dict.fromkeys(like.sequence_columns, self.sequence_ids.double())
        return replace(self, token_columns=by_token, sequence_columns=by_sequence)


@dataclass(frozen=True, eq=False)
class Layout:
    """Segments laid end to end, which decide the keys that each query sees. A layout stays on the host."""

    segments: tuple[Segment, ...]
    padding: int = 0  # how many of the last tokens are padding
    first_scored: tuple[int, ...] = ()  # that of each segment's sequence
    bidirectional: tuple[range, ...] = ()  # runs of rows that also see their own later rows, each within one segment

    @cached_property
    def causal(self) -> "Layout":
        return replace(self, bidirectional=()) if self.bidirectional else self

    @cached_property
    def paths(self) -> list[NDArray[np.int64]]:
        """For each segment, the rows of its whole sequence."""
        paths: list[NDArray[np.int64]] = []
        first = 0
        for parent, start, length in self.segments:
            own = np.arange(first, first + length)
            paths.append(own if parent < 0 else np.concatenate([paths[parent][:start], own]))
            first += length
        return paths

    @cached_property
    def key_rows(self) -> Tensor | None:
        """The paths of the segments that have queries, end to end. None when nothing is shared."""
        if all(segment.keys == segment.length for segment in self.segments):
            return None
        return torch.from_numpy(
            np.concatenate([p[: segment.keys] for p, segment in zip(self.paths, self.segments, strict=True)])
        )

    @cached_property
    def longest_path(self) -> int:
        return max(segment.keys for segment in self.segments)


class Placement(NamedTuple):
    """Where an image's features go in a batch."""

    image: ImageSpan
    rows: NDArray[np.int64]
    first: int  # the feature that the first of them takes: 0, unless a prefill's chunk begins inside the image
    total: int  # of all the image's features


@dataclass(frozen=True, eq=False)
class BatchImages:
    """The sequences of a batch that has images, one for each segment. It stays on the host."""

    sequences: tuple[TokenSequence, ...]
    positions: tuple[range, ...]  # those of each sequence that have rows in the batch
    needed_later: frozenset[int] = frozenset()  # the digests of images that later micro-batches have

    def placements(self, image_token: int) -> list[Placement]:
        """In the order of the rows. An image in a shared prefix has one."""
        found, first_row = [], 0
        for sequence, own in zip(self.sequences, self.positions, strict=True):
            for image in sequence.images:
                if image.start < own.stop and own.start < image.stop and own:
                    at = image.start + np.flatnonzero(sequence.tokens[image.start : image.stop] == image_token)
                    first, stop = np.searchsorted(at, [own.start, own.stop]).tolist()
                    found.append(Placement(image, at[first:stop] + first_row - own.start, first, len(at)))
            first_row += len(own)
        return found


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    layout: Layout
    scored: Scored
    temperature: float = 1.0  # divides the logits
    teacher: Any = None  # an `ops.divergence.Teacher`; the head then gives each entry's divergence from it
    types: Tensor | None = None  # [tokens]
    predicts: bool = False  # whether a language-model head also gives each entry's likeliest token
    images: BatchImages | None = None

    def to(self, device: torch.device) -> "Batch":
        scored = self.scored.to(device)
        tokens, positions = sent(self.tokens, device), sent(self.positions, device)
        types = None if self.types is None else sent(self.types, device)
        return replace(self, tokens=tokens, positions=positions, scored=scored, types=types)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies to the device through pinned memory, so that the host does not wait for the GPU."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _sent_together(columns: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """Sends columns of one length in a single copy."""
    return dict(zip(columns, sent(torch.stack([*columns.values()]), device), strict=True)) if columns else {}
