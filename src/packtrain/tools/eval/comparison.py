"""The results of `eval`: a JSON object for each model, and a table of them side by side."""

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

from packtrain.credentials import public_name
from packtrain.tools.eval.evaluation import Result
from packtrain.trainer.logging.metrics import for_json, redacted_completion

logger = logging.getLogger(__name__)

Line = dict[str, Any]


def line_of(result: Result, first: Result) -> Line:
    """A later model's line also has its differences from the `first`, whose standard errors are paired by row."""
    metrics, influences = result.evaluation.metrics, result.evaluation.influences
    errors = {name: influences[name].standard_error for name in metrics if name in influences}
    line: Line = {"model": public_name(result.model), "rows": result.rows["rows"], **for_json(metrics)}
    line["standard_errors"] = _unless_lacking(metrics, errors)
    if result is not first:
        if result.rows["fingerprint"] != first.rows["fingerprint"]:
            logger.warning(
                "%s reads the data as other tokens than %s does, so their figures for a token are not comparable.",
                *(result.model, first.model),
            )
        before = first.evaluation
        shared = [name for name in errors if name in before.influences]
        differences = {name: metrics[name] - before.metrics[name] for name in shared}
        line["differences"] = for_json(differences)
        paired = {name: influences[name].minus(before.influences[name]).standard_error for name in shared}
        line["difference_standard_errors"] = _unless_lacking(differences, paired)
    if completions := result.evaluation.completions:
        line["completions"] = list(map(redacted_completion, completions))
    return line


def _unless_lacking(values: dict[str, float], errors: dict[str, float]) -> dict[str, float | None]:
    """A value that is not finite has no error, though some of its rows may give one."""
    return for_json({name: error if math.isfinite(values[name]) else math.nan for name, error in errors.items()})


def table_of(lines: Sequence[Line]) -> Iterator[str]:
    """Has the metrics with a standard error. Models are numbered, since their names are long."""
    names = list(dict.fromkeys(name for line in lines for name in line["standard_errors"]))
    columns = [["", *names]]
    for number, line in enumerate(lines, 1):
        yield f"[{number}] {line['model']}"
        columns.append([f"[{number}]", *(_cell(line.get(name), line["standard_errors"].get(name)) for name in names)])
        if gains := line.get("differences"):
            errors = line["difference_standard_errors"]
            columns.append([f"[{number}] - [1]", *(_cell(gains.get(name), errors.get(name), "+") for name in names)])
    widths = [max(map(len, column)) for column in columns]
    for label, *cells in zip(*columns, strict=True):
        yield "  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])


def _cell(value: float | None, error: float | None, sign: str = "") -> str:
    if value is None:
        return "-"
    return f"{value:{sign}.4f}" + ("" if error is None else f" ± {error:.4f}")
