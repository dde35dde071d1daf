"""A resumed run keeps its layout for as long as it has the same ranks."""

import json

import pytest

from packtrain.trainer.run_dir.resume import with_stored
from packtrain.trainer.run_dir.run import RunFolder

CHOSEN = {"sharding": "full", "tensor_parallel": 2}


@pytest.fixture
def layout(tmp_path, monkeypatch):
    """The layout's options on resuming a run of four ranks on each node. `torchrun` has its nodes and their ranks."""

    def resume(settings, given, torchrun=None, **facts):
        record = {"method": "sft", "settings": {"nproc": 4} | settings, "data": {}, "total_steps": 1, "started": ""}
        (tmp_path / "run.json").write_text(json.dumps(record | {"format_version": 2} | facts))
        if torchrun:
            nodes, each = torchrun
            for name, value in {
                "RANK": 0,
                "LOCAL_RANK": 0,
                "WORLD_SIZE": nodes * each,
                "LOCAL_WORLD_SIZE": each,
            }.items():
                monkeypatch.setenv(name, str(value))
        options = with_stored(RunFolder(str(tmp_path), "sft", resume=True), given)
        return {key: value for key, value in options.items() if key.endswith(("sharding", "_parallel"))}

    return resume


@pytest.mark.parametrize(
    ("ranks", "given", "torchrun", "expected"),
    [
        (4, {}, None, CHOSEN),
        (4, {"nproc": "4", "tensor_parallel": 2}, None, CHOSEN),  # the first command, with --resume
        (8, {}, (2, 4), CHOSEN),
        (4, {"nproc": 3}, None, {}),
        (4, {"pipeline_parallel": 2}, None, {"pipeline_parallel": 2}),
        (4, {"sharding": "auto"}, None, {"sharding": "auto"}),
        (8, {}, None, {}),
        (8, {}, (1, 4), {}),
        (4, {}, (1, 3), {}),
    ],
)
def test_only_other_ranks_or_options_discard_it(layout, ranks, given, torchrun, expected):
    assert layout(CHOSEN, given, torchrun, ranks=ranks) == expected


@pytest.mark.parametrize(
    ("settings", "given", "expected"),
    [
        ({}, {}, "full"),
        ({"load_in_4bit": True}, {}, "replicated"),
        ({"nproc": 1}, {}, "auto"),
        ({}, {"nproc": 2}, None),
    ],
)
def test_a_run_of_the_first_format_keeps_what_its_default_meant(layout, settings, given, expected):
    assert layout(settings | {"sharding": "auto"}, given, format_version=1).get("sharding") == expected
