"""Errors name arguments in Python, and flags in a command."""

import ast
import re

import pytest

import packtrain
from packtrain import Engine, Sampler, UsageError
from packtrain.cli.main import COMMANDS, main
from packtrain.config.base import flag
from packtrain.config.command_line import command_line
from packtrain.config.parsing import keys_of
from packtrain.errors import TrainingError, first_line, quoted
from packtrain.wording import naming_flags
from tests.support import tiny
from tests.support.real import ROOT


@pytest.fixture(autouse=True)
def _as_in_a_script():
    with naming_flags(False):
        yield


def refusal(function, *arguments, **options):
    with pytest.raises(UsageError) as caught:
        function(*arguments, **options)
    return str(caught.value)


def test_every_public_way_in_names_arguments_and_a_command_still_names_flags(job, model_folder, capsys):
    assert refusal(packtrain.sft, **job, lora_r=0).startswith("`lora_r` cannot be 0")
    assert refusal(packtrain.sft, **job, max_stepz=1) == "Unknown option `max_stepz`. Did you mean `max_steps`?"
    assert refusal(packtrain.sft, **job, max_seq_length=9) == "Unknown option `max_seq_length`. Use `max_length`."
    assert refusal(packtrain.sft, **job, resume="?").startswith("`resume` cannot be '?'")
    assert refusal(packtrain.export, model_folder, "x", quantization="q8_0") == '`quantization` needs `format="gguf"`.'
    sampler = Sampler(Engine(model_folder, max_length=8))
    assert "the prompt fills `max_length`" in refusal(sampler.generate, ["the red boat " * 9])
    assert "--" not in refusal(sampler.generate, ["the"], top_p=2)

    assert main(["sft", "--model", "m", "--data", "d", "--output-dir", "o", "--lora-r", "0"]) == 2
    assert "--lora-r cannot be '0'" in capsys.readouterr().err
    assert "--" not in refusal(Engine, model_folder, lora_r=0)


def test_a_run_from_python_is_told_how_to_go_on_in_python(job):
    with pytest.raises(TrainingError, match=r"calling packtrain\.sft again, with resume=True\.$"):
        packtrain.sft(**job, callback=lambda metrics: 1 / 0)
    job["resume"] = True
    assert "`system` None, not 'say --seed 3'." in refusal(packtrain.sft, **job, system="say --seed 3")
    tiny.write_jsonl(job["data"], tiny.chats(20, seed=1))
    assert refusal(packtrain.sft, **job).endswith("with resume=True and accept_changed_data=True.")
    assert refusal(packtrain.sft, **job, greater_is_better=False).startswith("`greater_is_better` cannot")


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("Add --resume, or --no-cuda-graphs.", "Add `resume=True`, or `cuda_graphs=False`."),
        ("It has --fp8 False, not True.", "It has `fp8=False`, not True."),
        ("--max-length leaves none (--max-length 8).", "`max_length` leaves none (`max_length=8`)."),
        ("The rows' --train-on all isn't --train-on now.", "The rows' `train_on=\"all\"` isn't `train_on` now."),
        (
            "Add --columns 'question=My title' or --columns label=.",
            'Add `columns="question=My title"` or `columns="label="`.',
        ),
        ("List them: --class-names=A,B.", 'List them: `class_names="A,B"`.'),
    ],
)
def test_a_flag_and_its_value_become_one_argument_and_stay_so(written, read):
    assert str(UsageError(written)) == str(UsageError(read)) == read


@pytest.mark.parametrize(
    "foreign",
    [
        quoted("say --seed 3"),
        quoted("it's --seed 3"),
        quoted("both ' and \" --seed 3"),
        "runs/--seed, a--seed, --seed/rows.jsonl and --seed.csv",
        "`packtrain export RUN --push-to-hub NAME`",
        "torchrun's --max-restarts",
        "it printed:\n  usage: convert --model FOLDER",
        "Continue with: " + command_line("sft", {"output_dir": "a\n", "resume": True}),
    ],
)
def test_words_that_are_not_the_messages_own_stay(foreign):
    assert str(UsageError(f"Check --data. {foreign}")) == f"Check `data`. {foreign}"


def test_a_path_and_another_programs_error_stay(job, tmp_path):
    missing = tmp_path / "old --seed 3 rows.jsonl"
    assert str(missing) in refusal(packtrain.sft, **job | {"data": missing})
    cause = first_line(RuntimeError("the checker has no --seed 4"))
    assert str(UsageError(f"--reward failed: {cause}.")) == "`reward` failed: the checker has no --seed 4."


def test_no_message_in_the_source_keeps_a_flag_outside_a_command():
    flags = {flag(key) for command in COMMANDS.values() for key in keys_of(command.options)}
    changed = 0
    for path in (ROOT / "src/packtrain").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Raise):
                for text in (each.value for each in ast.walk(node) if isinstance(each, ast.Constant)):
                    read = str(UsageError(str(text)))
                    changed += read != str(text)
                    assert "packtrain " in read or not flags & {*re.findall(r"--[\w-]+", read)}, path
    assert changed > 100
