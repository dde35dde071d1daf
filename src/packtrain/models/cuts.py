"""Where the tensors of a narrowed model lie in the whole ones."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor


class Cut(NamedTuple):
    """The narrow tensor is these spans of the whole one, end to end."""

    dim: int
    spans: tuple[slice, ...]
    length: int  # of the whole one, along `dim`

    def parts_of(self, whole: Tensor) -> list[Tensor]:
        """Only rows are ever cut into several spans."""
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
