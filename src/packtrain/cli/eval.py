"""Evaluate models on the same rows, and compare them with standard errors."""

from packtrain.console.terminal import emit, say
from packtrain.tools.eval.options import EvalCommandOptions


def run(options: EvalCommandOptions) -> None:
    from packtrain.tools.eval.comparison import line_of, table_of
    from packtrain.tools.eval.evaluation import evaluate

    first, lines = None, []
    for result in evaluate(options):
        first = first or result
        lines.append(line_of(result, first))
        emit(lines[-1])
    say("\n".join(table_of(lines)))
