import math

import pytest
import torch

from packtrain.engine.gradients import Gradients
from packtrain.engine.optimizer import AdamW
from packtrain.layers import experts
from packtrain.tools.doctor import self_test


@pytest.fixture(params=[torch.float32, torch.bfloat16], autouse=True)
def _dtype(request, monkeypatch):
    monkeypatch.setattr(self_test, "compute_dtype", lambda name, device: request.param)


def failed(report):
    return {name for name, check in report["self_test"]["checks"].items() if not check["passed"]}


def test_a_sound_machine_passes(doctor):
    status, report = doctor("--json")
    assert (status, report["ok"], failed(report)) == (0, True, set())


@pytest.mark.parametrize("factor", [1.15, math.nan])
def test_one_wrong_gradient_fails_and_is_named(doctor, monkeypatch, factor):
    collect, name = Gradients.collect, "model.layers.1.self_attn.k_proj.weight"

    def spoiled(self):
        collect(self)
        next(each for each in self.slices if each.name == name).view(self.flat).mul_(factor)

    monkeypatch.setattr(Gradients, "collect", spoiled)
    status, report = doctor("--json")
    assert (status, report["ok"], report["self_test"]["checks"]["gradients"]["worst"]) == (1, False, name)
    status, text = doctor()
    assert status == 1
    assert any("FAILED" in line and name in line for line in text.splitlines())


def test_a_wrong_kernel_of_the_experts_fails_alone(doctor, monkeypatch):
    gate = experts.weighted_gate
    monkeypatch.setattr(experts, "weighted_gate", lambda *arguments: 1.05 * gate(*arguments))
    status, report = doctor("--json")
    assert (status, failed(report)) == (1, {"experts"})


def test_an_optimizer_that_moves_nothing_fails(doctor, monkeypatch):
    monkeypatch.setattr(AdamW, "step", lambda *_: None)
    status, report = doctor("--json")
    assert (status, failed(report)) == (1, {"update"})
