"""What leaves packtrain: no secret, commands that can be pasted, and a message where nothing can be printed."""

import json
import os
import shlex
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from packtrain import Engine, grpo, sft
from packtrain.cli import main
from packtrain.config.command_line import command_line
from packtrain.console.terminal import printable, silence
from packtrain.credentials import public_name, redacted
from packtrain.errors import TrainingError, first_line, quoted
from packtrain.trainer.logging.metrics import MetricsFile
from tests.support.faults import on_call, raiser
from tests.support.runs import contents_of

SECRET = "Zq7vWx3kPm9rTb5nLc2h"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://host/a.jsonl#S", "https://host/a.jsonl#***"),
        ("HTTP://host/a.jsonl?S", "HTTP://host/a.jsonl?***"),
        ("https://host:8080?to=a@b&sig=S", "https://host:8080?***"),
        ("https://ann:S@host/a?to=a@b&sig=S", "https://***@host/a?***"),
        ("postgres://ann:S#/?@S@host/db", "postgres://***@host/db"),
        ("redis://:S@host:6379/0", "redis://***@host:6379/0"),
        ("https://S@host/a", "https://***@host/a"),
        ("zip://a.jsonl::https://ann:S@host/a.zip?S", "zip://a.jsonl::https://***@host/a.zip?***"),
        ("az://box/a.jsonl?sig=S", "az://box/a.jsonl?***"),
        *((url, url) for url in ("s3://box/part-?.jsonl", "s3://box/#1.jsonl", "hf://datasets/a/b@main/c", "a?b=c")),
    ],
)
def test_a_url_keeps_all_but_its_secrets(url, shown):
    assert public_name(url) == public_name(shown) == shown
    assert redacted(f"No answer from '{url}'. Why?") == f"No answer from '{shown}'. Why?"


