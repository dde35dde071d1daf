"""The examples, on their real models. CI runs a few steps of each; what they learn shows only at full length."""

import re
import subprocess
import sys

import pytest

from packtrain.cli.main import main
from tests.support.real import ROOT, SMOL, public_file
from tests.support.runs import metrics_of

pytestmark = pytest.mark.slow


@pytest.fixture
def example(tmp_path):
    """Runs a script of examples/ in the test's folder, and returns what it printed."""

    def call(line):
        script, *arguments = line.split()
        command = [sys.executable, ROOT / "examples" / script, *arguments]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return call


def series(name, output):
    return [float(each) for each in re.search(f"{name} by step: (.*)", output)[1].split()]


def test_two_steps_of_the_demo_change_the_replies(example):
    output = example("demo.py --max-steps 2")
    assert len(series("Loss", output)) == 2
    before, after = (re.findall(r"  > .*\n  (.+)", half) for half in output.split("\nAfter\n"))
    assert len(before) == len(after) == 2
    assert before != after


@pytest.mark.full
def test_the_demo_teaches_the_name(example):
    before, after = example("demo.py").split("After")
    assert "Wick" not in before
    assert "Wick" in after


def test_a_few_steps_of_the_speech_example_lower_its_loss(example, tmp_path):
    assert "Vocabulary: 49,2" in example("speech_tokens.py speech --max-steps 4")  # from 49,152
    first, *_, last = metrics_of(tmp_path / "speech/run")
    assert last["loss"] < first["loss"]


@pytest.mark.full
def test_the_speech_example_learns_its_codec(example):
    codec, model = (line.split()[1] for line in example("speech_tokens.py speech").splitlines()[-2:])
    assert model == codec


def test_a_step_of_the_sums_example_rewards_some_replies(example):
    output = example("sums.py --max-steps 1 --unseen 2")
    (reward,) = series("Reward", output)
    assert 0 < reward < 1
    assert re.findall(r"(\w+): \d+% right", output) == ["Before", "After"]


@pytest.mark.full
def test_the_sums_example_raises_its_reward_on_unseen_sums(example):
    before, after = map(int, re.findall(r"(\d+)% right", example("sums.py")))
    assert after > before + 30


@pytest.mark.full
def test_the_calculator_example_teaches_its_tool_for_unseen_tasks(example):
    before, after = map(int, re.findall(r"(\d+)% right", example("calculator.py")))
    assert after > before + 50


def test_two_steps_of_the_classifier_example_give_a_model_for_the_pipeline(example):
    output = example("classifier.py --max-steps 2")
    assert len(series("Accuracy on unseen sentences", output)) == 1
    assert len(re.findall(r"[.?] (animals|food|music|sport) \(\d+%\)", output)) == 4


@pytest.mark.full
def test_the_classifier_example_knows_the_topics_of_unseen_things(example):
    assert series("Accuracy on unseen sentences", example("classifier.py"))[-1] > 0.85


def test_a_step_of_the_reward_model_example_drives_grpo(example):
    output = example("reward_model.py --max-steps 1 --unseen 2")
    assert len(series("Loss", output)) == len(series("Reward", output)) == 1


@pytest.mark.full
def test_the_reward_model_example_beats_chance_and_shortens_the_replies(example):
    output = example("reward_model.py")
    assert int(re.search(r"unseen pairs: (\d+)%", output)[1]) > 80
    rewards, lengths = series("Reward", output), series("reply", output)
    assert min(rewards[-3:]) > max(rewards[:3])
    assert max(lengths[-3:]) < min(lengths[:3])


@pytest.mark.full
def test_the_student_example_moves_towards_its_teacher_on_unseen_prompts(example):
    before, after = map(float, re.findall(r"reverse KL of ([\d.]+)", example("student.py")))
    assert after < before / 2


def test_a_step_of_the_buoys_example_lowers_the_loss_on_an_unseen_picture(example):
    before, after = map(float, re.findall(r"loss of ([\d.]+)", example("buoys.py --max-steps 1 --seen 1 --unseen 1")))
    assert after < before


@pytest.mark.full
def test_the_buoys_example_reads_unseen_pictures(example):
    before, after = map(int, re.findall(r"(\d+)% right", example("buoys.py")))
    assert before == 0
    assert after > 80  # guessing gets 17


def test_the_gsm8k_example_takes_a_step(tmp_path):
    rows = public_file("gsm8k_train.jsonl").read_text().splitlines(keepends=True)
    (data := tmp_path / "rows.jsonl").write_text("".join(rows[:2]))
    (held := tmp_path / "held.jsonl").write_text("".join(rows[2:4]))
    small = ["--batch-size=2", "--num-generations=2", "--max-completion-length=8", "--max-steps=1", "--lora-r=4"]
    places = [f"--model={SMOL}", f"--data={data}", f"--eval-data={held}", f"--output-dir={tmp_path / 'run'}"]
    assert main(["grpo", "--config", str(ROOT / "examples/gsm8k.toml"), *small, *places]) == 0
    assert metrics_of(tmp_path / "run")[0]["eval_rewards/number/mean"] is not None


def test_a_few_steps_of_the_rewriting_example_change_what_it_writes(example):
    output = example("rewriting.py --max-steps 3 --unseen 2")
    before, after = re.findall(r"  > .*\n  (.+)", output)
    assert not before.startswith("Sunday")
    assert after.startswith("Sunday")  # an entry begins with its day


@pytest.mark.full
def test_the_rewriting_example_rewrites_requests_with_unseen_names(example):
    before, after = map(int, re.findall(r"(\d+)% right", example("rewriting.py")))
    assert before == 0
    assert after >= 90
