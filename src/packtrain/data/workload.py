"""What some examples ask of a model: enough to count their arithmetic, and to know a run's worst micro-batch."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from packtrain.batch import Example, Segment, TokenSequence
from packtrain.data.corpus import Selection
from packtrain.data.steps import StepPlan

_STEPS_SAMPLED, _EXAMPLES_SAMPLED = 16, 2048
_IMAGE_COUNTS = "images", "image_tokens", "tokens"


class BatchWorkload(NamedTuple):
    segments: Sequence[Segment]
    scored: int

    @classmethod
    def of(cls, examples: Iterable[Example]) -> Self:
        segments, scored = list[Segment](), 0
        for example in examples:
            segments += example.segments
            scored += example.num_scored
        return cls(segments, scored)

    @property
    def tokens(self) -> int:
        return sum(segment.length for segment in self.segments)

    def pairs(self, window: int | None) -> int:
        """Of a query and a key that it sees."""

        def up_to(position: int) -> int:
            rising = min(position, window or position)
            return rising * (rising + 1) // 2 + (position - rising) * rising

        return sum(up_to(segment.start + segment.length) - up_to(segment.start) for segment in self.segments)


class Extent(NamedTuple):
    largest: int  # tokens that cannot be cut apart
    total: int  # the most that one call packs
    smallest: int = 0  # no sequence has fewer tokens

    def most_tokens(self, micro_batch_tokens: int, ranks: int) -> int:
        """In a micro-batch."""
        share = min(self.total, self.total // ranks + self.largest * (self.total % max(self.largest * ranks, 1) > 0))
        return max(min(micro_batch_tokens, share), self.largest)


class Trees(NamedTuple):
    """The most that any example shares."""

    forks: int = 0  # sequences that start inside another
    trunk: int = 0  # tokens before a fork

    @classmethod
    def covering(cls, trees: Iterable[tuple[int, int]]) -> Self:
        return cls(*map(max, zip(*trees, strict=True)))


class Sampling(NamedTuple):
    """For a method whose examples are groups of completions that it samples."""

    most_sequences: int
    most_cache_bytes: float | None
    iterations: int  # steps on each batch
    scores_reference: bool
    holds_reference: bool  # as a second model


class ImageLoad(NamedTuple):
    share: float  # of the computed tokens that are images'
    mean: float  # the tokens of an image
    largest: int

    @classmethod
    def of(cls, summaries: Sequence[Mapping[str, Any]]) -> Self | None:
        """From the sources' summaries. None if they have no image."""
        images, in_images, tokens = (sum(each.get(key, 0) for each in summaries) for key in _IMAGE_COUNTS)
        if not images:
            return None
        return cls(in_images / tokens, in_images / images, max(each.get("largest_image", 0) for each in summaries))

    def most_tokens(self, tokens: int) -> float:
        """In a micro-batch of so many, which may have more than its share."""
        return min(tokens, max(1.25 * self.share * tokens, self.largest))


class Workload(NamedTuple):
    steps: Sequence[Sequence[Example]]  # a sample
    trained: Extent
    evaluated: Extent
    per_token: bool  # the objective is, so that trees can be split
    trees: Trees
    sampling: Sampling | None = None
    longest_reply: int = 0  # the tokens of a prompt and its reply, if an evaluation generates those
    images: ImageLoad | None = None

    @classmethod
    def of_steps(cls, steps: Sequence[Sequence[Example]], *, per_token: bool = True) -> Self:
        examples = [example for step in steps for example in step]
        largest = max(uncut_tokens(example, per_token) for example in examples)
        smallest = min(len(sequence.tokens) for example in examples for sequence in example.sequences)
        trained = Extent(largest, max(BatchWorkload.of(step).tokens for step in steps), smallest)
        starts = ([segment.start for segment in example.segments] for example in examples)
        trees = Trees.covering((sum(map(bool, each)), max(each)) for each in starts)
        return cls(steps, trained, Extent(0, 0), per_token, trees)

    @classmethod
    def of_run(cls, plan: StepPlan, evaluated: Selection, max_length: int, *, per_token: bool) -> Self:
        """Every example counts for the extents and the trees, not only those of the sample."""
        steps: list[list[Example]] = []
        for number in range(1, min(plan.total, _STEPS_SAMPLED) + 1):
            if sum(map(len, steps)) < _EXAMPLES_SAMPLED:
                steps.append(plan[number].examples)
        sizes = (*plan.most_tokens(), *evaluated.most_tokens())
        largest = (min(each, max_length) if per_token else each for each in sizes[::2])
        trained, held = map(Extent, largest, sizes[1::2])
        trees = Trees.covering(store.most_shared() for store in plan.corpus.with_trees)
        return cls(steps, trained._replace(smallest=plan.least_tokens()), held, per_token, trees)


def uncut_tokens(example: Example, per_token: bool) -> int:
    return example.longest if per_token else example.num_tokens


def blank_example(length: int, sequences: int = 1) -> Example:
    """Sequences that share nothing and are scored throughout. They take no memory."""
    blank = TokenSequence(np.broadcast_to(np.int32(0), length), np.broadcast_to(np.float32(1), length))
    return Example((blank,) * sequences, (Segment(-1, 0, length),) * sequences)


@lru_cache(256)
def blank_group(prompt: int, length: int, completions: int) -> Example:
    """They differ from their first token on, so that a part of the group shares no more than the whole."""
    is_written = np.arange(length) >= prompt
    weights = is_written.astype(np.float32)
    sequences = tuple(TokenSequence(is_written * np.int32(number), weights) for number in range(completions))
    return Example(sequences, (Segment(-1, 0, length), *[Segment(0, prompt, length - prompt)] * (completions - 1)))
