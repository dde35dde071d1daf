"""Merge an adapter, cast a model, convert it to GGUF, or upload it to the Hub."""

from packtrain.config.commands import ExportOptions
from packtrain.console.terminal import emit


def run(options: ExportOptions) -> None:
    from packtrain.tools.export import export_with

    emit(export_with(options))
