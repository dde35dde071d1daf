"""Numbers as short text."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Unit:
    multiples: tuple[tuple[float, str], ...]  # rising

    def multiple_for(self, value: float) -> tuple[float, str]:
        return max((each for each in self.multiples if each[0] <= abs(value)), default=self.multiples[0])

    def __call__(self, value: float) -> str:
        factor, suffix = self.multiple_for(value) if value else (1, "")
        return digits(value / factor, 4 if self is PLAIN else 3) + suffix


def digits(value: float, count: int) -> str:
    rounded = float(f"{value:.{count}g}")
    if rounded and not 1e-3 <= abs(rounded) < 1e6:
        return re.sub(r"\.?0*e\+?(-?)0*", r"e\1", f"{rounded:.{count - 1}e}")
    return f"{rounded + 0:,.12g}"  # adding turns -0 into 0


PLAIN = Unit(((1, ""),))
COUNT = Unit(((1, ""), (1e3, "k"), (1e6, "M"), (1e9, "B"), (1e12, "T")))
SHARE = Unit(((0.01, "%"),))
SECONDS = Unit(((1e-6, " µs"), (1e-3, " ms"), (1, " s")))
BYTES = Unit(((1, " B"), (2**10, " KiB"), (2**20, " MiB"), (2**30, " GiB"), (2**40, " TiB")))
