"""Whatever reads a folder checks it, and whatever writes one loses nothing of the user's."""

import json
import os
import shutil
import stat
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from packtrain import Engine, UsageError, dpo, sft
from packtrain.cli.main import main
from packtrain.engine.model_choice import model_in
from packtrain.storage import tensor_files
from packtrain.storage.manifest import MANIFEST
from packtrain.storage.writing import new_folder, replacing
from tests.release.stored import SETS
from tests.support import preferences, tiny
from tests.support.faults import assert_same_run, die_in_step, on_call, raiser
from tests.support.runs import contents_of, metrics_of


@pytest.fixture(scope="module")
def finished_once(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    options = {"max_steps": 4, "save_steps": 2, "batch_size": 2, "lr_scheduler_type": "constant"}
    sft(model_folder, tiny.write_jsonl(folder / "chats.jsonl", tiny.chats(8)), folder / "run", **options)
    return folder / "run"


@pytest.fixture
def run(finished_once, tmp_path, monkeypatch, chats_file):
    """A run that has finished at step 4, with checkpoints 2 and 4, in the working folder."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(finished_once, Path("run"))


def zero_part_of(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(min(2048, path.stat().st_size // 4)))


def edit(folder):
    edits = {folder / "chat_template.jinja": "{# mine #}" + tiny.CHATML, folder / "README.md": "Mine."}
    edits[folder / "generation_config.json"] = '{"top_k": 7}'
    for path, text in edits.items():
        path.write_text(text)
    return edits


def assert_same_weights(one, other):
    torch.testing.assert_close(*(load_file(Path(each, "model.safetensors")) for each in (one, other)), rtol=0, atol=0)


@pytest.mark.parametrize("removed", [None, "checkpoint-4"])
def test_resuming_a_finished_run_touches_nothing(run, removed):
    edit(run)
    if removed:
        shutil.rmtree(run / removed)
    before = {path: path.stat().st_mtime_ns for path in contents_of(run) if path.name != ".lock"}
    assert sft(output_dir=run, resume=True) == metrics_of(run)[-1]
    assert {path: path.stat().st_mtime_ns for path in contents_of(run) if path.name != ".lock"} == before


@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_run_that_is_made_longer_keeps_the_users_edits(run, has_manifest):
    edits = edit(run)
    if not has_manifest:
        (run / MANIFEST).unlink()
    sft(output_dir=run, resume=True, max_steps=5, save_total_limit=1)
    assert {path: path.read_text() for path in edits} == edits
    assert_same_weights(model_in(str(run)), run / "checkpoint-5")
    assert not (run / "kept-files").exists()


def test_changed_weights_are_kept_when_a_later_model_takes_their_place(run, model_folder):
    shutil.copy(model_folder / "model.safetensors", run)
    sft(output_dir=run, resume=True)
    sft(output_dir=run, resume=True, max_steps=5)
    assert_same_weights(run / "kept-files", model_folder)
    assert_same_weights(run, run / "checkpoint-5")
    assert '"max_steps": 5' in (run / "README.md").read_text()


def test_what_the_user_put_into_a_checkpoint_outlives_it(run):
    (run / "checkpoint-2/scores.json").write_text("[1]")
    (run / "checkpoint-2/.eval").write_text("[1]")
    sft(output_dir=run, resume=True, max_steps=5, save_total_limit=1)
    assert [path.name for path in run.glob("checkpoint-*")] == ["checkpoint-5"]
    kept = run / "kept-files/checkpoint-2"
    assert contents_of(run / "kept-files") == {kept / "scores.json": b"[1]", kept / ".eval": b"[1]"}


def test_of_a_linked_checkpoint_only_the_link_is_removed(run):
    moved = (run / "checkpoint-2").rename("moved").resolve()
    (moved / "scores.json").write_text("[1]")
    for name in ("checkpoint-2", ".checkpoint-1.partial"):
        (run / name).symlink_to(moved)
    before = contents_of(moved)
    sft(output_dir=run, resume=True, max_steps=5, save_total_limit=1)
    assert [path.name for path in run.glob("*checkpoint-*")] == ["checkpoint-5"]
    assert contents_of(moved) == before


@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_final_model_is_checked_and_made_up_with_or_without_its_manifest(run, has_manifest):
    if not has_manifest:
        (run / MANIFEST).unlink()
    zero_part_of(run / "model.safetensors")
    with pytest.raises(UsageError, match="does not match its checksum"):
        model_in("run")
    shutil.copytree(run, "copy", ignore=shutil.ignore_patterns("run.json", MANIFEST))
    assert model_in("copy") == "copy"
    shutil.copy(run / "checkpoint-4/model.safetensors", run)
    (run / "chat_template.jinja").unlink()
    with pytest.raises(UsageError, match=r"chat_template\.jinja is missing"):
        model_in("run")
    sft(output_dir=run, resume=True)
    assert (run / "chat_template.jinja").read_text() == tiny.CHATML


def test_a_model_that_the_user_saved_over_the_final_one_is_used(run, model_folder):
    tiny.model("llama").save_pretrained(run)
    assert model_in("run") == "run"
    assert main(["export", "run", "--output-dir", "exported"]) == 0
    assert_same_weights("exported", model_folder)


def test_what_engine_save_wrote_is_checked(run):
    Engine(run).save("saved")
    zero_part_of(Path("saved/model.safetensors"))
    with pytest.raises(UsageError, match="does not match its checksum"):
        model_in("saved")
    Path("saved", MANIFEST).unlink()
    assert model_in("saved") == "saved"


def test_engine_save_keeps_the_weights_of_an_export_that_has_lost_its_card(run, model_folder):
    assert main(["export", "run", "--output-dir", "exported"]) == 0
    Path("exported/README.md").unlink()
    Engine(model_folder).save("exported")
    assert_same_weights("exported/kept-files", run)


def test_a_run_resumes_once_its_checkpoint_names_the_moved_base(job, tmp_path):
    base = shutil.copytree(job["model"], tmp_path / "base")
    die_in_step(2, **job | {"model": base}, lora_r=2, save_steps=1, max_steps=2)
    config = job["output_dir"] / "checkpoint-1/adapter_config.json"
    corrected = config.read_text().replace(str(base), str(base.rename(tmp_path / "elsewhere")))
    config.write_text(corrected[:-9])
    with pytest.raises(UsageError, match="is damaged"):
        sft(output_dir=job["output_dir"], resume=True)
    config.write_text(corrected)
    assert sft(output_dir=job["output_dir"], resume=True)["step"] == 2


def test_a_run_records_which_checkpoint_of_an_unfinished_run_it_started_from(run):
    die_in_step(2, output_dir=run, resume=True, max_steps=6, save_steps=1)
    sft(run, "chats.jsonl", "next", max_steps=1)
    assert json.loads(Path("next/run.json").read_text())["settings"]["model"] == str(run.resolve() / "checkpoint-5")
    sft(output_dir=run, resume=True)
    for model in (run, run / "checkpoint-5"):
        assert sft(model, output_dir="next", resume=True)["step"] == 1


def test_an_export_keeps_edits_to_a_tokenizer_config_that_transformers_rewrote(run, model_folder):
    def change(folder, edits):
        settings = json.loads((folder / "tokenizer_config.json").read_text()) | edits
        settings = {key: value for key, value in settings.items() if value is not None}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    change(base := shutil.copytree(model_folder, Path("base")), {"backend": None})
    (run / "run.json").write_text((run / "run.json").read_text().replace(str(model_folder), str(base)))
    change(run, {"model_max_length": 77, "padding_side": "left", "extra_special_tokens": ["<|im_start|>"]})
    assert main(["export", "run", "--output-dir", "out"]) == 0
    assert "backend" not in json.loads(Path("out/tokenizer_config.json").read_text())
    tokenizer = AutoTokenizer.from_pretrained("out")
    assert (tokenizer.model_max_length, tokenizer.padding_side) == (77, "left")
    assert tokenizer.extra_special_tokens == ["<|im_start|>"]


def test_a_new_run_is_refused_beside_a_file_that_its_model_has_too(job, tmp_path):
    base = shutil.copytree(job["model"], tmp_path / "base")
    job["output_dir"].mkdir()
    for folder in (base, job["output_dir"]):
        (folder / "merges.txt").write_text(folder.name)
    with pytest.raises(UsageError, match=r"already holds merges\.txt"):
        sft(**job | {"model": base})


def test_an_earlier_model_never_replaces_a_later_one(run):
    shutil.rmtree(run / "checkpoint-4")
    before = contents_of(run)
    with pytest.raises(UsageError, match="holds the model of step 4, which that of step 3 would replace"):
        sft(output_dir=run, resume=True, max_steps=3)
    assert contents_of(run) == before
    die_in_step(2, output_dir=run, resume=True, max_steps=6, save_steps=1)
    assert (run / "checkpoint-3").exists()
    assert model_in("run") == "run"


@pytest.mark.parametrize("model", ["run", "run/checkpoint-2", "best"])
def test_every_reader_refuses_damaged_weights(run, model_folder, capsys, model):
    shutil.copytree(run / "checkpoint-2", "best")
    zero_part_of(Path(model, "model.safetensors"))
    tiny.write_jsonl(Path("pairs.jsonl"), [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    for command in (
        f"export {model} --output-dir out",
        f"score --model {model} --data chats.jsonl",
        f"generate --model {model} --prompt Hi",
        f"sft --model {model} --data chats.jsonl --output-dir out",
        f"dpo --model {model_folder} --ref-model {model} --data pairs.jsonl --output-dir out",
    ):
        assert main(command.split()) == 2
        assert "model.safetensors does not match its checksum" in capsys.readouterr().err
    with pytest.raises(UsageError, match="is damaged"):
        Engine(model)
    assert not Path("out").exists()


def test_a_model_needs_no_optimizer_and_the_remedies_for_damage_work(run):
    (run / "checkpoint-2/optimizer.safetensors").unlink()
    assert model_in("run/checkpoint-2") == "run/checkpoint-2"
    zero_part_of(run / "checkpoint-2/chat_template.jinja")
    with pytest.raises(UsageError, match=r"chat_template\.jinja does not match"):
        model_in("run/checkpoint-2")
    (run / "checkpoint-2/state.json").unlink()
    assert model_in("run/checkpoint-2") == "run/checkpoint-2"
    (run / "tokenizer_config.json").unlink()
    with pytest.raises(UsageError, match=r"tokenizer_config\.json is missing"):
        model_in("run")
    sft(output_dir=run, resume=True)
    assert model_in("run") == "run"


def test_a_run_stands_for_its_latest_whole_model(run):
    die_in_step(2, output_dir=run, resume=True, max_steps=8, save_steps=1)
    assert Engine(run).pretrained.name == "run/checkpoint-5"
    for command in ("data", "plan --gpu h100"):
        assert main(f"{command} --model run --data chats.jsonl".split()) == 0
    zero_part_of(run / "checkpoint-5/model.safetensors")
    assert model_in("run") == "run"


def test_a_kill_between_the_final_renames_gives_the_checkpoint_and_is_mended(run, finished_once):
    for path in run.iterdir():
        if path.is_file() and path.suffix != ".jsonl" and path.name != "run.json":
            path.unlink()

    def die_before_the_tokenizer(_, target):
        if target == run / "tokenizer_config.json":
            raise SystemExit

    with pytest.MonkeyPatch.context() as patch:
        on_call(patch, Path, "replace", range(999), die_before_the_tokenizer)
        with pytest.raises(SystemExit):
            sft(output_dir=run, resume=True)
    assert not (run / "config.json").exists()
    assert model_in("run") == "run/checkpoint-4"
    sft(output_dir=run, resume=True)
    assert model_in("run") == "run"
    assert_same_run(run, finished_once)


def test_a_save_that_is_killed_at_any_rename_is_whole_or_refused_and_can_be_repeated(tmp_path):
    old = {"config.json": "1", "model.safetensors": "1", "tokenizer.json": "1", "chat_template.jinja": "1"}
    new = {"config.json": "2", "model-00001-of-00001.safetensors": "2", "tokenizer.json": "2"}
    new |= {"chat_template.jinja": "1"}
    edited = {"chat_template.jinja": "mine", "notes.txt": "mine"}

    def write(folder, files):
        for name, text in files.items():
            (folder / name).write_text(text)

    def save(folder, files):
        with replacing(folder) as staging:
            write(staging, files)

    def held_by(folder):
        return {path.name: path.read_text() for path in folder.iterdir() if path.name[0] != "."}

    for call in count(1):
        save(folder := tmp_path / str(call), old)
        write(folder, edited)
        with pytest.MonkeyPatch.context() as patch:
            on_call(patch, Path, "replace", [call], raiser(SystemExit))
            try:
                save(folder, new)
                break
            except SystemExit:
                pass
        if held_by(folder) not in (old | edited, new | edited):
            assert "config.json" not in held_by(folder)
            with pytest.raises(UsageError, match="cut short"):
                model_in(str(folder))
        save(folder, new)
        assert held_by(folder) == new | edited
    assert call > 4


@pytest.mark.parametrize("exists", [True, False])
@pytest.mark.parametrize("command", ["export run --output-dir", "data --model run --data chats.jsonl --export"])
def test_of_two_writers_to_one_folder_the_second_is_refused(run, capsys, command, exists):
    if exists:
        Path("out").mkdir()
    with new_folder(Path("out").resolve()) as staging:
        (staging / "first").touch()
        assert main([*command.split(), "out"]) == 2
    assert "Another job is writing" in capsys.readouterr().err
    assert sorted(map(str, [*Path().glob("*out*"), *Path("out").iterdir()])) == ["out", "out/first"]


@pytest.mark.parametrize("command", ["export run --output-dir", "data --model run --data chats.jsonl --export"])
def test_an_empty_folder_is_filled_in_place_even_after_a_kill(run, command):
    (out := Path("out")).mkdir(mode=0o700)
    (out / "lost+found").mkdir()
    inode = out.stat().st_ino  # a mount point cannot be replaced

    def die_before_the_last(_, target):
        if target.parent == out.resolve() and target.name in ("config.json", "index.json"):
            raise SystemExit

    with pytest.MonkeyPatch.context() as patch:
        on_call(patch, Path, "replace", range(999), die_before_the_last)
        with pytest.raises(SystemExit):
            main([*command.split(), "out"])
    assert main([*command.split(), "out"]) == main([*command.split(), "new"]) == 0
    assert (out.stat().st_ino, stat.S_IMODE(out.stat().st_mode)) == (inode, 0o700)
    assert {*os.listdir("out")} == {*os.listdir("new"), "lost+found"}  # noqa: PTH208


def test_engine_save_replaces_only_its_own_earlier_save(run, model_folder, monkeypatch):
    engine = Engine(run)
    Path("mine").mkdir()
    Path("mine/config.json").write_text("{}")
    assert main(["export", str(model_folder), "--output-dir", "exported"]) == 0
    for folder in ("mine", "exported", shutil.copytree(model_folder, "base"), run / "checkpoint-2", run):
        before = contents_of(Path(folder))
        with pytest.raises(UsageError, match="hoose another folder"):
            engine.save(folder)
        assert contents_of(Path(folder)) == before

    with monkeypatch.context() as patch:
        patch.setattr(tensor_files, "SHARD_BYTES", 30_000)
        engine.save(saved := Path("saved"))
    edits = edit(saved)
    engine.save(saved)
    assert {path: path.read_text() for path in edits} == edits
    assert [path.name for path in saved.glob("model*")] == ["model.safetensors"]
    assert_same_weights(saved, run)
    shutil.copy(model_folder / "model.safetensors", saved)
    with pytest.raises(UsageError, match=r"holds model\.safetensors, which packtrain did not write"):
        engine.save(saved)


def test_engine_save_replaces_what_the_first_release_saved(run):
    not_saved = shutil.ignore_patterns("*.jsonl", "run.json", "README.md", "checkpoint-*", ".lock")
    saved = shutil.copytree(SETS / "format-1/sft", Path("saved"), ignore=not_saved)
    (saved / "chat_template.jinja").write_text("mine")
    Engine(run).save(saved)
    assert_same_weights(saved, run)
    assert (saved / "kept-files/chat_template.jinja").read_text() == "mine"


def test_an_adapters_run_refuses_a_base_with_another_config(job, tmp_path):
    config = shutil.copytree(job["model"], tmp_path / "base") / "config.json"
    die_in_step(2, **job | {"model": config.parent}, lora_r=2, save_steps=1, max_steps=2)
    settings = json.loads(config.read_text())
    config.write_text(json.dumps(settings | {"rms_norm_eps": 0.1}))
    with pytest.raises(UsageError, match=r"config\.json of \S+ has changed"):
        sft(output_dir=job["output_dir"], resume=True)
    config.write_text(json.dumps(settings, indent=7))
    assert sft(output_dir=job["output_dir"], resume=True)["step"] == 2


def test_a_damaged_reference_is_scored_again_by_the_same_model_only(job, tmp_path, model_folder):
    pairs = [{"prompt": f"Is it {number}?", "chosen": "Yes.", "rejected": "No."} for number in range(4)]
    base, scores = shutil.copytree(model_folder, tmp_path / "base"), job["output_dir"] / "reference"
    job |= {"model": base, "data": pairs, "max_steps": 2, "save_steps": 1}
    scores.mkdir(parents=True)
    with pytest.raises(UsageError, match="already holds reference"):
        dpo(**job)
    scores.rmdir()
    die_in_step(2, dpo, **job)
    (scores / "reference.json").write_text("")
    preferences.nudged(model_folder, base)
    with pytest.raises(UsageError, match="has changed since it gave"):
        dpo(**job, resume=True)
    shutil.copytree(model_folder, base, dirs_exist_ok=True)
    dpo(**job, resume=True)
    dpo(**job | {"output_dir": tmp_path / "unbroken"})
    assert_same_run(job["output_dir"], tmp_path / "unbroken")


@pytest.mark.parametrize("file", ["tokens", "sequences", "entry.json"])
def test_a_damaged_token_cache_is_built_again(run, capsys, file):
    command = ["data", "--model", "run", "--data", "chats.jsonl", "--cache-dir", "cache", "--json"]
    assert main(command) == 0
    report, (path,) = capsys.readouterr().out, Path("cache").glob(f"tokens/*/{file}")
    whole = path.read_bytes()
    if file == "entry.json":
        path.write_text(path.read_text().replace('"examples": 20', '"examples": 21'))
    else:
        zero_part_of(path)
    assert path.read_bytes() != whole
    assert main(command) == 0
    assert (capsys.readouterr().out, path.read_bytes()) == (report, whole)


def test_a_disk_that_is_too_small_is_found_before_the_first_step(job, finished_once, monkeypatch):
    written = sum(len(each) for path, each in contents_of(finished_once).items() if "checkpoint-2" not in path.parts)
    usage = shutil.disk_usage(finished_once)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=written - 1))
    with pytest.raises(UsageError, match="for a checkpoint and the final model"):
        sft(**job, max_steps=1)
    assert not job["output_dir"].exists()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=written + 300_000))
    assert sft(**job, max_steps=1)["step"] == 1


def test_a_run_on_s3_that_is_made_longer_keeps_a_copy_of_the_users_edits(job, s3):
    job |= {"output_dir": s3.url, "lr_scheduler_type": "constant"}
    sft(**job, max_steps=1)
    s3.put("chat_template.jinja", b"mine")
    sft(**job, max_steps=1, resume=True)
    assert s3.get("chat_template.jinja") == b"mine"
    sft(**job, max_steps=2, resume=True)
    assert [key for key in s3.keys() if key.startswith("kept-files")] == ["kept-files/chat_template.jinja"]  # noqa: SIM118
    assert s3.get("kept-files/chat_template.jinja") == b"mine"
