"""What a part of the report holds, whether or not it could be examined."""

from collections.abc import Callable
from typing import Any

from packtrain.credentials import redacted
from packtrain.errors import first_line

Findings = dict[str, Any]


def attempt(examine: Callable[[], Findings]) -> Findings:
    try:
        return examine()
    except Exception as error:
        cause = error.__cause__ or error  # transformers hides a failed import behind an error of its own
        return {"error": redacted(f"{type(cause).__name__}: {first_line(cause)}")}


def has_error(findings: object) -> bool:
    if isinstance(findings, dict):
        return "error" in findings or any(map(has_error, findings.values()))
    return isinstance(findings, list) and any(map(has_error, findings))
