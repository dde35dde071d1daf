import shutil

import pytest

import packtrain
from packtrain.cli.main import main
from packtrain.config.base import MayChange, Options
from packtrain.config.command_line import flags_for
from packtrain.config.training import TrainingOptions
from packtrain.methods.registry import METHODS, Entry
from tests.support import labelled, preferences, tiny

ROWS = {"sft": tiny.chats(2), "dpo": preferences.pairs(2), "grpo": tiny.chats(2), "distill": tiny.chats(2)}
OWN = {"grpo": {"reward": "regex:a", "beta": 0.1, "num_generations": 2, "batch_size": 2, "max_completion_length": 2}}
ROWS["reward"] = ROWS["dpo"]
ROWS["classify"] = labelled.rows(2)


def test_an_entry_gives_a_function_whose_options_say_if_they_may_change(job, monkeypatch):
    class OwnOptions(TrainingOptions):
        fixed: int = 1
        free: MayChange[int] = 1

    monkeypatch.setitem(METHODS, "own", Entry(OwnOptions, "sft.method:Sft", "A method."))
    job |= {"lr_scheduler_type": "constant", "resume": True}
    assert packtrain.own(**job, max_steps=1)["step"] == 1
    assert packtrain.own(**job, max_steps=2, free=2)["step"] == 2
    with pytest.raises(packtrain.UsageError, match="started with --fixed 1, not 2"):
        packtrain.own(**job, max_steps=3, fixed=2)


@pytest.mark.parametrize("method", METHODS)
def test_a_commands_options_are_validated_once(model_folder, tmp_path, monkeypatch, method):
    validated, validate = [], Options.model_validate.__func__
    counting = classmethod(lambda schema, values: validated.extend(values) or validate(schema, values))
    monkeypatch.setattr(Options, "model_validate", counting)
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS[method])
    given = {"model": model_folder, "data": data, "output_dir": tmp_path / "run", "max_steps": 1, "recompute": "blocks"}
    given |= OWN.get(method, {})
    if method == "distill":
        given |= {"teacher_model": shutil.copytree(model_folder, tmp_path / "teacher"), "max_completion_length": 2}
    assert main([method, *flags_for(given).split()]) == 0
    assert sorted(key for key in validated if key != "seed") == sorted(given)
