"""Amounts by name, as bars of one scale."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from packtrain.report.records import DataSummary, MemoryReport, Plan
from packtrain.report.units import BYTES


class Bar(NamedTuple):
    name: str
    percent: float
    amount: str
    is_ours: bool


Amounts = Iterable[tuple[str, float | None]]


def plan_bars(plan: Plan) -> list[Bar]:
    return _bars(_largest_first(plan.parts), [], BYTES)


def memory_bars(memory: MemoryReport) -> list[Bar]:
    others: list[tuple[str, float | None]] = []
    if memory.fragmented_bytes is not None:
        others.append(("fragmented", memory.fragmented_bytes))
    for process in memory.other_processes:
        details = ", ".join(filter(None, [f"pid {process.pid}" if process.pid else "", str(process.owner)]))
        others.append((f"{process.name or 'another process'}{f' ({details})' * bool(details)}", process.bytes))
    return _bars(_largest_first(memory.parts), others, BYTES)


def length_bars(data: DataSummary) -> list[Bar]:
    return _bars([(f"up to {bound:,}", count) for bound, count in sorted(data.lengths.items())], [], "{:,.0f}".format)


def _largest_first(parts: dict[str, float | None]) -> Amounts:
    return sorted(((name.replace("_", " "), size) for name, size in parts.items()), key=lambda part: -(part[1] or 0))


def _bars(ours: Amounts, others: Amounts, text: Callable[[float], str]) -> list[Bar]:
    rows = [(*each, True) for each in ours] + [(*each, False) for each in others]
    most = max([1, *(amount or 0 for _, amount, _ in rows)])
    return [
        Bar(name, round(max(amount or 0, 0) / most * 100, 1), "unknown" if amount is None else text(amount), is_ours)
        for name, amount, is_ours in rows
    ]
