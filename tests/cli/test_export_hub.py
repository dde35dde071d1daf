"""`export --push-to-hub`, against a mock of `HfApi`. The `run` fixture keeps the real client offline."""

import json
import shutil
import tempfile
from pathlib import Path
from unittest.mock import Mock, create_autospec

import pytest
import torch
from huggingface_hub import CommitOperationDelete, HfApi, ModelCard, ModelInfo
from huggingface_hub.errors import RepositoryNotFoundError
from transformers import AutoTokenizer

import packtrain
from packtrain.models.hf.reading import write_files
from tests.support import oracle, tiny
from tests.support.llama_cpp import stand_ins
from tests.support.runs import metrics_of

PUSH = "export MODEL --push-to-hub me/wick"
URL = "https://hub.invalid/me/wick"
MODEL_FILES = {
    *("README.md", "config.json", "generation_config.json", "model.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
}


class Hub:
    """One repository, me/wick, behind the real client's signatures. `private` is None until it exists."""

    def __init__(self):
        self.private = None
        self.files = {}
        self.api = create_autospec(HfApi, instance=True)
        self.api.whoami.return_value = {"name": "me", "orgs": [], "auth": {"accessToken": {"role": "write"}}}
        self.api.model_info.side_effect = self._info
        self.api.create_repo.side_effect = self._create
        self.api.create_commit.side_effect = self._commit

    def _info(self, name):
        if self.private is None or name != "me/wick":
            raise RepositoryNotFoundError("404", response=Mock(headers={}))
        return ModelInfo(id=name, private=self.private, siblings=[{"rfilename": each} for each in self.files])

    def _create(self, name, *, private, exist_ok):
        self.private = private if self.private is None else self.private
        return URL

    def _commit(self, name, operations, *, commit_message):
        for each in operations:
            if isinstance(each, CommitOperationDelete):
                del self.files[each.path_in_repo]
            else:
                self.files[each.path_in_repo] = Path(each.path_or_fileobj).read_bytes()


@pytest.fixture
def hub(run, monkeypatch):
    hub = Hub()
    monkeypatch.setattr("packtrain.tools.publishing.HfApi", Mock(return_value=hub.api))
    monkeypatch.setattr("packtrain.tools.publishing.get_token", Mock(return_value="dummy"))
    return hub


def amend(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def metrics_on(card):
    return json.loads(ModelCard(card.decode()).text.split("```")[3].removeprefix("json"))


@pytest.mark.parametrize("flags", ["", "--lora-r 2"])
def test_the_model_alone_goes_up_privately_with_its_metrics_and_no_local_path(run, hub, model_folder, tmp_path, flags):
    base = shutil.copytree(model_folder, tmp_path / "hidden/base")
    amend(base / "config.json", _name_or_path="hidden/base", teacher={"weights": [f"{base}/teacher"]})
    amend(base / "tokenizer_config.json", name_or_path=str(base), special_tokens_map_file=f"{base}/map.json")
    amend(base / "generation_config.json", stop_strings=["/the/end"])
    tiny.write_jsonl(Path("hidden/held.jsonl"), tiny.chats(2, seed=1))
    training = "--data chats.jsonl --eval-data hidden/held.jsonl --max-steps 2 --save-steps 1 --learning-rate 0.01"
    assert run(f"sft --model hidden/base --output-dir hidden/run {training} {flags}")[0] == 0
    for name in (".env", "completions.jsonl", "notes.json", "reward.py"):
        Path("hidden/run", name).write_text("mine")

    assert run("export hidden/run --push-to-hub wick")[:2] == (0, f"{URL}\n")
    assert (hub.private, hub.api.create_commit.call_count, set(hub.files)) == (True, 1, MODEL_FILES)
    for name, content in hub.files.items():
        assert b"hidden/" not in content, name
        assert str(tmp_path).encode() not in content, name
    assert json.loads(hub.files["generation_config.json"])["stop_strings"] == ["/the/end"]
    first, last = metrics_of(Path("hidden/run"))
    shown = metrics_on(hub.files["README.md"])
    assert (shown["step"], shown["loss"], shown["eval_loss"]) == (2, last["loss"], last["eval_loss"])
    assert "tokens_per_second" not in shown

    write_files(Path("downloaded"), hub.files)
    packtrain.export("hidden/run", "plain")
    torch.testing.assert_close(
        oracle.load("downloaded", "auto").state_dict(), oracle.load("plain", "auto").state_dict()
    )
    assert AutoTokenizer.from_pretrained("downloaded").chat_template == tiny.CHATML

    assert packtrain.export("hidden/run/checkpoint-1", push_to_hub="me/wick") == URL
    assert metrics_on(hub.files["README.md"])["loss"] == first["loss"]


def test_what_else_lies_in_the_output_folder_is_not_uploaded(run, hub):
    Path("out/lost+found").mkdir(parents=True)
    Path("out/lost+found/data.jsonl").write_text("mine")
    assert run(f"{PUSH} --output-dir out")[0] == 0
    assert hub.files == {name: Path("out", name).read_bytes() for name in MODEL_FILES}


def test_a_mistake_is_reported_before_the_model_is_opened(run, hub, monkeypatch):
    monkeypatch.setattr("packtrain.tools.export.open_model", Mock(side_effect=AssertionError))

    def refused(line, message):
        status, _, errors = run(line)
        assert (status, message in errors) == (2, True), errors

    refused("export MODEL --push-to-hub a/b/c", "as owner/model")
    refused("export MODEL --push-to-hub you/wick", "one of these owners: me")
    refused("export MODEL --output-dir out --public", "--public needs --push-to-hub")
    hub.private = False
    refused(PUSH, "Add --public")
    hub.api.whoami.return_value["auth"]["accessToken"]["role"] = "read"
    refused(PUSH, "may only read")
    hub.api.whoami.side_effect = OSError("Invalid user token")
    refused(PUSH, "Invalid user token")
    monkeypatch.setattr("packtrain.tools.publishing.get_token", Mock(return_value=None))
    refused(PUSH, "hf auth login")
    assert not hub.api.create_repo.called


@pytest.mark.parametrize("private", [None, False, True])
def test_public_opens_a_new_repository_and_never_a_private_one(run, hub, private):
    hub.private = private
    status, _, errors = run(f"{PUSH} --public")
    assert (status, hub.private, "stays so" in errors) == (0, bool(private), bool(private))


def test_a_repository_that_became_public_during_the_export_gets_nothing(run, hub):
    hub.api.model_info.side_effect = [ModelInfo(id="me/wick", private=each) for each in (True, False)]
    assert run(PUSH)[0] == 2
    assert not hub.files


def test_an_earlier_model_is_replaced_whole_and_other_files_stay(run, hub):
    earlier = ("model-00001-of-00002.safetensors", "model.safetensors.index.json", "adapter_config.json", "vocab.json")
    others = {".gitattributes", "LICENSE", "model.gguf", "old/model.safetensors", "old/tokenizer.model"}
    hub.private = True
    hub.files = dict.fromkeys([*earlier, *others], b"")
    assert run(PUSH)[0] == 0
    assert set(hub.files) == MODEL_FILES | others


def test_a_gguf_file_goes_up_beside_the_model(run, hub, tmp_path):
    stand_ins(tmp_path / "llama.cpp")
    assert run(PUSH)[0] == 0
    assert run(f"{PUSH} --format gguf --llama-cpp-dir llama.cpp")[0] == 0
    assert set(hub.files) == MODEL_FILES | {"model.gguf", "Modelfile"}


def test_a_failed_upload_keeps_the_output_folder_and_no_temporary_one(run, hub, tmp_path, monkeypatch):
    Path("scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    hub.api.create_commit.side_effect = ConnectionError("reset by peer")
    for flags, remedy in (("--output-dir out", "The model is in out"), ("", "Run the export again")):
        status, output, errors = run(f"{PUSH} {flags}")
        assert (status, output, "reset by peer" in errors, remedy in errors) == (1, "", True, True)
    assert Path("out/model.safetensors").exists()
    assert not list(Path("scratch").glob("packtrain*"))
