"""`packtrain export`. Merging is tested with the adapters."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from packtrain.storage import tensor_files
from packtrain.trainer.run_dir.outputs.folder import FolderOutput
from tests.support import oracle, preferences, tiny

TRAIN = "sft --model MODEL --data chats.jsonl --output-dir run --max-steps 2 --save-steps 1 --learning-rate 0.01"


def facts_of(folder):
    card = ModelCard.load(Path(folder, "README.md"))
    return card.data, json.loads(card.text.split("```")[1].removeprefix("json"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_checkpoint_becomes_a_model_in_shards_of_any_type(run, monkeypatch, dtype):
    assert run(TRAIN)[0] == 0
    monkeypatch.setattr(tensor_files, "SHARD_BYTES", 30_000)
    monkeypatch.setattr(tensor_files, "CHUNK_ELEMENTS", 500)
    assert run(f"export run/checkpoint-1 --output-dir out --dtype {dtype}")[:2] == (0, "out\n")

    assert len(list(Path("out").glob("model-*.safetensors"))) >= 4
    assert not [path for path in Path("out").iterdir() if path.name.startswith(("optimizer", "state"))]
    expected = oracle.load("run/checkpoint-1", dtype).state_dict()
    torch.testing.assert_close(oracle.load("out", "auto").state_dict(), expected, rtol=0, atol=0)
    assert AutoTokenizer.from_pretrained("out").chat_template == tiny.CHATML
    _, facts = facts_of("out")
    assert (facts["learning_rate"], facts["exported_dtype"]) == (0.01, dtype)


@pytest.mark.parametrize(
    "command", ["export run --output-dir out", "score --model run/checkpoint-1 --data chats.jsonl"]
)
def test_an_adapter_on_a_base_that_has_changed_is_refused(run, model_folder, command):
    shutil.copytree(model_folder, "base")
    assert run(f"{TRAIN.replace('MODEL', 'base')} --lora-r 2")[0] == 0
    assert run(command)[0] == 0
    shutil.rmtree("out", ignore_errors=True)
    preferences.nudged(model_folder, Path("base"))
    status, _, said = run(command)
    assert (status, said.count("was trained on other weight files")) == (2, 1)
    assert not Path("out").exists()
    assert run(f"{command} --accept-changed-base")[0] == 0


def test_the_cards_of_an_adapter_and_its_merge_hold_the_settings_and_no_local_path(run, tmp_path):
    tiny.write_jsonl(Path("held.jsonl"), tiny.chats(2, seed=1))
    Path("chat.jinja").write_text(tiny.CHATML)
    assert run(f"{TRAIN} --lora-r 2 --chat-template chat.jinja --eval-data file://{tmp_path}/held.jsonl")[0] == 0
    assert run("export run --output-dir out")[0] == 0
    for folder, library in (("run", "peft"), ("out", "transformers")):
        header, facts = facts_of(folder)
        assert (header.library_name, header.base_model, facts["lora_r"]) == (library, None, 2)
        assert (facts["data"], facts["chat_template"]) == ("chats.jsonl", "chat.jinja")
        assert "/" not in json.dumps(facts)
    assert not list(Path("out").glob("adapter*"))


def test_an_unfinished_run_gives_its_newest_checkpoint(run):
    assert run(TRAIN)[0] == 0
    for name in ("model.safetensors", "config.json"):
        Path("run", name).unlink()
    status, _, errors = run("export run --output-dir out")
    assert status == 0
    assert "newest checkpoint is used: checkpoint-2" in errors
    torch.testing.assert_close(load_file("out/model.safetensors"), load_file("run/checkpoint-2/model.safetensors"))


def test_a_run_that_was_made_longer_and_stopped_gives_its_checkpoint_and_not_its_old_model(run, monkeypatch):
    assert run(f"{TRAIN} --lr-scheduler-type constant")[0] == 0
    assert "checkpoint" not in run("export run --output-dir first")[2]
    with monkeypatch.context() as patch:
        patch.setattr(FolderOutput, "save_model", Mock(side_effect=KeyboardInterrupt))
        assert run("sft --output-dir run --resume --max-steps 3")[0] == 130
    assert "newest checkpoint is used: checkpoint-3" in run("export run --output-dir out")[2]
    assert "newest checkpoint is used: checkpoint-3" in run("score --model run --data chats.jsonl")[2]
    assert run("sft --output-dir run --resume")[0] == 0
    assert "checkpoint" not in run("export run --output-dir last")[2]


def test_a_refused_export_overwrites_and_leaves_nothing(run, model_folder):
    shutil.copytree(model_folder, "large")
    tensors = {name: 1e6 * each for name, each in load_file("large/model.safetensors").items()}
    save_file(tensors, "large/model.safetensors")
    before = set(Path().rglob("*"))
    for line, message in (
        ("export MODEL --output-dir large", "is not an empty folder"),
        ("export large --output-dir out --dtype float16", "beyond the range of float16"),
        ("export ./nothing --output-dir out", "is not a folder"),
        ("export MODEL --output-dir chats.jsonl/out", "Not a directory"),
        ("export MODEL --output-dir s3://bucket/out", "looks like a URL"),
    ):
        status, _, errors = run(line)
        assert status == 2
        assert message in errors
    assert set(Path().rglob("*")) == before