def test_a_secret_is_hidden_before_a_message_is_cut(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", SECRET)
    assert SECRET[:4] not in first_line(ValueError("x" * 290 + SECRET)) + quoted("x" * 60 + SECRET + "x" * 60)


def test_settings_with_a_secrets_name_stay(monkeypatch, tmp_path):
    values = {"EOS_TOKEN": "<|end_of_sentence|>", "SSH_KEY": str(tmp_path), "AWS_ACCESS_KEY_ID": "minioadmin"}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    assert redacted(str(values)) == str(values)


@pytest.mark.parametrize("source", ["environment", ".env", "url"])
def test_a_reward_cannot_get_a_secret_printed_or_stored(run, model_folder, monkeypatch, capsys, source):
    monkeypatch.setattr("packtrain.credentials._from_files", set())
    said = f"HTTPS://judge/v1#{SECRET}" if source == "url" else SECRET
    if source == "environment":
        monkeypatch.setenv("JUDGE_TOKEN", SECRET)
    elif source == ".env":
        Path(".env").write_text(f"JUDGE_PASSWORD={SECRET}\n")

    def judge(completions, trainer_state, log_extra, log_metric):
        if trainer_state.global_step:
            raise ConnectionError(f"refused {said}")
        log_extra("asked", [{"with": said}] * len(completions))
        log_metric(said, 1)
        return list(range(len(completions)))

    options = {"batch_size": 2, "num_generations": 2, "max_completion_length": 2, "max_steps": 2}
    with pytest.raises(TrainingError, match=r"refused \S*\*\*\*") as caught:
        grpo(model_folder, "chats.jsonl", "run", reward=judge, reward_retries=1, **options)
    assert SECRET not in "".join([*traceback.format_exception(caught.value), *capsys.readouterr()])
    assert "asked" in Path("run/completions.jsonl").read_text()
    assert [path for path, content in contents_of(Path("run")).items() if SECRET.encode() in content] == []


def test_an_option_with_a_secret_is_not_stored_and_is_asked_for_again(run, monkeypatch):
    monkeypatch.setenv("JUDGE_TOKEN", SECRET)
    reward = f"--reward regex:https://judge/v1?key={SECRET}"
    options = "--batch-size 2 --num-generations 2 --max-completion-length 2 --max-steps 1"
    assert run(f"grpo --model MODEL --data chats.jsonl --output-dir run {options} {reward}")[0] == 0
    assert [path for path, content in contents_of(Path("run")).items() if SECRET.encode() in content] == []
    assert "Give --reward again" in run("grpo --output-dir run --resume")[2]
    assert run(f"grpo --output-dir run --resume {reward}")[0] == 0


def test_a_pattern_that_looks_like_a_url_is_stored_as_it_is(run):
    options = "--batch-size 2 --num-generations 2 --max-completion-length 2 --max-steps 1"
    assert (
        run(f"grpo --model MODEL --data chats.jsonl --output-dir run {options} --reward regex:https://(?:w)?a")[0] == 0
    )
    assert run("grpo --output-dir run --resume")[0] == 0
    assert "https://(?:w)?a, not regex" in run("grpo --output-dir run --resume --reward regex:https://(?:w)?b")[2]


@pytest.mark.parametrize(
    "text",
    [
        '{"url":"https://a.com/s?q=1","answer":42}',
        '{"api":"http://localhost:8000","email":"a@b.com"}',
        "['https://a.com/s?q=1','b']",
        "<https://a.com/s?q=1>b",
        "见https://a.com/s?q=1。然后回答",
    ],
)
def test_text_after_a_url_stays_and_completions_lose_only_secrets(text, tmp_path):
    assert redacted(text) == text.replace("q=1", "***")
    record = {"prompt": [{"content": text}], "completion": f"{text} ftp://ann:{SECRET}@host/a?b"}
    MetricsFile(tmp_path, 0).append({"step": 1}, [record])
    stored = json.loads((tmp_path / "completions.jsonl").read_text())
    assert stored == record | {"step": 1, "completion": f"{text} ftp://***@host/a?b"}


def test_an_unexpected_error_is_printed_without_its_secret(monkeypatch, capsys):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(main, "_dispatch", raiser(KeyError(f"https://ann:{SECRET}@host")))
    with pytest.raises(KeyError) as caught:
        main.main(["sft"])
    sys.excepthook(caught.type, caught.value, caught.tb)
    assert "KeyError: 'https://***@host'" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a\tb", "-a", "-\t1", 'it\'s \\n $HOME\n"%s"!', "a\n", "é\x1b\u200b", "a\udcff"])
def test_a_shell_reads_any_name_back_from_a_printed_command(name):
    command = printable(command_line("sft", {"output_dir": name}))
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\0' {command}"]).split(b"\0")[2:-1]
    assert os.fsdecode(b"=".join(words)) == f"--output-dir={name}"


@pytest.mark.parametrize("name", ["-run", "./run:", "runs/exp-0042-lora"])
def test_the_printed_resume_command_resumes(run, model_folder, monkeypatch, name):
    monkeypatch.setenv("RUN_KEY", "exp-0042-lora")
    on_call(monkeypatch, Engine, "step", [2], raiser(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt) as caught:
        sft(model_folder, "chats.jsonl", name, max_steps=2, save_steps=1)
    assert main.main(shlex.split(str(caught.value).partition("Continue with: packtrain")[2])) == 0
    assert Path(name, "model.safetensors").exists()


@pytest.mark.parametrize(
    "command",
    ["score --model MODEL --data chats.jsonl", "generate --model MODEL --prompt Hi --max-new-tokens 2", "sft --help"],
)
def test_standard_output_on_a_full_disk_gets_a_message(run, monkeypatch, command):
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        patch.setattr("packtrain.console.terminal.silence", lambda _: silence(full.fileno()))
        status, _, errors = run(command)
    assert status == 1
    assert "Standard output cannot be written: No space left on device" in errors
