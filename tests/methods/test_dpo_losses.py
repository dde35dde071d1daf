"""A step of `dpo` equals TRL's, or the paper's formula, on separate sequences through plain transformers."""

import math
from types import SimpleNamespace

import datasets
import pytest
import torch
import trl
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence

from packtrain.models.decoder import Decoder
from tests.support import adapters, mixtures, oracle, preferences, shrinking, tiny
from tests.support.preferences import first_step, side

ROWS = preferences.pairs(5)
REWARDS = ["rewards/chosen", "rewards/rejected", "rewards/margins", "logps/chosen", "logps/rejected"]


@pytest.fixture(scope="module")
def reference(model_folder, tmp_path_factory):
    return preferences.nudged(model_folder, tmp_path_factory.mktemp("reference"))


def gradients_of(model, loss):
    loss.backward()
    named = ((name, each.grad) for name, each in model.named_parameters() if each.grad is not None)
    return loss.item(), {name.removeprefix("base_model.model.").replace(".default", ""): each for name, each in named}


def trl_trainer(method, folder, reference, rows, scratch, load=oracle.load, **settings):
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    arguments = getattr(trl, f"{method}Config")(str(scratch), **settings)
    data = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tiny.tokenizer()}
    return getattr(trl, f"{method}Trainer")(load(folder), oracle.load(reference), args=arguments, **data)


def assert_equals_trl(ours, trainer, batch, names):
    expected = gradients_of(trainer.model, trainer.compute_loss(trainer.model.train(), batch))
    oracle.assert_same_step((ours[0]["loss"], ours[1]), expected)
    for name in names:
        assert ours[0][name] == pytest.approx(trainer._metrics["train"][name][0], rel=1e-4, abs=1e-5), name


@pytest.mark.parametrize(
    "settings",
    [
        *({"loss_type": [name]} for name in ("sigmoid", "hinge", "ipo", "apo_zero", "apo_down")),
        {"loss_type": ["robust"], "label_smoothing": 0.2},
        {"loss_type": ["sigmoid", "sft"], "loss_weights": [0.7, 0.2]},
    ],
    ids=lambda settings: ",".join(settings["loss_type"]),
)
def test_loss_gradients_and_metrics_equal_trls(model_folder, reference, tmp_path, monkeypatch, settings):
    options = {"beta": 0.4, "ref_model": reference, "micro_batch_tokens": 70, **settings}
    ours = first_step(monkeypatch, model_folder, ROWS, tmp_path / "run", **options)
    trainer = trl_trainer("DPO", model_folder, reference, ROWS, tmp_path, beta=0.4, **settings)
    assert_equals_trl(
        ours, trainer, trainer.data_collator(list(trainer.train_dataset)), [*REWARDS, "rewards/accuracies"]
    )


def padded(sequences, prefix=""):
    columns = {
        "input_ids": [tokens for tokens, _ in sequences],
        "attention_mask": [[1] * len(tokens) for tokens, _ in sequences],
        "completion_mask": [[0] * (len(tokens) - length) + [1] * length for tokens, length in sequences],
    }
    return {prefix + name: pad_sequence(list(map(torch.tensor, rows)), True) for name, rows in columns.items()}


@pytest.mark.parametrize("swapped", [False, True])  # one way round, the estimate of KL is below 0 and is clamped
def test_kto_equals_trls_for_any_micro_batch_size(model_folder, reference, tmp_path, monkeypatch, swapped):
    rows, settings = preferences.labelled(5), {"beta": 0.4, "desirable_weight": 0.8, "undesirable_weight": 1.5}
    policy, reference = (reference, model_folder) if swapped else (model_folder, reference)
    own, others = (
        [preferences.tokenised(row["prompt"], rows[(at + shift) % 5]["completion"]) for at, row in enumerate(rows)]
        for shift in (0, 2)
    )
    batch = padded(own) | padded(others, "KL_") | {"label": torch.tensor([row["label"] for row in rows])}
    for tokens in (1, 4096):
        options = {"loss_type": "kto", "ref_model": reference, "micro_batch_tokens": tokens, **settings}
        ours = first_step(monkeypatch, policy, rows, tmp_path / str(tokens), **options)
        assert_equals_trl(
            ours, trl_trainer("KTO", policy, reference, rows, tmp_path, **settings), batch, [*REWARDS, "kl"]
        )
    assert (ours[0]["kl"] > 0) != swapped


@pytest.mark.filterwarnings("ignore:You are importing from 'trl.experimental'")
@pytest.mark.parametrize("name", ["simpo", "orpo"])
def test_the_reference_free_losses_equal_trls(model_folder, tmp_path, monkeypatch, name):
    from trl.experimental import cpo, orpo

    model = oracle.load(model_folder)
    (chosen, lengths), (rejected, others) = (side(model, ROWS, column) for column in ("chosen", "rejected"))
    settings = {"beta": 2.0} | ({"simpo_gamma": 0.7, "label_smoothing": 0.1} if name == "simpo" else {})
    trainer = SimpleNamespace(**settings, loss_type=name, alpha=0, accelerator=SimpleNamespace(device="cpu"))
    if name == "simpo":
        losses, rewards, *_ = cpo.CPOTrainer.cpo_loss(trainer, chosen / lengths, rejected / others)
    else:
        odds, rewards, *_ = orpo.ORPOTrainer.odds_ratio_loss(trainer, chosen / lengths, rejected / others)
        losses = -chosen.sum() / lengths.sum() - odds

    monkeypatch.setattr("packtrain.methods.dpo.method.reference_for", None)
    options = {"loss_type": name, "micro_batch_tokens": 70, **settings}
    metrics, gradients = first_step(monkeypatch, model_folder, ROWS, tmp_path, **options)
    oracle.assert_same_step((metrics["loss"], gradients), gradients_of(model, losses.mean()))
    assert metrics["rewards/chosen"] == pytest.approx(rewards.mean().item(), 1e-5)


