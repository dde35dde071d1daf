"""The summary of each run, and its data and settings beside those of the others."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from packtrain.report.runs import Run
from packtrain.report.series import Floats
from packtrain.report.units import BYTES, COUNT, PLAIN, SHARE, Unit

ABSENT = "\N{EN DASH}"


@dataclass(frozen=True)
class Comparison:
    differing: dict[str, list[str]]
    shared: dict[str, str]
    unset: list[str]  # in every run


def summary_of(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Each figure that any run has, for all of them."""

    def column(metric: str, pick: Callable[[Floats], Any], unit: Unit) -> list[str]:
        known = (run.metrics[metric].finite if metric in run.metrics else np.empty(0) for run in runs)
        return [unit(pick(values)) if len(values) else ABSENT for values in known]

    columns = {
        "Last reward": column("reward", lambda values: values[-1], PLAIN),
        "Best eval reward": column("eval_reward", np.max, PLAIN),
        "Last loss": column("loss", lambda values: values[-1], PLAIN),
        "Best eval loss": column("eval_loss", np.min, PLAIN),
        "Tokens": column("num_tokens", np.max, COUNT),
        "Epochs": column("epoch", lambda values: round(values[-1], 2), PLAIN),
        "Median tokens/s": column("tokens_per_second", np.median, COUNT),
        "Share of peak": column("share_of_peak", np.median, SHARE),
        "Peak memory": column("memory/peak_bytes", np.max, BYTES),
    }
    for index, run in enumerate(runs):
        if "loss" in run.metrics and np.isnan(run.metrics["loss"].values[-1:]).any():
            columns["Last loss"][index] = "not finite"
    if all("reward" in run.metrics for run in runs):  # a policy's loss stays near 0, and says nothing of its progress
        del columns["Last loss"], columns["Best eval loss"]
    return {title: cells for title, cells in columns.items() if set(cells) != {ABSENT}}


def settings_of(runs: Sequence[Run]) -> Comparison:
    names = sorted({name for run in runs for name in run.record.settings})
    return _compared([{"method": run.record.method, **dict.fromkeys(names), **run.record.settings} for run in runs])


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
