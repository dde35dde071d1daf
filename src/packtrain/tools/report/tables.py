"""The page's tables and bar lists: each run's summary, its data and settings beside the others', and its memory."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from packtrain.methods.registry import METHODS
from packtrain.tools.report.records import DataSummary, MemoryReport, Plan
from packtrain.tools.report.runs import Run
from packtrain.tools.report.series import Floats
from packtrain.tools.report.units import BYTES, COUNT, PLAIN, SHARE, Unit

ABSENT = "\N{EN DASH}"


@dataclass(frozen=True)
class Comparison:
    differing: dict[str, list[str]]
    shared: dict[str, str]
    unset: list[str]  # in every run


def summary_of(runs: Sequence[Run]) -> dict[str, list[str]]:
    """The summary table, by column. A figure that no run has is left out."""

    def column(metric: str, pick: Callable[[Floats], Any], unit: Unit) -> list[str]:
        known = (run.metrics[metric].finite if metric in run.metrics else np.empty(0) for run in runs)
        return [unit(pick(values)) if len(values) else ABSENT for values in known]

    columns = {
        "Last reward": column("reward", lambda values: values[-1], PLAIN),
        "Last loss": column("loss", lambda values: values[-1], PLAIN),
        "Tokens": column("num_tokens", np.max, COUNT),
        "Epochs": column("epoch", lambda values: round(values[-1], 2), PLAIN),
        "Median tokens/s": column("tokens_per_second", np.median, COUNT),
        "MFU": column("share_of_peak", np.median, SHARE),
        "Peak memory": column("memory/peak_bytes", np.max, BYTES),
    }
    for index, run in enumerate(runs):
        if "loss" in run.metrics and np.isnan(run.metrics["loss"].values[-1:]).any():
            columns["Last loss"][index] = "not finite"
    if all("reward" in run.metrics for run in runs):  # a policy's loss stays near 0, and says nothing of its progress
        del columns["Last loss"]
    return {title: cells for title, cells in columns.items() if set(cells) != {ABSENT}}


def settings_of(runs: Sequence[Run]) -> Comparison:
    names = sorted({name for run in runs for name in run.record.settings} - ({"output_dir"} if runs[1:] else set()))
    return _compared([{"method": run.record.method, **{name: _setting(run, name) for name in names}} for run in runs])


def _setting(run: Run, name: str) -> object:
    """A run that is older than an option had its default."""
    method = METHODS.get(run.record.method)
    option = method.options.model_fields.get(name) if method else None
    return run.record.settings.get(name, None if option is None or option.is_required() else option.default)


def machines_of(runs: Sequence[Run]) -> Comparison:
    return _compared([{"device": run.record.device, **run.record.versions} for run in runs])


def data_of(runs: Sequence[Run]) -> Comparison:
    return _compared([_data_facts(run) for run in runs])


def _data_facts(run: Run) -> dict[str, Any]:
    data = run.record.data
    facts = {name.replace("_", " "): _grouped(value) for name, value in (data.model_extra or {}).items()}
    facts |= {f"dropped: {reason}": f"{count or 0:,.0f}" for reason, count in data.dropped.items()}
    for number, source in enumerate(data.sources, 1):
        counts = (
            f"{_grouped(source[key])} {key.replace('_', ' ')}" for key in ("rows_kept", "tokens") if key in source
        )
        facts[f"source {number}"] = ", ".join([_text(source.get("name")), *counts])
    return facts


def _compared(facts: Sequence[Mapping[str, Any]]) -> Comparison:
    rows = {name: [_text(each.get(name)) for each in facts] for every in facts for name in every}
    alike = {name: cells[0] for name, cells in rows.items() if len(set(cells)) == 1}
    return Comparison(
        differing={name: cells for name, cells in rows.items() if name not in alike},
        shared={name: cell for name, cell in alike.items() if cell != ABSENT},
        unset=[name for name, cell in alike.items() if cell == ABSENT],
    )


def _grouped(value: object) -> object:
    return f"{value:,}" if type(value) is int else value


def _text(value: object) -> str:
    if value in (None, "", [], {}):
        return ABSENT
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))  # a default of 500 and a given 500.0 are one setting
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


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
