"""What is evaluated on is never trained on."""

import json
import shutil
from pathlib import Path

import pytest

from packtrain import UsageError, sft
from packtrain.data.sources import open_sources
from tests.support import tiny
from tests.support.data import options_of


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("d").mkdir()
    for name in ("a", "b", "test"):
        tiny.write_jsonl(Path(f"d/{name}.jsonl"), [{"text": name}])


def trained_on(data, eval_data, **options):
    sources, _ = open_sources(options_of(data, **options), eval_data)
    return [row.fields["text"] for source in sources for row, _ in source.rows()]


@pytest.mark.parametrize("data", ["d", "d/*.jsonl", "d/**", ["d/a.jsonl", "d/test.jsonl", "d/b.jsonl"]], ids=str)
def test_an_evaluation_file_is_left_out_under_any_name(data, tmp_path, caplog):
    Path("soft.jsonl").symlink_to("d/test.jsonl")
    Path("hard.jsonl").hardlink_to("d/test.jsonl")
    Path("linked").symlink_to("d")
    shutil.copy("d/test.jsonl", "copy.jsonl")
    spellings = ["d/test.jsonl", "./d/../d/test.jsonl", f"file://{tmp_path}/d/test.jsonl", "d/t*", "d:test"]
    for held in [*spellings, "soft.jsonl", "hard.jsonl", "linked/test.jsonl", "copy.jsonl"]:
        caplog.clear()
        assert trained_on(data, held) == ["a", "b"]
        assert "Left out of training, as also in --eval-data: d/test.jsonl\n" in caplog.text


def test_a_glob_leaves_out_the_evaluation_file_in_its_other_formats():
    Path("d/test.csv").write_text("text\ntest\n")
    assert trained_on("d/*", "d/test.jsonl") == ["a", "b"]


@pytest.mark.parametrize(("data", "held"), [("d/a.jsonl", "d/a.jsonl"), ("d/a.jsonl", "d/*"), ("d/*", "d/**")])
def test_a_job_with_nothing_left_is_refused(data, held):
    with pytest.raises(UsageError, match="is also in --eval-data, so nothing is left to train on"):
        trained_on(data, held)


def test_a_weight_is_never_moved_to_another_source():
    with pytest.raises(UsageError, match=r"All of d/a\.jsonl is also in --eval-data. Remove it from --data"):
        trained_on(["d/a.jsonl", "d/b.jsonl"], "d/a.jsonl", data_weights=[3, 1])


def test_the_cache_tells_the_selections_apart():
    inputs = [open_sources(options_of("d/*"), held)[0][0].input for held in (None, "d/a.jsonl", "d/b.jsonl")]
    assert len({each.identity() for each in inputs}) == 3


def test_a_run_resumes_without_the_file_from_another_folder(model_folder, tmp_path, monkeypatch):
    job = {"model": model_folder, "output_dir": tmp_path / "run", "batch_size": 1, "lr_scheduler_type": "constant"}
    sft(**job, data="d/*.jsonl", eval_data="d/test.jsonl", max_steps=1)
    monkeypatch.chdir("d")
    last = sft(model_folder, "*.jsonl", tmp_path / "run", resume=True, max_steps=2)
    assert (last["step"], last["epoch"]) == (2, 1)


@pytest.mark.parametrize("remedy", [{"eval_data": "held.jsonl"}, {"eval_fraction": 0}], ids=str)
def test_a_stored_run_that_trained_on_its_evaluation_file_goes_on_without_that_evaluation(model_folder, remedy):
    job = {"model": model_folder, "data": "d/*.jsonl", "output_dir": "run", "lr_scheduler_type": "constant"}
    sft(**job, max_steps=1)
    record = json.loads(Path("run/run.json").read_text())
    record["settings"]["eval_data"] = "d/test.jsonl"
    Path("run/run.json").write_text(json.dumps(record))
    tiny.write_jsonl(Path("held.jsonl"), [{"text": "c"}])
    with pytest.raises(UsageError, match="changed"):
        sft(**job, resume=True, max_steps=2)
    assert sft(**job, resume=True, max_steps=2, **remedy)["step"] == 2
