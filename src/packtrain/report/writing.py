"""Puts the page on disk, whole, and only where nothing else would be lost."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from packtrain.credentials import public_name
from packtrain.errors import UsageError
from packtrain.report.options import ReportOptions
from packtrain.report.page import OPENING, render
from packtrain.report.runs import read_runs
from packtrain.storage import partial_path, write_text

logger = logging.getLogger(__name__)


def write_report(options: ReportOptions) -> None:
    if "://" in options.output:
        raise UsageError(f"{public_name(options.output)} looks like a URL. Give --output a local file.")
    runs = read_runs(options.runs)
    page, path = render(runs), Path(os.path.realpath(options.output))
    try:
        if path.exists() and not _is_report(path):
            raise UsageError(f"{options.output} exists and is not a packtrain report. Give --output another file name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, page)
    except OSError as error:
        with suppress(OSError):
            partial_path(path).unlink()
        raise UsageError(f"{options.output} cannot be written: {error.strerror}. Choose another --output.") from error
    for run in runs:
        for notice in run.notices:
            logger.warning("%s: %s", run.name, notice)


def _is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(len(OPENING)) == OPENING
