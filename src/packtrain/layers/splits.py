"""Where a tensor rank's part of a parameter lies in the whole one."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor


class Split(NamedTuple):
    """This rank's tensor is these spans of the whole one, end to end."""

    dim: int
    spans: tuple[slice, ...]
    length: int  # of the whole one, along `dim`

    @classmethod
    def of(cls, dim: int, sections: Sequence[int], rank: int, parts: int) -> "Split":
        """Takes the same share of each section."""
        pairs = zip(accumulate(sections, initial=0), sections, strict=False)
        spans = (slice(at + size * rank // parts, at + size * (rank + 1) // parts) for at, size in pairs)
        return cls(dim, tuple(spans), sum(sections))

    def parts_of(self, whole: Tensor) -> list[Tensor]:
        """Only rows are ever split into several spans."""
        return [whole.narrow(self.dim, span.start, span.stop - span.start) for span in self.spans]

    def rectangles(self, first: int, stop: int) -> Iterator[tuple[int, int, tuple[int, int]]]:
        """Splits those rows of the narrow tensor into first rows, stops, and corners in the whole one."""
        if self.dim == 1:
            yield first, stop, (first, self.spans[0].start)
            return
        start = 0
        for span in self.spans:
            end = start + span.stop - span.start
            if (low := max(first, start)) < (high := min(stop, end)):
                yield low, high, (span.start + low - start, 0)
            start = end
