import random

import pytest
import torch
from transformers import get_scheduler

import packtrain
from packtrain.cli.arguments import read_arguments
from packtrain.config.command_line import flags_for
from packtrain.config.parsing import parse
from packtrain.config.training import TrainingOptions
from packtrain.errors import UsageError
from packtrain.trainer.schedule import learning_rate
from tests.support.runs import metrics_of

REQUIRED = {"model": "m", "data": "d", "output_dir": "o"}
CURVES = ["linear", "cosine", "1-sqrt"]


def options_for(name, kwargs, **more):
    return parse(TrainingOptions, REQUIRED | {"lr_scheduler_type": name, "lr_scheduler_kwargs": kwargs} | more)


def random_kwargs(name, draw):
    cycles = draw.choice([{}, {"num_cycles": draw.uniform(0.2, 3)}])
    if name == "warmup_stable_decay":
        optional = {"num_stable_steps": draw.randrange(20), "min_lr_ratio": draw.random()}
        optional |= {"warmup_type": draw.choice(CURVES), "decay_type": draw.choice(CURVES)}
        return {"num_decay_steps": draw.randrange(25), **cycles, **dict(draw.sample([*optional.items()], 3))}
    return {
        "cosine": cycles,
        "cosine_with_min_lr": cycles | draw.choice([{"min_lr": draw.random() / 10}, {"min_lr_rate": draw.random()}]),
        "inverse_sqrt": draw.choice([{}, {"timescale": draw.randint(1, 50)}]),
    }.get(name, {})


@pytest.mark.filterwarnings("ignore:Both num_training_steps")
@pytest.mark.parametrize(
    "name", ["linear", "cosine", "cosine_with_min_lr", "warmup_stable_decay", "constant_with_warmup", "inverse_sqrt"]
)
def test_every_schedule_gives_transformers_learning_rates(name):
    draw = random.Random(name)
    for _ in range(60):
        total, warmup, kwargs = draw.randint(1, 40), draw.choice([0, draw.randrange(12)]), random_kwargs(name, draw)
        options = options_for(name, kwargs, learning_rate=0.1, warmup_steps=warmup)
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
        scheduler = get_scheduler(name, optimizer, warmup, total, kwargs)
        for step in range(1, total + 1):
            expected = pytest.approx(scheduler.get_last_lr()[0], rel=1e-12, abs=1e-15)
            assert learning_rate(options, step, total) == expected, (kwargs, warmup, total, step)
            optimizer.step()
            scheduler.step()


def test_a_share_of_the_run_is_rounded_up_to_whole_steps():
    shares, steps = (
        options_for("warmup_stable_decay", {"num_decay_steps": decay}, warmup_steps=warmup)
        for warmup, decay in [(0.1, 0.25), (3, 7)]
    )
    assert all(learning_rate(shares, step, 25) == learning_rate(steps, step, 25) for step in range(1, 26))


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("cosine_with_min_lr", None, "give either min_lr or min_lr_rate"),
        ("cosine_with_min_lr", {"min_lr": 0, "min_lr_rate": 0}, "give either min_lr or min_lr_rate"),
        ("cosine_with_min_lr", {"min_lr": 0.1}, "above --learning-rate"),
        ("warmup_stable_decay", {}, "give num_decay_steps"),
        ("warmup_stable_decay", {"decay_steps": 5}, "no 'decay_steps', and takes num_decay_steps"),
        ("warmup_stable_decay", {"num_decay_steps": 5, "decay_type": "step"}, "for decay_type, input should be"),
        ("linear", {"min_lr": 0}, "no 'min_lr', and takes none"),
        ("cosine", "num_cycles=1", "give a JSON object"),
        ("cosine", '{"num_cycles": NaN}', "give a JSON object"),
    ],
)
def test_settings_that_a_schedule_cannot_use_are_refused(name, kwargs, message):
    with pytest.raises(UsageError, match=message):
        options_for(name, kwargs)


def test_settings_come_alike_from_a_flag_and_a_config_file_and_are_printed_as_a_flag(tmp_path):
    text = '{"min_lr_rate": 0.1}'
    ways = [["--lr_scheduler_kwargs", text]]
    for number, value in enumerate(["{ min_lr_rate = 0.1 }", f"'{text}'"]):
        (tmp_path / f"{number}.toml").write_text(f"lr_scheduler_kwargs = {value}")
        ways.append(["--config", str(tmp_path / f"{number}.toml")])
    for arguments in ways:
        given = read_arguments("sft", "", TrainingOptions, arguments)
        assert options_for("cosine_with_min_lr", given["lr_scheduler_kwargs"]).lr_scheduler_kwargs == {
            "min_lr_rate": 0.1
        }
    assert flags_for({"lr_scheduler_kwargs": {"min_lr_rate": 0.1}}) == f"--lr-scheduler-kwargs '{text}'"


def test_a_run_may_be_made_longer_until_its_decay_has_begun(job, tmp_path):
    job |= {"lr_scheduler_type": "warmup_stable_decay", "warmup_steps": 1, "batch_size": 1}
    job["lr_scheduler_kwargs"] = {"num_decay_steps": 1, "decay_type": "linear"}  # whose only step is at the peak
    packtrain.sft(**job, max_steps=3)
    resumed = {"output_dir": job["output_dir"], "resume": True, "max_steps": 5}
    with pytest.raises(UsageError, match="was started with"):
        packtrain.sft(**resumed, lr_scheduler_kwargs={"num_decay_steps": 2})
    assert packtrain.sft(**resumed)["step"] == 5

    job |= {"output_dir": tmp_path / "decayed", "lr_scheduler_kwargs": {"num_decay_steps": 2, "min_lr_ratio": 0.2}}
    packtrain.sft(**job, max_steps=3)
    assert [line["learning_rate"] for line in metrics_of(job["output_dir"])] == pytest.approx([6e-4, 3e-3, 1.8e-3])
    with pytest.raises(UsageError, match="not how one for 5 begins"):
        packtrain.sft(**job, resume=True, max_steps=5)
