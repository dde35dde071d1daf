"""Really running out of a GPU's memory."""

import json
import pickle

import pytest
import torch

from packtrain import Engine, sft
from packtrain.layers.cuda_graphs import Graphs
from packtrain.layers.heads import LanguageModelHead
from tests.support import tiny
from tests.support.faults import on_call
from tests.support.runs import events_of, metrics_of

pytestmark = pytest.mark.gpu

SIZES = {"hidden_size": 192, "intermediate_size": 528, "num_hidden_layers": 3, "head_dim": 64}
TOO_MUCH = 1 << 45


def ask_for_too_much(*_):
    torch.empty(TOO_MUCH, dtype=torch.uint8, device="cuda")


@pytest.fixture
def job(tmp_path):
    model = tiny.save_model(tmp_path / "base", "qwen3", **SIZES)
    return {"model": model, "data": tiny.chats(90), "batch_size": 30, "max_steps": 4, "eval_data": tiny.chats(9, 1)}


@pytest.mark.parametrize(
    ("owner", "name", "call"), [(LanguageModelHead, "forward", 3), (Graphs, "_fixed", 1), (Engine, "evaluate", 1)]
)
def test_a_run_recovers_and_says_what_held_the_card(job, tmp_path, monkeypatch, owner, name, call):
    sft(**job, output_dir=tmp_path / "calm")
    on_call(monkeypatch, owner, name, [call], ask_for_too_much)
    sft(**job, output_dir=(run := tmp_path / "short"), memory_snapshot=True)
    found, expected = ([line["loss"] for line in metrics_of(each)] for each in (run, tmp_path / "calm"))
    assert found == pytest.approx(expected, rel=5e-3)
    (account,) = (event["memory"] for event in events_of(run, "out_of_memory"))
    assert account["request_bytes"] == TOO_MUCH
    assert account["parts"].keys() >= {"weights", "gradients", "optimizer"}
    snapshot = pickle.loads((run / account["snapshot"]).read_bytes())
    assert any(entry["action"] == "oom" for entry in snapshot["device_traces"][0])
    assert "Memory" in torch.cuda._memory_viz.trace_plot(snapshot)


def test_each_step_reports_the_cards_memory(job, tmp_path):
    sft(**job, output_dir=tmp_path / "run")
    for line in metrics_of(tmp_path / "run"):
        assert 0 < line["memory/allocated_bytes"] <= line["memory/active_bytes"] <= line["memory/reserved_bytes"]
        assert line["memory/allocated_bytes"] < line["memory/peak_bytes"]
        assert (line["memory/retries"], line["data_wait_seconds"] >= 0) == (0, True)
    assert json.loads((tmp_path / "run" / "run.json").read_text())["plan"]["recompute"] != "blocks"
