"""`--model` and `export` read a run on S3 as they read its folder."""

import json
import shutil

import pytest
from huggingface_hub import constants

from packtrain import Engine, UsageError, export, sft
from tests.support.faults import die_in_step
from tests.support.runs import repeatable_metrics_of


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets"


@pytest.fixture
def job(job, s3, mirror, tmp_path):
    return job | {"output_dir": s3.url, "cache_dir": tmp_path / "cache", "save_steps": 2, "max_steps": 4}


def files_of(folder):
    return {
        file.name: file.read_bytes() for file in folder.iterdir() if file.name not in ("README.md", ".packtrain.json")
    }


@pytest.mark.slow
def test_a_run_is_exported_as_its_folder_is_while_it_goes_on_and_once_it_has_finished(job, s3, mirror, tmp_path):
    def assert_as_from_a_copy(name):
        export(s3.url + "/", tmp_path / name)
        export(s3.download(tmp_path / f"{name} copy" / "one"), tmp_path / f"{name} local")
        assert files_of(tmp_path / name) == files_of(tmp_path / f"{name} local")
        cards = [(tmp_path / each / "README.md").read_text() for each in (name, f"{name} local")]
        assert cards[0] == cards[1]
        assert "loss" in cards[0]

    die_in_step(4, **job)
    s3.put("checkpoint-3/model.safetensors", b"an upload that is under way")
    s3.put(".unfinished-checkpoint-3", b"")
    assert_as_from_a_copy("unfinished")
    assert [each.parent.name for each in mirror.rglob("*.safetensors")] == ["checkpoint-2"]
    sft(**job, resume=True)
    assert_as_from_a_copy("finished")
    assert files_of(tmp_path / "finished") != files_of(tmp_path / "unfinished")


@pytest.mark.slow
def test_an_adapter_names_its_base_by_the_url_and_resumes_on_another_machine(job, s3, mirror, tmp_path):
    sft(**job)
    lora = job | {"lora_r": 4}
    sft(**lora | {"model": s3.download(tmp_path / "copy"), "output_dir": tmp_path / "local"})
    die_in_step(4, **lora | {"model": s3.url, "output_dir": tmp_path / "lora"})
    shutil.rmtree(mirror)
    sft(model=s3.url, output_dir=tmp_path / "lora", resume=True)
    assert repeatable_metrics_of(tmp_path / "lora") == repeatable_metrics_of(tmp_path / "local")
    assert json.loads((tmp_path / "lora/adapter_config.json").read_text())["base_model_name_or_path"] == s3.url

    s3.fails = lambda method, key: key.endswith(".safetensors")  # which the mirror has
    export(tmp_path / "lora", tmp_path / "merged")
    assert all(s3.bucket not in (tmp_path / each / "README.md").read_text() for each in ("lora", "merged"))
    s3.fails = lambda method, key: False
    weights = s3.get("model.safetensors")
    s3.put("model.safetensors", weights[:-4] + bytes(4))
    with pytest.raises(UsageError, match=f"The model in {s3.url} is damaged: model.safetensors does not match"):
        Engine(s3.url)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("{url}/nothing", "holds no model, checkpoint or run"),
        ("s3://no-such-bucket/run", "cannot be fetched: .*NoSuchBucket"),
        ("s3://key:secret@bucket/run", "Give keys as AWS_ variables"),
        ("s3://key:secret/with/slashes@bucket/run", "Give keys as AWS_ variables"),
    ],
)
def test_a_place_without_a_model_is_refused(s3, mirror, tmp_path, url, message):
    with pytest.raises(UsageError, match=message) as raised:
        export(url.format(url=s3.url), tmp_path / "out")
    assert "secret" not in str(raised.value)
    assert not (tmp_path / "out").exists()


def test_a_checkpoint_is_refused_until_its_upload_is_whole(s3, mirror, model_folder):
    for file in model_folder.iterdir():
        s3.put(f"checkpoint-3/{file.name}", file.read_bytes())
    Engine(f"{s3.url}/checkpoint-3")  # as another trainer writes one
    s3.put(".unfinished-checkpoint-3", b"")
    with pytest.raises(UsageError, match="only partly uploaded"):
        Engine(f"{s3.url}/checkpoint-3")


@pytest.mark.slow
def test_a_damaged_checkpoint_is_passed_over_and_a_removed_one_leaves_the_mirror(job, s3, mirror, caplog):
    die_in_step(4, **job | {"save_steps": 1, "save_total_limit": 2})
    weights = s3.get("checkpoint-3/model.safetensors")
    s3.put("checkpoint-3/model.safetensors", weights[:-4] + bytes(4))
    assert Engine(s3.url).pretrained.name == f"{s3.url}/checkpoint-2"
    assert "checkpoint-3 is damaged" in caplog.text
    sft(output_dir=s3.url, resume=True, cache_dir=job["cache_dir"], save_total_limit=1)
    Engine(s3.url)
    assert [each.parent.name.startswith("checkpoint") for each in mirror.rglob("*.safetensors")] == [False]


def test_a_copy_that_was_cut_short_is_fetched_again(s3, mirror, model_folder):
    for file in model_folder.iterdir():
        s3.put(file.name, file.read_bytes())
    Engine(s3.url)
    [copy] = mirror.rglob("*.safetensors")
    copy.write_bytes(b"")
    Engine(s3.url).prepare()
    assert copy.read_bytes() == (model_folder / copy.name).read_bytes()


def test_a_key_cannot_lead_out_of_the_mirror(s3, mirror, model_folder, tmp_path):
    for file in model_folder.iterdir():
        s3.put(file.name, file.read_bytes())
    for key in ("additional_chat_templates/../../../../../escaped.jinja", "../escaped.json"):
        s3.put(key, b"{}")
    Engine(s3.url).prepare()
    assert not list(tmp_path.rglob("escaped*"))