def smoothed_dpo(policy, reference, rows):
    with torch.no_grad():
        fixed = side(reference, rows, "chosen")[0] - side(reference, rows, "rejected")[0]
    margins = 0.1 * (side(policy, rows, "chosen")[0] - side(policy, rows, "rejected")[0] - fixed)
    return gradients_of(policy, -(0.85 * logsigmoid(margins) + 0.15 * logsigmoid(-margins)).mean())


@pytest.mark.parametrize(
    "model_type",
    [
        *("mistral", "gemma2", "gpt2", "cohere2", "lfm2_moe", "lfm2", "olmo2", "olmo3", "gemma3", "phi3"),
        *("gemma4_text", "qwen3_5_text"),
    ],
)
def test_smoothed_dpo_equals_the_formula_for_any_model_and_micro_batch(tmp_path, monkeypatch, model_type):
    base = shrinking.save_model(
        tmp_path / "base", model_type, **({"partial_rotary_factor": 0.75} if model_type == "phi3" else {})
    )
    reference = preferences.nudged(base, tmp_path / "reference")
    assert max(len(preferences.tokenised(row["prompt"], row["rejected"])[0]) for row in ROWS) > shrinking.WINDOW
    expected = smoothed_dpo(oracle.load(base), oracle.load(reference), ROWS)
    for tokens in (1, 90, 4096):
        options = {"ref_model": reference, "label_smoothing": 0.15, "micro_batch_tokens": tokens}
        metrics, gradients = first_step(monkeypatch, base, ROWS, tmp_path / str(tokens), **options)
        oracle.assert_same_step((metrics["loss"], gradients), expected)


@pytest.mark.parametrize("family", mixtures.FAMILIES)
def test_a_mixture_of_experts_takes_trls_step_plus_each_sequences_router_loss(tmp_path, monkeypatch, family):
    base = mixtures.save_model(tmp_path / "base", family)
    reference = preferences.nudged(base, tmp_path / "reference")
    trainer = trl_trainer("DPO", base, reference, ROWS, tmp_path, router_aux_loss_coef=0.0)  # TRL's is a batch's
    model, batch = trainer.model.train(), trainer.data_collator(list(trainer.train_dataset))

    def router_loss(row):
        sides = [preferences.tokenised(row["prompt"], row[column]) for column in ("chosen", "rejected")]
        return sum(oracle.added_loss(model, ids) * scored for ids, scored in sides) / sum(each for _, each in sides)

    for is_on in {False, family in mixtures.WITH_ROUTER_LOSS}:
        model.zero_grad()
        added = sum(map(router_loss, ROWS)) / len(ROWS) if is_on else torch.zeros(())
        expected = gradients_of(model, trainer.compute_loss(model, batch) + added)
        options = {"ref_model": reference, "micro_batch_tokens": 150, "router_aux_loss_coef": None if is_on else 0}
        metrics, gradients = first_step(monkeypatch, base, ROWS, tmp_path / str(is_on), **options)
        oracle.assert_same_step((metrics["loss"], gradients), expected)
        assert metrics.get("auxiliary_loss", 0) == pytest.approx(added.item(), rel=1e-4)


def test_a_starting_adapter_is_trained_further_and_is_the_reference(model_folder, tmp_path, monkeypatch):
    adapters.trained(model_folder, adapter := tmp_path / "adapter")
    metrics, gradients = first_step(monkeypatch, adapter, ROWS, tmp_path / "run", label_smoothing=0.15)
    assert metrics["loss"] == pytest.approx(math.log(2), abs=1e-6)
    expected = smoothed_dpo(adapters.load(adapter), adapters.load(adapter), ROWS)
    oracle.assert_same_step((metrics["loss"], gradients), expected)


def test_the_prompt_is_computed_once_by_the_reference_and_once_by_the_policy(model_folder, tmp_path, monkeypatch):
    computed, forward = [], Decoder.forward
    monkeypatch.setattr(Decoder, "forward", lambda *given: computed.append(len(given[1].tokens)) or forward(*given))
    metrics, _ = first_step(monkeypatch, model_folder, ROWS, tmp_path / "run", cache_dir=tmp_path / "cache")
    sides = [preferences.tokenised(row["prompt"], row[column]) for row in ROWS for column in ("chosen", "rejected")]
    prompts = sum(len(tokens) - length for tokens, length in sides[::2])
    assert computed == [prompts + sum(length for _, length in sides)] * 2 == [metrics["num_tokens"]] * 2
