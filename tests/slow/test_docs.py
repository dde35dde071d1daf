import re
import shlex

import pytest

from packtrain.cli.main import main
from tests.support.real import ROOT, SMOL

pytestmark = pytest.mark.slow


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


def test_the_commands_in_the_training_guide(blocks, tmp_path):
    for command in blocks("docs/training.md", "sh"):
        assert main(shlex.split(command)[1:]) == 0
    (tmp_path / "run.toml").write_text(blocks("docs/training.md", "toml")[0])
    assert main(["sft", "--config", "run.toml", "--output-dir", "from-config"]) == 0


@pytest.mark.parametrize("page", ["data", "sources", "adapters", "preferences", "memory", "generation", "grpo"])
def test_the_commands_in_the_other_guides(blocks, page):
    for command in "".join(blocks(f"docs/{page}.md", "sh")).splitlines():
        assert main(shlex.split(command)[1:]) == 0


def test_the_samplers_example(blocks, capsys):
    exec(*blocks("docs/generation.md", "python"), {})
    assert capsys.readouterr().out.splitlines()[-1].startswith("cancelled")


def test_the_python_examples(blocks, tmp_path):
    exec("\n".join(blocks("docs/python.md", "python")), {})
    assert len(list(tmp_path.glob("runs/*/model.safetensors"))) == 2
