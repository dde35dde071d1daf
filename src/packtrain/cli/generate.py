"""Print each prompt's completion as a line of JSON."""

import json

from packtrain.config.commands import GenerateOptions
from packtrain.console.terminal import emit


def run(options: GenerateOptions) -> None:
    from packtrain.tools.generate import generate

    for lines in generate(options):
        emit("\n".join(map(json.dumps, lines)))
