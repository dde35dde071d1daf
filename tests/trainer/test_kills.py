"""The scripts in benchmarks/ that concern checkpoints, in their short forms."""

import json

import pytest

from tests.support.scripts import output_of

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "options",
    [
        "--kills 3 --seed 1",
        "--kills 2 --seed 1 --nproc 2",
        pytest.param("--kills 4 --seed 1 --nproc 2", marks=pytest.mark.full),
    ],
)
def test_a_run_killed_in_saves_and_later_epochs_equals_an_unbroken_one(options):
    report = json.loads(output_of(f"faults.py {options}").splitlines()[-1])
    assert report["inside_a_save"] >= 1
    assert report["equal_weights"]
    assert report["equal_metrics"]


def test_the_stall_of_a_save_can_be_measured():
    report = json.loads(output_of("saving.py --workload tiny --saves 2"))
    assert [row["stall_seconds"] > 0 for row in report["in_background"]] == [True, True]
