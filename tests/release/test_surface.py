import runpy

import pytest

import packtrain
from packtrain.cli.main import COMMANDS, main
from packtrain.config.parsing import keys_of
from tests.release import surface
from tests.support.real import ROOT


def test_every_recorded_name_flag_and_default_is_still_offered():
    assert not surface.recorded() - surface.current()


def test_nothing_becomes_public_unrecorded():
    assert not surface.current() - surface.recorded(), "if it deserves to last, run: python -m tests.release.surface"


def test_the_manual_has_every_public_name():
    manual = (ROOT / "docs/python.md").read_text()
    assert [name for name in packtrain.__all__ if f"`{name}`" not in manual and f".{name}`" not in manual] == []


def test_the_option_reference_is_current():
    page = runpy.run_path(ROOT / "docs/write_options.py")["page"]()
    assert (ROOT / "docs/options.md").read_text() == page, "run: python docs/write_options.py"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_every_flag_once_and_the_common_ones_first(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    lines = capsys.readouterr().out.splitlines()
    shown = [line.split()[0][2:].replace("-", "_") for line in lines if line.startswith("  --")]
    schema = COMMANDS[command].options
    assert sorted(shown) == sorted(["config", *keys_of(schema)])
    assert tuple(shown[1 : 1 + len(schema.common)]) == schema.common
