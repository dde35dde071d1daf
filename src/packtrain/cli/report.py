"""Write one HTML page that shows a run, or compares several."""

from pydantic import Field

from packtrain.config.base import Name, Options
from packtrain.console.terminal import emit, printable


class ReportOptions(Options):
    """report"""

    positional = "runs"

    runs: list[Name] = Field(min_length=1)
    """one or more run folders, finished or not"""
    output: Name = "report.html"
    """the page to write; only an earlier report is overwritten"""


def run(options: ReportOptions) -> None:
    from packtrain.tools.report.page import write_report

    write_report(options.runs, options.output)
    emit(printable(options.output))
