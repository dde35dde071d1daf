"""With LoRA on a mixture's experts, steps of `dpo` and `grpo` equal those of TRL with PEFT."""

import pytest
import transformers

from tests.methods import test_dpo_losses as dpo
from tests.methods import test_grpo_losses as grpo
from tests.support import adapters, mixtures, oracle, preferences
from tests.support.runs import metrics_of


@pytest.fixture(scope="module", params=mixtures.FAMILIES)
def base_and_adapter(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    base = adapters.save_mixture(root / "base", request.param)
    transformers.GenerationConfig(eos_token_id=grpo.ENDS, pad_token_id=2).save_pretrained(base)
    adapters.trained(base, root / "adapter")
    return base, root / "adapter"


def test_a_dpo_step_is_trls(base_and_adapter, tmp_path, monkeypatch):
    base, adapter = base_and_adapter
    metrics, gradients = preferences.first_step(
        monkeypatch, adapter, dpo.ROWS, tmp_path / "run", beta=0.04, ref_model=base, micro_batch_tokens=70
    )
    settings = {"beta": 0.04, "router_aux_loss_coef": 0.0}  # TRL would add a router loss over its padded batch
    trainer = dpo.trl_trainer("DPO", adapter, base, dpo.ROWS, tmp_path, load=adapters.load, **settings)
    loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    theirs = {name: each.grad for name, each in trainer.model.named_parameters() if each.grad is not None}
    assert any(".experts." in name and each.any() for name, each in gradients.items())
    oracle.assert_same_step(
        (metrics["loss"], gradients), (loss.item(), adapters.under_our_names(trainer.model, theirs))
    )


@pytest.mark.slow
def test_grpo_steps_are_trls(base_and_adapter, tmp_path, monkeypatch):
    _, adapter = base_and_adapter
    options = {"num_iterations": 2}
    batches, ours = grpo.run_ours(adapter, tmp_path / "ours", options, monkeypatch)
    history, theirs = grpo.run_trl(adapter, tmp_path / "trl", options, batches, load=adapters.load)
    assert any(".experts." in name and each.any() for name, each in ours[0].items())
    theirs = [adapters.under_our_names(adapters.load(adapter), each) for each in theirs]
    grpo.assert_same_steps(metrics_of(tmp_path / "ours"), history, ours, theirs, options)
