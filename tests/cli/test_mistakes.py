"""Every command, with each kind of file that it takes being missing, empty or malformed."""

import random
import shutil
from pathlib import Path

import pytest

from packtrain import UsageError, sft
from packtrain.cli.main import COMMANDS
from tests.support import tiny

TRAINING = "--model MODEL --data chats.jsonl --output-dir out"
GOOD = {
    "sft": TRAINING,
    "dpo": TRAINING.replace("chats", "pairs"),
    "grpo": f"{TRAINING} --reward regex:a",
    "reward": TRAINING.replace("chats", "pairs"),
    "classify": TRAINING.replace("chats", "labelled"),
    "distill": f"{TRAINING} --teacher-model MODEL --teacher-load-in-4bit",
    "eval": "--model MODEL --data chats.jsonl",
    "generate": "--model MODEL --data chats.jsonl --max-new-tokens 1",
    "serve": "--model MODEL --port 0",
    "plan": "--model MODEL --data chats.jsonl --gpu h100",
    "data": "--model MODEL --data chats.jsonl",
    "score": "--model MODEL --data chats.jsonl",
    "export": "MODEL --output-dir out",
    "report": "MODEL",
    "doctor": "",
    "fetch": "MODEL",
    "bench": "--model MODEL --workload tiny",
    "profile": "--model MODEL --workload tiny",
}
FILES = {  # by the option that names them
    "config": "bad.toml",
    "data": "bad.jsonl",
    "eval_data": "bad.parquet",
    "chat_template": "bad.jinja",
    "add_tokens": "bad.json",
    "reward": "bad.py",
}
READ_ONLY_THE_CONFIG = ("bench", "profile")
DAMAGE = {"missing": None, "empty": b"", "cut": b'{% [{"a": ', "binary": random.Random(0).randbytes(300)}


def damage(path, kind):
    path.unlink(missing_ok=True)
    if DAMAGE[kind] is not None:
        path.write_bytes(DAMAGE[kind])


@pytest.fixture
def refuses(run):
    tiny.write_jsonl(Path("pairs.jsonl"), [{"prompt": "the", "chosen": "red", "rejected": "boat"}])
    tiny.write_jsonl(Path("labelled.jsonl"), [{"text": "the", "label": "red"}, {"text": "a", "label": "blue"}])

    def check(line, *causes):
        status, output, errors = run(line)
        assert (status, output) == (2, ""), line
        assert any(cause in errors.partition("error: ")[2] for cause in causes), line
        assert not Path("out").exists()

    return check


@pytest.mark.parametrize("command", COMMANDS)
def test_a_mistyped_option(refuses, command):
    refuses(f"{command} {GOOD[command]} --confg x", "Did you mean --config?")


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("command", COMMANDS)
def test_a_bad_file(refuses, command, kind):
    for key, name in FILES.items():
        is_taken = key == "config" or key in COMMANDS[command].options.model_fields
        if is_taken and (key, kind) != ("config", "empty") and (key, command) != ("reward", "plan"):  # it runs no code
            damage(Path(name), kind)
            refuses(f"{command} {GOOD[command]} --{key} {name}{':f' * (key == 'reward')}", name)


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("command", [name for name in COMMANDS if name not in ("doctor", "report")])
def test_a_bad_file_of_the_model(refuses, model_folder, command, kind):
    names = ["config.json"] if command in READ_ONLY_THE_CONFIG else ["config.json", "tokenizer.json"]
    for name in names + ["model.safetensors"] * (command not in (*READ_ONLY_THE_CONFIG, "plan", "data")):
        damage(shutil.copytree(model_folder, Path("broken"), dirs_exist_ok=True) / name, kind)
        refuses(f"{command} {GOOD[command].replace('MODEL', 'broken')}", name, name.partition(".")[0])


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_run_folder(run, refuses, kind):
    assert run("sft --model MODEL --data chats.jsonl --output-dir done --max-steps 1")[0] == 0
    damage(Path("done/run.json"), kind)
    for line in ("sft --output-dir done --resume", "report done"):
        refuses(line, "done")


def test_an_unknown_argument_is_named_before_a_missing_one():
    with pytest.raises(UsageError, match="Unknown option --args"):
        sft("model", "data", args={"output_dir": "out"})


def test_a_long_value_is_shortened_inside_its_quotes(refuses):
    refuses(f"sft {TRAINING} --max-steps {'x' * 999}end", "x...xxxxxxend': ")
