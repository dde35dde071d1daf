"""Options as a script that was written for TRL holds them."""

import json

import peft
import pytest
import torch

from packtrain import UsageError, sft
from packtrain.config.parsing import parse
from packtrain.methods.dpo.options import DpoOptions
from packtrain.methods.rl.options import GrpoOptions

REQUIRED = {"model": "model", "data": "data", "output_dir": "out"}


def test_a_run_takes_pefts_targets_and_torchs_dtype_and_resumes(model_folder, chats_file, tmp_path):
    lora = peft.LoraConfig(r=2, target_modules=["v_proj", "q_proj"])
    options = {f"lora_{key}": getattr(lora, key) for key in ("r", "target_modules", "modules_to_save")}
    options |= {"dtype": torch.float32, "lr_scheduler_type": "constant"}
    sft(model_folder, chats_file, tmp_path / "run", max_steps=1, **options)
    stored = json.loads((tmp_path / "run/run.json").read_text())["settings"]
    assert (stored["lora_target_modules"], stored["dtype"]) == (["q_proj", "v_proj"], "float32")
    assert sft(output_dir=tmp_path / "run", resume=True, max_steps=2, **options)["step"] == 2


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("lora_target_modules", ["v_proj", "q_proj", "up_proj", "k_proj"]),
        ("lora_modules_to_save", ["lm_head", "embed_tokens"]),
        ("report_to", ["wandb", "tensorboard"]),
        ("columns", ["question=a", "answer=b", "system=c", "label="]),
        ("stop", ["b", "a,c"]),
        ("stop_token_ids", [10, 2, 8]),
    ],
)
def test_a_set_is_sorted_and_a_sequence_keeps_its_order(key, values):
    for kind, expected in ((set, sorted(values)), (frozenset, sorted(values)), (tuple, values), (list, values)):
        assert getattr(parse(GrpoOptions, REQUIRED | {key: kind(values)}), key) == expected


@pytest.mark.parametrize("key", ["data", "data_weights", "loss_type", "loss_weights", "reward", "reward_weights"])
def test_a_set_is_refused_where_the_order_matters(key):
    with pytest.raises(UsageError, match="a set has none; give a list"):
        parse(GrpoOptions if "reward" in key else DpoOptions, REQUIRED | {key: {"1", "2"}})


@pytest.mark.parametrize(("reward", "shown"), [(3, "3"), ("", "''"), (["number", None], "None")])
def test_a_reward_of_the_wrong_type_gets_one_line_with_the_accepted_forms(reward, shown):
    with pytest.raises(UsageError) as refusal:
        parse(GrpoOptions, REQUIRED | {"reward": reward})
    assert str(refusal.value) == (
        f"--reward cannot be {shown}: give file.py:function, module:function, a reward model, "
        "exact_match[:COLUMN], tool_call[:COLUMN], number[:COLUMN] or regex:PATTERN, or in Python the function itself."
    )


def test_a_sets_members_are_checked():
    with pytest.raises(UsageError, match="--lora-target-modules cannot be 1: input should be a valid string"):
        parse(DpoOptions, REQUIRED | {"lora_target_modules": {"q_proj", 1}})


def test_a_torch_dtype_stands_for_its_name():
    assert parse(DpoOptions, REQUIRED | {"dtype": torch.bfloat16}).dtype == "bfloat16"
    with pytest.raises(UsageError, match="--dtype cannot be 'float16'"):
        parse(DpoOptions, REQUIRED | {"dtype": torch.float16})
