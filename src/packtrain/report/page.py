"""Fills the templates. They escape all text, and the page's policy lets only its own style and script run."""

import base64
import hashlib
from collections.abc import Sequence
from datetime import datetime
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined

from packtrain.credentials import redacted
from packtrain.report import bars, tables, timeline
from packtrain.report.axes import step_axis
from packtrain.report.charts import charts_of
from packtrain.report.completions import extras_of, shortened
from packtrain.report.runs import Run
from packtrain.report.units import BYTES, PLAIN
from packtrain.terminal import printable
from packtrain.version import __version__

# Every report starts so, which is how a later one knows that it may take the file's place.
OPENING = (
    '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<meta name="generator" content="packtrain report">'
)


def render(runs: Sequence[Run]) -> str:
    templates = Environment(
        loader=PackageLoader("packtrain.report", "assets"),
        autoescape=True,
        finalize=_fit_to_share,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style, script = (_asset(name) for name in ("style.css", "readout.js"))
    # After a resume, events may lie beyond the last line of the metrics.
    steps = step_axis(max(step for run in runs for step in (run.last_step, *(each.step or 0 for each in run.events))))
    templates.globals.update(runs=runs, steps=steps, bars=bars, tables=tables, timeline=timeline, size=BYTES)
    templates.globals.update(plain=PLAIN, shortened=shortened, extras_of=extras_of)
    return OPENING + templates.get_template("page.html").render(
        sections=charts_of(runs, steps),
        style=style,
        script=script,
        policy=f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; img-src data:; "
        "base-uri 'none'; form-action 'none'",
        version=__version__,
        now=datetime.now().astimezone(),
    )


def _asset(name: str) -> str:
    return files("packtrain.report").joinpath("assets", name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _fit_to_share(value: object) -> object:
    """A failure's message may quote a signed URL, and a name may hold characters that reorder or hide its text."""
    return printable(redacted(value)) if type(value) is str else value
