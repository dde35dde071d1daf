"""Print each row's log-probability, or a classifier's prediction, as a line of JSON."""

from packtrain.config.commands import ScoreOptions
from packtrain.console.terminal import emit


def run(options: ScoreOptions) -> None:
    from packtrain.tools.score import score

    for result in score(options):
        emit(result)
