"""Merge an adapter, cast a model, or turn a checkpoint into a model folder."""

from packtrain.config.commands import ExportOptions
from packtrain.console.terminal import emit


def run(options: ExportOptions) -> None:
    from packtrain.tools.export import export

    export(options)
    emit(options.output_dir)
