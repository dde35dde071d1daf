import json

import pytest

from packtrain.cli.main import main


@pytest.fixture
def doctor(capsys):
    """The exit status, and the report as text or as JSON."""

    def call(*flags):
        status, printed = main(["doctor", *flags]), capsys.readouterr().out
        return status, json.loads(printed, parse_constant=pytest.fail) if flags else printed

    return call
