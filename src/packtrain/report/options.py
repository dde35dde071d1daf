"""The options of `packtrain report`."""

from pydantic import Field

from packtrain.config.base import Name, Options


class ReportOptions(Options):
    """report"""

    positional = "runs"

    runs: list[Name] = Field(min_length=1)
    """one or more run folders, finished or not"""
    output: Name = "report.html"
    """the page to write; only an earlier report is overwritten"""
