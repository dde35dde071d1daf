import re
import shlex

import pytest

from packtrain.cli.main import main
from tests.support import seq2seq, tiny
from tests.support.real import ROOT, SMOL
from tests.support.runs import metrics_of

pytestmark = pytest.mark.slow

PLACEHOLDERS = {"M", "MODEL"}


@pytest.fixture
def blocks(model_folder, tmp_path, monkeypatch):
    """A page's code blocks in one language, with a tiny model in place of the real one."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")

    def read(page, language):
        text = (ROOT / page).read_text().replace(SMOL, str(model_folder))
        found = re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
        assert found
        return found

    return read


def run_commands(blocks):
    commands = [shlex.split(line, comments=True) for line in "".join(blocks).replace("\\\n", "").splitlines()]
    ours = [words[1:] for words in commands if words[0] == "packtrain" and not PLACEHOLDERS & {*words}]
    assert ours
    for words in ours:
        assert main(words) == 0, words


@pytest.mark.parametrize(
    "pages",
    [
        *("../README", "data", "sources", "adapters", "pretraining", "memory", "generation", "grpo", "doctor"),
        *("models", "templates", "classification", "evaluation"),
        "training checkpoints preferences report",  # each uses a run of those before
    ],
)
def test_the_commands_in_the_guides(blocks, pages):
    for page in pages.split():
        run_commands(blocks(f"docs/{page}.md", "sh"))


def test_the_commands_for_distillation(blocks, tmp_path):
    student = tiny.save_model(tmp_path / "student", "qwen3")
    base = SMOL.removesuffix("-Instruct")
    run_commands(each.replace(base, str(student)) for each in blocks("docs/distillation.md", "sh"))


def test_the_guide_to_agents(blocks, tmp_path):
    run_commands(blocks("docs/agents.md", "sh"))
    exec(*blocks("docs/agents.md", "python"), {})
    assert "tools/call_frequency" in metrics_of(tmp_path / "runs/calculator")[0]
    assert "rewards/Guess/mean" in metrics_of(tmp_path / "runs/guess")[0]


def test_the_guide_to_reward_models(blocks, capsys):
    run_commands(blocks("docs/reward-models.md", "sh"))
    exec(*blocks("docs/reward-models.md", "python"), {})
    assert capsys.readouterr().out.splitlines()[-1].startswith("[{'label': 'reward', 'score': ")


def test_the_commands_for_encoder_decoder_models(blocks, tmp_path):
    model = seq2seq.save_model(tmp_path / "t5", "t5")
    run_commands(each.replace("google-t5/t5-small", str(model)) for each in blocks("docs/encoder-decoders.md", "sh"))


def test_the_config_file_in_the_guide(blocks, tmp_path):
    (tmp_path / "run.toml").write_text(blocks("docs/training.md", "toml")[0])
    assert main(["sft", "--config", "run.toml", "--output-dir", "from-config"]) == 0


@pytest.mark.usefixtures("forked")
def test_the_command_for_several_gpus(blocks, model_folder):
    command = blocks("docs/parallel.md", "sh")[0].replace("MODEL", str(model_folder)).replace("--nproc 8", "--nproc 2")
    run_commands([command.replace("DATA", "examples/lighthouse.jsonl")])


def test_a_script_moved_from_trl_has_the_same_loss(blocks, model_folder, tmp_path):
    before, after = blocks("docs/trl.md", "python")
    whole = {"gradient_accumulation_steps=4": "gradient_accumulation_steps=12", "batch_size=8": "batch_size=24"}
    model = tiny.save_model(tmp_path / "model", "llama", template=tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>"))
    script = (before + after).replace(str(model_folder), str(model))  # with nothing after the last end token
    for old, new in (whole | {"num_train_epochs=1": "num_train_epochs=3"}).items():  # so that order cannot matter
        script = script.replace(old, new)
    exec(script, names := {})
    theirs, ours = names["trainer"].state.log_history, metrics_of(tmp_path / "runs/moved")
    assert len(ours) == names["trainer"].state.global_step == 3
    assert ours[0]["loss"] == pytest.approx(theirs[0]["loss"], rel=1e-4)
    assert [step["learning_rate"] for step in ours] == pytest.approx([step["learning_rate"] for step in theirs[:3]])


def test_the_samplers_example(blocks, capsys):
    first, *others = blocks("docs/generation.md", "python")
    exec(first, names := {})
    assert capsys.readouterr().out.splitlines()[-1].startswith("cancelled")
    exec("\n".join(others), names)
    assert names["completion"].content.startswith("The longest in Africa is")


def test_the_python_examples(blocks, tmp_path):
    exec("\n".join(blocks("docs/python.md", "python")), {})
    assert len(list(tmp_path.glob("runs/*/model.safetensors"))) == 3
