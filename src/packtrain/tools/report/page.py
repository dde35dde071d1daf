"""Fills the templates, and writes the page atomically and over no file but an earlier report.

The templates escape all text, and a content security policy admits only our style and script.
"""

import base64
import hashlib
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from packtrain.console.terminal import printable
from packtrain.credentials import public_name, redacted
from packtrain.errors import UsageError
from packtrain.storage.files import partial_path, write_text
from packtrain.tools.report import tables, timeline
from packtrain.tools.report.charts import charts_of, step_axis
from packtrain.tools.report.completions import (
    by_prompt,
    extras_of,
    gist_of,
    is_its_gist,
    prompt_of,
    shortened,
    turns_of,
)
from packtrain.tools.report.evaluations import changes_of, comparison_notices, questions_of
from packtrain.tools.report.runs import Run, read_runs
from packtrain.tools.report.units import BYTES, PLAIN
from packtrain.version import __version__

logger = logging.getLogger(__name__)
# Every report starts so, which is how a later one knows that it may take the file's place.
_OPENING = (
    '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<meta name="generator" content="packtrain report">'
)


def write_report(folders: list[str], output: str) -> None:
    if "://" in output:
        raise UsageError(f"{public_name(output)} looks like a URL. Give --output a local file.")
    runs = read_runs(folders)
    page = _render(runs)
    path = Path(os.path.realpath(output))
    try:
        if path.exists() and not _is_report(path):
            raise UsageError(f"{output} exists and is not a packtrain report. Give --output another file name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, page)
    except OSError as error:
        with suppress(OSError):
            partial_path(path).unlink()
        raise UsageError(f"{output} cannot be written: {error.strerror}. Choose another --output.") from error
    for run in runs:
        for notice in run.notices:
            logger.warning("%s: %s", run.name, notice)
    for notice in comparison_notices(runs):
        logger.warning("%s", notice)


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(len(_OPENING)) == _OPENING


def _render(runs: Sequence[Run]) -> str:
    loader = PackageLoader("packtrain.tools.report", "assets")
    templates = Environment(
        loader=loader,
        autoescape=True,
        finalize=_fit_to_share,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style, script = (loader.get_source(templates, name)[0] for name in ("style.css", "readout.js"))
    # After a resume, events may lie beyond the last line of the metrics.
    steps = step_axis(max(step for run in runs for step in (run.last_step, *(each.step or 0 for each in run.events))))
    templates.globals.update(runs=runs, steps=steps, tables=tables, timeline=timeline, size=BYTES)
    templates.globals.update(plain=PLAIN, shortened=shortened)
    templates.globals.update(extras_of=extras_of, by_prompt=by_prompt, turns_of=turns_of)
    templates.globals.update(changes_of=changes_of, gist_of=gist_of, is_its_gist=is_its_gist, prompt_of=prompt_of)
    return _OPENING + templates.get_template("page.html").render(
        sections=charts_of(runs, steps),
        questions=questions_of(runs),
        comparison_notices=comparison_notices(runs),
        style=style,
        script=script,
        policy=f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; img-src data:; "
        "base-uri 'none'; form-action 'none'",
        version=__version__,
        now=datetime.now().astimezone(),
    )


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _fit_to_share(value: object) -> object:
    """Hides secrets, such as a signed URL in a failure's message, and escapes characters that reorder or hide text."""
    return printable(redacted(value)) if type(value) is str else value
