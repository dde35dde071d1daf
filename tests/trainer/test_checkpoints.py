"""A checkpoint is whole or absent, and a damaged one is never trained from."""

import json
import shutil

import pytest
import torch

from packtrain import UsageError, sft
from packtrain.cli.main import main
from packtrain.distributed import gathered_save as assembling
from packtrain.errors import TrainingError
from packtrain.trainer.logging.metrics import MetricsFile
from packtrain.trainer.run_dir.outputs.folder import FolderOutput
from tests.support import tiny
from tests.support.faults import assert_resumes_as_unbroken, die_in_step, full_disk, on_call
from tests.support.runs import contents_of


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-50] ^= 1
    path.write_bytes(content)


def replacing(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


def checkpoints_of(job):
    return sorted(path.name for path in job["output_dir"].glob("*checkpoint*"))


@pytest.mark.parametrize(
    ("file", "damage", "fault"),
    [
        ("optimizer.safetensors", truncate, "bytes instead of"),
        ("model.safetensors", flip_a_bit, "model.safetensors does not match its checksum"),
        ("tokenizer.json", lambda path: path.unlink(), "tokenizer.json is missing"),
        ("state.json", lambda path: path.unlink(), "state.json is missing"),
        ("state.json", truncate, "cannot be read"),
        ("state.json", lambda path: path.write_text("[]"), "cannot be read"),
        ("state.json", replacing('"updates": 6', '"updates": 4'), "does not describe this checkpoint"),
        ("state.json", replacing('"config.json"', '"../run.json"'), "state.json is incomplete"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_kept_and_the_one_before_is_used(job, caplog, file, damage, fault):
    die_in_step(8, **job, save_steps=3)
    damage((newest := job["output_dir"] / "checkpoint-6") / file)
    before = list(contents_of(newest).values())
    assert_resumes_as_unbroken(job)
    assert f"{newest} is damaged" in caplog.text
    assert fault in caplog.text
    assert "Using checkpoint-3 instead" in caplog.text
    assert sorted(contents_of(newest.with_name("damaged-checkpoint-6")).values()) == sorted(before)


def test_damaged_checkpoints_do_not_count_towards_the_limit_or_replace_each_other(job):
    die_in_step(6, **job, save_steps=2)
    for _ in range(2):
        truncate(job["output_dir"] / "checkpoint-4/model.safetensors")
        die_in_step(3, output_dir=job["output_dir"], resume=True, save_total_limit=2)
    assert checkpoints_of(job) == ["checkpoint-2", "checkpoint-4", "damaged-checkpoint-4", "damaged-checkpoint-4.2"]


def test_a_run_with_no_good_checkpoint_does_not_start_again(job):
    die_in_step(6, **job, save_steps=2)
    for file in job["output_dir"].glob("checkpoint-*/optimizer.safetensors"):
        flip_a_bit(file)
    before = contents_of(job["output_dir"])
    with pytest.raises(UsageError, match=r"checkpoint-4 is damaged.*No other checkpoint there is whole. Restore"):
        sft(**job, resume=True)
    assert contents_of(job["output_dir"]) == before


def test_a_refused_resume_sets_nothing_aside(job):
    die_in_step(6, **job, save_steps=2)
    truncate(job["output_dir"] / "checkpoint-4/model.safetensors")
    with pytest.raises(UsageError, match="--seed"):
        sft(**job, resume=True, seed=1)
    assert checkpoints_of(job) == ["checkpoint-2", "checkpoint-4"]


def test_a_renamed_checkpoint_is_not_taken_for_a_later_one(job):
    die_in_step(4, **job, save_steps=3)
    shutil.copytree(job["output_dir"] / "checkpoint-3", job["output_dir"] / "checkpoint-6")
    assert_resumes_as_unbroken(job)


@pytest.mark.parametrize("file", ["run.json", "checkpoint-2/state.json"])
def test_a_newer_format_is_an_error_and_not_damage(job, file):
    sft(**job, max_steps=2, save_steps=1)
    (job["output_dir"] / file).write_text('{"format_version": 9}')
    with pytest.raises(UsageError, match=r"format version 9.*Upgrade"):
        sft(output_dir=job["output_dir"], resume=True)
    assert checkpoints_of(job) == ["checkpoint-1", "checkpoint-2"]


def test_every_file_of_a_checkpoint_is_vouched_for(job):
    sft(**job, max_steps=1)
    folder = job["output_dir"] / "checkpoint-1"
    listed = {name: each["size"] for name, each in json.loads((folder / "state.json").read_text())["files"].items()}
    assert listed == {file.name: file.stat().st_size for file in folder.iterdir() if file.name != "state.json"}


@pytest.mark.parametrize(
    ("owner", "name", "call", "saved"),
    [
        (assembling, "write_file", 4, 3),
        (FolderOutput, "commit", 2, 3),
        (FolderOutput, "commit", 3, 6),  # the last, which is not written in the background
        (MetricsFile, "append", 6, 3),
    ],
)
def test_a_full_disk_leaves_the_last_checkpoint_whole(job, monkeypatch, owner, name, call, saved):
    on_call(monkeypatch, owner, name, [call], full_disk)
    with pytest.raises(TrainingError, match=f"No space left on device. Is the disk full\\? Step {saved} is saved"):
        sft(**job, save_steps=3, save_total_limit=1)
    assert checkpoints_of(job) == [f"checkpoint-{saved}"]
    assert_resumes_as_unbroken(job)


def test_export_takes_the_newest_good_checkpoint(job, tmp_path):
    die_in_step(6, **job, save_steps=2)
    flip_a_bit(job["output_dir"] / "checkpoint-4/model.safetensors")
    assert main(["export", str(job["output_dir"]), "--output-dir", str(tmp_path / "out")]) == 0
    assert '"exported_from": "checkpoint-2"' in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("llama", {"attention_dropout": 0.3}, {"lora_r": 4, "lora_dropout": 0.3, "dtype": "bfloat16"}),
        ("gpt2", {"resid_pdrop": 0.3}, {"dtype": "bfloat16"}),
        ("gpt2", {}, {"lora_r": 4, "lora_dropout": 0.3}),
        ("mixtral", {"router_jitter_noise": 0.3}, {}),
        ("phimoe", {"input_jitter_noise": 0.3, "num_local_experts": 4}, {}),
    ],
)
def test_no_generator_needs_to_be_stored(job, tmp_path, family, config, options):
    job |= {"model": tiny.save_model(tmp_path / "model", family, **config), "max_steps": 4, **options}
    die_in_step(4, **job, save_steps=2)
    torch.manual_seed(1)
    assert_resumes_as_unbroken(job)
