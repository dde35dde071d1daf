"""A model's files from the Hub, through its real client and a server on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from packtrain import Engine, UsageError, grpo, sft
from packtrain.cli.main import main
from packtrain.models.hf.hub import config_file, fetch, fetch_weights
from tests.support import preferences, tiny

NAME, OLD, NEW = "owner/model", "a" * 40, "b" * 40
INDEX = "model.safetensors.index.json"


def sharded():
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    return {"config.json": b"{}", INDEX: json.dumps(index).encode(), "one.safetensors": b"1", "two.safetensors": b"2"}


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server.hub
        revision, _, file = self.path.rpartition("/resolve/")[2].partition("/")
        commit = revision if revision in hub.commits else hub.main
        content = hub.commits[commit].get(file, b"")
        status, code = hub.failure or ((200, "") if content else (404, hub.code_of_missing))
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            hub.main = hub.pushed_after.get(file, hub.main)
            self.wfile.write(content)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        commits = {OLD: sharded(), NEW: sharded()}
        server.hub = SimpleNamespace(
            commits=commits, main=OLD, failure=None, pushed_after={}, code_of_missing="EntryNotFound"
        )
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's own tries
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.hub
        server.shutdown()


def test_shards_are_of_one_commit_even_if_another_is_pushed_meanwhile(hub):
    hub.pushed_after, hub.commits[NEW]["two.safetensors"] = {"one.safetensors": NEW}, b"new"
    assert sorted(file.read_text() for file in fetch_weights(NAME, OLD).glob("*.safetensors")) == ["1", "2"]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_model_is_of_one_commit_even_if_another_is_pushed_after_its_config_is_read(hub, tmp_path, family):
    old = tiny.save_model(tmp_path / "old", family)
    new = tiny.save_model(tmp_path / "new", family, template="{{ messages[0].content }}", vocab_size=400)
    hub.commits, hub.pushed_after = {OLD: files_of(old), NEW: files_of(new)}, {"config.json": NEW}
    engine, examples = Engine(NAME), tiny.documents([9])
    assert (hub.main, engine.pretrained.tokenizer.chat_template) == (NEW, tiny.CHATML)
    assert engine.logprobs(examples)[0].equal(Engine(old).logprobs(examples)[0])


def test_grpos_reference_is_of_the_policys_commit_even_if_another_is_pushed_meanwhile(hub, model_folder, tmp_path):
    hub.commits = {OLD: files_of(model_folder), NEW: files_of(preferences.nudged(model_folder, tmp_path / "new"))}
    hub.pushed_after = {"config.json": NEW}
    job = {"reward": "regex:a", "beta": 0.1, "num_generations": 2, "max_completion_length": 4, "max_steps": 1}
    metrics = grpo(NAME, [{"prompt": word} for word in tiny.WORDS], tmp_path / "run", **job)
    assert (hub.main, metrics["kl"]) == (NEW, pytest.approx(0, abs=1e-9))


def test_a_run_whose_base_got_new_weights_is_told_how_to_get_the_old_ones(hub, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hub.commits = {OLD: files_of(model_folder), NEW: files_of(preferences.nudged(model_folder, tmp_path / "new"))}
    job = {"data": tiny.chats(8), "output_dir": "run", "resume": True}
    sft(NAME, **job, lora_r=2, max_steps=1, lr_scheduler_type="constant")
    hub.main = NEW
    with pytest.raises(UsageError, match=f"hf download {NAME} --revision {OLD} --local-dir {NAME}$"):
        sft(**job, max_steps=2)
    shutil.copytree(model_folder, NAME)
    assert sft(**job, max_steps=2)["step"] == 2


def test_weights_that_the_cache_lacks_offline_are_not_taken_for_pickled_ones(hub, monkeypatch):
    fetch_weights(NAME, OLD)
    hub.main = NEW
    config_file(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UsageError, match=f"no weights for commit {NEW}.*packtrain fetch {NAME}"):
        fetch_weights(NAME, NEW)


def test_a_mirrors_plain_404_means_a_missing_file(hub, caplog):
    hub.code_of_missing = ""
    assert fetch(NAME, "adapter_config.json") is None
    assert (fetch_weights(NAME, OLD) / "two.safetensors").is_file()
    assert "is taken to have no" not in caplog.text


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ((429, ""), "failed: 429"),
        ((503, ""), "failed: .*503"),
        ((403, ""), "failed: 403"),
        ((401, "GatedRepo"), "is gated"),
        ((401, "RepoNotFound"), "neither a folder here nor found"),
    ],
)
def test_a_refusal_is_named_and_not_taken_for_a_missing_model(hub, failure, message):
    hub.failure = failure
    with pytest.raises(UsageError, match=message):
        config_file(NAME)


@pytest.mark.parametrize("failure", [(503, ""), (401, "GatedRepo")])
def test_a_model_that_was_fetched_once_needs_the_hub_no_more(hub, caplog, failure):
    before = config_file(NAME), fetch(NAME, "adapter_config.json"), fetch_weights(NAME, OLD)
    hub.failure = failure
    assert (config_file(NAME), fetch(NAME, "adapter_config.json"), fetch_weights(NAME, OLD)) == before
    assert "is taken to have no" not in caplog.text


@pytest.mark.parametrize("offline", [False, True])
def test_a_file_that_cannot_be_asked_for_is_missed_in_silence_only_offline(hub, monkeypatch, caplog, offline):
    config_file(NAME)
    fetch_weights(NAME, OLD)
    hub.failure = 429, ""
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert fetch(NAME, "generation_config.json") is None
    assert ("is taken to have no generation_config.json" in caplog.text) != offline


def test_a_first_download_that_the_hub_interrupts_does_not_go_on_without_a_file(hub):
    config_file(NAME)
    hub.failure = 429, ""
    with pytest.raises(UsageError, match=r"generation_config\.json failed: 429"):
        fetch(NAME, "generation_config.json", OLD)


def test_fetch_gets_all_that_a_result_copies(hub, model_folder, tmp_path, monkeypatch, caplog):
    config = json.loads((model_folder / "config.json").read_text()) | {"auto_map": {"AutoModel": "own.Own"}}
    extra = {"tokenizer.model": b"old", "own.py": b"from .part import x", "part.py": b"x = 1"}
    published = files_of(model_folder) | extra | {"config.json": json.dumps(config).encode()}
    hub.commits = {OLD: published, NEW: published | {"tokenizer.model": b"new"}}
    hub.pushed_after = {"config.json": NEW}
    assert main(["fetch", NAME]) == 0
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    Engine(NAME).save(tmp_path / "out")
    assert files_of(tmp_path / "out").items() >= extra.items()
    assert "is taken to have" not in caplog.text
